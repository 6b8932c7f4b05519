//! A table's log. Whatever changes an answer is an entry in it.
//!
//! - Positions are gapless, and each entry names its predecessor's id.
//! - A payload is durable before the commit that names it, and a write is acknowledged after.
//!
//! A [`Write`] turns events into entries. The table's `append` task commits the writes that are
//! waiting in one transaction, and hands their entries to the fold. Writes to several tables
//! commit `together`, in a transaction of their own.

mod append;
mod payload;
mod together;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use keelstore_core::{CutOffs, HashRange, Micros, Position, Schema, WriteTime};
use serde::{Deserialize, Serialize};

pub(crate) use append::{Backlog, Pending, Queued, append};
pub use payload::decode_share;
pub(crate) use payload::{Share, Shares, read_shares};
pub use together::commit_together;
pub use write::Write;

use crate::FileName;

/// An entry before it has a place in the log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Random.
    pub id: u64,
    pub action: Action,
    /// The payload, if it has no file.
    #[serde(skip)]
    pub inline: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Events(Payload),
    Truncate,
    /// Deletes that were committed before this time no longer count.
    Expire {
        before: Micros,
    },
    /// Rows whose time is before this are forgotten, and no more are taken.
    Retain {
        from: Micros,
    },
    /// The entries that follow have this schema.
    Alter(Arc<Schema>),
    /// Another table's stored rows, which replace those of their keys.
    Put(Payload),
    /// That table's cut-offs, which replace these.
    Follow(CutOffs),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Payload {
    pub events: u64,
    /// The value of `DEFAULT now()`.
    pub now: Micros,
    /// That of the writer's time zone at `now`.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub utc_offset_seconds: i32,
    /// Before any compression.
    pub bytes: u64,
    pub file: Option<FileName>,
    /// Each can be fetched and checked alone.
    pub ranges: Vec<PayloadRange>,
}

fn is_zero(seconds: &i32) -> bool {
    *seconds == 0
}

impl Payload {
    pub fn write_time(&self) -> WriteTime {
        WriteTime { instant: self.now, utc_offset_seconds: self.utc_offset_seconds }
    }
}

/// The bytes of a payload that hold the events with these key hashes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PayloadRange {
    pub hashes: HashRange,
    pub bytes: std::ops::Range<u64>,
}

impl Entry {
    fn payload(&self) -> Option<&Payload> {
        match &self.action {
            Action::Events(payload) | Action::Put(payload) => Some(payload),
            _ => None,
        }
    }

    pub fn events(&self) -> u64 {
        self.payload().map_or(0, |payload| payload.events)
    }

    pub fn file(&self) -> Option<FileName> {
        self.payload()?.file
    }

    /// Another deployment's clock may be ahead. Its cut-off must not cover later deletes here.
    fn not_before(&self) -> Option<Micros> {
        if let Action::Follow(cut_offs) = self.action {
            Some(cut_offs.expired_before)
        } else {
            None
        }
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload().map_or(0, |payload| payload.bytes)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    pub position: Position,
    pub(crate) previous_id: u64,
    pub committed_at: Micros,
    /// Reads see only the positions that end a commit.
    pub ends_commit: bool,
    pub entry: Entry,
}

impl LogEntry {
    /// One that does not end its commit.
    pub(crate) fn new(
        position: Position,
        previous_id: u64,
        committed_at: Micros,
        mut entry: Entry,
    ) -> Self {
        // If the clock went back since the cut-off was chosen, it would cover later deletes.
        if let Action::Expire { before } = &mut entry.action {
            *before = committed_at.min(*before);
        }
        Self { position, previous_id, committed_at, ends_commit: false, entry }
    }

    pub(crate) fn end(&self) -> LogEnd {
        LogEnd { position: self.position, id: self.entry.id, committed_at: self.committed_at }
    }
}

/// The last entry of a log, or of the part of it that has been applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogEnd {
    pub position: Position,
    pub(crate) id: u64,
    pub(crate) committed_at: Micros,
}
