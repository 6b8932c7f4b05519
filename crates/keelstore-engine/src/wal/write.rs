//! One write, from its first events to its acknowledgement. It may be larger than memory: its
//! payloads go to the store as they come, and one commit then makes them all visible.

mod buffer;
mod submit;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use keelstore_catalog::{Entry, FileKind, LogAction, Payload, RowSizeStats, SourceProgress};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{
    Chunk, Events, Growth, Op, Position, Result, RowId, Schema, SourceId, Upsert, WriteTime,
};
use keelstore_storage::NewFiles;

pub(crate) use buffer::{OwnWrites, WriteMark};
pub(super) use submit::QueuedWrite;

use super::Wal;
use super::payload::{EncodedPayload, SMALL_BYTES, ShardBatches};
use super::pending::NameOrigin;
use super::read_set::{GuardedKeys, ReadPoint, ReadSet};
use crate::runtime::{MemoryUse, Reservation};

/// Events that fit in one entry, with their size as rows.
type Piece = Arc<(Events, u64)>;

/// A write in progress. Nothing is visible until `commit`, and dropping the write discards it.
pub struct Write {
    wal: Arc<Wal>,
    /// The write commits only if the table still has this schema and, if `name` is set, that name.
    first_schema: Arc<Schema>,
    name: Option<String>,
    /// The schema after the write's own ALTER entries.
    schema: Arc<Schema>,
    entries: Arc<Vec<Entry>>,
    /// The events of the first entries, kept so that the applier need not read them back.
    batches: Vec<ShardBatches>,
    /// The events that are not encoded yet. They come after `entries`, and fit in one entry.
    buffered: Arc<Vec<Piece>>,
    key_events: Option<buffer::KeyEvents>,
    reads: ReadSet,
    guarded: Option<GuardedKeys>,
    growth: Growth,
    skips: Option<NameOrigin>,
    /// It goes into the next payload.
    source: Option<Arc<(SourceId, SourceProgress)>>,
    memory: Reservation,
    files: NewFiles,
    events: u64,

    /// The size of the write's events once they are rows.
    row_bytes: u64,
}

fn concat<'a>(pieces: impl Iterator<Item = &'a Piece>) -> Result<(Events, u64)> {
    let (events, bytes): (Vec<_>, Vec<u64>) = pieces.map(|piece| (&piece.0, piece.1)).unzip();
    Ok((Events::concat(&events)?, bytes.iter().sum()))
}

impl Write {
    pub(crate) fn new(wal: Arc<Wal>, schema: Arc<Schema>, name: Option<String>) -> Self {
        Self {
            first_schema: schema.clone(),
            entries: Arc::default(),
            batches: Vec::new(),
            buffered: Arc::default(),
            key_events: None,
            reads: ReadSet::default(),
            guarded: None,
            growth: Growth::default(),
            skips: None,
            source: None,
            memory: wal.table.node.memory.reservation(MemoryUse::Writes),
            files: wal.table.storage.new_files(),
            wal,
            schema,
            name,
            events: 0,

            row_bytes: 0,
        }
    }

    pub(crate) fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.buffered.is_empty()
    }

    pub(crate) fn row_bytes(&self) -> u64 {
        self.row_bytes
    }

    pub(crate) fn is_altering(&self) -> bool {
        self.schema != self.first_schema
    }

    /// Whether the write is small enough to share an entry with others.
    fn is_small(&self) -> bool {
        self.entries.is_empty() && self.row_bytes < SMALL_BYTES
    }

    /// Makes an event that cannot be merged with its stored row a reject, instead of failing the
    /// write. `origin` gets the number of events before it.
    pub fn skip_failed_events(&mut self, origin: impl Fn(u64) -> String + Send + Sync + 'static) {
        self.skips = Some(Box::new(origin));
    }

    /// Records how far the source that makes this write had read before it, if the table keeps a history.
    pub(crate) fn note_source(&mut self, id: SourceId, before: SourceProgress) {
        self.source = (!self.schema.history.is_zero()).then(|| Arc::new((id, before)));
    }

    /// Makes the write fail if any key of these events changes between `point` and the commit.
    pub(crate) fn note_read(&mut self, point: ReadPoint, events: &Events) {
        self.note_hashes(point, events.keys(&self.schema).hashes());
    }

    /// Makes the transaction's own reads of these keys fail if they have changed since `point`.
    pub(crate) fn guard(&mut self, point: ReadPoint, hashes: Vec<u64>) {
        if let Some(keys_max) = self.read_keys_max() {
            let guarded = self.guarded.get_or_insert_with(|| GuardedKeys::new(point.position));
            guarded.add(point.position, hashes, keys_max);
        }
    }

    pub(crate) fn is_guarded(&self) -> bool {
        self.guarded.is_some()
    }

    fn note_hashes(&mut self, point: ReadPoint, hashes: Vec<u64>) {
        if let Some(keys_max) = self.read_keys_max() {
            self.reads.add(point, hashes, keys_max);
        }
    }

    /// `None` after the write's own TRUNCATE: it then sees no row that another could change.
    fn read_keys_max(&self) -> Option<usize> {
        let truncates = self.entries.iter().any(|it| matches!(it.action, LogAction::Truncate));
        (!truncates).then(|| (self.wal.table.node.memory.limit() / 1024) as usize)
    }

    /// Makes the write fail if its table has any other write between `point` and the commit.
    pub(crate) fn note_read_of_all(&mut self, point: ReadPoint) {
        self.reads.add_whole_table(point);
    }

    /// Adds events, after those already added. They must have been checked against this table.
    /// After an error the write must be dropped.
    pub async fn push(&mut self, batches: Vec<Events>) -> Result<()> {
        let mut pieces = self.take_buffered()?;
        for events in batches {
            pieces.extend(self.admit(&events)?);
        }
        if pieces.len() == 1 && self.is_small() {
            self.memory.resize(self.row_bytes);
            self.buffered = Arc::new(pieces);
            return Ok(());
        }
        for some in pieces.chunks(self.wal.table.node.settings.entries_at_once()) {
            self.push_entries(some, true).await?;
        }
        Ok(())
    }

    fn take_buffered(&mut self) -> Result<Vec<Piece>> {
        Ok(match &self.buffered[..] {
            [] => Vec::new(),
            [_] => Arc::unwrap_or_clone(std::mem::take(&mut self.buffered)),
            _ => vec![Arc::new(concat(std::mem::take(&mut self.buffered).iter())?)],
        })
    }

    pub(crate) async fn encode_the_rest(&mut self, may_keep: bool) -> Result<()> {
        let pieces = self.take_buffered()?;
        self.push_entries(&pieces, may_keep).await
    }

    /// Checks that the table has the capacity for these events, and splits them into entries.
    fn admit(&mut self, events: &Events) -> Result<Vec<Piece>> {
        let merges = self.schema.upsert == Upsert::Partial || events.ops().contains(&Op::Assign);
        if self.is_altering() && merges {
            // The table's headroom says nothing of the columns that this write gives it.
            self.growth.make_unbounded();
        }
        self.growth.add(&self.schema, events)?;
        let (row_sizes, mut entries) = (self.wal.table.row_sizes(), Vec::new());
        for (range, bytes) in self.entry_ranges(events, row_sizes) {
            let ops = &events.ops()[range.clone()];

            self.events += ops.len() as u64;
            self.row_bytes += bytes;
            if ops.iter().any(|&op| !op.removes()) {
                let bytes = self.row_bytes.max(row_sizes.bytes_copied_by(self.events));
                self.wal.table.check_capacity(bytes)?;
            }
            entries.push(Arc::new((events.slice(range), bytes)));
        }
        Ok(entries)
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

    async fn push_entries(&mut self, entries: &[Piece], may_keep: bool) -> Result<()> {
        let (table, mut ids, mut encoding) = (self.wal.table.clone(), Vec::new(), Vec::new());
        for (events, bytes) in entries.iter().map(Arc::as_ref) {
            let id = *ids.push_mut(table.node.world.random.next());
            encoding.push(EncodedPayload::new(&table, &self.schema, events.clone(), id, *bytes));
        }
        let (all, mut uploads) = (try_join_all(encoding).await?, Vec::new());
        for ((id, encoded), (events, _)) in
            ids.into_iter().zip(all).zip(entries.iter().map(Arc::as_ref))
        {
            let now = events.now_if_used(&self.schema);
            let (payload, inline, upload) = self.place(encoded, events.len() as u64, now, may_keep);
            self.entries_mut().push(Entry { id, action: LogAction::Events(payload), inline });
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
        self.growth.add_stored_rows();
        // Any key may be among the rows.
        self.key_events = Some(Arc::default());
        let resident = self.memory.bytes();
        self.memory.resize(resident + bytes.min(REQUEST_BYTES_MAX as u64));
        let encoded = EncodedPayload::of_rows(&self.wal.table, schema, chunks, id, bytes).await?;
        self.memory.resize(resident);
        let (payload, inline, upload) = self.place(encoded, rows, WriteTime::default(), !is_staged);
        self.entries_mut().push(Entry { id, action: LogAction::Put(payload), inline });
        upload.await
    }

    /// Deletes rows of a table without a key. They were read at `point`, with this write on top.
    pub(crate) async fn delete_rows(
        &mut self,
        point: ReadPoint,
        mut ids: Vec<RowId>,
    ) -> Result<()> {
        self.encode_the_rest(false).await?;
        let stored = ids.iter().filter(|id| !id.is_after(point.position));
        self.note_hashes(point, stored.map(|id| id.hash()).collect());
        let own = Position(point.position.0 + self.entries.len() as u64 + 1);
        ids.iter_mut()
            .filter(|id| id.is_after(point.position))
            .for_each(|id| *id = id.relative_to(own));
        let (schema, now) = (self.schema.clone(), self.wal.table.node.world.clock.now());
        let bytes = ids.len() as u64
            * (schema.fixed_row_bytes() + 32)
            * u64::from(self.wal.table.shards().count);
        self.push_rows(&schema, Chunk::tombstones(&schema, &ids, now), bytes, false).await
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
        (
            Payload {
                events,
                rejected: 0,
                now,
                utc_offset_seconds,
                bytes,
                file,
                ranges,
                source: self.source.take(),
            },
            inline,
            upload,
        )
    }

    /// Removes and returns the write's only entry, so that a replication can stage it instead of
    /// appending it.
    pub(crate) fn take_entry(&mut self) -> Entry {
        self.entries_mut().pop().expect("rows were pushed")
    }

    /// Adds entries that were staged.
    pub(crate) fn push_staged(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries_mut().extend(entries);
    }

    pub(crate) fn starting_with(mut self, action: LogAction) -> Self {
        assert_eq!(self.events, 0);
        self.add_action(action);
        self
    }

    /// Adds an entry that has no events, after everything already added.
    pub(crate) async fn push_action(&mut self, action: LogAction) -> Result<()> {
        self.encode_the_rest(false).await?;
        self.add_action(action);
        Ok(())
    }

    fn add_action(&mut self, action: LogAction) {
        if let LogAction::Alter(schema) = &action {
            self.schema = schema.clone();
        }
        if self.batches.len() == self.entries.len() {
            self.batches.push(ShardBatches::new());
        }
        let id = self.wal.table.node.world.random.next();
        self.entries_mut().push(Entry { id, action, inline: Bytes::new() });
    }

    fn entries_mut(&mut self) -> &mut Vec<Entry> {
        Arc::make_mut(&mut self.entries)
    }
}
