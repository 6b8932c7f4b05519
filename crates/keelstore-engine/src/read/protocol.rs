//! What one node asks of another, and the responses.

mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelstore_catalog::{Entry, FileName, FormatVersion, SinkProgress};
use keelstore_core::{
    ChangedRows, ColumnBuilder, ColumnType, Error, KeyRange, Keys, Micros, Position, Result, RowId,
    Schema, ShardId, ShardState, SourceId, TableId, Value,
};
use keelstore_storage::checkpoint::CheckResult;

use crate::apply::{NotReady, Readiness};
use crate::runtime::StatementStatus;

/// A list of keys, stored by column: each key column has its type, and one value for each key.
pub type KeyColumns = Vec<(ColumnType, Vec<Value<'static>>)>;

pub fn to_keys(columns: KeyColumns) -> Keys {
    let arrays = columns.into_iter().map(|(ty, values)| ColumnBuilder::collect(&ty, values));
    Keys::new(&arrays.collect::<Vec<_>>())
}

#[derive(Clone, Debug)]
pub(crate) struct PeerRequest {
    /// The name of the intended recipient. Another node may have taken over its address.
    pub(crate) node: String,
    pub(crate) target: RequestTarget,
}

#[derive(Clone, Debug)]
pub(crate) enum RequestTarget {
    Table {
        table: TableId,
        /// The revision of the definitions that the sender knows.
        revision: u64,
        pin: u64,
        request: TableRequest,
    },
    Node(NodeRequest),
}

#[derive(Clone, Debug)]
pub(crate) enum NodeRequest {
    Statements,
    Cancel(u64),
    /// Return those of these segments that the node has open.
    OpenAmong(Vec<FileName>),
    /// Report on a sink, if the node runs this generation of it.
    Sink {
        id: SourceId,
        generation: u64,
        ticket: Option<u64>,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum TableRequest {
    /// Pause the applier, no earlier than at `head`, and return the position of the pause.
    Pause {
        shards: Vec<ShardId>,
        head: Position,
    },
    /// Pin these shards at `position`. Unless `is_exact` is set, a later position is also allowed.
    Read {
        shards: Vec<ShardId>,
        position: Position,
        is_exact: bool,
        keys: Option<KeyColumns>,
        check_index: bool,
        counts_rows: bool,
    },
    /// Return the rows of a few keys at `head` or later, if that takes no waiting and the schema has this revision.
    LookUp {
        head: Position,
        revision: u64,
        keys: KeyColumns,
    },
    /// Pin what another pin has, with entries applied to it.
    Overlay(OverlayRequest),
    /// Bring a rollup up to the pinned snapshots, and count the entries in these ranges.
    CatchUp {
        fingerprint: u64,
        ranges: Vec<KeyRange>,
    },
    Examine(Examination),
    /// Find pinned rows by their values.
    Search {
        columns: Vec<u32>,
        probes: BTreeSet<i64>,
        wanted: BTreeMap<u128, u32>,
    },
    /// Return the row that the pin's look-up has found.
    FoundRow,
    /// Commit nothing to the table until the pin is released, or `span` has passed.
    TakeTurn {
        span: Duration,
    },
    Describe,
    Check,
    Release,
    Checkpoint {
        shards: Vec<ShardId>,
        head: Position,
        compact: bool,
    },
    /// Grant `reader` an export lease on the pinned rows that changed after a position. It replaces
    /// any earlier lease of that reader.
    Lease {
        reader: u64,
        after: Position,
        split_bytes: u64,
    },
    /// Lease some of the pinned rows, with the pin as their reader.
    Select(Selection),
    /// Say which rows of each pinned segment are visible.
    Segments,
    Split {
        reader: u64,
        index: u32,
        /// The format that the reader wants the rows in.
        version: FormatVersion,
    },
    Withdraw {
        reader: u64,
    },
    /// Release everything that is older than `head`, or than these checkpoints of the shards.
    ReleaseOlder {
        head: Position,
        sequences: BTreeMap<ShardId, u64>,
    },
    /// Delete the cached copies of the segments that the catalog can never refer to again.
    EraseCache,
    /// Throw the table's replicas away, and load them again.
    Rebuild {
        cause: String,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum PeerResponse {
    Paused(Position),
    Read(SnapshotTaken),
    Overlaid(SnapshotTaken, Vec<MergeFailure>),
    LookedUp(LookedUp),
    CaughtUp(u64),
    NotCaughtUp(NotReady),
    Examined(Findings),
    Searched(Vec<(u128, RowId)>),
    FoundRow(Option<Vec<Value<'static>>>),
    Described(Vec<ShardStatus>),
    /// One result for each pinned shard.
    Checked(Vec<CheckResult>),
    Leased(LeasedRows),
    Segments(Vec<PinnedSegments>),
    Sink(SinkReport),
    Statements(Vec<StatementStatus>),
    Open(Vec<FileName>),
    /// The rows of a split. These bytes travel as they are, and not as JSON.
    Rows(Bytes),
    /// The request succeeded. This is also the response for a split that is no longer leased,
    /// for a selection that is too large, and for a look-up that cannot be answered at once.
    Done,
}

#[derive(Clone, Debug)]
pub(crate) struct SnapshotTaken {
    /// The state of the shard with the highest horizon.
    pub(super) state: ShardState,
    pub(super) revision: u64,
    pub(super) rows: Option<u64>,
    pub(super) found: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct LookedUp {
    pub position: Position,
    pub retained_from: Micros,
    /// The rows, encoded as those of a `put` are.
    pub rows: Bytes,
}

#[derive(Clone, Debug)]
pub(crate) struct OverlayRequest {
    pub base: u64,
    /// Each entry with its inline payload, which its stored form leaves out.
    pub entries: Vec<(Bytes, Entry)>,
    pub goal: OverlayGoal,
}

#[derive(Clone, Debug)]
pub(crate) enum OverlayGoal {
    Scan,
    LookUp(KeyColumns),
    /// Keep no rows, and only report the events that fail.
    Trial,
}

/// An event that cannot be merged with its row.
#[derive(Clone, Debug)]
pub(crate) struct MergeFailure {
    /// The index of the event's entry in the request.
    pub entry: u64,
    pub ordinal: u32,
    pub error: Error,
    /// The event as JSON.
    pub record: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Examination {
    /// List the keys whose rows have changed after this position.
    pub changed_after: Option<Position>,
    /// Of those, list only the ones with these sorted hashes.
    pub among: Option<Vec<u64>>,
    pub measures_fullness: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Findings {
    /// The hash of each changed key, with the position of its last change.
    pub changed: Vec<(u64, Position)>,
    pub fullness: u64,
}

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub shard: ShardId,
    pub horizon: Position,
    pub rows: u64,
    pub truncated_at: Position,
    pub events: u64,
    pub dropped_events: u64,
    pub memory_bytes: u64,
    pub index_bytes: u64,
    pub segments: Vec<SegmentStatus>,
    pub rollups: Vec<RollupStatus>,
}

impl ShardStatus {
    /// The size of the rows in memory, and of the segments.
    pub fn row_bytes(&self) -> u64 {
        self.memory_bytes + self.segments.iter().map(|segment| segment.bytes).sum::<u64>()
    }
}

#[derive(Clone, Debug)]
pub struct RollupStatus {
    pub fingerprint: u64,
    pub bytes: u64,
    /// It falls with each checkpoint that builds the rollup, and is 0 once there is nothing left to try.
    pub steps_left: u64,
}

#[derive(Clone, Debug)]
pub struct SegmentStatus {
    pub file: FileName,
    pub rows: u64,
    pub live_rows: u64,
    pub bytes: u64,
    pub lacks_an_index: bool,
}

impl PeerResponse {
    fn unexpected<T>(self) -> Result<T> {
        Err(Error::bug(format!("a node answered another question: {self:?}")))
    }

    pub(super) fn paused(self) -> Result<Position> {
        if let Self::Paused(position) = self { Ok(position) } else { self.unexpected() }
    }

    pub(super) fn read(self) -> Result<SnapshotTaken> {
        if let Self::Read(taken) = self { Ok(taken) } else { self.unexpected() }
    }

    pub(super) fn overlaid(self) -> Result<(SnapshotTaken, Vec<MergeFailure>)> {
        if let Self::Overlaid(taken, failures) = self {
            Ok((taken, failures))
        } else {
            self.unexpected()
        }
    }

    pub(super) fn caught_up(self) -> Result<Readiness<u64>> {
        match self {
            Self::CaughtUp(entries) => Ok(Ok(entries)),
            Self::NotCaughtUp(why) => Ok(Err(why)),
            _ => self.unexpected(),
        }
    }

    pub(super) fn examined(self) -> Result<Findings> {
        if let Self::Examined(findings) = self { Ok(findings) } else { self.unexpected() }
    }

    pub(super) fn searched(self) -> Result<Vec<(u128, RowId)>> {
        if let Self::Searched(rows) = self { Ok(rows) } else { self.unexpected() }
    }

    pub(super) fn found_row(self) -> Result<Option<Vec<Value<'static>>>> {
        if let Self::FoundRow(row) = self { Ok(row) } else { self.unexpected() }
    }

    pub(crate) fn leased(self) -> Result<Option<LeasedRows>> {
        match self {
            Self::Leased(leased) => Ok(Some(leased)),
            Self::Done => Ok(None),
            _ => self.unexpected(),
        }
    }

    pub(super) fn segments(self) -> Result<Vec<PinnedSegments>> {
        if let Self::Segments(all) = self { Ok(all) } else { self.unexpected() }
    }

    pub(super) fn described(self) -> Result<Vec<ShardStatus>> {
        if let Self::Described(shards) = self { Ok(shards) } else { self.unexpected() }
    }

    pub(super) fn checked(self) -> Result<Vec<CheckResult>> {
        if let Self::Checked(contents) = self { Ok(contents) } else { self.unexpected() }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LeasedRows {
    pub(crate) schema: Arc<Schema>,
    pub(crate) keys: u64,
    /// The number of rows and of bytes in each split.
    pub(crate) splits: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Selection {
    /// A shard's visible rows in one segment, in their order, or else those in memory.
    Origin { shard: ShardId, segment: Option<u64> },
    /// `base` is a pin of the same keys at the position that the changes follow.
    Changes { base: Option<u64>, rows: ChangedRows },
    /// The changes that would delete every row.
    AllDeleted { rows: ChangedRows },
}

#[derive(Clone, Debug)]
pub(crate) struct PinnedSegments {
    pub shard: ShardId,
    /// `None` stands for the rows in memory.
    pub segment: Option<u64>,
    pub count: u64,
    pub visible: Bytes,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SinkReport {
    pub progress: Option<SinkProgress>,
    /// The error of the ticket's round, if it has been served, and otherwise of the last round.
    pub outage: Option<String>,
    pub is_served: bool,
}
