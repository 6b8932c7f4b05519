//! What the applier is told of a commit.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_catalog::{AppendOutcome, Commit, CommitResult, LogEntry};
use keelstore_core::Position;

use super::payload::ShardBatches;
use crate::runtime::{Reservation, TableContext};

/// A commit has succeeded, and the log now ends at `head`.
pub(crate) struct CommitNotice {
    pub head: Position,
    /// The last entries of the log, so that the applier need not read them back. It may lack some.
    pub entries: Vec<QueuedEntry>,
    pub backlog: BacklogClaim,
}

/// An entry on its way to the shards.
pub(crate) struct QueuedEntry {
    pub logged: LogEntry,
    /// The entry's decoded events, or `None` if they must be read from its payload.
    pub batches: Option<ShardBatches>,
}

/// A commit's claim on the table's backlog and on memory, until the commit has been applied.
pub(crate) struct BacklogClaim {
    table: Arc<TableContext>,
    bytes: u64,
    /// These reservations are dropped after the backlog has shrunk. Dropping them wakes the writers
    /// that wait for memory or for the backlog.
    pub(super) memory: Vec<Reservation>,
}

impl BacklogClaim {
    /// Adds a successful commit to the table's backlog and counters. Returns the claim, the
    /// commit's entries, and the new end of the log.
    pub(super) fn of(
        table: &Arc<TableContext>,
        commit: &Commit,
        committed: &CommitResult,
    ) -> (Self, Vec<LogEntry>, Position) {
        table.storage.epochs.observe(committed.epoch);
        let logged = commit.entries(committed);
        let head = logged.last().map_or(committed.before.position, |last| last.position);
        let bytes = logged.iter().map(|logged| table.apply_bytes(&logged.entry)).sum();
        table.admission.backlog_bytes.fetch_add(bytes, Ordering::SeqCst);
        table.note_commit(head, bytes);
        let mut counters = table.counters.lock();
        for outcome in &committed.outcomes {
            if let AppendOutcome::Applied(receipt) = outcome {
                counters.written += receipt.rows;
                counters.rejected += receipt.rejected;
            }
        }
        (Self { table: table.clone(), bytes, memory: Vec::new() }, logged, head)
    }
}

impl Drop for BacklogClaim {
    fn drop(&mut self) {
        self.table.admission.backlog_bytes.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}
