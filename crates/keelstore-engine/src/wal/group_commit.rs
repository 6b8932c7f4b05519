//! A table's group commit task. All writes that arrive during one commit go into the next, so the
//! rate of writes is not limited by the rate of syncs. Small writes are also merged into one entry.

use std::sync::Arc;

use keelstore_catalog::{
    Append, AppendOutcome, Commit, CommitResult, Entry, FileName, Receipt, WriterCursor,
};
use keelstore_core::{ErrorKind, Result};
use keelstore_storage::NewFiles;
use tokio::sync::mpsc;

use super::Wal;
use super::notice::{BacklogClaim, CommitNotice, QueuedEntry};
use super::payload::ShardBatches;
use super::write::{PendingWrite, QueuedWrite, Reply, Write};
use crate::runtime::Reservation;

const WRITES_PER_COMMIT_MAX: usize = 512;

fn answer(replies: Vec<Reply>, answer: &Result<Receipt>) {
    for Reply { sender, rows } in replies {
        let own = |receipt: Receipt| Receipt { rows: rows.unwrap_or(receipt.rows), ..receipt };
        let _ = sender.send(answer.clone().map(own));
    }
}

/// The state that a write keeps while the catalog commits its `Append`.
struct Waiting {
    batches: Vec<ShardBatches>,
    memory: Reservation,
    names: Vec<FileName>,
    _epoch: NewFiles,
    replies: Vec<Reply>,
}

/// Encodes the queued writes in order, merging neighbouring small writes into one entry.
async fn encode(queued: impl Iterator<Item = QueuedWrite>) -> Vec<PendingWrite> {
    let (mut queued, mut pending) = (queued.peekable(), Vec::new());
    while let Some(first) = queued.next() {
        let (mut replies, mut writes) = match first {
            QueuedWrite::Small(reply, write) => (vec![reply], vec![write]),
            QueuedWrite::Encoded(encoded) => {
                pending.push(encoded);
                continue;
            }
        };
        while let Some(QueuedWrite::Small(reply, write)) = queued
            .next_if(|next| matches!(next, QueuedWrite::Small(_, write) if write.can_join(&writes)))
        {
            replies.push(reply);
            writes.push(write);
        }
        match Write::join(writes).await {
            Ok(write) => pending.push(write.pending(WriterCursor::None, Vec::new(), replies)),
            Err(error) => answer(replies, &Err(error)),
        }
    }
    pending
}

pub(super) async fn run(wal: Arc<Wal>, mut writes: mpsc::UnboundedReceiver<QueuedWrite>) {
    let (table, world) = (&wal.table, &wal.table.node.world);
    let writer = world.random.next();
    let mut batch = Vec::new();
    for sequence in 1.. {
        if writes.recv_many(&mut batch, WRITES_PER_COMMIT_MAX).await == 0 {
            return;
        }
        let split = |PendingWrite { append, batches, memory, mut files, replies }| {
            (append, Waiting { batches, memory, names: files.release(), _epoch: files, replies })
        };
        let (appends, waiting): (Vec<_>, Vec<_>) =
            encode(batch.drain(..)).await.into_iter().map(split).unzip();
        if waiting.is_empty() {
            continue;
        }
        let entries = appends.iter().flat_map(|append: &Append| &append.entries);
        let now = entries.filter_map(Entry::not_before).fold(world.clock.now(), Ord::max);
        let commit = Arc::new(Commit { table: table.id, writer, sequence, now, appends });
        match table.node.until_settled(|| world.catalog.commit(commit.clone())).await {
            Ok(committed) => acknowledge(&wal, &commit, &committed, waiting),
            Err(error) => {
                for write in waiting {
                    if !matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) {
                        table.node.storage.discard(write.names);
                    }
                    answer(write.replies, &Err(table.explain(error.clone())));
                }
            }
        }
    }
}

fn acknowledge(wal: &Wal, commit: &Commit, committed: &CommitResult, waiting: Vec<Waiting>) {
    let table = &wal.table;
    let (mut backlog, logged, head) = BacklogClaim::of(table, commit, committed);
    let (mut batches, mut answers) = (Vec::new(), Vec::new());
    for ((write, append), outcome) in
        waiting.into_iter().zip(&commit.appends).zip(&committed.outcomes)
    {
        if let AppendOutcome::Applied(_) = outcome {
            let kept = write.batches.into_iter().map(Some).chain(std::iter::repeat_with(|| None));
            batches.extend(kept.take(append.entries.len()));
            backlog.memory.push(write.memory);
        } else {
            table.node.storage.discard(write.names);
        }
        answers.push((write.replies, outcome.answer()));
    }
    let entries =
        logged.into_iter().zip(batches).map(|(logged, batches)| QueuedEntry { logged, batches });
    // Notify the applier first, so that a read which follows the acknowledgement finds the write.
    (wal.on_commit)(CommitNotice { head, entries: entries.collect(), backlog });
    for (replies, result) in answers {
        answer(replies, &result);
    }
}
