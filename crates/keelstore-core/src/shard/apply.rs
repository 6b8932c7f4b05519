//! Applies events to a shard: probe all keys, merge by column, append, clear the old live bits.

use super::locate::{Located, Wanted};
use super::{Rejected, Shard};
use crate::chunk::CHUNK_ROWS_MAX;
use crate::gather::Pick;
use crate::index::{Address, Found};
use crate::merge::{Batch, ExistingRows, Merged, Refusal, merge};
use crate::{Chunk, CommittedBatch, Keys, Part, Position, Result};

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
    /// Applies the events of consecutive entries as one batch, and returns the rejected events. No
    /// checked event can cause an error.
    pub async fn apply(&mut self, entries: Vec<CommittedBatch>) -> Result<Vec<Rejected>> {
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
                match self.apply_batch(&entries).await {
                    Ok(()) => {
                        self.pack_small_chunks().await?;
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
    /// The chunks must come from [`ShardRows::recut`](crate::ShardRows::recut).
    pub async fn put(&mut self, position: Position, chunks: Vec<Chunk>) -> Result<()> {
        assert!(position > self.state.position);
        for mut chunk in chunks {
            if !self.schema.is_keyed() {
                if let Some(chunk) = self.delete_by_id(position, chunk).await? {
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
            let rows: Vec<_> = (0..hashes.len() as u32).collect();
            let wanted =
                Wanted { keys: &chunk.keys, hashes: &hashes, rows: &rows, with_cells: false };
            let Located { found, cold_searches, .. } = self.locate(&wanted).await?;
            self.cold_searches += cold_searches;
            for found in found {
                by_row[found.0 as usize] = found;
            }
            self.append(chunk, by_row.into_iter(), &hashes);
        }
        self.pack_small_chunks().await
    }

    async fn apply_batch(&mut self, entries: &[CommittedBatch]) -> Result<(), Refusal> {
        let batch = Batch::new(entries)?;
        let (key_of, hashes, located) = if self.schema.is_keyed() {
            let keys = batch.events.keys(&self.schema);
            let Distinct { mut key_of, hashes, first_events } = Distinct::of(&keys);
            let wanted =
                Wanted { keys: &keys, hashes: &hashes, rows: &first_events, with_cells: true };
            let located = self.locate(&wanted).await?;
            // From here on the keys are numbered in the order of their rows.
            let mut numbers = first_events;
            (0..)
                .zip(&located.found)
                .for_each(|(number, &(key, _))| numbers[key as usize] = number);
            key_of.iter_mut().for_each(|key| *key = numbers[*key as usize]);
            (key_of, hashes, located)
        } else {
            let len = batch.events.len();
            let (found, picks) = (vec![(0, Found::NOTHING); len], vec![Pick::NONE; len]);
            ((0..len as u32).collect(), Vec::new(), Located { found, picks, ..Located::default() })
        };
        let Located { found, picks: mut rows, mut chunks, cold_searches } = located;
        self.cold_searches += cold_searches;
        if chunks.iter().any(|chunk| chunk.has_narrow_columns) {
            // The merge needs the stored rows in the columns' present types.
            let mut picks = Vec::new();
            for row in rows.iter_mut().filter(|row| **row != Pick::NONE) {
                picks.push(std::mem::replace(row, Pick::new(0, picks.len())));
            }
            let sources: Vec<_> = chunks.iter().map(AsRef::as_ref).collect();
            let widened =
                (!picks.is_empty()).then(|| Chunk::gather(&self.schema, &sources, &picks));
            chunks = widened.transpose()?.map(Into::into).into_iter().collect();
        }
        let chunks = chunks.iter().map(AsRef::as_ref).collect();
        let existing = ExistingRows { key_of, rows, chunks, state: self.state };
        let Merged { chunk, keys, dropped } = merge(&self.schema, &batch, &existing)?;
        self.state.dropped_events += dropped;
        if let Some(chunk) = chunk {
            let key = |&key: &u32| found[key as usize];
            self.append(chunk, keys.iter().map(key), &hashes);
        }
        Ok(())
    }

    /// Makes a chunk's rows the live rows of their keys. For each row, `keys` has the index of its
    /// key in `hashes`, and the key's old row.
    fn append(
        &mut self,
        chunk: Chunk,
        keys: impl Iterator<Item = (u32, Found)> + Clone,
        hashes: &[u64],
    ) {
        let oldest_delete = chunk.delete_times().map(|times| times.0);
        self.oldest_delete = oldest_delete.into_iter().chain(self.oldest_delete).min();
        let slot = self.slots.add(Part::all_live(chunk.into()));
        if !self.schema.is_keyed() {
            return;
        }
        let (mut new_hashes, mut new_rows) = (Vec::new(), Vec::new());
        // This is a separate loop because a short loop lets many cache misses overlap.
        for (row, (_, found)) in keys.clone().enumerate().filter(|(_, key)| key.1.has_entry()) {
            self.index.repoint_found(found, Address::new(slot, row));
        }
        for (row, (key, found)) in keys.enumerate() {
            if let Some(old) = found.address() {
                self.slots.kill(old);
            }
            if !found.has_entry() {
                new_hashes.push(hashes[key as usize]);
                new_rows.push(Address::new(slot, row));
            }
        }
        self.index.reserve(new_rows.len());
        for (nth, address) in new_rows.into_iter().enumerate() {
            self.index.prefetch(&new_hashes, nth);
            self.index.insert(new_hashes[nth], address);
        }
    }
}
