//! Races between two processes, or between a process and its clock.

use std::time::Duration;

use keelstore_catalog::Catalog;
use keelstore_core::{ErrorKind, Op, Position, Schema, SqlState, TableDefinition, Value};
use keelstore_engine::{Moment, ReadView, Settings};
use keelstore_sim::{Call, Event, Fate, eventually};

use crate::harness::{Harness, bump, counters, quick, request, scripted, with_seeds};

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

#[test]
fn a_history_that_starts_within_a_commit_shows_no_part_of_it() {
    scripted(async |sim| {
        let settings = Settings {
            memory_bytes: 1 << 18,
            entry_events_max: 10,
            flush_log_entries: 1,
            ..quick()
        };
        let harness = Harness::new(&sim, counters(), settings).await;
        let checkpoint = || harness.node.process.break_at(Call::CheckpointCommit, Fate::Answered);
        drop(checkpoint());
        let mut second = checkpoint();
        let end = harness.write(&Vec::from_iter((0..600).map(bump))).await.unwrap().position;
        second.arrived().await;
        let within = harness.checkpoints().await[0].end.position;
        assert!(Position(0) < within && within < end, "{within} is not within the commit");
        let log = async || sim.catalog.read_log(harness.table.id(), Position(0)).await.unwrap();
        eventually("the log is trimmed", async || log().await[0].position > within).await;

        let history = Duration::from_hours(1);
        let keep = |schema: &Schema| TableDefinition { history, ..schema.definition().clone() };
        harness.client.alter("t", keep).await.unwrap();
        let table = harness.client.engine.table("t").unwrap();
        let as_of = async |position| table.as_of(Moment::Position(position), end.next()).await;
        eventually("the history starts", async || as_of(end).await.is_ok()).await;
        let refusal = as_of(within).await.err().expect("part of a commit is shown");
        assert_eq!(refusal.state(), SqlState::ObjectNotInPrerequisiteState);
    });
}

#[test]
fn a_read_that_began_before_the_history_starts_is_refused() {
    scripted(async |sim| {
        let definition = TableDefinition { history: Duration::from_secs(2), ..counters() };
        let harness = Harness::new(&sim, definition, quick()).await;
        let began = harness.write(&[bump(1)]).await.unwrap().position;
        harness.write(&[bump(2)]).await.unwrap();
        harness.table.flush().await.unwrap();
        tokio::time::sleep(Duration::from_secs(20)).await;
        let past = harness.table.as_of(Moment::Time(harness.client.engine.now()), began).await;
        assert_eq!(past.err().map(|error| error.kind), Some(ErrorKind::Outdated));
    });
}

#[test]
fn a_log_that_a_node_trims_before_it_knows_of_the_history_is_no_damage() {
    scripted(async |sim| {
        let definition = TableDefinition { history: Duration::from_hours(1), ..counters() };
        let harness = Harness::new(&sim, definition, quick()).await;
        let head = harness.write(&[bump(1)]).await.unwrap().position;
        harness.table.history_reach().await.unwrap();
        let _archiving = harness.node.process.break_at(Call::CatalogChange, Fate::Answered);
        harness.table.flush().await.unwrap();
        sim.catalog.trim_log(harness.table.id(), head).await.unwrap();
        let past = harness.table.as_of(Moment::Position(head), head).await;
        assert_eq!(past.err().map(|error| error.kind), Some(ErrorKind::Unavailable));
    });
}

#[test]
fn a_kept_past_whose_segment_is_deleted_is_rebuilt() {
    scripted(async |sim| {
        let definition = TableDefinition { history: Duration::from_hours(1), ..counters() };
        let old = Harness::new(&sim, definition, quick()).await;
        let then = old.write(&[bump(1)]).await.unwrap().position;
        old.table.flush().await.unwrap();
        let (file, node) = (old.checkpoints().await[0].segments[0].file, old.successor());
        drop(old);
        // The new node has no cache. It rebuilds the past, but loads none of its rows.
        let harness = Harness::on(&sim, node).await;
        let past = harness.table.as_of(Moment::Position(then), then).await.unwrap();
        drop(ReadView::default().table(&past, None).await.unwrap());
        harness.client.truncate("t").await.unwrap();
        harness.table.flush().await.unwrap();
        // This is what another node does if it takes this one for dead.
        sim.store.lock().remove(&file.to_string()).expect("the past keeps it");

        let read = async || harness.client.read_past("t", 1, false).await;
        assert_eq!(read().await.unwrap_err().state(), SqlState::SnapshotTooOld);
        read().await.unwrap();
    });
}
