//! The newest checkpoints of a table that this node has heard of.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::Checkpoint;
use keelstore_core::{Position, ShardId};
use parking_lot::Mutex;

/// The newest checkpoint of each shard that this node has heard of.
#[derive(Default)]
pub struct LatestCheckpoints {
    checkpoints: Mutex<BTreeMap<ShardId, Arc<Checkpoint>>>,
    flushed: Mutex<Position>,
}

impl LatestCheckpoints {
    pub fn observe(&self, checkpoints: Vec<Checkpoint>, assigned: &BTreeSet<ShardId>) {
        let mut known = self.checkpoints.lock();
        for checkpoint in checkpoints {
            if known.get(&checkpoint.shard).is_none_or(|last| last.sequence < checkpoint.sequence) {
                known.insert(checkpoint.shard, Arc::new(checkpoint));
            }
        }
        known.retain(|shard, _| assigned.contains(shard));
    }

    pub fn after(&self, own: &Checkpoint) -> Option<Arc<Checkpoint>> {
        self.checkpoints.lock().get(&own.shard).filter(|it| it.sequence > own.sequence).cloned()
    }

    /// Returns the log position that every shard's checkpoint has reached.
    pub fn flushed(&self) -> Position {
        *self.flushed.lock()
    }

    pub fn observe_flushed(&self, position: Position) {
        let mut flushed = self.flushed.lock();
        *flushed = position.max(*flushed);
    }
}
