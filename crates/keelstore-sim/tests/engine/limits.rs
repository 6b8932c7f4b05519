//! How the engine behaves at the limits of memory, disk, time and size.

use std::time::Duration;

use futures::future::join_all;
use keelstore_catalog::{Catalog, SourceState};
use keelstore_core::{ErrorKind, Op, Value};
use keelstore_engine::{MemoryUse, Settings};
use keelstore_formats::OnError;
use keelstore_sim::{Event, Slot, eventually, source_of};

use crate::harness::{Harness, bump, counters, quick, request, scripted};

fn delete(key: i64) -> Event {
    Event { op: Op::Delete, ..bump(key) }
}

#[test]
fn an_event_that_takes_a_row_past_the_limit_changes_nothing() {
    scripted(async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        let with_note = |bytes: usize| {
            let mut event = bump(1);
            event.fields[2] = Some(Value::List(vec![Value::Text("x".repeat(bytes).into())]));
            event
        };
        harness
            .write(&[with_note(9 << 20), bump(2), with_note(9 << 20), with_note(1)])
            .await
            .unwrap();
        harness.table.flush().await.unwrap();

        let rows = harness.rows().await.unwrap();
        let first = rows.iter().find(|row| row[0] == Value::Integer(1)).unwrap();
        assert_eq!((rows.len(), &first[1]), (2, &Value::Integer(2)));
        let rejects = harness.client.engine.rejects(0).await.unwrap();
        assert_eq!(rejects.len(), 1);
        assert!(rejects[0].2.error.contains("16 MiB"), "{}", rejects[0].2.error);
    });
}

#[test]
fn writers_wait_for_memory_and_then_get_a_retryable_error() {
    scripted(async |sim| {
        let settings = Settings { write_wait_max: Duration::from_millis(200), ..quick() };
        let harness = Harness::new(&sim, counters(), settings).await;
        let mut hog = harness.client.engine.memory().reservation(MemoryUse::Writes);
        hog.resize(harness.client.engine.memory().limit());
        assert_eq!(harness.write(&[bump(1)]).await.unwrap_err().kind, ErrorKind::Busy);

        let events = [bump(1)];
        let (written, ()) = tokio::join!(harness.write(&events), async { drop(hog) });
        assert_eq!(written.unwrap().rows, 1);
    });
}

#[test]
fn a_nearly_full_disk_refuses_upserts_but_not_deletes() {
    scripted(async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        harness.write(&[bump(1), bump(2)]).await.unwrap();
        sim.set_free_disk_bytes(1 << 20);
        assert!(
            harness.write(&[bump(3)]).await.unwrap_err().message.contains("disk is nearly full")
        );
        harness.write(&[delete(1)]).await.unwrap();
        assert_eq!(harness.rows().await.unwrap().len(), 1);
    });
}

#[test]
fn an_idempotency_key_ends_with_its_time_or_its_number_of_writes() {
    scripted(async |sim| {
        let harness =
            Harness::new(&sim, counters(), Settings { idempotency_writes_kept: 3, ..quick() })
                .await;
        let write = async |hash| harness.client.write(request(&[bump(1)], Some(("a", hash)))).await;
        let first = write(1).await.unwrap();
        assert_eq!(
            write(1).await.unwrap(),
            keelstore_catalog::Receipt { is_repeat: true, ..first }
        );
        assert_eq!(write(2).await.unwrap_err().kind, ErrorKind::Conflict);

        harness.node.process.move_clock(25 * 3_600_000_000);
        eventually("the key is forgotten", async || write(2).await.is_ok()).await;
        for _ in 0..3 {
            harness.write(&[bump(2)]).await.unwrap();
        }
        eventually("the key is forgotten again", async || write(3).await.is_ok()).await;
    });
}

#[test]
fn segments_and_dead_rows_stay_bounded_without_being_asked() {
    scripted(async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        for round in 0..60 {
            let keys = (round * 10..round * 10 + 10)
                .chain((0..round * 10).step_by(7 + round as usize % 5));
            harness.write(&keys.map(bump).collect::<Vec<_>>()).await.unwrap();
            harness.table.flush().await.unwrap();
            let shard = harness.snapshot().await.unwrap().shards[0].clone();
            let stored: u64 = shard.checkpoint.segments.iter().map(|segment| segment.rows).sum();
            assert!(shard.checkpoint.segments.len() <= 8);
            assert!(stored < 2 * shard.snapshot.visible_rows() as u64);
            assert!(shard.index_bytes <= 16 * shard.snapshot.visible_rows() as u64);
        }
        harness.expect_no_garbage().await;
    });
}

#[test]
fn an_idle_shard_does_not_pin_the_log() {
    scripted(async |sim| {
        let settings = Settings { flush_log_age: Duration::from_millis(10), ..quick() };
        let harness = Harness::new(
            &sim,
            keelstore_core::TableDefinition { shards: 4, ..counters() },
            settings,
        )
        .await;
        harness.write(&[bump(1)]).await.unwrap();
        let log =
            async || sim.catalog.read_log(harness.table.id(), Default::default()).await.unwrap();
        eventually("the log is gone", async || log().await.is_empty()).await;
        assert_eq!(harness.rows().await.unwrap().len(), 1);
    });
}

#[test]
fn a_burst_is_flushed_once_the_table_is_quiet() {
    scripted(async |sim| {
        let settings = Settings { flush_bytes: 100_000, flush_log_age: Duration::MAX, ..quick() };
        let harness = Harness::new(&sim, counters(), settings).await;
        harness.write(&(0..500).map(bump).collect::<Vec<_>>()).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(harness.checkpoints().await.is_empty());
        eventually("it is flushed", async || !harness.checkpoints().await.is_empty()).await;
    });
}

#[test]
fn a_dropped_table_leaves_no_file() {
    scripted(async |sim| {
        let harness =
            Harness::new(&sim, counters(), Settings { inline_bytes_max: 0, ..quick() }).await;
        harness.write(&[bump(1)]).await.unwrap();
        harness.table.flush().await.unwrap();
        harness.write(&[bump(2)]).await.unwrap();
        harness.client.engine.transact(async |it| it.drop_table("t", false)).await.unwrap();
        let only_the_claim =
            || sim.store.lock().len() == 1 && harness.node.process.cache.lock().is_empty();
        eventually("its files are gone", async || only_the_claim()).await;
    });
}

#[test]
fn small_updates_of_large_rows_stay_within_the_budget() {
    scripted(async |sim| {
        let harness =
            Harness::new(&sim, counters(), Settings { memory_bytes: 2 << 20, ..quick() }).await;
        let large = |key| {
            let mut event = bump(key);
            event.fields[2] = Some(Value::List(vec![Value::Text("x".repeat(4000).into())]));
            event
        };
        harness.write(&(0..2000).map(large).collect::<Vec<_>>()).await.unwrap();
        harness.table.flush().await.unwrap();

        // These few bytes make 8 MB of new rows.
        harness.write(&(0..2000).map(bump).collect::<Vec<_>>()).await.unwrap();
        let shard = harness.snapshot().await.unwrap().shards[0].clone();
        assert!(shard.memory_bytes < 2 << 20, "{} bytes", shard.memory_bytes);

        // Concurrent small writes also expand into many bytes of rows, so they must not share one
        // log entry as they otherwise would.
        let writes: Vec<Vec<_>> =
            (0..40).map(|nth| (20 * nth..20 * nth + 20).map(bump).collect()).collect();
        let receipts = join_all(writes.iter().map(|events| harness.write(events))).await;
        assert!(
            receipts
                .into_iter()
                .map(|receipt| receipt.unwrap().position)
                .is_sorted_by(|a, b| a < b)
        );
    });
}

#[test]
fn a_compaction_waits_for_disk_and_a_truncation_frees_it_at_once() {
    scripted(async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        let segments =
            async || harness.snapshot().await.unwrap().shards[0].checkpoint.segments.clone();
        harness.write(&(0..100).map(bump).collect::<Vec<_>>()).await.unwrap();
        harness.table.flush().await.unwrap();
        let first = segments().await.remove(0).file;

        sim.set_free_disk_bytes(1 << 20);
        harness.write(&(0..60).map(delete).collect::<Vec<_>>()).await.unwrap();
        harness.table.flush().await.unwrap();
        assert_eq!(segments().await[0].file, first);
        sim.set_free_disk_bytes(u64::MAX);
        eventually("it is rewritten", async || {
            segments().await.iter().all(|segment| segment.file != first)
        })
        .await;

        harness.client.truncate("t").await.unwrap();
        eventually("only the store's claim is left", async || sim.store.lock().len() == 1).await;
    });
}

#[test]
fn one_large_row_does_not_make_a_write_of_small_ones_look_large() {
    scripted(async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        sim.set_free_disk_bytes(100 << 20);
        let mut large = bump(0);
        large.fields[2] = Some(Value::List(vec![Value::Text("x".repeat(1 << 20).into())]));
        harness.write(&[large]).await.unwrap();
        assert_eq!(harness.rows().await.unwrap().len(), 1);
        let receipt = harness.write(&(1..10_000).map(bump).collect::<Vec<_>>()).await.unwrap();
        assert_eq!(receipt.position.0, 2, "it takes one entry");
    });
}

#[test]
fn a_source_commits_fewer_records_if_their_check_needs_too_much_memory() {
    scripted(async |sim| {
        let settings = Settings { memory_bytes: 1 << 18, ..quick() };
        let harness = Harness::new(&sim, counters(), settings).await;
        let mut events = Vec::new();
        for key in 0..8 {
            // The last row alone is larger than the memory.
            let note = Value::Text("x".repeat(if key == 7 { 400_000 } else { 60_000 }).into());
            let mut large = bump(key);
            large.fields[2] = Some(Value::List(vec![note]));
            harness.write(&[large]).await.unwrap();
            // Such a sum may overflow, so the event is merged with its row before it commits.
            let fields = &mut events.push_mut(bump(key)).fields;
            fields[1] = Some(Value::Integer(i64::MAX - 1));
            fields[2] = Some(Value::List(vec![Value::Text("y".into())]));
        }
        harness.table.flush().await.unwrap();
        assert_eq!(harness.write(&events).await.unwrap_err().kind, ErrorKind::Exhausted);

        for event in events {
            sim.topics.produce("in", 0, Slot::of(harness.table.schema(), event));
        }
        let (engine, source) = (&harness.client.engine, source_of("in", OnError::Stop));
        let created = engine
            .transact(async |it| it.create_source("in", "t", source, SourceState::Running).await);
        created.await.unwrap();
        let is_summed = |row: &Vec<Value>| row[1] == Value::Integer(i64::MAX);
        eventually("it has read all", async || harness.judged_rows().await.iter().all(is_summed))
            .await;
    });
}
