//! What a node knows of its cluster. It learns all of it from the catalog.
//!
//! - The `placement` says which nodes hold each shard and run each source.
//! - Each node rewrites its `record` twice a tick. One whose record stands still is taken for dead.
//!
//! Both only save work. Two nodes that write one shard's checkpoints, or read one source, waste
//! theirs; a replica that nobody should use any more still gives right answers.

mod placement;
mod plan;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Error, Micros, ShardId, TableId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

pub use placement::{Holder, Move, Placement};
pub(crate) use plan::{Demand, Liveness, moves, plan};
pub use record::{NodeRecord, Progress};

use crate::Settings;
use crate::node::Node;
use crate::world::Member;

/// What one machine calls its one node.
pub(crate) const LOCAL: &str = "local";

pub(crate) struct Cluster {
    pub member: Member,
    /// Tells this process from others of its name.
    pub process: u64,
    view: Mutex<Arc<View>>,
    changed: Notify,
    /// This node has something to tell the others before its next beat is due.
    pub news: Notify,
    /// When each node last failed a read.
    pub failures: Mutex<BTreeMap<String, Instant>>,
}

#[derive(Clone, Default)]
pub(crate) struct View {
    /// Of the definitions that the placement came with.
    pub revision: u64,
    pub placement: Arc<Placement>,
    pub nodes: BTreeMap<String, Seen>,
    /// When the records were read.
    pub seen_at: Option<Instant>,
}

#[derive(Clone)]
pub(crate) struct Seen {
    pub record: Arc<NodeRecord>,
    /// For how long the record has stood still, while the catalog answered.
    pub silence: Duration,
    pub is_live: bool,
}

impl View {
    pub fn live(&self, node: &str) -> Option<&NodeRecord> {
        self.nodes.get(node).filter(|seen| seen.is_live).map(|seen| &*seen.record)
    }

    pub fn live_nodes(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.values().filter(|seen| seen.is_live).map(|seen| &*seen.record)
    }

    /// How far each live node is with a table.
    pub fn progress(&self, table: TableId) -> impl Iterator<Item = (&NodeRecord, &Progress)> {
        self.live_nodes().filter_map(move |node| Some((node, node.tables.get(&table)?)))
    }

    pub fn serves(&self, node: &str, table: TableId, shard: ShardId) -> bool {
        let progress = self.live(node).and_then(|node| node.tables.get(&table));
        progress.is_some_and(|progress| progress.serving.contains(&shard))
    }

    /// The replica that writes a shard's checkpoints.
    pub fn preferred(&self, table: TableId, shard: ShardId) -> Option<&str> {
        let holders = self.placement.holders(table, shard);
        // From another one for each shard, so that the work is shared.
        let in_turn = holders.iter().cycle().skip(shard.0 as usize).take(holders.len());
        let live = in_turn.filter(|holder| self.live(&holder.node).is_some());
        let best = live.min_by_key(|h| (!self.serves(&h.node, table, shard), h.is_leaving));
        best.map(|holder| holder.node.as_str())
    }
}

impl Node {
    /// `None` on one machine.
    pub fn view(&self) -> Option<Arc<View>> {
        self.cluster.as_ref().map(Cluster::view)
    }

    pub fn catalog_is_silent(&self) -> Error {
        Error::unavailable(format!("{} does not answer", self.world.catalog.name()))
    }
}

impl Cluster {
    pub fn new(member: Member, process: u64) -> Self {
        let (view, changed, news, failures) = Default::default();
        Self { member, process, view, changed, news, failures }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.lock().clone()
    }

    pub fn set_placement(&self, revision: u64, placement: Placement) {
        let mut view = self.view.lock();
        let view = Arc::make_mut(&mut view);
        (view.revision, view.placement) = (revision, Arc::new(placement));
    }

    /// Takes in every node's record.
    pub fn see(&self, records: Vec<NodeRecord>, now: Micros, settings: &Settings) {
        let mut view = self.view.lock();
        let view = Arc::make_mut(&mut view);
        // While the catalog was away, nobody could beat.
        let watched = view.seen_at.replace(Instant::now()).map(|last| last.elapsed());
        let watched = watched.unwrap_or_default().min(settings.tick);
        let see = |record: NodeRecord| {
            let silence = match view.nodes.get(&record.name) {
                Some(last) if last.record.is_same_beat(&record) => last.silence + watched,
                Some(_) => Duration::ZERO,
                // Two clocks are only a hint, so this much cannot cost a node its shards.
                None => {
                    let micros = now.0.saturating_sub(record.at.0).max(0) as u64;
                    Duration::from_micros(micros).min(settings.lease())
                }
            };
            let is_live = silence < settings.lease();
            match (view.nodes.get(&record.name).map(|last| last.is_live), is_live) {
                (Some(true), false) => {
                    tracing::warn!(node = record.name, "a node is taken for dead")
                }
                (None | Some(false), true) => tracing::info!(node = record.name, "a node is live"),
                _ => {}
            }
            (record.name.clone(), Seen { record: Arc::new(record), silence, is_live })
        };
        view.nodes = records.into_iter().map(see).collect();
        self.changed.notify_waiters();
    }

    /// Whether this node does what only one need do: plan, trim logs and sweep the store.
    pub fn is_steward(&self) -> bool {
        self.view().live_nodes().next().is_some_and(|first| first.name == self.member.name)
    }

    /// Returns once the catalog has not answered for this long. Until it does, no node is taken for
    /// dead, and a transaction whose outcome is unknown stays so.
    pub async fn cut_off_for(&self, span: Duration) {
        let started = Instant::now();
        let due = || self.view().seen_at.map_or(started, |seen| seen.max(started)) + span;
        while Instant::now() < due() {
            sleep_until(due()).await;
        }
    }

    /// Returns once one of these nodes is taken for dead, or has been started anew.
    pub async fn lost(&self, nodes: &BTreeSet<String>) -> Error {
        let process = |node: &str| self.view().live(node).map(|record| record.process);
        let others = nodes.iter().filter(|node| **node != self.member.name);
        let before: Vec<_> = others.map(|node| (node, process(node))).collect();
        loop {
            self.changed.notified().await;
            let is_lost = |(node, was): &&(&String, Option<u64>)| {
                process(node).is_none_or(|now| was.is_some_and(|was| was != now))
            };
            if let Some((node, _)) = before.iter().find(is_lost) {
                return Error::unavailable(format!("node {node:?} has stopped answering"));
            }
        }
    }
}
