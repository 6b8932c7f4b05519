//! Which shards a table has, and how far a change of their number has come.
//!
//! No shard id is used twice in a table. A change takes three steps, and each is one transaction:
//!
//! 1. The serving shards' checkpoints are copied under new ids. These **frozen** shards serve nothing. They
//!    keep their files and the log from being deleted, for as long as the next step takes.
//! 2. The frozen checkpoints are replaced by those of the new shards, which share their segments.
//! 3. Once the new shards have caught up with the log, they take the place of the old ones.

use keelstore_core::{HashRange, ShardId};

/// Shards with consecutive ids, which divide the key hashes evenly among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardSet {
    pub first: u32,
    pub count: u32,
}

impl ShardSet {
    pub fn ids(self) -> impl Iterator<Item = ShardId> + Clone {
        (self.first..self.first + self.count).map(ShardId)
    }

    /// A shard's number within the set. Users see this, and not the id.
    pub fn index(self, shard: ShardId) -> Option<u32> {
        shard.0.checked_sub(self.first).filter(|index| *index < self.count)
    }

    pub fn hashes(self, shard: ShardId) -> Option<HashRange> {
        Some(HashRange::nth(self.index(shard)?, self.count))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding {
    /// The shards that reads use.
    pub serving: ShardSet,
    /// The number of shards that the table should have.
    pub wanted: u32,
    pub stage: ShardingStage,
    /// The lowest id that no shard has had.
    pub next_id: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardingStage {
    Steady,
    Frozen(ShardSet),
    Loading(ShardSet),
}

impl Sharding {
    /// The sharding of a table that was created with `count` shards.
    pub fn new(count: u32) -> Self {
        let (serving, stage) = (ShardSet { first: 0, count }, ShardingStage::Steady);
        Self { serving, wanted: count, stage, next_id: count }
    }

    pub fn is_settled(self) -> bool {
        self.stage == ShardingStage::Steady && self.wanted == self.serving.count
    }

    /// The sets of shards that have replicas.
    pub fn placed(self) -> impl Iterator<Item = ShardSet> + Clone {
        let loading = if let ShardingStage::Loading(set) = self.stage { Some(set) } else { None };
        [self.serving].into_iter().chain(loading)
    }

    /// The sets of shards that have checkpoints.
    pub fn sets(self) -> impl Iterator<Item = ShardSet> + Clone {
        let frozen = if let ShardingStage::Frozen(set) = self.stage { Some(set) } else { None };
        self.placed().chain(frozen)
    }

    pub fn hashes(self, shard: ShardId) -> Option<HashRange> {
        self.sets().find_map(|set| set.hashes(shard))
    }

    /// A shard's number within its set.
    pub fn index(self, shard: ShardId) -> Option<u32> {
        self.sets().find_map(|set| set.index(shard))
    }
}
