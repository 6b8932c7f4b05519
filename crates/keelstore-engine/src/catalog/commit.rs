//! What a commit asks of the catalog, and what it gets back.

use std::slice;

use keelstore_core::{Error, Micros, Position, Result, SourceId, TableId};
use serde::{Deserialize, Serialize};

use super::{RejectRecord, SourceCursor, Staging};
use crate::FileName;
use crate::log::{Entry, LogEnd, LogEntry};

/// The writes that share one transaction. Each passes or fails its own checks.
#[derive(Debug)]
pub struct Commit {
    pub table: TableId,
    /// The catalog keeps each writer's last sequence number and its answer, so the same commit,
    /// sent again, gets that answer and appends nothing.
    pub writer: u64,
    pub sequence: u64,
    pub now: Micros,
    pub appends: Vec<Append>,
}

/// One write: all of it is applied, or none.
#[derive(Debug)]
pub struct Append {
    /// The revision of the schema that the table must have, and perhaps its name.
    pub revision: u64,
    pub name: Option<String>,
    pub entries: Vec<Entry>,
    pub cursor: Cursor,
    pub rejects: Vec<RejectRecord>,
}

/// What lets a writer retry without writing twice.
#[derive(Clone, Debug)]
pub enum Cursor {
    None,
    /// An idempotency key, and a hash of the request that it came with.
    Key {
        key: String,
        request: u128,
    },
    /// Moves a source's cursor to `next`, if it stands at the sequence number before.
    Source {
        id: SourceId,
        generation: u64,
        next: SourceCursor,
        /// A file that it has now read to its end.
        finished: Option<String>,
    },
    /// A replication's, if its cursor stands at this sequence number.
    Replication {
        id: SourceId,
        generation: u64,
        sequence: u64,
        staging: Staging,
    },
}

impl Append {
    /// The files that the catalog does not name yet.
    pub(super) fn new_files(&self) -> impl Iterator<Item = FileName> {
        let entries = match &self.cursor {
            Cursor::Replication { staging: Staging::Add { entry, .. }, .. } => {
                slice::from_ref(entry)
            }
            Cursor::Replication { staging: Staging::Clear { appends_them: true, .. }, .. } => &[],
            _ => &self.entries,
        };
        entries.iter().filter_map(Entry::file)
    }
}

/// The answer to a write that is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Of its last entry; the log's end if it had none.
    pub position: Position,
    pub rows: u64,
    pub rejected: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Applied(Receipt),
    /// Its idempotency key was known, and this was the first answer.
    Repeated(Receipt),
    /// Its idempotency key was used for another request.
    KeyReused,
    /// The table's schema or its name has changed.
    Outdated,
    /// Its source or replication, or the cursor of that, has changed.
    Fenced,
    /// Its files are of an epoch that the collector may have swept.
    Stalled,
}

impl Outcome {
    /// What the writer is told.
    pub(crate) fn answer(self) -> Result<Receipt> {
        match self {
            Self::Applied(receipt) | Self::Repeated(receipt) => Ok(receipt),
            Self::KeyReused => {
                Err(Error::conflict("this Idempotency-Key was used with another body"))
            }
            Self::Outdated => Err(Error::outdated()),
            Self::Fenced => Err(Error::conflict("the source changed during the write")),
            Self::Stalled => {
                Err(Error::unavailable("the write took so long that its files may be gone"))
            }
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Committed {
    /// One for each append.
    pub outcomes: Vec<Outcome>,
    /// Where the log ended before the commit.
    pub before: LogEnd,
    pub epoch: u64,
}

impl Commit {
    /// The entries that the commit appended, in their places.
    pub fn entries(&self, committed: &Committed) -> Vec<LogEntry> {
        let appends = self.appends.iter().zip(&committed.outcomes);
        let applied = appends.filter(|(_, outcome)| matches!(outcome, Outcome::Applied(_)));
        let mut end = committed.before;
        let place = |entry: &Entry| {
            // A clock can go back; commit times must not.
            let at = self.now.max(end.committed_at);
            let placed = LogEntry::new(end.position.next(), end.id, at, entry.clone());
            end = placed.end();
            placed
        };
        let mut entries: Vec<_> =
            applied.flat_map(|(append, _)| &append.entries).map(place).collect();
        if let Some(last) = entries.last_mut() {
            last.ends_commit = true;
        }
        entries
    }
}
