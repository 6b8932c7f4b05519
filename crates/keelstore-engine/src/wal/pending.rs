//! A write that is encoded and waits for its commit.

use std::sync::Arc;

use keelstore_catalog::{Append, Receipt};
use keelstore_core::{Error, Result, Schema};
use keelstore_storage::NewFiles;
use tokio::sync::oneshot;

use super::payload::ShardBatches;
use super::read_set::ReadSet;
use crate::runtime::Reservation;

/// The first event of a write that cannot be merged with its stored row. Nothing was written.
#[derive(Clone, Debug)]
pub struct FailedEvent {
    /// The number of events before it in the write.
    pub event: u64,
    pub error: Error,
}

pub(crate) type Answer = Result<Result<Receipt, FailedEvent>>;

/// Given an event's number in its write, returns the `origin` that `system.rejects` shows for it.
pub(crate) type NameOrigin = Box<dyn Fn(u64) -> String + Send + Sync>;

pub(crate) struct Reply {
    pub sender: oneshot::Sender<Answer>,
    /// The number of rows in this write alone. It is set if the write may share its entry.
    pub rows: Option<u64>,
}

pub(crate) fn answer(replies: Vec<Reply>, answer: &Answer) {
    for Reply { sender, rows } in replies {
        // An entry that is shared has no rejects.
        let own = |receipt: Receipt| Receipt {
            rows: rows.map_or(receipt.rows, |rows| rows - receipt.rejected),
            ..receipt
        };
        let _ = sender.send(answer.clone().map(|committed| committed.map(own)));
    }
}

pub(crate) struct PendingWrite {
    pub append: Append,
    /// The schema of the write's first entry.
    pub schema: Arc<Schema>,
    pub reads: ReadSet,
    /// Whether the write must be checked against the table's rows before it commits.
    pub needs_check: bool,
    /// Set if the events that fail in the merge become rejects. Otherwise they fail the write.
    pub skips: Option<NameOrigin>,
    /// How many of the append's rejects the writer gave. A check adds its own after them.
    pub given_rejects: usize,
    /// The shard batches of the write's first entries.
    pub batches: Vec<ShardBatches>,
    pub memory: Reservation,
    pub files: NewFiles,
    pub replies: Vec<Reply>,
}
