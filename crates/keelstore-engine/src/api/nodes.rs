//! Reports the status of nodes and replicas, and lets an operator drain and rebalance nodes.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{FormatVersion, Placement, ReplicaAssignment, ShardSet};
use keelstore_core::{Error, Position, Result, ShardId, TableId};

use super::member::PlacementOrder;
use super::{Engine, EngineState};
use crate::cluster::ReplicaMove;
use crate::runtime::{ClusterView, Health, ObservedNode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Live,
    Draining,
    /// The node has no replicas left, and can be stopped.
    Drained,
    Dead,
}

#[derive(Clone, Debug)]
pub struct NodeStatus {
    pub name: String,
    pub state: NodeState,
    pub version: String,
    /// The newest format version that the node's program knows.
    pub newest_format: FormatVersion,
    pub address: String,
    pub replicas: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaState {
    Loading,
    Serving,
    /// The replica's node is dead.
    Dead,
}

#[derive(Clone, Debug)]
pub struct ReplicaStatus {
    pub table: TableId,
    pub shard: ShardId,
    pub node: String,
    pub state: ReplicaState,
    pub position: Option<Position>,
    pub is_leaving: bool,
    /// Whether the shard is one of those that will take the place of the table's present ones.
    pub is_next: bool,
    pub error: Option<String>,
}

impl EngineState {
    /// Returns an up-to-date view of the cluster. One machine is shown as a cluster of one node
    /// that has every shard.
    async fn view(&self) -> Result<Arc<ClusterView>> {
        if let Some(cluster) = &self.node.cluster {
            self.reconcile().await?;
            return self.heartbeat().await.map(|()| cluster.view());
        }
        let (mut record, mut placement) = (self.record(0), Placement::default());
        let assignment = ReplicaAssignment { node: record.name.clone(), is_leaving: false };
        for table in self.tables() {
            for shard in table.sharding().placed().flat_map(ShardSet::ids) {
                placement.assign(table.id, shard, vec![assignment.clone()]);
            }
            if table.health.get() != Health::Serving {
                record.tables.entry(table.id).or_default().serving.clear();
            }
        }
        let seen =
            ObservedNode { record: Arc::new(record), silence: Duration::ZERO, is_live: true };
        let nodes = [(assignment.node, seen)].into();
        Ok(Arc::new(ClusterView {
            placement: Arc::new(placement),
            nodes,
            ..ClusterView::default()
        }))
    }

    /// Fails if there are fewer live nodes than `replicas`.
    pub(super) async fn check_replicas(&self, replicas: u32) -> Result<()> {
        if replicas <= 1 {
            return Ok(());
        }
        let view = self.view().await?;
        let nodes =
            view.live_nodes().filter(|node| !view.placement.draining.contains(&node.name)).count();
        match self.node.cluster {
            _ if replicas as usize <= nodes => Ok(()),
            None => Err(Error::invalid(format!(
                "replicas cannot be {replicas}; one machine holds one replica"
            ))),
            Some(_) => Err(Error::invalid(format!(
                "{replicas} replicas need as many live nodes, and the cluster has {nodes}"
            ))),
        }
    }
}

impl Engine {
    pub async fn nodes(&self) -> Result<Vec<NodeStatus>> {
        let view = self.inner.view().await?;
        let status = |(name, seen): (&String, &ObservedNode)| {
            let assignments = view.placement.tables.values().flatten().flatten();
            let replicas = assignments.filter(|assignment| assignment.node == *name).count() as u64;
            let state = match (seen.is_live, view.placement.draining.contains(name)) {
                (false, _) => NodeState::Dead,
                (true, false) => NodeState::Live,
                (true, true) if replicas > 0 => NodeState::Draining,
                (true, true) => NodeState::Drained,
            };
            let (version, address) = (seen.record.version.clone(), seen.record.address.clone());
            let newest_format = seen.record.newest_format;
            NodeStatus { name: name.clone(), state, version, newest_format, address, replicas }
        };
        Ok(view.nodes.iter().map(status).collect())
    }

    pub async fn replicas(&self) -> Result<Vec<ReplicaStatus>> {
        let (view, mut replicas) = (self.inner.view().await?, Vec::new());
        for handle in self.inner.tables() {
            let (table, sharding) = (handle.id, handle.sharding());
            for (number, shard) in sharding.placed().flat_map(|set| (0..).zip(set.ids())) {
                for ReplicaAssignment { node, is_leaving } in
                    view.placement.assignments(table, shard).iter().cloned()
                {
                    let record = view.live(&node);
                    let progress = record.and_then(|record| record.tables.get(&table));
                    let (state, position, error) = match progress {
                        _ if record.is_none() => (ReplicaState::Dead, None, None),
                        Some(at) if at.serving.contains(&shard) => {
                            (ReplicaState::Serving, Some(at.position), None)
                        }
                        Some(at) => (ReplicaState::Loading, at.loading, at.error.clone()),
                        None => (ReplicaState::Loading, None, None),
                    };
                    replicas.push(ReplicaStatus {
                        table,
                        shard: ShardId(number),
                        node,
                        state,
                        position,
                        is_leaving,
                        is_next: sharding.serving.index(shard).is_none(),
                        error,
                    });
                }
            }
        }
        Ok(replicas)
    }

    pub async fn drain_node(&self, name: &str, drains: bool) -> Result<()> {
        if self.inner.node.cluster.is_none() {
            return Err(Error::invalid("this server is not a node of a cluster"));
        }
        self.inner.reconcile().await?;
        self.inner
            .place(PlacementOrder { drain: Some((name, drains)), ..PlacementOrder::default() })
            .await
            .map(drop)
    }

    /// Replaces dead nodes' replicas now. Returns every move that is then in progress.
    pub async fn rebalance(&self, is_dry_run: bool) -> Result<Vec<ReplicaMove>> {
        if self.inner.node.cluster.is_none() {
            return Ok(Vec::new());
        }
        self.inner.reconcile().await?;
        self.inner
            .place(PlacementOrder { gives_up_on_the_dead: true, is_dry_run, drain: None })
            .await
    }
}
