//! Applies events to a shard: probe all keys, merge by column, append, clear the old live bits.

use std::cell::OnceCell;
use std::sync::Arc;

use super::{Rejected, Shard};
use crate::chunk::CHUNK_ROWS_MAX;
use crate::gather::Pick;
use crate::index::{Address, Found};
use crate::merge::{Batch, ExistingRows, Merged, Refusal, merge};
use crate::{Chunk, CommittedBatch, Home, Keys, Part, Position, Result};

/// The distinct keys of a batch, which has no more events than a chunk has rows.
struct Distinct {
    /// For each event, the number of its key.
    key_of: Vec<u32>,
    /// The hash of each key. `first_events` has the first event of each key.
    hashes: Vec<u64>,
    first_events: Vec<u32>,
}

impl Distinct {
    fn of(keys: &Keys) -> Self {
        const FREE: u16 = u16::MAX;
        let hashes = keys.hashes();
        let mask = (hashes.len() * 8).next_power_of_two() - 1;
        let mut table = vec![FREE; mask + 1];
        let sized = || Vec::with_capacity(hashes.len());
        let mut distinct = Self {
            key_of: sized(),
            first_events: sized(),
            hashes: Vec::with_capacity(hashes.len()),
        };
        for (event, &hash) in hashes.iter().enumerate() {
            let mut at = hash as usize & mask;
            while table[at] != FREE {
                let first = distinct.first_events[table[at] as usize] as usize;
                if hashes[first] == hash && keys.equal(first, keys, event) {
                    break;
                }
                at = (at + 1) & mask;
            }
            if table[at] == FREE {
                table[at] = distinct.hashes.len() as u16;
                distinct.hashes.push(hash);
                distinct.first_events.push(event as u32);
            }
            distinct.key_of.push(table[at].into());
        }
        distinct
    }
}

/// Splits `entries` in two after the first `count` events.
fn cut(entries: &[CommittedBatch], mut count: usize) -> (Vec<CommittedBatch>, Vec<CommittedBatch>) {
    let (mut head, mut tail) = (Vec::new(), Vec::new());
    for entry in entries {
        if count >= entry.len() {
            head.push(entry.clone());
        } else if count == 0 {
            tail.push(entry.clone());
        } else {
            head.push(entry.slice(0..count));
            tail.push(entry.slice(count..entry.len()));
        }
        count = count.saturating_sub(entry.len());
    }
    (head, tail)
}

impl Shard {
    /// Applies the events of consecutive entries as one batch, and returns the rejected events. An
    /// error is a bug: no checked event can cause one.
    pub fn apply(&mut self, entries: Vec<CommittedBatch>) -> Result<Vec<Rejected>> {
        assert!(entries.iter().all(|entry| entry.position > self.state.position));
        self.state.events += entries.iter().map(|entry| entry.len() as u64).sum::<u64>();
        let mut rejected = Vec::new();
        let mut pending = vec![entries];
        while let Some(entries) = pending.pop() {
            let len: usize = entries.iter().map(CommittedBatch::len).sum();
            if len == 0 {
                continue;
            }
            if len <= CHUNK_ROWS_MAX {
                match self.apply_batch(&entries) {
                    Ok(()) => {
                        self.pack_small_chunks()?;
                        continue;
                    }
                    Err(Refusal::Failed(error)) => return Err(error),
                    Err(Refusal::Limit(reason)) if len == 1 => {
                        let CommittedBatch { position, committed_at, numbered } = &entries[0];
                        let event = numbered.events.take(&[0])?;
                        let (position, committed_at) = (*position, *committed_at);
                        let ordinal = numbered.ordinals[0];
                        rejected.push(Rejected { position, ordinal, committed_at, reason, event });
                        continue;
                    }
                    Err(Refusal::Limit(_)) => {}
                }
            }
            // Halving finds the events at fault, and the rest still merge in batches.
            let (head, tail) = cut(&entries, len / 2);
            pending.extend([tail, head]);
        }
        Ok(rejected)
    }

    /// Stores rows copied from another table. Each replaces its key's current row, ignoring the
    /// merge rules. In a table without a key, rows are appended, and tombstones delete rows by id.
    pub fn put(&mut self, position: Position, chunks: Vec<Chunk>) -> Result<()> {
        assert!(position > self.state.position);
        let mut ordinal = 0;
        for chunk in chunks {
            let mut chunk = chunk.placed_at(position, ordinal);
            ordinal += chunk.rows() as u32;
            if !self.schema.is_keyed() {
                if let Some(chunk) = self.delete_by_id(position, chunk)? {
                    self.state.events += chunk.rows() as u64;
                    self.append(chunk, std::iter::empty(), &[]);
                }
                continue;
            }
            self.state.events += chunk.rows() as u64;
            let Distinct { hashes, first_events, .. } = Distinct::of(&chunk.keys);
            // A correct source never sends a key twice, but the index must not depend on that.
            if hashes.len() < chunk.rows() {
                let firsts = first_events.iter().map(|&row| Pick::new(0, row as usize));
                chunk = Chunk::gather(&self.schema, &[&chunk], &firsts.collect::<Vec<_>>())?;
            }
            let mut by_row = vec![(0, Found::NOTHING); hashes.len()];
            for found in self.probe(&chunk.keys, &hashes, |row| row) {
                by_row[found.0 as usize] = found;
            }
            self.append(chunk, by_row.into_iter(), &hashes);
        }
        self.pack_small_chunks()
    }

    fn apply_batch(&mut self, entries: &[CommittedBatch]) -> Result<(), Refusal> {
        let batch = Batch::new(entries)?;
        let (key_of, hashes, found) = if self.schema.is_keyed() {
            let keys = batch.events.keys(&self.schema);
            let Distinct { mut key_of, hashes, first_events } = Distinct::of(&keys);
            let found = self.probe(&keys, &hashes, |key| first_events[key] as usize);
            // From here on the keys are numbered in the probe's order.
            let mut numbers = first_events;
            (0..).zip(&found).for_each(|(number, &(key, _))| numbers[key as usize] = number);
            key_of.iter_mut().for_each(|key| *key = numbers[*key as usize]);
            (key_of, hashes, found)
        } else {
            let len = batch.events.len();
            ((0..len as u32).collect(), Vec::new(), vec![(0, Found::NOTHING); len])
        };
        let (mut existing, widened) = (self.existing(key_of, &found), OnceCell::new());
        if existing.chunks.iter().any(|chunk| chunk.has_narrow_columns) {
            // The merge needs the stored rows in the columns' present types.
            let mut picks = Vec::new();
            for row in existing.rows.iter_mut().filter(|row| **row != Pick::NONE) {
                picks.push(std::mem::replace(row, Pick::new(0, picks.len())));
            }
            let rows = Chunk::gather(&self.schema, &existing.chunks, &picks)?;
            existing.chunks = vec![widened.get_or_init(|| rows)];
        }
        let Merged { chunk, keys, dropped } = merge(&self.schema, &batch, &existing)?;
        self.state.dropped_events += dropped;
        if let Some(chunk) = chunk {
            let key = |&key: &u32| found[key as usize];
            self.append(chunk, keys.iter().map(key), &hashes);
        }
        Ok(())
    }

    /// Collects the keys' existing rows. Only the chunks that contain those rows are listed, so
    /// that a gather does not have to handle the others.
    fn existing(&self, key_of: Vec<u32>, found: &[(u32, Found)]) -> ExistingRows<'_> {
        let mut number_of = vec![u32::MAX; self.slots.end()];
        let mut chunks: Vec<&Chunk> = Vec::new();
        let mut pick = |address: Address| {
            let number = &mut number_of[address.slot()];
            if *number == u32::MAX {
                *number = chunks.len() as u32;
                chunks.push(self.slots.chunk(address.slot()));
            }
            Pick::new(*number as usize, address.row())
        };
        let rows = found.iter().map(|(_, found)| found.address().map_or(Pick::NONE, &mut pick));
        ExistingRows { key_of, rows: rows.collect(), chunks, state: self.state }
    }

    /// Makes a chunk's rows the live rows of their keys. For each row, `keys` has the index of its
    /// key in `hashes`, and the key's old row.
    fn append(
        &mut self,
        chunk: Chunk,
        keys: impl Iterator<Item = (u32, Found)> + Clone,
        hashes: &[u64],
    ) {
        if chunk.has_deletes() {
            let times = (0..chunk.rows()).filter_map(|row| Some(chunk.delete(row)?.committed_at));
            self.oldest_delete = times.chain(self.oldest_delete).min();
        }
        let slot = self.slots.add(&Part::all_live(Arc::new(chunk), Home::Memory));
        if !self.schema.is_keyed() {
            return;
        }
        let (mut new_hashes, mut new_rows) = (Vec::new(), Vec::new());
        // This is a separate loop because a short loop lets many cache misses overlap.
        for (row, (_, found)) in
            keys.clone().enumerate().filter(|(_, key)| key.1.address().is_some())
        {
            self.index.repoint_found(found, Address::new(slot, row));
        }
        for (row, (key, found)) in keys.enumerate() {
            if let Some(old) = found.address() {
                self.slots.kill(old);
            } else {
                new_hashes.push(hashes[key as usize]);
                new_rows.push(Address::new(slot, row));
            }
        }
        self.index.reserve(new_rows.len());
        for (nth, address) in new_rows.into_iter().enumerate() {
            self.index.warm(&new_hashes, nth);
            self.index.insert(new_hashes[nth], address);
        }
    }
}
