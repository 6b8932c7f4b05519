//! One write, from its first events to its acknowledgement. It may be larger than memory: its
//! payloads go to the store as they come, and one commit then makes them all visible.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Chunk, Error, ErrorKind, Events, Op, Result, Schema, WriteTime};
use tokio::sync::oneshot;

use super::append::{Queued, Reply};
use super::payload::{Encoded, SMALL_BYTES};
use super::{Action, Entry, Payload, Pending, Shares};
use crate::body::{Body, Extent};
use crate::catalog::{Append, Cursor, Receipt, RejectRecord};
use crate::files::{FileKind, NewFiles};
use crate::{Reservation, Use};

/// So many pieces, or bytes, of held events make an entry.
const HELD_PIECES_MAX: usize = 512;
const HELD_BYTES_MAX: u64 = 1 << 20;

/// Nothing of it is visible until `commit`. Dropping it discards it.
pub struct Write {
    table: Arc<Body>,
    /// It commits only while the table has this schema and, if it was addressed by one, this name.
    schema: Arc<Schema>,
    name: Option<String>,
    entries: Vec<Entry>,
    /// The first entries' events, which spare the fold reading them back.
    shares: Vec<Shares>,
    /// The last events of [`Self::hold`], each piece with its bytes.
    held: Vec<(Events, u64)>,
    /// Its events and their bytes, while they are so few that they could share an entry with
    /// others.
    few: Option<(Events, u64)>,
    memory: Reservation,
    files: NewFiles,
    events: u64,
    upserts: u64,
    /// Of its events, as rows.
    row_bytes: u64,
}

fn concat<'a>(pieces: impl Iterator<Item = &'a (Events, u64)>) -> Result<(Events, u64)> {
    let (events, bytes): (Vec<_>, Vec<u64>) = pieces.map(|(events, bytes)| (events, bytes)).unzip();
    Ok((Events::concat(&events)?, bytes.iter().sum()))
}

impl Write {
    pub(crate) fn new(table: Arc<Body>, schema: Arc<Schema>, name: Option<String>) -> Self {
        let memory = table.node.memory.reservation(Use::Writes);
        Self {
            entries: Vec::new(),
            shares: Vec::new(),
            held: Vec::new(),
            few: None,
            memory,
            files: table.new_files(),
            table,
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
    pub async fn hold(&mut self, events: Events) -> Result<()> {
        for next in self.admit(&events)? {
            if !self.can_hold(self.held.iter().chain([&next])) {
                self.encode_the_rest(false).await?;
            }
            self.held.push(next);
        }
        if self.can_hold(self.held.iter()) { Ok(()) } else { self.encode_the_rest(false).await }
    }

    fn can_hold<'a>(&self, pieces: impl Iterator<Item = &'a (Events, u64)>) -> bool {
        let (mut count, mut events, mut bytes) = (0, 0, 0);
        for piece in pieces {
            (count, events, bytes) = (count + 1, events + piece.0.len(), bytes + piece.1);
        }
        let settings = &self.table.node.settings;
        count <= HELD_PIECES_MAX
            && events <= settings.entry_events_max
            && bytes <= HELD_BYTES_MAX
            && bytes.max(self.table.extent().copied_by(events as u64)) <= settings.entry_bytes_max()
    }

    pub(super) fn table(&self) -> &Arc<Body> {
        &self.table
    }

    fn take_unencoded(&mut self) -> Result<Vec<(Events, u64)>> {
        let (mut entries, held) = (Vec::from_iter(self.few.take()), std::mem::take(&mut self.held));
        if !held.is_empty() {
            entries.push(concat(held.iter())?);
        }
        Ok(entries)
    }

    pub(super) async fn encode_the_rest(&mut self, may_keep: bool) -> Result<()> {
        let entries = self.take_unencoded()?;
        self.push_entries(&entries, may_keep).await
    }

    /// Counts events against the table's room, and gives them as entries.
    fn admit(&mut self, events: &Events) -> Result<Vec<(Events, u64)>> {
        let (extent, mut entries) = (self.table.extent(), Vec::new());
        for (range, bytes) in self.entry_ranges(events, extent) {
            let ops = &events.ops()[range.clone()];
            self.upserts += ops.iter().filter(|&&op| op == Op::Upsert).count() as u64;
            self.events += ops.len() as u64;
            self.row_bytes += bytes;
            if ops.iter().any(|&op| !op.removes()) {
                let bytes = self.row_bytes.max(extent.copied_by(self.events));
                self.table.check_room(self.schema.is_keyed().then_some(self.upserts), bytes)?;
            }
            entries.push((events.slice(range), bytes));
        }
        Ok(entries)
    }

    async fn push_admitted(&mut self, mut entries: Vec<(Events, u64)>) -> Result<()> {
        if self.entries.is_empty() && entries.len() == 1 && self.row_bytes < SMALL_BYTES {
            self.memory.resize(self.row_bytes);
            self.few = entries.pop();
        }
        for some in entries.chunks(self.table.node.settings.entries_at_once()) {
            self.push_entries(some, true).await?;
        }
        Ok(())
    }

    /// Cuts events into entries of bounded size, and gives each with the bytes of its events as
    /// rows.
    fn entry_ranges(&self, events: &Events, extent: Extent) -> Vec<(Range<usize>, u64)> {
        let (settings, fixed) = (&self.table.node.settings, self.schema.fixed_row_bytes());
        let bytes_max = settings.entry_bytes_max();
        let mut events_max = settings.entry_events_max;
        if extent.copied_by(events_max as u64) > bytes_max {
            events_max = (bytes_max / extent.copied_by(1)) as usize;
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
        let (table, mut ids, mut encoding) = (self.table.clone(), Vec::new(), Vec::new());
        for (events, bytes) in entries {
            let id = *ids.push_mut(table.node.world.random.next());
            encoding.push(Encoded::new(&table, &self.schema, events.clone(), id, *bytes));
        }
        let (all, mut uploads) = (try_join_all(encoding).await?, Vec::new());
        for ((id, encoded), (events, _)) in ids.into_iter().zip(all).zip(entries) {
            let (payload, inline, upload) =
                self.place(encoded, events.len() as u64, events.now(), may_keep);
            self.entries.push(Entry { id, action: Action::Events(payload), inline });
            uploads.push(upload);
        }
        // Store first: the catalog must never name a missing file. All end before any is discarded.
        join_all(uploads).await.into_iter().collect()
    }

    /// Adds an entry of another table's stored rows, which have `schema` and take about `bytes`.
    /// One that is to be staged always has a file.
    pub(crate) async fn push_rows(
        &mut self,
        schema: &Arc<Schema>,
        chunks: Vec<Chunk>,
        bytes: u64,
        is_staged: bool,
    ) -> Result<()> {
        let id = self.table.node.world.random.next();
        let rows = chunks.iter().map(|chunk| chunk.rows() as u64).sum();
        let resident = self.memory.bytes();
        self.memory.resize(resident + bytes.min(REQUEST_BYTES_MAX as u64));
        let encoded = Encoded::of_rows(&self.table, schema, chunks, id, bytes).await?;
        self.memory.resize(resident);
        let (payload, inline, upload) = self.place(encoded, rows, WriteTime::default(), !is_staged);
        self.entries.push(Entry { id, action: Action::Put(payload), inline });
        upload.await
    }

    /// Decides where the next entry's payload lies. Gives it, its inline bytes, and what stores it.
    fn place(
        &mut self,
        Encoded { shares, pieces, ranges, bytes }: Encoded,
        events: u64,
        WriteTime { instant: now, utc_offset_seconds }: WriteTime,
        may_keep: bool,
    ) -> (Payload, Bytes, impl Future<Output = Result<()>> + use<>) {
        let node = self.table.node.clone();
        let resident = self.memory.bytes() + bytes;
        let fits = resident <= node.settings.backlog_bytes_max.min(node.memory.limit() / 8);
        let earlier = self.entries.len();
        let is_kept = may_keep && self.shares.len() == earlier && (fits || earlier == 0);
        if is_kept {
            self.memory.resize(resident);
            self.shares.push(shares);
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

    /// Its one entry, for a cursor that stages it instead.
    pub(crate) fn take_entry(&mut self) -> Entry {
        self.entries.pop().expect("rows were pushed")
    }

    /// Adds entries that were staged.
    pub(crate) fn push_staged(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
    }

    pub(crate) fn starting_with(mut self, action: Action) -> Self {
        assert_eq!(self.events, 0);
        let id = self.table.node.world.random.next();
        self.entries.push(Entry { id, action, inline: Bytes::new() });
        self.shares.push(Shares::new());
        self
    }

    /// Whether one entry can hold the few events of all these writes and of this one.
    pub(super) fn can_join(&self, others: &[Self]) -> bool {
        let sum = |(events, bytes), next: &Self| (events + next.events, bytes + next.row_bytes);
        let (events, bytes) = others.iter().fold((self.events, self.row_bytes), sum);
        let (settings, extent) = (&self.table.node.settings, self.table.extent());
        (&self.schema, &self.name) == (&others[0].schema, &others[0].name)
            && events <= settings.entry_events_max as u64
            && bytes <= 4 * SMALL_BYTES
            && bytes.max(extent.copied_by(events)) <= settings.entry_bytes_max()
    }

    /// Encodes the few events of some writes as one entry.
    pub(super) async fn join(mut writes: Vec<Self>) -> Result<Self> {
        let joined = concat(writes.iter().flat_map(|write| &write.few))?;
        let mut first = writes.swap_remove(0);
        first.push_entries(&[joined], true).await?;
        Ok(first)
    }

    pub(super) fn pending(
        self,
        cursor: Cursor,
        rejects: Vec<RejectRecord>,
        replies: Vec<Reply>,
    ) -> Pending {
        let Self { schema, name, entries, shares, memory, files, .. } = self;
        let append = Append { revision: schema.revision, name, entries, cursor, rejects };
        Pending { append, shares, memory, files, replies }
    }

    /// Hands the write to the table's `append` task, which commits it even if nobody waits.
    pub(crate) fn submit(
        self,
        cursor: Cursor,
        rejects: Vec<RejectRecord>,
    ) -> Result<oneshot::Receiver<Result<Receipt>>> {
        let (table, (sender, answer)) = (self.table.clone(), oneshot::channel());
        let queued = match self.few {
            Some(_) => Queued::Few(Reply { sender, rows: Some(self.events) }, self),
            None => {
                Queued::Encoded(self.pending(cursor, rejects, vec![Reply { sender, rows: None }]))
            }
        };
        table.appends.send(queued).map_err(|_| table.closed())?;
        Ok(answer)
    }

    /// Commits the events with the writer's cursor and its rejects. Once this returns they are
    /// durable, and every later read sees them.
    pub async fn commit(mut self, cursor: Cursor, rejects: Vec<RejectRecord>) -> Result<Receipt> {
        if !self.held.is_empty() {
            self.push(Vec::new()).await?;
        }
        // The writes in one entry have one `now()`, and pass or fail together.
        let needs_own_entry =
            !matches!(cursor, Cursor::None) || !rejects.is_empty() || self.schema.has_default_now();
        if let Some(few) = self.few.take_if(|_| needs_own_entry) {
            self.push_entries(&[few], true).await?;
        }
        let wait_max = self.table.node.settings.write_wait_max;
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
