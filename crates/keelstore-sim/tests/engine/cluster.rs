//! What a cluster promises beyond correct answers: how soon it answers, and at what cost.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::Catalog;
use keelstore_core::{ErrorKind, Position, Schema, TableDefinition};
use keelstore_engine::Settings;
use keelstore_sim::{Call, Cut, Fate, Node, eventually};
use tokio::time::{Instant, sleep};

use crate::harness::{Harness, bump, counters, quick, with_seeds};

fn spread(shards: u32, replicas: u32) -> TableDefinition {
    TableDefinition { shards, replicas, ..counters() }
}

async fn fill(harness: &Harness) {
    harness.write(&(0..40).map(bump).collect::<Vec<_>>()).await.unwrap();
}

const LONG: Duration = Duration::from_hours(1);

#[test]
fn a_read_passes_over_a_node_that_is_dead_frozen_or_cut_off() {
    let blows: [fn(&Node); 3] = [
        |node| node.process.crash(),
        |node| node.process.freeze(LONG),
        |node| node.process.partition(Cut::Peers, LONG),
    ];
    for blow in blows {
        with_seeds(4, async |sim| {
            let [a, b, c] = Harness::cluster(&sim, spread(6, 2), ["a", "b", "c"]).await;
            fill(&a).await;
            blow(&b.node);
            let started = Instant::now();
            assert_eq!(a.judged_rows().await.len(), 40);
            assert_eq!(c.judged_rows().await.len(), 40);
            assert!(started.elapsed() < Duration::from_secs(3), "{:?}", started.elapsed());
        });
    }
}

#[test]
fn a_shard_that_nobody_can_serve_is_an_error_and_never_a_partial_answer() {
    with_seeds(2, async |sim| {
        let [a, b] = Harness::cluster(&sim, spread(2, 1), ["a", "b"]).await;
        fill(&a).await;
        b.node.process.partition(Cut::Peers, LONG);
        let error = a.client.read("t", &[]).await.unwrap_err();
        assert!(error.kind == ErrorKind::Unavailable && error.message.contains("\"b\""), "{error}");
    });
}

#[test]
fn a_dead_node_loses_at_once_what_nobody_else_serves_and_the_rest_later() {
    with_seeds(2, async |sim| {
        for (replicas, seconds) in [(1, 3..6), (2, 60..70)] {
            let [a, b, _c] = Harness::cluster(&sim, spread(6, replicas), ["a", "b", "c"]).await;
            fill(&a).await;
            let (started, engine) = (Instant::now(), &a.client.engine);
            drop(b);
            while engine.replicas().await.unwrap().iter().any(|replica| replica.node == "b") {
                sleep(Duration::from_millis(500)).await;
            }
            assert!(seconds.contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
            assert_eq!(a.settled().await.len() as u32, 6 * replicas);
            assert_eq!(a.judged_rows().await.len(), 40);
            engine.transact(async |it| it.drop_table("t", false)).await.unwrap();
        }
    });
}

#[test]
fn replicas_share_one_checkpoint() {
    with_seeds(4, async |sim| {
        let nodes = Harness::cluster(&sim, spread(1, 3), ["a", "b", "c"]).await;
        fill(&nodes[2]).await;
        for node in &nodes {
            let segments =
                async || node.snapshot().await.unwrap().shards[0].checkpoint.segments.len();
            eventually("it has the segment", async || segments().await == 1).await;
        }
        assert_eq!(sim.files_ever_put(".parquet"), 1);
    });
}

#[test]
fn a_snapshot_is_kept_while_its_reader_lives_and_no_longer() {
    with_seeds(4, async |sim| {
        let [a, b] = Harness::cluster(&sim, spread(2, 1), ["a", "b"]).await;
        let kept = || b.client.engine.pins_kept();
        drop(a.table.read(None).await.unwrap());
        sleep(Duration::from_millis(100)).await;
        assert_eq!(kept(), 0);

        let _pinned = a.table.read(None).await.unwrap();
        sleep(Duration::from_secs(60)).await;
        assert_eq!(kept(), 1);
        a.node.process.crash();
        eventually("the pin expires", async || kept() == 0).await;
    });
}

#[test]
fn a_node_that_joins_takes_its_share_and_nothing_else_moves() {
    with_seeds(2, async |sim| {
        let [a, _b, _c] = Harness::cluster(&sim, spread(6, 2), ["a", "b", "c"]).await;
        let joined = Node::join(&sim, "d", Arc::default(), quick());
        let moves = joined.connect().await.engine.rebalance(true).await.unwrap();
        assert_eq!(moves.iter().map(|it| it.to.as_deref().unwrap()).collect::<Vec<_>>(), ["d"; 3]);
        let count = async || a.settled().await.iter().filter(|node| *node == "d").count();
        eventually("it has its share", async || count().await == 3).await;
        assert_eq!(a.client.engine.rebalance(true).await.unwrap(), []);
    });
}

#[test]
fn the_files_that_a_node_is_loading_stay_until_it_has_them() {
    with_seeds(4, async |sim| {
        let [old, new] = Harness::cluster(&sim, spread(1, 1), ["a", "b"]).await;
        let rewrite = async || {
            fill(&old).await;
            old.table.compact().await.unwrap();
            old.checkpoints().await[0].segments[0].file.to_string()
        };
        let first = rewrite().await;
        let mut segment = new.node.process.break_at(Call::Get, Fate::Answered);
        old.client.engine.drain_node("a", true).await.unwrap();
        segment.arrived().await;
        assert_ne!(rewrite().await, first);
        sleep(Duration::from_secs(30)).await;
        assert!(sim.store.lock().contains_key(&first));
        drop(segment);
        eventually("the file goes", async || !sim.store.lock().contains_key(&first)).await;
    });
}

/// A node that runs short of memory while it loads shards flushes, and waits for a checkpoint. That
/// wait must end even if one of the shards has moved to another node.
#[test]
fn a_load_ends_although_one_of_its_shards_has_left() {
    with_seeds(2, async |sim| {
        let [a] = Harness::cluster(&sim, spread(4, 1), ["a"]).await;
        fill(&a).await;
        a.table.flush().await.unwrap();
        for _ in 0..4 {
            a.write(&(0..2000).map(bump).collect::<Vec<_>>()).await.unwrap();
        }
        let join = |name, memory_bytes| {
            Node::join(&sim, name, Arc::default(), Settings { memory_bytes, ..quick() })
        };
        let b = join("b", 16 << 10);
        let mut segment = b.process.break_at(Call::Get, Fate::Answered);
        segment.arrived().await;
        let count = async || {
            let replicas = a.client.engine.replicas().await.unwrap();
            replicas.iter().filter(|replica| replica.node == "b").count()
        };
        assert_eq!(count().await, 2);
        let _others = ["c", "d"].map(|name| join(name, 1 << 30));
        eventually("one has left", async || count().await == 1).await;
        a.table.flush().await.unwrap();
        drop(segment);
        sleep(Duration::from_secs(2)).await;
        assert!(sim.files_ever_put(".parquet") < 30);
        assert_eq!(a.settled().await.len(), 4);
        assert_eq!(a.judged_rows().await.len(), 2000);
    });
}

#[test]
fn a_read_goes_on_while_each_node_loads_what_the_other_serves() {
    with_seeds(4, async |sim| {
        let [a, b] = Harness::cluster(&sim, spread(2, 1), ["a", "b"]).await;
        fill(&a).await;
        a.table.flush().await.unwrap();
        let mut segments = [&a, &b].map(|it| it.node.process.break_at(Call::Get, Fate::Answered));
        let edit = |table: &Schema| TableDefinition { replicas: 2, ..table.definition().clone() };
        a.client.alter("t", edit).await.unwrap();
        for segment in &mut segments {
            segment.arrived().await;
        }
        // The check also asks the replicas that are still loading, and so marks their nodes as
        // failing.
        assert_eq!(a.table.check().await.unwrap().len(), 4);
        assert_eq!(a.judged_rows().await.len(), 40);
    });
}

#[test]
fn a_large_payload_travels_compressed() {
    with_seeds(1, async |sim| {
        let [a, b] = Harness::cluster(&sim, spread(2, 2), ["a", "b"]).await;
        a.write(&(0..2000).map(bump).collect::<Vec<_>>()).await.unwrap();
        let log = sim.catalog.read_log(a.table.id(), Position(0)).await.unwrap();
        let (stored, whole) = (log[0].entry.inline.len() as u64, log[0].entry.payload_bytes());
        assert!((1..whole / 2).contains(&stored), "{stored} of {whole}");
        assert_eq!(b.judged_rows().await.len(), 2000);
    });
}

#[test]
fn a_read_knows_the_address_of_a_node_that_has_only_just_joined() {
    with_seeds(4, async |sim| {
        let [a] = Harness::cluster(&sim, spread(2, 1), ["a"]).await;
        let mut heartbeat = a.node.process.break_at(Call::Heartbeat, Fate::Answered);
        heartbeat.arrived().await;
        let b = Node::join(&sim, "b", Arc::default(), quick());
        let engine = b.connect().await.engine;
        eventually("it has a shard to itself", async || {
            engine.rebalance(false).await.unwrap().is_empty()
        })
        .await;
        a.client.engine.refresh().await.unwrap();
        let (pinned, ()) = tokio::join!(a.table.read(None), async move {
            sleep(Duration::from_millis(200)).await;
            drop(heartbeat);
        });
        let pieces = &pinned.unwrap().nodes;
        assert_eq!(Vec::from_iter(pieces.iter().map(|piece| &piece.address)), ["a", "b"]);
    });
}
