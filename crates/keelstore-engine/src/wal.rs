//! A table's write-ahead log. Whatever changes an answer is an entry in it.
//!
//! - Positions are gapless, and each entry names its predecessor's id.
//! - A payload is durable before the commit that refers to it, and a write is acknowledged after
//!   that commit.
//!
//! A [`Write`] turns events into entries, and `payload` encodes them. The table's `group_commit`
//! task commits all waiting writes in one catalog transaction, and passes their entries to the
//! applier. A write that depends on the table's rows goes to the layer `commit` instead. Writes to
//! several tables commit in a `transaction` of their own.

mod group_commit;
mod notice;
mod payload;
mod pending;
mod read_set;
mod transaction;
mod turn;
mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use keelstore_core::FULL;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub(crate) use group_commit::{GroupWriter, WRITES_PER_COMMIT_MAX};
pub(crate) use notice::{BacklogClaim, CommitNotice, QueuedEntry};
pub(crate) use payload::{OwnBatch, ShardBatches, read_shard_batches};
pub use payload::{decode_shard_events, decode_shard_rows};
pub use pending::FailedEvent;
pub(crate) use pending::{PendingWrite, answer};
pub(crate) use read_set::{GuardedKeys, ReadPoint};
pub(crate) use transaction::TransactionWriter;
pub(crate) use turn::CommitTurn;
pub use write::Write;
pub(crate) use write::{OwnWrites, WriteMark};

use crate::runtime::TableContext;
use write::QueuedWrite;

/// Where a table's log sends the writes that must be checked against its rows.
pub(crate) type CheckQueue = mpsc::UnboundedSender<Box<PendingWrite>>;

/// The writers' end of one table's log.
pub(crate) struct Wal {
    pub table: Arc<TableContext>,
    pub turn: CommitTurn,
    /// The headroom that the last check measured. A write that needs more goes straight to a check.
    pub headroom_hint: AtomicU64,
    /// The two queues need no bound of their own, because admission control bounds the writes.
    /// The writes are boxed, since even an empty queue has room for 32 items.
    queue: mpsc::UnboundedSender<Box<QueuedWrite>>,
    to_check: CheckQueue,
    on_commit: Box<dyn Fn(CommitNotice) + Send + Sync>,
}

impl Wal {
    /// Starts the group commit task in `tasks`. `on_commit` is called for each commit before its
    /// writers get their answers.
    pub fn start(
        table: Arc<TableContext>,
        to_check: CheckQueue,
        on_commit: impl Fn(CommitNotice) + Send + Sync + 'static,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let ((queue, writes), on_commit) = (mpsc::unbounded_channel(), Box::new(on_commit));
        let (turn, headroom_hint) = (CommitTurn::default(), AtomicU64::new(FULL - 1));
        let wal = Arc::new(Self { table, turn, headroom_hint, queue, to_check, on_commit });
        tasks.spawn(group_commit::run(wal.clone(), writes));
        wal
    }

    fn send_to_be_checked(&self, mut write: PendingWrite) {
        write.needs_check = true;
        if let Err(unsent) = self.to_check.send(write.into()) {
            answer(unsent.0.replies, &Err(self.table.closed()));
        }
    }
}
