//! Which nodes hold each shard, and run each source. This is what the catalog stores.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Error, Result, ShardId, SourceId, TableId};
use serde::{Deserialize, Serialize};

use super::{Demand, Liveness};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub revision: u64,
    /// The nodes that are to hold and run nothing.
    pub draining: BTreeSet<String>,
    /// For each shard.
    pub tables: BTreeMap<TableId, Vec<Vec<Holder>>>,
    /// Replications too.
    pub sources: BTreeMap<SourceId, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub node: String,
    /// It serves as before, and is dropped once all the others do.
    pub is_leaving: bool,
}

/// A replica on its way. One that is only added has no `from`, and one that is only dropped no
/// `to`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub table: TableId,
    pub shard: ShardId,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Placement {
    pub fn holders(&self, table: TableId, shard: ShardId) -> &[Holder] {
        let holders = self.tables.get(&table).and_then(|shards| shards.get(shard.0 as usize));
        holders.map_or(&[], Vec::as_slice)
    }

    /// A node may drain only if enough others are left for every replica.
    pub(crate) fn set_draining(&mut self, node: &str, drains: bool, demand: &Demand) -> Result<()> {
        if !demand.nodes.contains_key(node) {
            return Err(Error::not_found("node", node));
        } else if !drains {
            self.draining.remove(node);
            return Ok(());
        }
        self.draining.insert(node.to_owned());
        let is_left = |(name, liveness): &(&String, &Liveness)| {
            **liveness == Liveness::Live && !self.draining.contains(*name)
        };
        let left = demand.nodes.iter().filter(is_left).count();
        let needed = demand.tables.iter().map(|(.., replicas)| *replicas).max().unwrap_or(1);
        if left < needed {
            return Err(Error::invalid(format!(
                "draining node {node:?} would leave {left} of the {needed} nodes that are needed; \
                 add a node, or lower replicas"
            )));
        }
        Ok(())
    }

    pub fn shards_on(&self, node: &str, table: TableId) -> BTreeSet<ShardId> {
        let shards = (0..).map(ShardId).zip(self.tables.get(&table).into_iter().flatten());
        let held = shards.filter(|(_, holders)| holders.iter().any(|holder| holder.node == node));
        held.map(|(shard, _)| shard).collect()
    }
}
