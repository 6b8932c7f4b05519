//! One replica of a shard: its rows, and the index from key to row.
//!
//! - Every key has at most one live row.
//! - The key index points only at live rows. It has all those in memory, and those of some segments.
//!   The rows of the other segments are **cold**: they are found through their segments' key pages.
//! - Rows never change. An update appends a new row and clears the old one's live bit.
//! - The rows are a function of the log alone: no clock, no random number, and nothing that a cache holds.
//!
//! A step that needs a segment's cells waits for them. If they cannot be loaded, it fails midway, and the
//! shard must be thrown away.
//!
//! `locate` finds the rows of keys, `apply` applies events and copied rows, `remove` handles TRUNCATE,
//! expiry and retention, `adopt` moves rows to other chunks without changing any, and `indexing` moves
//! segments into the key index and out of it.

mod adopt;
mod apply;
mod indexing;
mod locate;
mod remove;
mod slots;

use std::collections::HashMap;
use std::sync::Arc;

pub use slots::ShardSizes;

use crate::index::{Address, KeyIndex};
use crate::probe::{Probe, address_of};
use crate::{Error, Events, HashRange, Micros, Position, Result, Schema, ShardState, Snapshot};
use remove::Removal;
use slots::Slots;

/// A committed event that changed nothing, because the merged row would have exceeded a limit.
#[derive(Clone, Debug)]
pub struct Rejected {
    pub position: Position,
    pub ordinal: u32,
    pub committed_at: Micros,
    pub reason: Error,
    pub event: Events,
}

pub struct Shard {
    schema: Arc<Schema>,
    hashes: HashRange,
    state: ShardState,
    slots: Slots,
    index: KeyIndex,
    /// A lower bound on the commit times of the deletes that have not expired.
    oldest_delete: Option<Micros>,
    /// The removals since the last checkpoint.
    removals: Vec<(Position, Removal)>,
    /// How many written keys were searched for in key pages, since a segment was last indexed.
    cold_searches: usize,
}

impl Shard {
    /// The number of chunks at which a shard takes no more rows. They can have about three billion.
    pub const CHUNKS_MAX: usize = Address::SLOTS_MAX / 4 * 3;
    /// Builds a shard that has a snapshot's rows. It reads no segment, so all their rows are cold.
    pub fn load(Snapshot { schema, hashes, state, parts }: Snapshot) -> Self {
        let (slots, index, oldest_delete, removals, cold_searches) = Default::default();
        let mut shard =
            Self { schema, hashes, state, slots, index, oldest_delete, removals, cold_searches };
        for part in parts.iter() {
            let slot = shard.slots.add(part.clone());
            shard.slots.note_expiry(slot, state.cut_offs.expired_before, None);
            if let Some(chunk) = part.chunk.in_memory().filter(|_| shard.schema.is_keyed()) {
                let hashes = chunk.keys.hashes_of(part.live.set_indices());
                shard.index.reserve(hashes.len());
                for (hash, row) in hashes.into_iter().zip(part.live.set_indices()) {
                    shard.index.insert(hash, Address::new(slot, row));
                }
            }
        }
        shard.oldest_delete = shard.slots.oldest_delete();
        shard
    }

    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    pub fn hashes(&self) -> HashRange {
        self.hashes
    }

    pub fn state(&self) -> ShardState {
        self.state
    }

    /// Records that every entry up to `position` has been applied.
    pub fn advance(&mut self, position: Position) {
        assert!(position >= self.state.position);
        self.state.position = position;
    }

    /// Takes a snapshot. A bitmap that it shares is copied when the next row dies.
    pub fn snapshot(&mut self) -> Snapshot {
        let parts = self.slots.parts();
        self.with_parts(parts)
    }

    fn with_parts(&self, parts: Arc<[crate::Part]>) -> Snapshot {
        Snapshot { schema: self.schema.clone(), hashes: self.hashes, state: self.state, parts }
    }

    pub fn sizes(&self) -> ShardSizes {
        let removed: u64 = self.removals.iter().map(|(_, removal)| removal.bytes()).sum();
        ShardSizes { memory_bytes: self.slots.sizes.memory_bytes + removed, ..self.slots.sizes }
    }

    pub fn index_bytes(&self) -> u64 {
        self.index.bytes()
    }

    pub fn is_nearly_full(&self) -> bool {
        self.slots.len() > Self::CHUNKS_MAX
    }

    pub fn oldest_delete(&self) -> Option<Micros> {
        self.oldest_delete
    }

    /// Fails if anything else has written to the cached blocks of a segment.
    pub fn check_segments(&self) -> Result<()> {
        self.slots.segments.values().try_for_each(|it| it.segment.check_unchanged())
    }

    /// Finds the rows in memory that may have these key hashes, for an [`Overlay`](crate::Overlay).
    pub fn probe_hashes(&mut self, hashes: &[u64]) -> Probe {
        let mut rows = HashMap::<_, Vec<_>>::new();
        for (nth, &hash) in hashes.iter().enumerate() {
            self.index.prefetch(hashes, nth);
            self.index.find(hash, |at| {
                if let Some(chunk) = self.slots.chunk(at.slot()).in_memory() {
                    rows.entry(address_of(chunk)).or_default().push(at.row());
                }
                false
            });
        }
        Probe { parts: self.slots.parts_of(&self.slots.in_memory()), rows }
    }

    /// Applies the change of the table's definition at `position`.
    pub fn alter(&mut self, position: Position, schema: Arc<Schema>) {
        self.slots.alter(&self.schema, &schema);
        if schema.retention != self.schema.retention {
            self.state.lift(position);
        }
        self.schema = schema;
    }
}
