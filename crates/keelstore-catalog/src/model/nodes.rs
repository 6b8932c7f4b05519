//! The record that a node publishes in each heartbeat.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Error, Micros, Position, ShardId, SourceId, TableId};

use crate::version::FormatVersion;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeRecord {
    pub name: String,
    pub address: String,
    /// The version of the node's program.
    pub version: String,
    /// The newest format that the node's program can read.
    pub newest_format: FormatVersion,
    pub process: u64,
    pub heartbeat: u64,
    pub at: Micros,
    pub tables: BTreeMap<TableId, ReplicaProgress>,
    /// The errors that the node's sources and replications are retrying.
    pub outages: BTreeMap<SourceId, String>,
    /// When each of the node's replications last found that its source had nothing new.
    pub current_at: BTreeMap<SourceId, Micros>,
    /// The pins of the node's running queries, which other nodes must keep.
    pub pins: BTreeSet<u64>,
    /// Whether the node is loading or checking a checkpoint. That checkpoint's files must stay,
    /// even if it is replaced.
    pub reads_files: bool,
    /// Whether the node's memory is full of rows. Admission control on other nodes uses this, along
    /// with how much disk space the node has left.
    pub is_busy: bool,
    /// Nodes of the first release refuse a write that may add more keys than this.
    pub spare_keys: u64,
    pub spare_disk_bytes: u64,
}

/// A node's progress with its replicas of one table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplicaProgress {
    pub serving: BTreeSet<ShardId>,
    /// The position that the serving replicas have applied.
    pub position: Position,
    /// The position of the replicas that are being loaded, if there are any.
    pub loading: Option<Position>,
    /// Why the node's other replicas are not serving.
    pub error: Option<String>,
    /// The highest value to which the table's epoch can be raised without refusing a writer on this
    /// node.
    pub epoch_max: u64,
    pub row_sizes: RowSizeStats,
    pub is_nearly_full: bool,
}

impl NodeRecord {
    pub fn is_same_heartbeat(&self, other: &Self) -> bool {
        (self.process, self.heartbeat) == (other.process, other.heartbeat)
    }
}

impl ReplicaProgress {
    /// The error for a read of a shard that is not serving.
    pub fn lacks(&self, shard: ShardId) -> Error {
        Error::unavailable(match &self.error {
            Some(cause) => format!("shard {shard} is out of service: {cause}"),
            None => format!("shard {shard} is not loaded yet"),
        })
    }

    pub fn needs_log_after(&self) -> Option<Position> {
        let serving = (!self.serving.is_empty()).then_some(self.position);
        serving.into_iter().chain(self.loading).min()
    }
}

/// How large a table's stored rows are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowSizeStats {
    pub bytes: u64,
    pub rows: u64,
    /// The minimum size of a new row.
    pub fixed_row_bytes: u64,
}

impl RowSizeStats {
    /// Estimates the bytes that this many events copy from stored rows. An update makes a whole new
    /// row, however few columns it sets, but events can copy only rows that exist.
    pub fn bytes_copied_by(self, events: u64) -> u64 {
        self.bytes / self.rows.max(1) * events.min(self.rows)
    }
}
