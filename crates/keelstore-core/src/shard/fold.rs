//! Applies events to a shard: probe all keys, merge by column, append, clear the old live bits.

use std::sync::Arc;

use arrow::array::UInt32Array;

use super::{Rejected, Shard};
use crate::chunk::CHUNK_ROWS_MAX;
use crate::index::Address;
use crate::merge::{Batch, Held, Merged, Refusal, merge};
use crate::{Chunk, Home, Keys, Part, Result, Stamped};

/// The distinct keys of a batch.
#[derive(Default)]
struct Distinct {
    /// For each event, the number of its key.
    key_of: Vec<u32>,
    /// For each key, its hash, its first event and its live row.
    hashes: Vec<u64>,
    first_events: Vec<u32>,
    addresses: Vec<Option<Address>>,
}

impl Distinct {
    fn of(keys: &Keys) -> Self {
        const FREE: u32 = u32::MAX;
        let hashes = keys.hashes();
        let mask = (hashes.len() * 4).next_power_of_two() - 1;
        let mut table = vec![FREE; mask + 1];
        let mut distinct = Self::default();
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
                table[at] = distinct.hashes.len() as u32;
                distinct.hashes.push(hash);
                distinct.first_events.push(event as u32);
            }
            distinct.key_of.push(table[at]);
        }
        distinct
    }
}

/// Cuts entries after their first `count` events.
fn cut(entries: &[Stamped], mut count: usize) -> (Vec<Stamped>, Vec<Stamped>) {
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
    /// Applies the events of consecutive entries as one batch, and gives those that it rejected.
    /// An error is a bug: no checked event can cause one.
    pub fn fold(&mut self, entries: Vec<Stamped>) -> Result<Vec<Rejected>> {
        assert!(entries.iter().all(|entry| entry.position > self.state.position));
        let mut rejected = Vec::new();
        let mut pending = vec![entries];
        while let Some(entries) = pending.pop() {
            let len: usize = entries.iter().map(Stamped::len).sum();
            if len == 0 {
                continue;
            }
            if len <= CHUNK_ROWS_MAX {
                match self.fold_batch(&entries) {
                    Ok(()) => {
                        self.pack_small_chunks()?;
                        continue;
                    }
                    Err(Refusal::Failed(error)) => return Err(error),
                    Err(Refusal::Limit(reason)) if len == 1 => {
                        let Stamped { position, committed_at, numbered } = &entries[0];
                        let event = numbered.events.take(&UInt32Array::from(vec![0]))?;
                        let (position, committed_at) = (*position, *committed_at);
                        rejected.push(Rejected { position, committed_at, reason, event });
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

    fn fold_batch(&mut self, entries: &[Stamped]) -> Result<(), Refusal> {
        let batch = Batch::new(entries)?;
        let mut distinct = Distinct::default();
        if self.schema.is_keyed() {
            let keys = batch.events.keys(&self.schema);
            distinct = Distinct::of(&keys);
            let first_event = |key: usize| distinct.first_events[key] as usize;
            distinct.addresses = self.probe(&keys, &distinct.hashes, first_event);
        } else {
            distinct.key_of = (0..batch.events.len() as u32).collect();
            distinct.addresses = vec![None; batch.events.len()];
        }
        let held = self.held(std::mem::take(&mut distinct.key_of), &distinct.addresses);
        let Merged { chunk, keys, dropped } = merge(&self.schema, &batch, &held)?;
        self.state.dropped_events += dropped;
        if let Some(chunk) = chunk {
            self.append(chunk, &keys, &distinct);
        }
        Ok(())
    }

    /// Numbers the chunks that the addresses touch, so that a gather lists no other.
    fn held(&self, key_of: Vec<u32>, addresses: &[Option<Address>]) -> Held<'_> {
        let mut number_of = vec![u32::MAX; self.slots.end()];
        let mut chunks: Vec<&Chunk> = Vec::new();
        let mut pick = |address: Address| {
            let number = &mut number_of[address.slot()];
            if *number == u32::MAX {
                *number = chunks.len() as u32;
                chunks.push(self.slots.chunk(address.slot()));
            }
            (*number as usize, address.row())
        };
        let rows = addresses.iter().map(|address| address.map(&mut pick)).collect();
        Held { key_of, rows, chunks, expired_before: self.state.expired_before }
    }

    /// Makes a chunk's rows the live rows of their keys.
    fn append(&mut self, chunk: Chunk, keys: &[u32], distinct: &Distinct) {
        if chunk.has_deletes() {
            let times = (0..chunk.rows()).filter_map(|row| Some(chunk.delete(row)?.committed_at));
            self.oldest_delete = times.chain(self.oldest_delete).min();
        }
        let slot = self.slots.add(&Part::all_live(Arc::new(chunk), Home::Memory));
        if !self.schema.is_keyed() {
            return;
        }
        let is_new = |key: &&u32| distinct.addresses[**key as usize].is_none();
        self.index.reserve(keys.iter().filter(is_new).count());
        for (row, &key) in keys.iter().enumerate() {
            let (hash, address) = (distinct.hashes[key as usize], Address::new(slot, row));
            match distinct.addresses[key as usize] {
                None => self.index.insert(hash, address),
                Some(old) => {
                    let moved = self.index.repoint(hash, |found| found == old, address);
                    self.slots.kill(moved.expect("a live row is indexed"));
                }
            }
        }
    }
}
