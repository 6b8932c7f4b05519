//! A table's write-ahead log. Whatever changes an answer is an entry in it.
//!
//! - Positions are gapless, and each entry names its predecessor's id.
//! - A payload is durable before the commit that refers to it, and a write is acknowledged after
//!   that commit.
//!
//! A [`Write`] turns events into entries, and `payload` encodes them. The table's `group_commit`
//! task commits all waiting writes in one catalog transaction, and passes their entries to the
//! applier. Writes to several tables commit in a `multi_table` transaction of their own.

mod group_commit;
mod multi_table;
mod notice;
mod payload;
mod write;

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub(crate) use multi_table::MultiTableWriter;
pub use multi_table::commit_together;
pub(crate) use notice::{BacklogClaim, CommitNotice, QueuedEntry};
pub use payload::decode_shard_events;
pub(crate) use payload::{ShardBatch, ShardBatches, read_shard_batches};
pub use write::Write;

use crate::runtime::TableContext;
use write::QueuedWrite;

/// The writers' end of one table's log.
pub(crate) struct Wal {
    pub table: Arc<TableContext>,
    /// This queue needs no bound of its own, because admission control bounds the writes.
    queue: mpsc::UnboundedSender<QueuedWrite>,
    multi_table: Arc<MultiTableWriter>,
    on_commit: Box<dyn Fn(CommitNotice) + Send + Sync>,
}

impl Wal {
    /// Starts the group commit task in `tasks`. `on_commit` is called for each commit before its
    /// writers get their answers.
    pub fn start(
        table: Arc<TableContext>,
        multi_table: Arc<MultiTableWriter>,
        on_commit: impl Fn(CommitNotice) + Send + Sync + 'static,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let (queue, writes) = mpsc::unbounded_channel();
        let wal = Arc::new(Self { table, queue, multi_table, on_commit: Box::new(on_commit) });
        tasks.spawn(group_commit::run(wal.clone(), writes));
        wal
    }
}
