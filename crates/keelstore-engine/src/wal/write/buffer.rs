//! A write that stays open for a transaction: it keeps little memory, can go back to a savepoint,
//! and can be read by the transaction's own statements.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use keelstore_catalog::{Entry, LogAction, Payload};
use keelstore_core::{Events, Growth, Result, Schema, WriteTime};
use parking_lot::Mutex;

use super::{Piece, Write, concat};
use crate::runtime::TableContext;
use crate::wal::GuardedKeys;
use crate::wal::payload::EncodedPayload;

/// Buffered events become an entry once they reach this many pieces, or this many bytes.
const BUFFERED_PIECES_MAX: usize = 512;
const BUFFERED_BYTES_MAX: u64 = 1 << 20;
const KEYS_MAX: usize = 1 << 20;

/// For the hash of each buffered key, a range of event numbers that includes all its events. It
/// lets a look-up skip most entries. `None` if there are too many keys.
pub(super) type KeyEvents = Arc<Mutex<Option<HashMap<u64, Range<u64>>>>>;

/// A write's contents at one moment.
#[derive(Clone)]
pub(crate) struct OwnWrites {
    /// The schema revision that the first entry needs.
    pub revision: u64,
    pub guarded: Option<GuardedKeys>,
    schema: Arc<Schema>,
    entries: Arc<Vec<Entry>>,
    buffered: Arc<Vec<Piece>>,
    key_events: Option<KeyEvents>,
}

/// A state that a write can go back to.
#[derive(Clone)]
pub(crate) struct WriteMark {
    schema: Arc<Schema>,
    entries: usize,
    buffered: Arc<Vec<Piece>>,
    /// The numbers of events and of bytes.
    counts: [u64; 2],
    growth: Growth,
    /// The length of the read set, unless nothing had been read.
    read_keys: Option<usize>,
    guarded: Option<GuardedKeys>,
}

impl Write {
    /// [`Self::push`] for a write that may wait long for its commit, and so must keep little
    /// memory. The events of many small statements share an entry.
    pub async fn buffer(&mut self, events: Events) -> Result<()> {
        self.note_keys(&events);
        for next in self.admit(&events)? {
            // All events of an entry have one value of `now()`, which includes the time zone.
            let has_other_time =
                self.buffered.last().is_some_and(|last| last.0.now() != next.0.now());
            if has_other_time || !self.can_buffer(self.buffered.iter().chain([&next])) {
                self.encode_the_rest(false).await?;
            }
            Arc::make_mut(&mut self.buffered).push(next);
        }
        if self.can_buffer(self.buffered.iter()) {
            Ok(())
        } else {
            self.encode_the_rest(false).await
        }
    }

    /// Spares the work that makes look-ups in a long write fast.
    pub(crate) fn without_key_ranges(self) -> Self {
        Self { key_events: Some(Arc::default()), ..self }
    }

    fn can_buffer<'a>(&self, pieces: impl Iterator<Item = &'a Piece>) -> bool {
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

    fn note_keys(&mut self, events: &Events) {
        let is_tracked = self.events == 0 && self.schema.is_keyed();
        let new = || Arc::new(Mutex::new(is_tracked.then(HashMap::new)));
        let mut keys = self.key_events.get_or_insert_with(new).lock();
        keys.take_if(|keys| keys.len() + events.len() > KEYS_MAX);
        let Some(keys) = &mut *keys else { return };
        for (event, hash) in (self.events..).zip(events.keys(&self.schema).hashes()) {
            let range = keys.entry(hash).or_insert(event..event);
            *range = range.start.min(event)..range.end.max(event + 1);
        }
    }

    pub(crate) fn own_writes(&self) -> OwnWrites {
        OwnWrites {
            revision: self.first_schema.revision,
            guarded: self.guarded.clone(),
            schema: self.schema.clone(),
            entries: self.entries.clone(),
            buffered: self.buffered.clone(),
            key_events: self.key_events.clone(),
        }
    }

    pub(crate) fn mark(&self) -> WriteMark {
        WriteMark {
            schema: self.schema.clone(),
            entries: self.entries.len(),
            buffered: self.buffered.clone(),
            counts: [self.events, self.row_bytes],
            growth: self.growth.clone(),
            read_keys: self.reads.first.map(|_| self.reads.keys.len()),
            guarded: self.guarded.clone(),
        }
    }

    /// Discards everything that was added after the mark.
    pub(crate) fn roll_back(&mut self, mark: &WriteMark) {
        if self.entries.len() > mark.entries {
            let undone = Arc::make_mut(&mut self.entries).split_off(mark.entries);
            self.files.discard(undone.iter().filter_map(Entry::file).collect());
            self.batches.truncate(mark.entries);
        }
        (self.schema, self.buffered) = (mark.schema.clone(), mark.buffered.clone());
        ([self.events, self.row_bytes], self.growth) = (mark.counts, mark.growth.clone());
        self.guarded = mark.guarded.clone();
        match mark.read_keys {
            Some(len) => self.reads.keys.truncate(len),
            None => self.reads = Default::default(),
        }
    }
}

impl OwnWrites {
    /// Returns the entries to apply to a snapshot. With `hashes`, it leaves out entries that cannot
    /// concern those keys.
    pub async fn entries(
        &self,
        table: &TableContext,
        hashes: Option<&[u64]>,
    ) -> Result<Vec<Entry>> {
        let mut wanted = 0..u64::MAX;
        if let Some((hashes, keys)) = hashes.zip(self.key_events.as_ref())
            && let Some(keys) = &*keys.lock()
        {
            let ranges = hashes.iter().filter_map(|hash| keys.get(hash)).cloned();
            wanted = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
        }
        let mut next = 0;
        let mut is_wanted = |events: u64| {
            next += events;
            next - events < wanted.end && wanted.start < next
        };
        let entries =
            self.entries.iter().filter(|it| it.payload().is_none() || is_wanted(it.events()));
        let mut entries: Vec<_> = entries.cloned().collect();
        let pieces = self.buffered.iter().filter(|piece| is_wanted(piece.0.len() as u64));
        let pieces: Vec<_> = pieces.collect();
        if !pieces.is_empty() {
            let (events, bytes) = concat(pieces.into_iter())?;
            let (count, WriteTime { instant: now, utc_offset_seconds }) =
                (events.len() as u64, events.now());
            let EncodedPayload { pieces, ranges, bytes, .. } =
                EncodedPayload::new(table, &self.schema, events, 0, bytes).await?;
            let payload = Payload {
                source: None,
                events: count,
                rejected: 0,
                now,
                utc_offset_seconds,
                bytes,
                file: None,
                ranges,
            };
            entries.push(Entry {
                id: 0,
                action: LogAction::Events(payload),
                inline: pieces.concat().into(),
            });
        }
        Ok(entries)
    }
}
