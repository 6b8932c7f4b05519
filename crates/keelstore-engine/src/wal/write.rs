//! One write, from its first events to its acknowledgement. It may be larger than memory: its
//! payloads go to the store as they come, and one commit then makes them all visible.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use keelstore_catalog::records::Record;
use keelstore_catalog::{
    Append, Entry, FileKind, LogAction, Payload, Receipt, RejectRecord, RowSizeStats, WriterCursor,
};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Chunk, Error, ErrorKind, Events, Op, Result, Schema, WriteTime};
use keelstore_storage::NewFiles;
use tokio::sync::oneshot;

use super::Wal;
use super::payload::{EncodedPayload, SMALL_BYTES, ShardBatches};
use crate::runtime::{MemoryUse, Reservation};

/// Buffered events become an entry once they reach this many pieces, or this many bytes.
const BUFFERED_PIECES_MAX: usize = 512;
const BUFFERED_BYTES_MAX: u64 = 1 << 20;

/// A write in progress. Nothing is visible until `commit`, and dropping the write discards it.
pub struct Write {
    wal: Arc<Wal>,
    /// The write commits only if the table still has this schema and, if `name` is set, that name.
    schema: Arc<Schema>,
    name: Option<String>,
    entries: Vec<Entry>,
    /// The events of the first entries, kept so that the applier need not read them back.
    batches: Vec<ShardBatches>,
    /// The events from [`Self::buffer`] that are not encoded yet, each piece with its size in
    /// bytes.
    buffered: Vec<(Events, u64)>,
    /// The write's events and their size in bytes, while they are few enough to share an entry with
    /// other writes.
    small: Option<(Events, u64)>,
    memory: Reservation,
    files: NewFiles,
    events: u64,
    upserts: u64,
    /// The size of the write's events once they are rows.
    row_bytes: u64,
}

fn concat<'a>(pieces: impl Iterator<Item = &'a (Events, u64)>) -> Result<(Events, u64)> {
    let (events, bytes): (Vec<_>, Vec<u64>) = pieces.map(|(events, bytes)| (events, bytes)).unzip();
    Ok((Events::concat(&events)?, bytes.iter().sum()))
}

impl Write {
    pub(crate) fn new(wal: Arc<Wal>, schema: Arc<Schema>, name: Option<String>) -> Self {
        let memory = wal.table.node.memory.reservation(MemoryUse::Writes);
        Self {
            entries: Vec::new(),
            batches: Vec::new(),
            buffered: Vec::new(),
            small: None,
            memory,
            files: wal.table.storage.new_files(),
            wal,
            schema,
            name,
            events: 0,
            upserts: 0,
            row_bytes: 0,
        }
    }

    /// Adds events, after those already added. They must have been checked against this table.
    /// After an error the write must be dropped.
    pub async fn push(&mut self, batches: Vec<Events>) -> Result<()> {
        let mut entries = self.take_unencoded()?;
        for events in batches {
            entries.extend(self.admit(&events)?);
        }
        self.push_admitted(entries).await
    }

    /// [`Self::push`] for a write that may wait long for its commit, and so must keep little
    /// memory. The events of many small statements share an entry.
    pub async fn buffer(&mut self, events: Events) -> Result<()> {
        for next in self.admit(&events)? {
            // All events of an entry have one value of `now()`, which includes the time zone.
            let has_other_time =
                self.buffered.last().is_some_and(|last| last.0.now() != next.0.now());
            if has_other_time || !self.can_buffer(self.buffered.iter().chain([&next])) {
                self.encode_the_rest(false).await?;
            }
            self.buffered.push(next);
        }
        if self.can_buffer(self.buffered.iter()) {
            Ok(())
        } else {
            self.encode_the_rest(false).await
        }
    }

    fn can_buffer<'a>(&self, pieces: impl Iterator<Item = &'a (Events, u64)>) -> bool {
        let (mut count, mut events, mut bytes) = (0, 0, 0);
        for piece in pieces {
            (count, events, bytes) = (count + 1, events + piece.0.len(), bytes + piece.1);
        }
        let settings = &self.wal.table.node.settings;
        count <= BUFFERED_PIECES_MAX
            && events <= settings.entry_events_max
            && bytes <= BUFFERED_BYTES_MAX
            && bytes.max(self.wal.table.row_sizes().bytes_copied_by(events as u64))
                <= settings.entry_bytes_max()
    }

    pub(super) fn wal(&self) -> &Arc<Wal> {
        &self.wal
    }

    fn take_unencoded(&mut self) -> Result<Vec<(Events, u64)>> {
        let (mut entries, buffered) =
            (Vec::from_iter(self.small.take()), std::mem::take(&mut self.buffered));
        if !buffered.is_empty() {
            entries.push(concat(buffered.iter())?);
        }
        Ok(entries)
    }

    pub(super) async fn encode_the_rest(&mut self, may_keep: bool) -> Result<()> {
        let entries = self.take_unencoded()?;
        self.push_entries(&entries, may_keep).await
    }

    /// Checks that the table has the capacity for these events, and splits them into entries.
    fn admit(&mut self, events: &Events) -> Result<Vec<(Events, u64)>> {
        let (row_sizes, mut entries) = (self.wal.table.row_sizes(), Vec::new());
        for (range, bytes) in self.entry_ranges(events, row_sizes) {
            let ops = &events.ops()[range.clone()];
            self.upserts += ops.iter().filter(|&&op| op == Op::Upsert).count() as u64;
            self.events += ops.len() as u64;
            self.row_bytes += bytes;
            if ops.iter().any(|&op| !op.removes()) {
                let bytes = self.row_bytes.max(row_sizes.bytes_copied_by(self.events));
                self.wal
                    .table
                    .check_capacity(self.schema.is_keyed().then_some(self.upserts), bytes)?;
            }
            entries.push((events.slice(range), bytes));
        }
        Ok(entries)
    }

    async fn push_admitted(&mut self, mut entries: Vec<(Events, u64)>) -> Result<()> {
        if self.entries.is_empty() && entries.len() == 1 && self.row_bytes < SMALL_BYTES {
            self.memory.resize(self.row_bytes);
            self.small = entries.pop();
        }
        for some in entries.chunks(self.wal.table.node.settings.entries_at_once()) {
            self.push_entries(some, true).await?;
        }
        Ok(())
    }

    /// Splits events into entries of bounded size. Returns each entry's range of events, and their
    /// size as rows.
    fn entry_ranges(&self, events: &Events, row_sizes: RowSizeStats) -> Vec<(Range<usize>, u64)> {
        let (settings, fixed) = (&self.wal.table.node.settings, self.schema.fixed_row_bytes());
        let bytes_max = settings.entry_bytes_max();
        let mut events_max = settings.entry_events_max;
        if row_sizes.bytes_copied_by(events_max as u64) > bytes_max {
            events_max = (bytes_max / row_sizes.bytes_copied_by(1)) as usize;
        }
        let whole = events.len() as u64 * fixed + events.total_size() as u64;
        if (1..=events_max).contains(&events.len()) && whole < bytes_max {
            return vec![(0..events.len(), whole)];
        }
        let (mut ranges, mut start, mut bytes) = (Vec::new(), 0, 0);
        for (event, size) in events.sizes().into_iter().enumerate() {
            bytes += fixed + size as u64;
            let end = event + 1;
            if end - start >= events_max || bytes >= bytes_max || end == events.len() {
                ranges.push((start..end, bytes));
                (start, bytes) = (end, 0);
            }
        }
        ranges
    }

    async fn push_entries(&mut self, entries: &[(Events, u64)], may_keep: bool) -> Result<()> {
        let (table, mut ids, mut encoding) = (self.wal.table.clone(), Vec::new(), Vec::new());
        for (events, bytes) in entries {
            let id = *ids.push_mut(table.node.world.random.next());
            encoding.push(EncodedPayload::new(&table, &self.schema, events.clone(), id, *bytes));
        }
        let (all, mut uploads) = (try_join_all(encoding).await?, Vec::new());
        for ((id, encoded), (events, _)) in ids.into_iter().zip(all).zip(entries) {
            let now = events.now_if_used(&self.schema);
            let (payload, inline, upload) = self.place(encoded, events.len() as u64, now, may_keep);
            self.entries.push(Entry { id, action: LogAction::Events(payload), inline });
            uploads.push(upload);
        }
        // Upload before the commit, because the catalog must never refer to a missing file. Wait
        // for all uploads even if one fails, so that none is still running when files are
        // discarded.
        join_all(uploads).await.into_iter().collect()
    }

    /// Adds an entry of another table's stored rows, which have `schema` and take about `bytes`.
    /// The payload of a staged entry is always a file, never inline.
    pub(crate) async fn push_rows(
        &mut self,
        schema: &Arc<Schema>,
        chunks: Vec<Chunk>,
        bytes: u64,
        is_staged: bool,
    ) -> Result<()> {
        let id = self.wal.table.node.world.random.next();
        let rows = chunks.iter().map(|chunk| chunk.rows() as u64).sum();
        let resident = self.memory.bytes();
        self.memory.resize(resident + bytes.min(REQUEST_BYTES_MAX as u64));
        let encoded = EncodedPayload::of_rows(&self.wal.table, schema, chunks, id, bytes).await?;
        self.memory.resize(resident);
        let (payload, inline, upload) = self.place(encoded, rows, WriteTime::default(), !is_staged);
        self.entries.push(Entry { id, action: LogAction::Put(payload), inline });
        upload.await
    }

    /// Decides whether the next entry's payload is inline or in a file. Returns the payload, its
    /// inline bytes, and the future that uploads it.
    fn place(
        &mut self,
        EncodedPayload { batches, pieces, ranges, bytes }: EncodedPayload,
        events: u64,
        WriteTime { instant: now, utc_offset_seconds }: WriteTime,
        may_keep: bool,
    ) -> (Payload, Bytes, impl Future<Output = Result<()>> + use<>) {
        let node = self.wal.table.node.clone();
        let resident = self.memory.bytes() + bytes;
        let fits = resident <= node.settings.backlog_bytes_max.min(node.memory.limit() / 8);
        let earlier = self.entries.len();
        let is_kept = may_keep && self.batches.len() == earlier && (fits || earlier == 0);
        if is_kept {
            self.memory.resize(resident);
            self.batches.push(batches);
        }
        let is_inline = is_kept && bytes <= node.settings.inline_bytes_max as u64;
        let inline = if is_inline { pieces.concat().into() } else { Bytes::new() };
        let file = (!is_inline).then(|| self.files.name(FileKind::Payload));
        let upload = async move {
            match file {
                Some(file) => node.world.store.put(&file.to_string(), pieces).await,
                None => Ok(()),
            }
        };
        (Payload { events, now, utc_offset_seconds, bytes, file, ranges }, inline, upload)
    }

    /// Removes and returns the write's only entry, so that a replication can stage it instead of
    /// appending it.
    pub(crate) fn take_entry(&mut self) -> Entry {
        self.entries.pop().expect("rows were pushed")
    }

    /// Adds entries that were staged.
    pub(crate) fn push_staged(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
    }

    pub(crate) fn starting_with(mut self, action: LogAction) -> Self {
        assert_eq!(self.events, 0);
        let id = self.wal.table.node.world.random.next();
        self.entries.push(Entry { id, action, inline: Bytes::new() });
        self.batches.push(ShardBatches::new());
        self
    }

    /// Whether the events of this small write and of `others` can go in one entry.
    pub(super) fn can_join(&self, others: &[Self]) -> bool {
        let sum = |(events, bytes), next: &Self| (events + next.events, bytes + next.row_bytes);
        let (events, bytes) = others.iter().fold((self.events, self.row_bytes), sum);
        let (settings, row_sizes) = (&self.wal.table.node.settings, self.wal.table.row_sizes());
        (&self.schema, &self.name) == (&others[0].schema, &others[0].name)
            && events <= settings.entry_events_max as u64
            && bytes <= 4 * SMALL_BYTES
            && bytes.max(row_sizes.bytes_copied_by(events)) <= settings.entry_bytes_max()
    }

    /// Encodes the events of several small writes as one entry.
    pub(super) async fn join(mut writes: Vec<Self>) -> Result<Self> {
        let joined = concat(writes.iter().flat_map(|write| &write.small))?;
        let mut first = writes.swap_remove(0);
        first.push_entries(&[joined], true).await?;
        Ok(first)
    }

    pub(super) fn pending(
        self,
        cursor: WriterCursor,
        rejects: Vec<RejectRecord>,
        replies: Vec<Reply>,
    ) -> PendingWrite {
        let Self { schema, name, entries, batches, memory, files, .. } = self;
        let append = Append { revision: schema.revision, name, entries, cursor, rejects };
        PendingWrite { append, batches, memory, files, replies }
    }

    /// Queues the write for the table's group commit task, which commits it even if nobody waits.
    pub(crate) fn submit(
        self,
        cursor: WriterCursor,
        rejects: Vec<RejectRecord>,
    ) -> Result<oneshot::Receiver<Result<Receipt>>> {
        // Check the format version here. The catalog would also refuse the entry, but that would
        // fail the other writes in the same group commit.
        let version = self.wal.table.node.write_version();
        self.entries.iter().try_for_each(|entry| entry.to_stored(version).map(drop))?;
        let (wal, (sender, answer)) = (self.wal.clone(), oneshot::channel());
        let queued = match self.small {
            Some(_) => QueuedWrite::Small(Reply { sender, rows: Some(self.events) }, self),
            None => QueuedWrite::Encoded(self.pending(
                cursor,
                rejects,
                vec![Reply { sender, rows: None }],
            )),
        };
        wal.queue.send(queued).map_err(|_| wal.table.closed())?;
        Ok(answer)
    }

    /// Commits the events with the writer's cursor and its rejects. Once this returns they are
    /// durable, and every later read sees them.
    pub async fn commit(
        mut self,
        cursor: WriterCursor,
        rejects: Vec<RejectRecord>,
    ) -> Result<Receipt> {
        if !self.buffered.is_empty() {
            self.push(Vec::new()).await?;
        }
        // Writes that share an entry have the same `now()`, and succeed or fail together.
        let needs_own_entry = !matches!(cursor, WriterCursor::None)
            || !rejects.is_empty()
            || self.schema.has_default_now();
        if let Some(small) = self.small.take_if(|_| needs_own_entry) {
            self.push_entries(&[small], true).await?;
        }
        let wait_max = self.wal.table.node.settings.write_wait_max;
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

pub(crate) enum QueuedWrite {
    Encoded(PendingWrite),
    /// A small write whose events are not encoded yet. It has no cursor and no rejects.
    Small(Reply, Write),
}

pub(crate) struct Reply {
    pub sender: oneshot::Sender<Result<Receipt>>,
    /// The number of rows in this write alone. It is set if the write may share its entry.
    pub rows: Option<u64>,
}

/// A write that waits for its commit.
pub(crate) struct PendingWrite {
    pub append: Append,
    /// The shard batches of the write's first entries.
    pub batches: Vec<ShardBatches>,
    pub memory: Reservation,
    pub files: NewFiles,
    pub replies: Vec<Reply>,
}
