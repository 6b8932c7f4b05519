//! A table's group commit task. All writes that arrive during one commit go into the next, so the
//! rate of writes is not limited by the rate of syncs. Small writes are also merged into one entry.

use std::mem::take;
use std::sync::Arc;

use keelstore_catalog::{
    AppendOutcome, Commit, CommitResult, Entry, FileName, Receipt, WriterCursor,
};
use keelstore_core::ErrorKind;
use tokio::sync::mpsc;

use super::Wal;
use super::notice::{BacklogClaim, CommitNotice, QueuedEntry};
use super::pending::{PendingWrite, Reply, answer};
use super::write::{QueuedWrite, Write};

pub(crate) const WRITES_PER_COMMIT_MAX: usize = 512;

/// A write, with the small writes that it was merged from if there were several.
type Encoded = (PendingWrite, Vec<Write>);

async fn encode_small(writes: Vec<Write>, replies: Vec<Reply>) -> Option<Encoded> {
    match Write::join(writes).await {
        Ok((write, members)) => {
            Some((write.pending(WriterCursor::None, Vec::new(), replies), members))
        }
        Err(error) => {
            answer(replies, &Err(error));
            None
        }
    }
}

/// Encodes the queued writes in order, merging neighbouring small writes into one entry.
async fn encode(queued: impl Iterator<Item = QueuedWrite>) -> Vec<Encoded> {
    let (mut queued, mut pending) = (queued.peekable(), Vec::new());
    while let Some(first) = queued.next() {
        let (mut replies, mut writes) = match first {
            QueuedWrite::Small(reply, write) => (vec![reply], vec![write]),
            QueuedWrite::Encoded(encoded) => {
                pending.push((encoded, Vec::new()));
                continue;
            }
        };
        while let Some(QueuedWrite::Small(reply, write)) = queued
            .next_if(|next| matches!(next, QueuedWrite::Small(_, write) if write.can_join(&writes)))
        {
            replies.push(reply);
            writes.push(write);
        }
        pending.extend(encode_small(writes, replies).await);
    }
    pending
}

pub(super) async fn run(wal: Arc<Wal>, mut queue: mpsc::UnboundedReceiver<Box<QueuedWrite>>) {
    let (mut writer, mut batch) = (GroupWriter::new(&wal), Vec::new());
    while queue.recv_many(&mut batch, WRITES_PER_COMMIT_MAX).await > 0 {
        let (writes, mut members): (Vec<_>, Vec<_>) =
            encode(batch.drain(..).map(|write| *write)).await.into_iter().unzip();
        wal.turn.take(writer.id, wal.table.node.settings.tick).await;
        let unproven = writer.commit(writes).await;
        wal.turn.release(writer.id);
        for (index, write) in unproven {
            if members[index].is_empty() {
                wal.send_to_be_checked(write);
                continue;
            }
            // One of the merged writes may fail, so each needs an entry of its own.
            for (member, reply) in members[index].drain(..).zip(write.replies) {
                if let Some((write, _)) = encode_small(vec![member], vec![reply]).await {
                    wal.send_to_be_checked(write);
                }
            }
        }
    }
}

/// A sequence of group commits to one table.
pub(crate) struct GroupWriter {
    wal: Arc<Wal>,
    id: u64,
    sequence: u64,
}

impl GroupWriter {
    pub fn new(wal: &Arc<Wal>) -> Self {
        Self { wal: wal.clone(), id: wal.table.node.world.random.next(), sequence: 0 }
    }

    /// Commits the writes and answers them. Those that the catalog finds unproven get no answer,
    /// and are returned with their indexes.
    pub async fn commit(&mut self, mut writes: Vec<PendingWrite>) -> Vec<(usize, PendingWrite)> {
        if writes.is_empty() {
            return Vec::new();
        }
        let (table, world) = (&self.wal.table, &self.wal.table.node.world);
        let release = |write: &mut PendingWrite| (take(&mut write.append), write.files.release());
        let (appends, names): (Vec<_>, Vec<_>) = writes.iter_mut().map(release).unzip();
        let entries = appends.iter().flat_map(|append| &append.entries);
        let now = entries.filter_map(Entry::not_before).fold(world.clock.now(), Ord::max);
        self.sequence += 1;
        let (writer, sequence) = (self.id, self.sequence);
        let commit = Arc::new(Commit { table: table.id, writer, sequence, now, appends });
        match table.node.until_settled(|| world.catalog.commit(commit.clone())).await {
            Ok(committed) => self.acknowledge(&commit, &committed, writes.into_iter().zip(names)),
            Err(error) => {
                if !matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) {
                    table.node.storage.discard(names.concat());
                }
                let error = Err(table.explain(error));
                writes.into_iter().for_each(|write| answer(write.replies, &error));
                Vec::new()
            }
        }
    }

    fn acknowledge(
        &self,
        commit: &Commit,
        committed: &CommitResult,
        writes: impl Iterator<Item = (PendingWrite, Vec<FileName>)>,
    ) -> Vec<(usize, PendingWrite)> {
        let table = &self.wal.table;
        let (mut backlog, logged, head) = BacklogClaim::of(table, commit, committed);
        let (mut batches, mut unproven) = (Vec::new(), Vec::new());
        let mut answers = Vec::<(_, keelstore_core::Result<Receipt>)>::new();
        for (index, (mut write, names)) in writes.enumerate() {
            let (append, outcome) = (&commit.appends[index], committed.outcomes[index]);
            if let AppendOutcome::Applied(_) = outcome {
                let kept = write.batches.into_iter().map(Some);
                batches
                    .extend(kept.chain(std::iter::repeat_with(|| None)).take(append.entries.len()));
                backlog.memory.push(write.memory);
            } else if outcome == AppendOutcome::Unproven {
                write.append = append.clone();
                write.files.take_back(names);
                unproven.push((index, write));
                continue;
            } else {
                table.node.storage.discard(names);
            }
            answers.push((write.replies, outcome.answer()));
        }
        let entries = logged
            .into_iter()
            .zip(batches)
            .map(|(logged, batches)| QueuedEntry { logged, batches });
        // Notify the applier first, so that a read which follows the acknowledgement finds the write.
        (self.wal.on_commit)(CommitNotice { head, entries: entries.collect(), backlog });
        for (replies, result) in answers {
            answer(replies, &result.map(Ok));
        }
        unproven
    }
}
