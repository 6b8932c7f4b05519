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
    /// The id of the first shard in `tables`, for each table where that is not 0.
    pub first_shards: BTreeMap<TableId, u32>,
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
    fn first_shard(&self, table: TableId) -> u32 {
        self.first_shards.get(&table).copied().unwrap_or(0)
    }

    pub fn assignments(&self, table: TableId, shard: ShardId) -> &[ReplicaAssignment] {
        let of_shard =
            || self.tables.get(&table)?.get(shard.0.checked_sub(self.first_shard(table))? as usize);
        of_shard().map_or(&[], Vec::as_slice)
    }

    pub fn shards(
        &self,
        table: TableId,
    ) -> impl Iterator<Item = (ShardId, &Vec<ReplicaAssignment>)> {
        (self.first_shard(table)..).map(ShardId).zip(self.tables.get(&table).into_iter().flatten())
    }

    /// Sets the assignments of a table's shards, which must come in the order of their ids.
    pub fn assign(&mut self, table: TableId, shard: ShardId, assignments: Vec<ReplicaAssignment>) {
        if shard.0 > 0 && !self.tables.contains_key(&table) {
            self.first_shards.insert(table, shard.0);
        }
        let index = (shard.0 - self.first_shard(table)) as usize;
        let shards = self.tables.entry(table).or_default();
        shards.resize(index, Vec::new());
        shards.push(assignments);
    }

    pub fn shards_on(&self, node: &str, table: TableId) -> BTreeSet<ShardId> {
        let held = self.shards(table).filter(|(_, all)| all.iter().any(|it| it.node == node));
        held.map(|(shard, _)| shard).collect()
    }
}
