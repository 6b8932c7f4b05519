//! The placement that the catalog stores: which nodes keep each shard, and which run each source.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{ShardId, SourceId, TableId};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub revision: u64,
    /// The nodes that should keep no replica and run no source.
    pub draining: BTreeSet<String>,
    /// For each table, the replica assignments of each shard.
    pub tables: BTreeMap<TableId, Vec<Vec<ReplicaAssignment>>>,
    /// The node that runs each source and each replication.
    pub sources: BTreeMap<SourceId, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaAssignment {
    pub node: String,
    /// Whether the replica is to be dropped. It keeps serving until all the shard's other replicas
    /// serve.
    pub is_leaving: bool,
}

impl Placement {
    pub fn assignments(&self, table: TableId, shard: ShardId) -> &[ReplicaAssignment] {
        let assignments = self.tables.get(&table).and_then(|shards| shards.get(shard.0 as usize));
        assignments.map_or(&[], Vec::as_slice)
    }

    pub fn shards_on(&self, node: &str, table: TableId) -> BTreeSet<ShardId> {
        let shards = (0..).map(ShardId).zip(self.tables.get(&table).into_iter().flatten());
        let held = shards.filter(|(_, assignments)| {
            assignments.iter().any(|assignment| assignment.node == node)
        });
        held.map(|(shard, _)| shard).collect()
    }
}
