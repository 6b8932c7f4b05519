//! Hands a finished write to the task that commits it, and waits for the answer.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use keelstore_catalog::records::Record;
use keelstore_catalog::{Append, FormatVersion, MergeChecks, Receipt, RejectRecord, WriterCursor};
use keelstore_core::{Error, ErrorKind, Result, Upsert};
use tokio::sync::oneshot;

use super::{Write, concat};
use crate::wal::payload::SMALL_BYTES;
use crate::wal::pending::{Answer, FailedEvent, PendingWrite, Reply};

pub(crate) enum QueuedWrite {
    Encoded(PendingWrite),
    /// A small write whose events are not encoded yet. It has no cursor and no rejects.
    Small(Reply, Write),
}

impl Write {
    /// Whether the events of this small write and of `others` can go in one entry.
    pub(in crate::wal) fn can_join(&self, others: &[Self]) -> bool {
        let sum = |(events, bytes), next: &Self| (events + next.events, bytes + next.row_bytes);
        let (events, bytes) = others.iter().fold((self.events, self.row_bytes), sum);
        let (settings, row_sizes) = (&self.wal.table.node.settings, self.wal.table.row_sizes());
        (&self.schema, &self.name) == (&others[0].schema, &others[0].name)
            && events <= settings.entry_events_max as u64
            && bytes <= 4 * SMALL_BYTES
            && bytes.max(row_sizes.bytes_copied_by(events)) <= settings.entry_bytes_max()
    }

    /// Encodes the events of small writes as one entry. If there are several, also returns them.
    pub(in crate::wal) async fn join(mut writes: Vec<Self>) -> Result<(Self, Vec<Self>)> {
        if let [only] = &mut writes[..] {
            only.encode_the_rest(true).await?;
            return Ok((writes.remove(0), writes));
        }
        let Self { wal, schema, name, .. } = &writes[0];
        let mut joined = Self::new(wal.clone(), schema.clone(), name.clone());
        let events = concat(writes.iter().flat_map(|write| write.buffered.iter()))?;
        joined.growth.add(schema, &events.0)?;
        joined.push_entries(&[Arc::new(events)], true).await?;
        Ok((joined, writes))
    }

    /// Whether the catalog's headroom cannot stand in for a look at the table's rows.
    fn needs_check(&self) -> bool {
        // Only a partial table keeps its headroom up to date: other tables' upserts cannot fail.
        let headroom = match self.schema.upsert {
            Upsert::Partial => self.wal.headroom_hint.load(Ordering::Relaxed),
            _ => 0,
        };
        self.reads.first.is_some()
            || self.growth.bound() > headroom
                && self.wal.table.node.write_version() > FormatVersion::V1
    }

    /// Finishes a write whose events are all encoded.
    pub(crate) fn pending(
        self,
        cursor: WriterCursor,
        rejects: Vec<RejectRecord>,
        replies: Vec<Reply>,
    ) -> PendingWrite {
        let (needs_check, given_rejects) = (self.needs_check(), rejects.len());
        let Self {
            first_schema: schema, name, entries, batches, memory, files, reads, skips, ..
        } = self;
        let checks = MergeChecks { growth: self.growth.bound(), ..MergeChecks::default() };
        let (revision, entries) = (schema.revision, Arc::unwrap_or_clone(entries));
        let append = Append { revision, name, entries, cursor, rejects, checks };
        PendingWrite {
            append,
            schema,
            reads,
            needs_check,
            skips,
            given_rejects,
            batches,
            memory,
            files,
            replies,
        }
    }

    /// Queues the write for its commit. That happens even if nobody waits, unless it needs a check.
    pub(crate) fn submit(
        self,
        cursor: WriterCursor,
        rejects: Vec<RejectRecord>,
    ) -> Result<oneshot::Receiver<Answer>> {
        // Check the format version here. The catalog would also refuse the entry, but that would
        // fail the other writes in the same group commit.
        let version = self.wal.table.node.write_version();
        self.entries.iter().try_for_each(|entry| entry.to_stored(version).map(drop))?;
        let (wal, (sender, answer)) = (self.wal.clone(), oneshot::channel());
        let queued = if self.buffered.is_empty() {
            let write = self.pending(cursor, rejects, vec![Reply { sender, rows: None }]);
            if write.needs_check {
                wal.send_to_be_checked(write);
                return Ok(answer);
            }
            QueuedWrite::Encoded(write)
        } else {
            QueuedWrite::Small(Reply { sender, rows: Some(self.events) }, self)
        };
        wal.queue.send(Box::new(queued)).map_err(|_| wal.table.closed())?;
        Ok(answer)
    }

    /// Commits the events with the writer's cursor and its rejects. Once this returns they are
    /// durable, and every later read sees them.
    pub async fn commit(self, cursor: WriterCursor, rejects: Vec<RejectRecord>) -> Result<Receipt> {
        self.try_commit(cursor, rejects).await?.map_err(|failed| failed.error)
    }

    /// [`Self::commit`] for a writer that needs to know which event has failed.
    pub async fn try_commit(
        mut self,
        cursor: WriterCursor,
        rejects: Vec<RejectRecord>,
    ) -> Result<Result<Receipt, FailedEvent>> {
        // Writes that share an entry have the same `now()`, and succeed or fail together.
        let may_share = matches!(cursor, WriterCursor::None)
            && rejects.is_empty()
            && self.is_small()
            && !self.schema.has_default_now()
            && !self.needs_check();
        if !may_share {
            self.encode_the_rest(true).await?;
        }
        // A source would only send the same events again, and might never learn that one of them fails.
        let wait_max = match matches!(cursor, WriterCursor::Source { .. }) && self.needs_check() {
            true => Duration::MAX,
            false => self.wal.table.node.settings.write_wait_max,
        };
        match tokio::time::timeout(wait_max, self.submit(cursor, rejects)?).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_)) | Err(_) => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "the write may or may not have been applied; \
                 one with an Idempotency-Key can safely be sent again",
            )),
        }
    }
}
