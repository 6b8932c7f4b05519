//! A snapshot delta: the data that brings a replica table from one position of its source's log to
//! a later one. A replication receives deltas over the network, and a backup keeps them as files.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelstore_core::{CutOffs, Micros, Position, Schema, TableId};

use super::log::CommitMark;
use super::source_definition::SourceDefinition;
use super::sources::SourceCursor;

/// Identifies a table across all deployments, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableIdentity {
    pub catalog: u64,
    pub table: TableId,
}

#[derive(Clone, Debug)]
pub struct SnapshotDelta {
    /// The position that the delta starts after. It is 0 if the delta contains the whole table,
    /// which replaces all rows of the replica table.
    pub after: Position,
    pub position: Position,
    /// A commit at or after `position`. The next delta is refused if the source has lost it.
    pub mark: Option<CommitMark>,
    /// Why the delta contains the whole table, unless that was requested or is due to a TRUNCATE.
    pub cause: Option<String>,
    pub schema: Arc<Schema>,
    /// A retention cut-off that has removed rows since `after`, and is no longer in force.
    pub lifted: Option<Micros>,
    pub cut_offs: CutOffs,
    /// How many rows the whole table has, tombstones included.
    pub keys: u64,
    pub sources: Vec<ExportedSource>,
    /// The entries of the sources' lists of files that the replica table does not have yet.
    pub files: Vec<ExportedFiles>,
    pub splits: Vec<DeltaSplit>,
    /// When the delta was requested, by the requester's clock. The delta includes every write that
    /// was acknowledged before then.
    pub asked_at: Micros,
    /// Whether this is the last delta of a backup.
    pub is_last: bool,
    /// Set by a replica table without a key that stores the rows' ids. Format 1 cannot.
    pub keeps_row_ids: bool,
}

#[derive(Clone, Debug)]
pub struct DeltaSplit {
    pub rows: u64,
    /// The approximate size of the rows in memory.
    pub bytes: u64,
    pub place: SplitLocation,
}

#[derive(Clone, Debug)]
pub enum SplitLocation {
    Lease { node: String, pin: u64, index: u32 },
    File { name: String, size: u64, checksum: u64 },
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExportedSource {
    pub name: String,
    pub definition: SourceDefinition,
    pub cursor: SourceCursor,
    /// The name, valid in any deployment, of the list of files that the source has read to their
    /// ends. A list only grows, and the cursor has its length.
    pub list: String,
}

/// A part of a source's list of files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportedFiles {
    pub list: String,
    /// The length of the list once these paths are added.
    pub length: u64,
    pub paths: BTreeSet<String>,
}

impl SnapshotDelta {
    pub fn is_whole(&self) -> bool {
        self.after == Position(0)
    }

    pub fn rows(&self) -> u64 {
        self.splits.iter().map(|split| split.rows).fold(0, u64::saturating_add)
    }

    pub fn bytes(&self) -> u64 {
        self.splits.iter().map(|split| split.bytes).fold(0, u64::saturating_add)
    }

    /// Returns one location for each export lease: that of each node's first split.
    pub fn leases(&self) -> Vec<SplitLocation> {
        let places = self.splits.iter().map(|split| &split.place);
        places
            .filter(|place| matches!(place, SplitLocation::Lease { index: 0, .. }))
            .cloned()
            .collect()
    }
}
