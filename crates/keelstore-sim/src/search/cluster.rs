//! Node failures and operator actions in a cluster, and the state that the cluster must end in.

use keelstore_core::{Schema, TableDefinition};
use keelstore_engine::{NodeState, ReplicaState};

use super::{Operation, Search, tear};
use crate::faults::Fault;
use crate::run::{note, reach, reach_if};
use crate::workload::pick;
use crate::{Client, Node, Rare, eventually};

const NODES_MAX: usize = 5;

fn name_of(node: &Node) -> String {
    node.process.name.clone().expect("it is a node of a cluster")
}

impl Search {
    /// Handles the dead nodes: each comes back with its disk, comes back without it, or is lost.
    pub(super) fn replace_the_dead(&mut self) {
        let dead: Vec<_> = self.nodes.extract_if(.., |node| node.process.is_dead()).collect();
        for node in dead {
            let (name, cache) = (name_of(&node), node.process.cache.clone());
            match self.random.u8(..4) {
                _ if self.nodes.iter().any(|twin| name_of(twin) == name) => continue,
                0 if !self.nodes.is_empty() => {
                    reach(Rare::NodeLostForGood);
                    continue;
                }
                1 => {
                    reach(Rare::NodeWiped);
                    cache.lock().clear();
                }
                _ => tear(&cache, &mut self.random),
            }
            self.nodes.push(Node::join(&self.sim, &name, cache, self.plan.settings.clone()));
        }
    }

    pub(super) fn change_nodes(&mut self) {
        let node = &self.nodes[self.random.usize(..self.nodes.len())];
        match self.random.u8(..80) {
            _ if self.nodes.len() >= NODES_MAX => {}
            0 | 1 => _ = self.add_node(),
            // A supervisor presumes that a node is dead, and starts it again on another machine.
            2 if self.plan.faults.on.contains(&Fault::Freeze) => {
                reach(Rare::TwoProcessesShareAName);
                let (cache, settings) = (Default::default(), self.plan.settings.clone());
                self.nodes.push(Node::join(&self.sim, &name_of(node), cache, settings));
            }
            _ => {}
        }
    }

    pub(super) fn cluster_operation(&mut self, client: Client, table: usize) -> Operation {
        let node = name_of(&self.nodes[self.random.usize(..self.nodes.len())]);
        let (table, replicas) = (self.plan.tables[table].name.clone(), self.random.u32(1..4));
        let (choice, drains) = (self.random.u8(..8), pick(&mut self.random, &[true, true, false]));
        Box::pin(async move {
            let edit = |table: &Schema| TableDefinition { replicas, ..table.definition().clone() };
            match choice {
                0..4 => client.told("ALTER NODE", client.engine.drain_node(&node, drains).await),
                4 => client.told("REBALANCE", client.engine.rebalance(false).await).map(drop),
                _ => client.alter(&table, edit).await,
            }
        })
    }

    /// Stops the older of any two processes with the same name, and adds nodes until there are
    /// enough to create any table.
    pub(super) async fn repair_cluster(&mut self) {
        let Some(first_nodes) = self.plan.nodes else { return };
        self.nodes.retain(|node| node.process.has_its_address());
        while self.nodes.len() < first_nodes as usize {
            self.add_node();
        }
        for node in &self.nodes {
            node.connect().await;
        }
        let engine = self.nodes[0].connect().await.engine;
        for node in &self.nodes[..first_nodes as usize] {
            let name = name_of(node);
            eventually("a node resumes", async || engine.drain_node(&name, false).await.is_ok())
                .await;
        }
    }

    /// Waits until every shard has its replicas, evenly spread, and none is on a dead or draining
    /// node.
    pub(super) async fn expect_placed(&self, clients: &[Client]) {
        let engine = &clients[0].engine;
        let is_placed = async || {
            let (nodes, mut replicas) = (engine.nodes().await.ok()?, engine.replicas().await.ok()?);
            note(|| format!("{nodes:?} have {replicas:?}"));
            let live: Vec<_> = nodes.iter().filter(|node| node.state == NodeState::Live).collect();
            let loads = || live.iter().map(|node| node.replicas);
            let names = engine.names();
            // A draining node keeps its replicas of a table if too few other nodes are live to take
            // them.
            for table in names.tables.values().filter(|it| it.schema().replicas > live.len() as u32)
            {
                replicas.retain(|r| r.table != table.id() || !r.is_leaving);
            }
            let wanted = names
                .tables
                .values()
                .map(|table| table.shards() * table.schema().replicas.min(live.len() as u32));
            let is_placed =
                replicas.iter().all(|r| r.state == ReplicaState::Serving && !r.is_leaving)
                    && loads().sum::<u64>() == replicas.len() as u64
                    && wanted.sum::<u32>() == replicas.len() as u32
                    && loads().max()? - loads().min()? <= 1;
            is_placed.then(|| nodes.iter().any(|node| node.state == NodeState::Drained))
        };
        eventually("every shard is in its place", async || {
            is_placed().await.inspect(|&drained| reach_if(drained, Rare::NodeDrained)).is_some()
        })
        .await;
        let keeps_none = |client: &Client| client.engine.pins_kept() == 0;
        eventually("no snapshot is kept", async || clients.iter().all(keeps_none)).await;
    }
}
