//! A table's `append` task. The writes that arrive during one commit share the next, so the rate
//! of writes is not bound by the rate of syncs. Small ones also share an entry.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_core::{ErrorKind, Position, Result};
use tokio::sync::{mpsc, oneshot};

use super::{Entry, LogEntry, Shares};
use crate::body::Body;
use crate::catalog::{Append, Commit, Committed, Cursor, Outcome, Receipt};
use crate::files::NewFiles;
use crate::fold::{Mail, Ready};
use crate::{FileName, Reservation, Write};

const WRITES_PER_COMMIT_MAX: usize = 512;

pub(crate) enum Queued {
    Encoded(Pending),
    /// Its events are not yet encoded, and it has no cursor and no rejects.
    Few(Reply, Write),
}

pub(crate) struct Reply {
    pub sender: oneshot::Sender<Result<Receipt>>,
    /// The writer's own, if it may share its entry.
    pub rows: Option<u64>,
}

fn answer(replies: Vec<Reply>, answer: &Result<Receipt>) {
    for Reply { sender, rows } in replies {
        let own = |receipt: Receipt| Receipt { rows: rows.unwrap_or(receipt.rows), ..receipt };
        let _ = sender.send(answer.clone().map(own));
    }
}

/// A write that waits for its commit.
pub(crate) struct Pending {
    pub append: Append,
    /// Of its first entries.
    pub shares: Vec<Shares>,
    pub memory: Reservation,
    pub files: NewFiles,
    pub replies: Vec<Reply>,
}

/// What a write keeps while its `append` is with the catalog.
struct Waiting {
    shares: Vec<Shares>,
    memory: Reservation,
    names: Vec<FileName>,
    _epoch: NewFiles,
    replies: Vec<Reply>,
}

/// A commit's claim on the table's backlog and on memory, until it has been folded.
pub(crate) struct Backlog {
    table: Arc<Body>,
    bytes: u64,
    /// Dropped after the backlog has shrunk, which wakes the writers that wait for either.
    memory: Vec<Reservation>,
}

impl Backlog {
    /// Takes in a commit that has landed. Also gives its entries, and where the log then ends.
    pub(super) fn of(
        table: &Arc<Body>,
        commit: &Commit,
        committed: &Committed,
    ) -> (Self, Vec<LogEntry>, Position) {
        table.epochs.observe(committed.epoch);
        let placed = commit.entries(committed);
        let head = placed.last().map_or(committed.before.position, |last| last.position);
        let bytes = placed.iter().map(|placed| table.fold_bytes(&placed.entry)).sum();
        table.backlog_bytes.fetch_add(bytes, Ordering::SeqCst);
        table.note_commit(head, bytes);
        let mut counts = table.counts.lock();
        for outcome in &committed.outcomes {
            if let Outcome::Applied(receipt) = outcome {
                counts.written += receipt.rows;
                counts.rejected += receipt.rejected;
            }
        }
        (Self { table: table.clone(), bytes, memory: Vec::new() }, placed, head)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.table.backlog_bytes.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

/// Keeps the writes' order.
async fn encode(queued: impl Iterator<Item = Queued>) -> Vec<Pending> {
    let (mut queued, mut pending) = (queued.peekable(), Vec::new());
    while let Some(first) = queued.next() {
        let (mut replies, mut writes) = match first {
            Queued::Few(reply, write) => (vec![reply], vec![write]),
            Queued::Encoded(encoded) => {
                pending.push(encoded);
                continue;
            }
        };
        while let Some(Queued::Few(reply, write)) =
            queued.next_if(|next| matches!(next, Queued::Few(_, write) if write.can_join(&writes)))
        {
            replies.push(reply);
            writes.push(write);
        }
        match Write::join(writes).await {
            Ok(write) => pending.push(write.pending(Cursor::None, Vec::new(), replies)),
            Err(error) => answer(replies, &Err(error)),
        }
    }
    pending
}

pub(crate) async fn append(table: Arc<Body>, mut writes: mpsc::UnboundedReceiver<Queued>) {
    let world = &table.node.world;
    let writer = world.random.next();
    let mut batch = Vec::new();
    for sequence in 1.. {
        if writes.recv_many(&mut batch, WRITES_PER_COMMIT_MAX).await == 0 {
            return;
        }
        let split = |Pending { append, shares, memory, mut files, replies }| {
            (append, Waiting { shares, memory, names: files.release(), _epoch: files, replies })
        };
        let (appends, waiting): (Vec<_>, Vec<_>) =
            encode(batch.drain(..)).await.into_iter().map(split).unzip();
        if waiting.is_empty() {
            continue;
        }
        let entries = appends.iter().flat_map(|append: &Append| &append.entries);
        let now = entries.filter_map(Entry::not_before).fold(world.clock.now(), Ord::max);
        let commit = Arc::new(Commit { table: table.id, writer, sequence, now, appends });
        match table.node.settle(|| world.catalog.commit(commit.clone())).await {
            Ok(committed) => acknowledge(&table, &commit, &committed, waiting),
            Err(error) => {
                for write in waiting {
                    if !matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) {
                        table.node.discard(write.names);
                    }
                    answer(write.replies, &Err(table.explain(error.clone())));
                }
            }
        }
    }
}

fn acknowledge(table: &Arc<Body>, commit: &Commit, committed: &Committed, waiting: Vec<Waiting>) {
    let (mut backlog, placed, head) = Backlog::of(table, commit, committed);
    let (mut shares, mut answers) = (Vec::new(), Vec::new());
    for ((write, append), outcome) in
        waiting.into_iter().zip(&commit.appends).zip(&committed.outcomes)
    {
        if let Outcome::Applied(_) = outcome {
            let kept = write.shares.into_iter().map(Some).chain(std::iter::repeat_with(|| None));
            shares.extend(kept.take(append.entries.len()));
            backlog.memory.push(write.memory);
        } else {
            table.node.discard(write.names);
        }
        answers.push((write.replies, outcome.answer()));
    }
    let entries = placed.into_iter().zip(shares).map(|(placed, shares)| Ready { placed, shares });
    // The fold hears first, so that a read which follows the answer finds the write.
    let _ = table.mail.send(Mail::Committed { head, entries: entries.collect(), backlog });
    for (replies, result) in answers {
        answer(replies, &result);
    }
}
