//! The entries of a table's write-ahead log.

use std::sync::Arc;

use bytes::Bytes;
use keelstore_core::{CutOffs, HashRange, Micros, Position, Schema, SourceId, WriteTime};

use super::files::FileName;
use super::sources::SourceProgress;

/// An entry before it has a position in the log.
#[derive(Clone, Debug)]
pub struct Entry {
    /// A random id.
    pub id: u64,
    pub action: LogAction,
    /// The payload, if it has no file.
    pub inline: Bytes,
}

#[derive(Clone, Debug)]
pub enum LogAction {
    Events(Payload),
    Truncate,
    /// Expires the deletes that were committed before this time.
    Expire {
        before: Micros,
    },
    /// Removes the rows whose time is before this, and accepts no more of them.
    Retain {
        from: Micros,
    },
    /// The entries that follow have this schema.
    Alter(Arc<Schema>),
    /// Another table's stored rows, which replace any rows with the same keys.
    Put(Payload),
    /// The cut-offs of a replication's source table, which replace this table's.
    SetCutOffs(CutOffs),
}

#[derive(Clone, Debug)]
pub struct Payload {
    pub events: u64,
    /// How many of the events fail in the merge. The commit has recorded them as rejects.
    pub rejected: u64,
    /// The value of `DEFAULT now()`.
    pub now: Micros,
    /// The UTC offset of the writer's time zone at `now`.
    pub utc_offset_seconds: i32,
    /// The size before any compression.
    pub bytes: u64,
    pub file: Option<FileName>,
    /// The parts of the payload. Each can be fetched and verified on its own.
    pub ranges: Vec<PayloadRange>,
    /// Under a history, the first payload of a source's write says how far that source had read before.
    pub source: Option<Arc<(SourceId, SourceProgress)>>,
}

impl Payload {
    pub fn write_time(&self) -> WriteTime {
        WriteTime { instant: self.now, utc_offset_seconds: self.utc_offset_seconds }
    }
}

/// The bytes of a payload that contain the events with these key hashes.
#[derive(Clone, Debug)]
pub struct PayloadRange {
    pub hashes: HashRange,
    pub bytes: std::ops::Range<u64>,
    /// In a `put`, the ordinal of the range's first row.
    pub first_ordinal: u32,
}

impl Entry {
    pub fn payload(&self) -> Option<&Payload> {
        match &self.action {
            LogAction::Events(payload) | LogAction::Put(payload) => Some(payload),
            _ => None,
        }
    }

    pub fn events(&self) -> u64 {
        self.payload().map_or(0, |payload| payload.events)
    }

    pub fn file(&self) -> Option<FileName> {
        self.payload()?.file
    }

    /// The earliest commit time that this entry allows. Another deployment's clock may be ahead,
    /// and its expiry cut-off must not cover deletes that commit here later.
    pub fn not_before(&self) -> Option<Micros> {
        if let LogAction::SetCutOffs(cut_offs) = self.action {
            Some(cut_offs.expired_before)
        } else {
            None
        }
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload().map_or(0, |payload| payload.bytes)
    }
}

#[derive(Clone, Debug)]
pub struct LogEntry {
    pub position: Position,
    pub previous_id: u64,
    pub committed_at: Micros,
    /// Reads see only the positions that end a commit.
    pub ends_commit: bool,
    pub entry: Entry,
}

impl LogEntry {
    /// Creates an entry with `ends_commit` set to false.
    pub fn new(
        position: Position,
        previous_id: u64,
        committed_at: Micros,
        mut entry: Entry,
    ) -> Self {
        // If the clock went back since the cut-off was chosen, it would cover later deletes.
        if let LogAction::Expire { before } = &mut entry.action {
            *before = committed_at.min(*before);
        }
        Self { position, previous_id, committed_at, ends_commit: false, entry }
    }

    pub fn end(&self) -> LogEnd {
        LogEnd { position: self.position, id: self.entry.id, committed_at: self.committed_at }
    }
}

/// The last entry of a log, or of the part of it that has been applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogEnd {
    pub position: Position,
    pub id: u64,
    pub committed_at: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RejectRecord {
    pub origin: String,
    pub at: Micros,
    pub error: String,
    pub record: String,
}

/// Names one commit of one writer. A catalog that lacks it was restored from an older copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommitMark {
    pub writer: u64,
    pub sequence: u64,
}
