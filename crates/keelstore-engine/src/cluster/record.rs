//! What a node tells the others of itself.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Error, Micros, Position, ShardId, SourceId, TableId};
use serde::{Deserialize, Serialize};

use crate::body::Extent;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub name: String,
    pub address: String,
    /// Of the program.
    pub version: String,
    pub process: u64,
    pub beat: u64,
    pub at: Micros,
    pub tables: BTreeMap<TableId, Progress>,
    /// What the sources and the replications that run on it are waiting out.
    pub outages: BTreeMap<SourceId, String>,
    /// When each of those replications last found that its source had nothing new.
    pub current_at: BTreeMap<SourceId, Micros>,
    /// The pins of its running queries, which other nodes must keep.
    pub pins: BTreeSet<u64>,
    /// It is loading or checking a checkpoint, whose files must stay even if it is replaced.
    pub reads_files: bool,
    /// What writers elsewhere must respect: its memory is full of rows, it can index so many more
    /// keys, and its disk has so much to spare.
    pub is_busy: bool,
    pub spare_keys: u64,
    pub spare_disk_bytes: u64,
}

/// How far a node is with its replicas of one table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub serving: BTreeSet<ShardId>,
    /// Of those that serve.
    pub position: Position,
    /// Of those that are being loaded.
    pub loading: Option<Position>,
    /// Why the others do not serve.
    pub error: Option<String>,
    /// The highest to which the table's epoch can be raised without refusing a writer there.
    pub(crate) epoch_max: u64,
    pub(crate) extent: Extent,
    pub(crate) is_nearly_full: bool,
}

impl NodeRecord {
    pub(super) fn is_same_beat(&self, other: &Self) -> bool {
        (self.process, self.beat) == (other.process, other.beat)
    }
}

impl Progress {
    /// What a read of a shard that is not serving is told.
    pub(crate) fn lacks(&self, shard: ShardId) -> Error {
        Error::unavailable(match &self.error {
            Some(cause) => format!("shard {shard} is out of service: {cause}"),
            None => format!("shard {shard} is not loaded yet"),
        })
    }

    pub(crate) fn needs_log_after(&self) -> Option<Position> {
        let serving = (!self.serving.is_empty()).then_some(self.position);
        serving.into_iter().chain(self.loading).min()
    }
}
