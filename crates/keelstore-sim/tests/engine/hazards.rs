//! The interleavings that lost or corrupted data in other systems. For each, this crate's
//! `hazards/` folder has a patch that puts the bug into the engine, and `scripts/hazards` shows
//! that the test then fails.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{FormatVersion, MirrorDefinition, SourceState};
use keelstore_core::{Column, ColumnId, Op, Position, TableDefinition, Value};
use keelstore_engine::Settings;
use keelstore_formats::OnError;
use keelstore_sim::{Call, Event, Fate, Sim, Slot, eventually, source_of};
use tokio::time::sleep;

use crate::harness::{Harness, bump, counters, quick, with_seeds};
use crate::replication::{KEYS, first_delta, half_copied, status};

/// A checkpoint starts while an acknowledged entry is logged but not yet applied. If the checkpoint
/// claimed to include that entry, recovery would skip it.
#[test]
fn flush_marker() {
    with_seeds(8, async |sim| {
        let settings = Settings { flush_log_entries: 1, ..quick() };
        let mut harness = Harness::new(&sim, counters(), settings).await;
        let process = harness.node.process.clone();
        let mut applier = process.break_at(Call::Job, Fate::Answered);
        harness.write(&[bump(1)]).await.unwrap();
        applier.arrived().await;
        harness.write(&[bump(2)]).await.unwrap();

        // The first checkpoint commits, and the process dies before the second does.
        drop(process.break_at(Call::CheckpointCommit, Fate::Answered));
        let mut second = process.break_at(Call::CheckpointCommit, Fate::Answered);
        drop(applier);
        second.arrived().await;
        let claimed = harness.checkpoints().await[0].end.position;
        harness.restart().await;

        assert_eq!(harness.judged_rows().await.len(), 2);
        assert_eq!(claimed, Position(1), "the checkpoint fell between the two entries");
    });
}

/// A mirror has read a transaction, and dies before it commits here. If it had confirmed the
/// transaction's position, the source would never send it again.
#[test]
fn early_confirm() {
    with_seeds(4, async |sim| {
        sim.install(FormatVersion::NEWEST);
        let mut harness = Harness::new(&sim, counters(), quick()).await;
        harness.client.create_mirror(MirrorDefinition::default()).await.unwrap();
        sim.database.lock().commit(10, false);
        eventually("it is copied", async || harness.client.read_mirror(&[0, 1]).await == Ok(true))
            .await;
        sleep(Duration::from_secs(2)).await;

        let mut commit = harness.node.process.break_at(Call::Commit, Fate::Refused);
        sim.database.lock().commit(10, false);
        commit.arrived().await;
        assert_eq!(harness.client.read_mirror(&[0, 1]).await, Ok(false));
        harness.restart().await;
        drop(commit);

        eventually("it has caught up", async || {
            harness.client.read_mirror(&[0, 1]).await == Ok(true)
        })
        .await;
        let tables = harness.client.engine.mirrors(false).await.unwrap().remove(0).tables;
        assert!(tables.iter().all(|it| it.table.resyncs == 0));
    });
}

/// A row is updated, at an equal version, while it is being flushed. If the flushed row then
/// replaced the updated one, the next update would merge with the older row, on this replica only.
#[test]
fn segment_swap() {
    with_seeds(8, async |sim| swap_on_the_writer(sim).await);
    with_seeds(8, async |sim| swap_on_a_replica_that_adopts(sim).await);
}

fn versioned() -> TableDefinition {
    let mut definition = TableDefinition { version: Some(ColumnId(4)), ..counters() };
    let key = definition.columns[0].clone();
    definition.columns.push(Column { id: ColumnId(4), name: "ts".to_owned(), ..key });
    definition
}

/// Returns an event that adds `n`, always to the same key and at the same version.
fn add(n: i64) -> [Event; 1] {
    let [key, n, ts] = [1, n, 5].map(|number| Some(Value::Integer(number)));
    [Event { op: Op::Upsert, fields: vec![key, n, None, ts] }]
}

async fn swap_on_the_writer(sim: Arc<Sim>) {
    let harness = Harness::new(&sim, versioned(), quick()).await;
    harness.write(&add(1)).await.unwrap();

    let mut segment = harness.node.process.break_at(Call::Put, Fate::Answered);
    let (flushed, ()) = tokio::join!(harness.table.flush(), async {
        segment.arrived().await;
        harness.write(&add(10)).await.unwrap();
        harness.judged_rows().await;
        drop(segment);
    });
    flushed.unwrap();
    harness.write(&add(100)).await.unwrap();

    let replica = Harness::on(&sim, harness.successor()).await;
    for harness in [&replica, &harness] {
        assert_eq!(harness.judged_rows().await[0][1], Value::Integer(111));
    }
    assert_eq!(harness.checkpoints().await[0].end.position, Position(1));
}

/// The writer has swapped in the new segment before the update arrives, so only the other replica
/// is at risk.
async fn swap_on_a_replica_that_adopts(sim: Arc<Sim>) {
    let definition = TableDefinition { replicas: 2, ..versioned() };
    let [writer, adopter] = Harness::cluster(&sim, definition, ["a", "b"]).await;
    writer.write(&add(1)).await.unwrap();

    let mut segment = adopter.node.process.break_at(Call::Get, Fate::Answered);
    writer.table.flush().await.unwrap();
    segment.arrived().await;
    writer.write(&add(10)).await.unwrap();
    adopter.judged_rows().await;
    drop(segment);
    let segments = async || adopter.snapshot().await.unwrap().shards[0].checkpoint.segments.len();
    eventually("it adopts the checkpoint", async || segments().await == 1).await;
    writer.write(&add(100)).await.unwrap();

    for harness in [&writer, &adopter] {
        assert_eq!(harness.judged_rows().await[0][1], Value::Integer(111));
    }
    writer.client.check("t").await.unwrap();
}

/// A row is updated while its segment is moving to a new node. If that node applied the update
/// before it had the segment, the update would merge with nothing, and that result would be
/// flushed.
#[test]
fn rebalance_merge() {
    with_seeds(8, async |sim| {
        let [old, new] = Harness::cluster(&sim, versioned(), ["a", "b"]).await;
        assert_eq!(old.settled().await, ["a"]);
        old.write(&add(1)).await.unwrap();
        old.table.flush().await.unwrap();

        let mut segment = new.node.process.break_at(Call::Get, Fate::Answered);
        old.client.engine.drain_node("a", true).await.unwrap();
        segment.arrived().await;
        // However long the move takes, writes and reads go on.
        new.write(&add(10)).await.unwrap();
        sleep(Duration::from_secs(5)).await;
        assert_eq!(new.judged_rows().await[0][1], Value::Integer(11));
        drop(segment);

        assert_eq!(new.settled().await, ["b"]);
        new.write(&add(100)).await.unwrap();
        new.table.flush().await.unwrap();
        assert_eq!(old.judged_rows().await[0][1], Value::Integer(111));
    });
}

/// A source dies with its payload stored and its commit in flight, and its successor reads the
/// partitions in another order. If a file name depended on the previous attempt, the two attempts
/// would collide.
#[test]
fn reordered_retry() {
    with_seeds(4, async |sim| retry_in_another_order(sim, true).await);
    with_seeds(4, async |sim| retry_in_another_order(sim, false).await);
}

async fn retry_in_another_order(sim: Arc<Sim>, first_attempt_wins: bool) {
    let harness = Harness::new(&sim, counters(), Settings { inline_bytes_max: 0, ..quick() }).await;
    let notes = |notes: &str| {
        Value::List(notes.chars().map(|note| Value::Text(note.to_string().into())).collect())
    };
    let produce = |partition, note| {
        let mut event = bump(1);
        event.fields[2] = Some(notes(note));
        sim.topics.produce("in", partition, Slot::of(harness.table.schema(), event));
    };
    sim.topics.set_reordering(true);
    produce(0, "a");
    produce(1, "b");

    // A new source's first commit only records its partitions.
    drop(harness.node.process.break_at(Call::Commit, Fate::Answered));
    let mut first = harness.node.process.break_at(Call::Commit, Fate::Answered);
    let source = source_of("in", OnError::Stop);
    harness
        .client
        .engine
        .transact(async |it| it.create_source("in", "t", source, SourceState::Running).await)
        .await
        .unwrap();
    first.arrived().await;
    harness.node.process.crash();

    let successor = harness.successor();
    // Pause the successor's orphan sweep. It would raise the epoch, which alone would give the two
    // attempts different file names.
    drop(successor.process.break_at(Call::List, Fate::Answered));
    let sweep = successor.process.break_at(Call::List, Fate::Answered);
    let mut retry = successor.process.break_at(Call::Commit, Fate::Answered);
    retry.arrived().await;
    drop(sweep);
    let successor = Harness::on(&sim, successor).await;
    let (winner, loser) = if first_attempt_wins { (first, retry) } else { (retry, first) };
    drop(winner);
    eventually("one attempt lands", async || !successor.judged_rows().await.is_empty()).await;
    drop(loser);

    produce(0, "c");
    let expected = notes(if first_attempt_wins { "abc" } else { "bac" });
    eventually("the source goes on", async || successor.judged_rows().await[0][2] == expected)
        .await;
    successor.expect_no_garbage().await;
}

/// A follower dies when some splits are finished but their delta is not yet visible. If a split
/// counted as finished before its rows were durable, the successor would skip those rows forever.
#[test]
fn finished_split() {
    with_seeds(8, async |sim| {
        let (source, mut copy, next) = half_copied(&sim).await;
        source.write(&[bump(0)]).await.unwrap();
        copy.restart().await;
        drop(next);
        assert_eq!(first_delta(&copy).await, KEYS);
        assert_eq!(status(&copy).await.fresh_copies, 0, "it went on where it had stopped");
    });
}

/// Two shards have inherited one segment. One rewrites it, and the node of the other dies, so that no node
/// has it open. If a file were deleted once one checkpoint had released it, the other shard would be lost.
#[test]
fn shared_segment() {
    // The next seeds start in the first format, which cannot change its shards.
    with_seeds(6, async |sim| {
        let [a, b] = Harness::cluster(&sim, counters(), ["a", "b"]).await;
        a.write(&(0..100).map(bump).collect::<Vec<_>>()).await.unwrap();
        a.table.flush().await.unwrap();
        let segment = a.checkpoints().await[0].segments[0].file;

        a.client.set_shards("t", 2).await.unwrap();
        sleep(5 * quick().sweep_interval).await;
        let (nodes, heirs) = (a.settled().await, a.checkpoints().await);
        let keeper = heirs.iter().position(|heir| heir.files().any(|file| file == segment));
        let is_on_a = nodes[keeper.expect("the larger heir keeps the segment")] == "a";
        let (dead, survivor) = if is_on_a { (a, b) } else { (b, a) };

        let placement = survivor.node.process.break_at(Call::CatalogChange, Fate::Answered);
        dead.node.process.crash();
        sleep(5 * quick().sweep_interval).await;
        assert!(sim.store.lock().contains_key(&segment.to_string()));
        drop(placement);
        eventually("it serves", async || survivor.client.read("t", &[]).await.is_ok()).await;
        assert_eq!(survivor.judged_rows().await.len(), 100);
    });
}
