//! What a node knows of its cluster. It learns all of it from the catalog.
//!
//! - The placement says which nodes keep each shard, and which run each source.
//! - Each node writes a heartbeat twice a tick. A node whose heartbeat stops is considered dead.
//!
//! Correctness depends on neither. A wrong guess only causes duplicate work: two nodes may write
//! one shard's checkpoints or read one source, and one of them then loses a compare-and-swap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{NodeRecord, Placement, ReplicaProgress};
use keelstore_core::{Error, Micros, ShardId, TableId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::settings::Settings;
use super::world::Member;

pub(crate) struct Membership {
    pub member: Member,
    /// A random id that distinguishes this process from others with the same node name.
    pub process: u64,
    view: Mutex<Arc<ClusterView>>,
    changed: Notify,
    /// Notified when this node has something to tell the others before its next heartbeat is due.
    pub news: Notify,
    /// When each node last failed a read.
    pub failures: Mutex<BTreeMap<String, Instant>>,
}

#[derive(Clone, Default)]
pub(crate) struct ClusterView {
    /// The revision of the definitions that the placement was read with.
    pub revision: u64,
    pub placement: Arc<Placement>,
    pub nodes: BTreeMap<String, ObservedNode>,
    /// When the records were read.
    pub observed_at: Option<Instant>,
}

#[derive(Clone)]
pub(crate) struct ObservedNode {
    pub record: Arc<NodeRecord>,
    /// How long the node's heartbeat has not changed, counting only time when the catalog answered.
    pub silence: Duration,
    pub is_live: bool,
}

impl ClusterView {
    pub fn live(&self, node: &str) -> Option<&NodeRecord> {
        self.nodes.get(node).filter(|seen| seen.is_live).map(|seen| &*seen.record)
    }

    pub fn live_nodes(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.values().filter(|seen| seen.is_live).map(|seen| &*seen.record)
    }

    /// Each live node's progress on a table.
    pub fn progress(
        &self,
        table: TableId,
    ) -> impl Iterator<Item = (&NodeRecord, &ReplicaProgress)> {
        self.live_nodes().filter_map(move |node| Some((node, node.tables.get(&table)?)))
    }

    pub fn serves(&self, node: &str, table: TableId, shard: ShardId) -> bool {
        let progress = self.live(node).and_then(|node| node.tables.get(&table));
        progress.is_some_and(|progress| progress.serving.contains(&shard))
    }

    /// Returns the node whose replica writes a shard's checkpoints.
    pub fn preferred(&self, table: TableId, shard: ShardId) -> Option<&str> {
        let assignments = self.placement.assignments(table, shard);
        // Start from a different replica for each shard, so that the work is spread over the nodes.
        let in_turn = assignments.iter().cycle().skip(shard.0 as usize).take(assignments.len());
        let live = in_turn.filter(|assignment| self.live(&assignment.node).is_some());
        let best = live.min_by_key(|h| (!self.serves(&h.node, table, shard), h.is_leaving));
        best.map(|assignment| assignment.node.as_str())
    }
}

impl Membership {
    pub fn new(member: Member, process: u64) -> Self {
        let (view, changed, news, failures) = Default::default();
        Self { member, process, view, changed, news, failures }
    }

    pub fn view(&self) -> Arc<ClusterView> {
        self.view.lock().clone()
    }

    pub fn set_placement(&self, revision: u64, placement: Arc<Placement>) {
        let mut view = self.view.lock();
        let view = Arc::make_mut(&mut view);
        (view.revision, view.placement) = (revision, placement);
    }

    /// Updates the view from every node's latest record.
    pub fn observe(&self, records: Vec<NodeRecord>, now: Micros, settings: &Settings) {
        let mut view = self.view.lock();
        let view = Arc::make_mut(&mut view);
        // Count at most one tick of silence: while the catalog was unreachable, no node could write
        // a heartbeat.
        let watched = view.observed_at.replace(Instant::now()).map(|last| last.elapsed());
        let watched = watched.unwrap_or_default().min(settings.tick);
        let observe = |record: NodeRecord| {
            let silence = match view.nodes.get(&record.name) {
                Some(last) if last.record.is_same_heartbeat(&record) => last.silence + watched,
                Some(_) => Duration::ZERO,
                // Comparing two nodes' clocks is only a hint. Cap the silence, so that clock skew
                // cannot cost a node its shards.
                None => {
                    let micros = now.0.saturating_sub(record.at.0).max(0) as u64;
                    Duration::from_micros(micros).min(settings.failure_timeout())
                }
            };
            let is_live = silence < settings.failure_timeout();
            match (view.nodes.get(&record.name).map(|last| last.is_live), is_live) {
                (Some(true), false) => {
                    tracing::warn!(node = record.name, "a node is taken for dead")
                }
                (None | Some(false), true) => tracing::info!(node = record.name, "a node is live"),
                _ => {}
            }
            (record.name.clone(), ObservedNode { record: Arc::new(record), silence, is_live })
        };
        view.nodes = records.into_iter().map(observe).collect();
        self.changed.notify_waiters();
    }

    /// Whether this node does the work that only one node needs to do: plan the placement, trim
    /// logs and sweep the store.
    pub fn is_leader(&self) -> bool {
        self.view().live_nodes().next().is_some_and(|first| first.name == self.member.name)
    }

    /// Returns once the catalog has not answered for `span`. While the catalog is unreachable, no
    /// node is declared dead, and the unknown outcome of a transaction cannot be resolved.
    pub async fn cut_off_for(&self, span: Duration) {
        let started = Instant::now();
        let due = || self.view().observed_at.map_or(started, |seen| seen.max(started)) + span;
        while Instant::now() < due() {
            sleep_until(due()).await;
        }
    }

    /// Returns once one of these nodes is considered dead, or has restarted.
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
