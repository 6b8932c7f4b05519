//! Reads of the past that race with the start of a history, or with the deletion of its files.

use std::time::Duration;

use keelstore_catalog::Catalog;
use keelstore_core::{ErrorKind, Position, Schema, SqlState, TableDefinition};
use keelstore_engine::{Moment, ReadView, Settings};
use keelstore_sim::{Call, Fate, eventually};

use crate::harness::{Harness, bump, counters, quick, scripted};

fn with_history(history: Duration) -> TableDefinition {
    TableDefinition { history, ..counters() }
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
        let harness = Harness::new(&sim, with_history(Duration::from_secs(2)), quick()).await;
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
        let harness = Harness::new(&sim, with_history(Duration::from_hours(1)), quick()).await;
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
        let old = Harness::new(&sim, with_history(Duration::from_hours(1)), quick()).await;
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
