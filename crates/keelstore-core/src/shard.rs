//! One replica of a shard: its rows, and the index from key to row.
//!
//! - Every key has at most one live row, and the index points at exactly the live rows.
//! - Rows never change. An update appends a new row and clears the old one's live bit.
//! - The state is a function of the log alone: no clock, no random number, no I/O.
//!
//! `apply` applies events and copied rows, `remove` handles TRUNCATE, expiry and retention, and
//! `adopt` moves rows to other chunks without changing any.

mod adopt;
mod apply;
mod remove;
mod slots;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::gather::Pick;
use crate::index::{Address, Found, KeyIndex};
use crate::probe::{Probe, address_of};
use crate::{
    Chunk, Error, Events, Home, Keys, Micros, Part, Position, Result, Schema, ShardState, Snapshot,
};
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
    state: ShardState,
    slots: Slots,
    index: KeyIndex,
    /// A lower bound on the commit times of the deletes that have not expired.
    oldest_delete: Option<Micros>,
    /// The removals since the last checkpoint.
    removals: Vec<(Position, Removal)>,
}

impl Shard {
    /// Builds a shard from a checkpoint's parts. With no parts, the shard is empty.
    pub fn load(schema: Arc<Schema>, state: ShardState, parts: Vec<Part>) -> Self {
        let (slots, index) = Default::default();
        let mut shard =
            Self { schema, state, slots, index, oldest_delete: None, removals: Vec::new() };
        if shard.schema.is_keyed() {
            shard.index.reserve(parts.iter().map(|part| part.live_rows).sum());
        }
        for part in parts {
            let slot = shard.slots.add(&part);
            if shard.schema.is_keyed() {
                let hashes = part.chunk.keys.hashes_of(part.live.set_indices());
                for (nth, row) in part.live.set_indices().enumerate() {
                    shard.index.warm(&hashes, nth);
                    shard.index.insert(hashes[nth], Address::new(slot, row));
                }
            }
        }
        shard.oldest_delete = shard.find_oldest_delete();
        shard
    }

    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    pub fn state(&self) -> ShardState {
        self.state
    }

    /// Records that every entry up to `position` has been applied.
    pub fn advance(&mut self, position: Position) {
        assert!(position >= self.state.position);
        self.state.position = position;
    }

    /// Takes a snapshot. Only the bitmaps that changed since the last snapshot are copied.
    pub fn snapshot(&mut self) -> Snapshot {
        Snapshot { schema: self.schema.clone(), state: self.state, parts: self.slots.parts() }
    }

    /// The bytes of the rows that are in no segment yet.
    pub fn memory_bytes(&self) -> u64 {
        self.slots.memory_bytes()
    }

    /// Returns the size and number of all rows, dead ones included, in memory and in segments.
    pub fn bytes_and_rows(&self) -> (u64, u64) {
        self.slots.bytes_and_rows()
    }

    pub fn index_bytes(&self) -> u64 {
        self.index.bytes()
    }

    /// Whether the shard is near the most rows that an address can name, about four billion.
    pub fn is_nearly_full(&self) -> bool {
        self.slots.len() > Address::SLOTS_MAX / 4 * 3
    }

    pub fn oldest_delete(&self) -> Option<Micros> {
        self.oldest_delete
    }

    /// Returns the current row of each of `keys` that this shard has, without duplicates. It uses
    /// the key index and scans nothing.
    pub fn look_up(&self, keys: &Keys) -> Result<Vec<Part>> {
        let found = self.probe(keys, &keys.hashes(), |key| key);
        let mut found: Vec<_> = found.iter().filter_map(|(_, found)| found.address()).collect();
        found.sort_by_key(|address| (address.slot(), address.row()));
        found.dedup();
        let part = |rows: &[Address]| {
            let picks: Vec<_> = rows.iter().map(|address| Pick::new(0, address.row())).collect();
            let chunk = Chunk::gather(&self.schema, &[self.slots.chunk(rows[0].slot())], &picks)?;
            Ok(Part::all_live(Arc::new(chunk), Home::Memory))
        };
        found.chunk_by(|a, b| a.slot() == b.slot()).map(part).collect()
    }

    /// Fails if a file that a look-up of these keys would read has been written to.
    pub fn check_files_of(&self, keys: &Keys) -> Result<()> {
        let mut slots = BTreeSet::new();
        for hash in keys.hashes() {
            self.index.find(hash, |at| {
                slots.insert(at.slot());
                false
            });
        }
        let mut files = slots.into_iter().filter_map(|slot| self.slots.chunk(slot).file.as_ref());
        files.try_for_each(|file| file.check_unchanged())
    }

    /// Finds the rows that may have these key hashes, for an [`Overlay`](crate::Overlay).
    pub fn probe_hashes(&mut self, hashes: &[u64]) -> Probe {
        let mut rows = HashMap::<_, Vec<_>>::new();
        for (nth, &hash) in hashes.iter().enumerate() {
            self.index.warm(hashes, nth);
            self.index.find(hash, |at| {
                rows.entry(address_of(self.slots.chunk(at.slot()))).or_default().push(at.row());
                false
            });
        }
        Probe { parts: self.slots.parts(), rows }
    }

    /// Looks keys up in the index. Returns each key's index in `hashes` with its live row. `row_of`
    /// maps an index in `hashes` to a row of `keys`.
    ///
    /// The results are grouped by chunk, so that reading the rows in that order touches few pages
    /// at a time. That matters because a TLB miss costs several cache misses.
    fn probe(
        &self,
        keys: &Keys,
        hashes: &[u64],
        row_of: impl Fn(usize) -> usize,
    ) -> Vec<(u32, Found)> {
        let find = |nth: usize| {
            self.index.warm(hashes, nth);
            (nth as u32, self.index.find(hashes[nth], |_| true))
        };
        let mut found: Vec<_> = (0..hashes.len()).map(find).collect();
        if found.len() > self.slots.end() {
            found = self.by_slot(&found);
        }
        let stored = |address: Address| &self.slots.chunk(address.slot()).keys;
        for block in found.chunks_mut(128) {
            let rows = block.iter().filter_map(|(_, found)| found.address());
            std::hint::black_box(rows.fold(0, |all, at| all ^ stored(at).touch(at.row())));
            for (nth, candidate) in block {
                let is_key = |at: Address| keys.equal(row_of(*nth as usize), stored(at), at.row());
                if candidate.address().is_some_and(|address| !is_key(address)) {
                    *candidate = self.index.find(hashes[*nth as usize], is_key);
                }
            }
        }
        found
    }

    /// Sorts probe results by slot with a counting sort. Keys that have no row come last.
    fn by_slot(&self, found: &[(u32, Found)]) -> Vec<(u32, Found)> {
        let slot = |found: Found| found.address().map_or(self.slots.end(), Address::slot);
        let mut next = vec![0; self.slots.end() + 2];
        found.iter().for_each(|item| next[slot(item.1) + 1] += 1);
        (1..next.len()).for_each(|slot| next[slot] += next[slot - 1]);
        let mut sorted = found.to_vec();
        for &item in found {
            sorted[next[slot(item.1)]] = item;
            next[slot(item.1)] += 1;
        }
        sorted
    }

    /// Whether the index points at every live row and at nothing else.
    pub fn index_is_sound(&self) -> bool {
        if !self.schema.is_keyed() {
            return self.index.len() == 0;
        }
        let mut live_rows = 0;
        for slot in self.slots.in_use() {
            let rows = self.slots.live_rows(slot);
            let keys = &self.slots.chunk(slot).keys;
            let found = self.probe(keys, &keys.hashes_of(rows.iter().copied()), |n| rows[n]);
            let is_own = |&(n, found): &(u32, Found)| {
                found.address() == Some(Address::new(slot, rows[n as usize]))
            };
            if !found.iter().all(is_own) {
                return false;
            }
            live_rows += rows.len();
        }
        live_rows == self.index.len()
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
