//! Races between two processes, or between a process and its clock.

use std::time::Duration;

use keelstore_core::{ErrorKind, Op, Position, Value};
use keelstore_engine::Settings;
use keelstore_sim::{Call, Event, Fate, eventually};

use crate::harness::{Harness, bump, counters, quick, request, with_seeds};

#[test]
fn a_node_that_wakes_reads_and_flushes_what_its_successor_acknowledged() {
    with_seeds(8, async |sim| {
        let frozen = Harness::new(&sim, counters(), quick()).await;
        frozen.node.process.freeze(Duration::from_millis(500));
        let successor = Harness::on(&sim, frozen.successor()).await;
        successor.write(&[bump(1)]).await.unwrap();
        assert_eq!(frozen.judged_rows().await.len(), 1);

        successor.write(&[bump(2)]).await.unwrap();
        frozen.table.flush().await.unwrap();
        assert_eq!(frozen.checkpoints().await[0].end.position, Position(2));
    });
}

#[test]
fn a_commit_that_lands_after_its_successor_has_loaded_is_folded_unasked() {
    with_seeds(8, async |sim| {
        let mut harness = Harness::new(&sim, counters(), quick()).await;
        let mut commit = harness.node.process.break_at(Call::Commit, Fate::Answered);
        let client = harness.client.clone();
        harness.node.serve(async move { drop(client.write(request(&[bump(1)], None)).await) });
        commit.arrived().await;
        harness.restart().await;
        assert_eq!(harness.judged_rows().await.len(), 0);

        drop(commit);
        eventually("it is flushed", async || !harness.checkpoints().await.is_empty()).await;
        assert_eq!(harness.judged_rows().await.len(), 1);
    });
}

#[test]
fn a_replica_behind_the_start_of_the_log_loads_the_checkpoint_and_reports_no_damage() {
    with_seeds(8, async |sim| {
        let settings = Settings { inline_bytes_max: 0, ..quick() };
        let frozen = Harness::new(&sim, counters(), settings).await;
        frozen.node.process.freeze(Duration::from_secs(30));
        let successor = Harness::on(&sim, frozen.successor()).await;
        successor.write(&[bump(1)]).await.unwrap();
        successor.expect_no_garbage().await;
        eventually("it reads", async || frozen.client.read("t", &[]).await.is_ok()).await;
        assert_eq!(frozen.judged_rows().await.len(), 1);
    });
}

#[test]
fn a_check_does_not_miss_the_files_that_another_process_has_compacted() {
    with_seeds(8, async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        for key in [1, 2] {
            harness.write(&[bump(key)]).await.unwrap();
            harness.table.flush().await.unwrap();
        }
        let successor = Harness::on(&sim, harness.successor()).await;
        successor.table.compact().await.unwrap();
        successor.expect_no_garbage().await;
        assert_eq!(harness.checkpoints().await[0].segments.len(), 1);
        harness.client.check("t").await.unwrap();
    });
}

#[test]
fn an_expiry_from_a_clock_that_was_ahead_does_not_end_later_deletes() {
    with_seeds(8, async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        let process = &harness.node.process;
        let (upsert, delete) = (|key| [bump(key)], |key| [Event { op: Op::Delete, ..bump(key) }]);
        harness.write(&[upsert(1), delete(1)].concat()).await.unwrap();

        // The expiry is requested while the clock is a day ahead, and commits after the clock has
        // been corrected.
        let (mut commit, events) = (process.break_at(Call::Commit, Fate::Answered), upsert(2));
        let (written, ()) = tokio::join!(harness.write(&events), async {
            commit.arrived().await;
            process.move_clock(86_400_000_000);
            harness.judged_rows().await;
            tokio::time::sleep(Duration::from_secs(2)).await;
            process.move_clock(-86_400_000_000);
            drop(commit);
        });
        written.unwrap();
        harness.write(&delete(2)).await.unwrap();

        let snapshot = harness.client.read("t", &[]).await.unwrap();
        let state = snapshot.shards[0].snapshot.state;
        assert_eq!(state.position, Position(4), "the expiry is in the log");
        assert!(
            state.cut_offs.expired_before <= harness.client.engine.now(),
            "the last delete counts"
        );
    });
}

#[test]
fn a_drop_that_a_swap_overtakes_takes_neither_table() {
    with_seeds(8, async |sim| {
        let harness = Harness::new(&sim, counters(), quick()).await;
        let engine = &harness.client.engine;
        engine.create_table("u", counters()).await.unwrap();
        let other = Harness::on(&sim, harness.successor()).await;
        let mut change = harness.node.process.break_at(Call::CatalogChange, Fate::Answered);
        let (dropped, ()) =
            tokio::join!(engine.transact(async |it| it.drop_table("u", false)), async {
                change.arrived().await;
                other.client.engine.transact(async |it| it.swap_tables("t", "u")).await.unwrap();
                drop(change);
            });
        assert_eq!(dropped.unwrap_err().kind, ErrorKind::Outdated);
        assert_eq!(engine.names().tables.len(), 2);
    });
}

#[test]
fn a_write_whose_client_has_given_up_is_not_checked() {
    with_seeds(2, async |sim| {
        let mut harness = Harness::new(&sim, counters(), quick()).await;
        let beyond_the_headroom = |key| {
            let mut event = bump(key);
            event.fields[1] = Some(Value::Integer(i64::MAX));
            [event]
        };
        let mut commit = harness.node.process.break_at(Call::Commit, Fate::Answered);
        let (client, first) = (harness.client.clone(), request(&beyond_the_headroom(1), None));
        harness.node.serve(async move { drop(client.write(first).await) });
        commit.arrived().await;
        let given_up = harness.write(&beyond_the_headroom(2)).await;
        assert_eq!(given_up.unwrap_err().kind, ErrorKind::OutcomeUnknown);

        drop(commit);
        harness.write(&beyond_the_headroom(3)).await.unwrap();
        assert_eq!(harness.judged_rows().await.len(), 2);
    });
}
