//! Applies events to a shard: probe all keys, merge by column, append, clear the old live bits.

use std::sync::Arc;

use super::{Rejected, Shard};
use crate::chunk::CHUNK_ROWS_MAX;
use crate::gather::Pick;
use crate::index::{Address, Found};
use crate::merge::{Batch, Held, Merged, Refusal, merge};
use crate::{Chunk, Home, Keys, Part, Position, Result, Stamped};

/// The distinct keys of a batch, which has no more events than a chunk has rows.
struct Distinct {
    /// For each event, the number of its key.
    key_of: Vec<u32>,
    /// For each key, its hash and its first event.
    hashes: Vec<u64>,
    first_events: Vec<u32>,
}

impl Distinct {
    fn of(keys: &Keys) -> Self {
        const FREE: u16 = u16::MAX;
        let hashes = keys.hashes();
        let mask = (hashes.len() * 8).next_power_of_two() - 1;
        let mut table = vec![FREE; mask + 1];
        let room = || Vec::with_capacity(hashes.len());
        let mut distinct =
            Self { key_of: room(), first_events: room(), hashes: Vec::with_capacity(hashes.len()) };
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
        self.state.events += entries.iter().map(|entry| entry.len() as u64).sum::<u64>();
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
                        let event = numbered.events.take(&[0])?;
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

    /// Makes stored rows of another table the rows of their keys, whatever those held and whatever
    /// the rules are. Without a key they are added.
    pub fn put(&mut self, position: Position, chunks: Vec<Chunk>) -> Result<()> {
        assert!(position > self.state.position);
        let mut ordinal = 0;
        for chunk in chunks {
            let mut chunk = chunk.placed_at(position, ordinal);
            ordinal += chunk.rows() as u32;
            self.state.events += chunk.rows() as u64;
            if !self.schema.is_keyed() {
                self.append(chunk, std::iter::empty(), &[]);
                continue;
            }
            let Distinct { hashes, first_events, .. } = Distinct::of(&chunk.keys);
            // No sound source sends a key twice, but the index must not depend on that.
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

    fn fold_batch(&mut self, entries: &[Stamped]) -> Result<(), Refusal> {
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
        let Merged { chunk, keys, dropped } =
            merge(&self.schema, &batch, &self.held(key_of, &found))?;
        self.state.dropped_events += dropped;
        if let Some(chunk) = chunk {
            let key = |&key: &u32| found[key as usize];
            self.append(chunk, keys.iter().map(key), &hashes);
        }
        Ok(())
    }

    /// Numbers the chunks that the keys' rows are in, so that a gather lists no other.
    fn held(&self, key_of: Vec<u32>, found: &[(u32, Found)]) -> Held<'_> {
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
        Held { key_of, rows: rows.collect(), chunks, state: self.state }
    }

    /// Makes a chunk's rows the live rows of their keys. `keys` has for each row the place of its
    /// key's hash, and its old row.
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
        // A loop of its own is short enough for many of its cache misses to overlap.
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
