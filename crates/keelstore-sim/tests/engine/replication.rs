//! Replications and backups that are stopped half way.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{FormatVersion, RemoteServer, Upstream};
use keelstore_core::{ErrorKind, Position, RowId, TableDefinition};
use keelstore_engine::{BackupOptions, ReplicationOptions, ReplicationStatus, Settings};
use keelstore_sim::{Breakpoint, Call, Fate, Node, Sim, eventually, load};
use tokio::time::sleep;

use crate::harness::{Harness, bump, counters, keyless, quick, scripted, with_seeds};

pub const KEYS: usize = 200;

/// Creates a source table that is replicated in twenty splits.
async fn source(sim: &Arc<Sim>) -> Harness {
    let (definition, settings) =
        (TableDefinition { shards: 2, ..counters() }, Settings { entry_events_max: 10, ..quick() });
    let source = Harness::new(sim, definition, settings).await;
    source.write(&Vec::from_iter((0..KEYS as i64).map(bump))).await.unwrap();
    source
}

fn follower(source: &Harness) -> (Arc<Sim>, Node) {
    let sim = source.sim.follower();
    let node = Node::start(&sim, Arc::default(), source.client.engine.settings().clone());
    (sim, node)
}

pub async fn status(copy: &Harness) -> ReplicationStatus {
    copy.client.engine.replications().await.unwrap().remove(0)
}

/// Returns a source, a follower that has finished some of its splits, and the breakpoint that
/// pauses the follower's next commit.
pub async fn half_copied(sim: &Arc<Sim>) -> (Harness, Harness, Breakpoint) {
    half_copied_from(source(sim).await).await
}

async fn half_copied_from(source: Harness) -> (Harness, Harness, Breakpoint) {
    let (sim, node) = follower(&source);
    // Let three commits through. The first only records the delta.
    (0..3).for_each(|_| drop(node.process.break_at(Call::Commit, Fate::Answered)));
    let mut next = node.process.break_at(Call::Commit, Fate::Answered);
    let server = RemoteServer { url: "source".to_owned(), user: None, password: None };
    let upstream = Upstream::Table { server, table: "t".to_owned() };
    let engine = node.connect().await.engine;
    engine.create_replication("r", "t", upstream, ReplicationOptions::default()).await.unwrap();
    next.arrived().await;
    let copy = Harness::on(&sim, node).await;
    assert!(matches!(status(&copy).await.splits, Some((2..19, 20))));
    assert_eq!(copy.judged_rows().await.len(), 0);
    (source, copy, next)
}

/// Waits until the first delta is visible, and returns the replica table's number of rows.
pub async fn first_delta(copy: &Harness) -> usize {
    eventually("a delta is shown", async || status(copy).await.source_position.is_some()).await;
    // A delta may alter the table, and a read fails until the node has learned of that.
    eventually("it can be read", async || copy.client.read("t", &[]).await.is_ok()).await;
    copy.judged_rows().await.len()
}

#[test]
fn a_source_that_has_lost_the_position_is_copied_afresh() {
    with_seeds(4, async |sim| {
        let (mut source, copy, next) = half_copied(&sim).await;
        source.write(&[bump(-1)]).await.unwrap();
        source.restart().await;
        drop(next);
        assert_eq!(first_delta(&copy).await, KEYS + 1);
        let ReplicationStatus { fresh_copies, fresh_copy_cause, .. } = status(&copy).await;
        assert_eq!(fresh_copies, 1);
        assert_eq!(fresh_copy_cause.unwrap(), "the source no longer had position 20");
        copy.expect_no_garbage().await;
    });
}

#[test]
fn a_source_whose_leased_rows_are_deleted_is_copied_afresh() {
    with_seeds(2, async |sim| {
        let source = source(&sim).await;
        source.table.flush().await.unwrap();
        // The new node has no cache, and so has not loaded the rows that it leases.
        let node = source.successor();
        drop(source);
        let (source, copy, next) = half_copied_from(Harness::on(&sim, node).await).await;
        let leased = source.checkpoints().await;
        source.client.truncate("t").await.unwrap();
        source.write(&[bump(1)]).await.unwrap();
        source.table.flush().await.unwrap();
        // This is what another node does if it takes this one for dead.
        for segment in leased.iter().flat_map(|it| &it.segments) {
            sim.store.lock().remove(&segment.file.to_string()).expect("the lease keeps it");
        }
        drop(next);
        assert_eq!(first_delta(&copy).await, 1);
        assert_eq!(status(&copy).await.fresh_copies, 1);
    });
}

#[test]
fn a_promotion_discards_the_staged_splits_and_fences_the_rest() {
    with_seeds(4, async |sim| {
        let (source, copy, next) = half_copied(&sim).await;
        let release = async {
            sleep(Duration::from_secs(1)).await;
            drop(next);
        };
        let (promoted, ()) = tokio::join!(copy.client.engine.promote("r"), release);
        assert_eq!(promoted.unwrap(), None);
        copy.write(&[bump(1)]).await.unwrap();
        copy.expect_no_garbage().await;
        assert_eq!(copy.judged_rows().await.len(), 1);
        eventually("the source lets go", async || source.client.engine.pins_kept() == 0).await;
    });
}

const KEEP_NONE: BackupOptions =
    BackupOptions { keep: Some(std::time::Duration::ZERO), schedule: None };

#[test]
fn a_backup_that_stops_before_its_manifest_leaves_the_last_and_then_no_garbage() {
    with_seeds(4, async |sim| {
        let mut source = source(&sim).await;
        source.client.engine.back_up(&source.table, "b", KEEP_NONE).await.unwrap();
        source.client.truncate("t").await.unwrap();
        source.write(&[bump(1)]).await.unwrap();

        source.table.flush().await.unwrap();
        for fate in [Fate::Answered, Fate::Lost] {
            drop(source.node.process.break_at(Call::Put, fate));
        }
        let files = sim.backups.list("b").len();
        source.client.engine.back_up(&source.table, "b", KEEP_NONE).await.unwrap_err();
        assert_eq!(sim.backups.list("b").len(), files + 1);
        source.restart().await;

        let (elsewhere, node) = follower(&source);
        node.connect()
            .await
            .engine
            .restore("t", ("b", None), "t", ReplicationOptions::default())
            .await
            .unwrap();
        assert_eq!(Harness::on(&elsewhere, node).await.judged_rows().await.len(), KEYS);
        assert_eq!(
            source.client.engine.back_up(&source.table, "b", KEEP_NONE).await.unwrap().position,
            Position(22)
        );
        assert_eq!(sim.backups.list("b").len(), 2);
    });
}

#[test]
fn a_backup_of_a_table_that_is_dropped_while_it_loads_ends() {
    with_seeds(2, async |sim| {
        let old = source(&sim).await;
        old.table.flush().await.unwrap();
        let node = old.successor();
        drop(old);
        let _segment = node.process.break_at(Call::Get, Fate::Answered);
        let new = Harness::on(&sim, node).await;
        let (backed_up, dropped) = tokio::join!(
            new.client.engine.back_up(&new.table, "b", KEEP_NONE),
            new.client.engine.transact(async |it| it.drop_table("t", false))
        );
        assert_eq!((backed_up.is_ok(), dropped.is_ok()), (false, true));
    });
}

#[test]
fn a_backup_of_a_table_that_is_dropped_meanwhile_reports_no_lost_commits() {
    for reads_before in 0..4 {
        scripted(async |sim| {
            let source = source(&sim).await;
            let (engine, process) = (&source.client.engine, &source.node.process);
            engine.back_up(&source.table, "b", KEEP_NONE).await.unwrap();
            let read = || process.break_at(Call::ReadCatalog, Fate::Answered);
            (0..reads_before).for_each(|_| drop(read()));
            let mut paused = read();
            let (backed_up, ()) =
                tokio::join!(engine.back_up(&source.table, "b", KEEP_NONE), async {
                    paused.arrived().await;
                    engine.transact(async |it| it.purge_table("t", false)).await.unwrap();
                    drop(paused);
                });
            let wrong = backed_up.err().filter(|error| error.kind == ErrorKind::Invalid);
            assert_eq!(wrong, None, "after {reads_before} reads");
        });
    }
}

#[test]
fn rows_that_are_restored_in_format_1_get_their_ids_from_their_new_table() {
    scripted(async |sim| {
        let source = Harness::new(&sim, keyless(), quick()).await;
        source.write(&[bump(1), bump(2)]).await.unwrap();
        // A rewrite makes the rows store their ids.
        source.client.rewrite("t").await.unwrap();
        let source = Harness::on(&sim, source.node).await;
        source.client.engine.back_up(&source.table, "b", KEEP_NONE).await.unwrap();

        let mut deployments = std::iter::repeat_with(|| sim.follower());
        let old = deployments.find(|it| it.installed() == FormatVersion::V1).unwrap();
        old.install(FormatVersion::NEWEST);
        let node = Node::join(&old, "old", Arc::default(), quick());
        let engine = node.connect().await.engine;
        assert_eq!(engine.write_version(), FormatVersion::V1);
        engine.restore("t", ("b", None), "t", ReplicationOptions::default()).await.unwrap();

        let snapshot = Harness::on(&old, node).await.snapshot().await.unwrap();
        let part = load(snapshot.parts().next().unwrap()).await.unwrap();
        let chunk = part.chunk.in_memory().unwrap();
        let own_id = |ordinal| RowId::from_bits(u128::from(chunk.positions()[0]) << 32 | ordinal);
        assert_eq!(RowId::all_in(&chunk.row_ids()), [0, 1].map(own_id));
    });
}
