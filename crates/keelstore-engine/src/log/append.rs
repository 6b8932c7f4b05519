//! A table's `append` task. The writes that arrive during one commit share the next, so the rate
//! of writes is not bound by the rate of syncs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_core::{ErrorKind, Result};
use tokio::sync::{mpsc, oneshot};

use super::Shares;
use crate::catalog::{Append, Commit, Committed, Outcome, Receipt};
use crate::files::NewFiles;
use crate::fold::{Mail, Ready};
use crate::{FileName, Reservation, Table};

const WRITES_PER_COMMIT_MAX: usize = 512;

/// A write that waits for its commit.
pub(crate) struct Pending {
    pub append: Append,
    /// Of its first entries.
    pub shares: Vec<Shares>,
    pub memory: Reservation,
    pub files: NewFiles,
    pub reply: oneshot::Sender<Result<Receipt>>,
}

/// What a write keeps while its `append` is with the catalog.
struct Waiting {
    shares: Vec<Shares>,
    memory: Reservation,
    names: Vec<FileName>,
    _epoch: NewFiles,
    reply: oneshot::Sender<Result<Receipt>>,
}

/// A commit's claim on the table's backlog and on memory, until it has been folded.
pub(crate) struct Backlog {
    table: Arc<Table>,
    bytes: u64,
    /// Dropped after the backlog has shrunk, which wakes the writers that wait for either.
    memory: Vec<Reservation>,
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.table.backlog_bytes.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

pub(crate) async fn append(table: Arc<Table>, mut writes: mpsc::UnboundedReceiver<Pending>) {
    let world = &table.node.world;
    let writer = world.random.next();
    let mut batch = Vec::new();
    for sequence in 1.. {
        if writes.recv_many(&mut batch, WRITES_PER_COMMIT_MAX).await == 0 {
            return;
        }
        let split = |Pending { append, shares, memory, mut files, reply }| {
            (append, Waiting { shares, memory, names: files.release(), _epoch: files, reply })
        };
        let (appends, waiting): (_, Vec<_>) = batch.drain(..).map(split).unzip();
        let now = world.clock.now();
        let commit = Arc::new(Commit { table: table.id(), writer, sequence, now, appends });
        match table.node.settle(|| world.catalog.commit(commit.clone())).await {
            Ok(committed) => acknowledge(&table, &commit, &committed, waiting),
            Err(error) => {
                for write in waiting {
                    if !matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) {
                        table.node.discard(write.names);
                    }
                    let _ = write.reply.send(Err(error.clone()));
                }
            }
        }
    }
}

fn acknowledge(table: &Arc<Table>, commit: &Commit, committed: &Committed, waiting: Vec<Waiting>) {
    table.epochs.observe(committed.epoch);
    let placed = commit.entries(committed);
    let head = placed.last().map_or(committed.before.position, |last| last.position);
    let bytes = placed.iter().map(|placed| table.fold_bytes(&placed.entry)).sum();
    table.backlog_bytes.fetch_add(bytes, Ordering::SeqCst);
    let mut backlog = Backlog { table: table.clone(), bytes, memory: Vec::new() };

    let (mut shares, mut answers) = (Vec::new(), Vec::new());
    for ((write, append), outcome) in
        waiting.into_iter().zip(&commit.appends).zip(&committed.outcomes)
    {
        if let Outcome::Applied(_) = outcome {
            let kept = write.shares.into_iter().map(Some).chain(std::iter::repeat(None));
            shares.extend(kept.take(append.entries.len()));
            backlog.memory.push(write.memory);
        } else {
            table.node.discard(write.names);
        }
        answers.push((write.reply, outcome.answer()));
    }
    let entries = placed.into_iter().zip(shares).map(|(placed, shares)| Ready { placed, shares });
    // The fold hears first, so that a read which follows the answer finds the write.
    let _ = table.mail.send(Mail::Committed { head, entries: entries.collect(), backlog });
    for (reply, answer) in answers {
        let _ = reply.send(answer);
    }
}
