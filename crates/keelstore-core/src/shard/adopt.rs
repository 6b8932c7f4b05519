//! Moves rows to other chunks: into a checkpoint's segments, or from many small chunks into one.
//!
//! A copy replaces a row only if it has the row's position and ordinal. A matching key, version or
//! file offset is not enough, because the key may have been written again since the copy was made.

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;

use super::Shard;
use super::remove::{Removal, has_expired};
use crate::index::Address;
use crate::{Chunk, Home, Part, Position, Result, Rewrite, Schema, SegmentId};

/// The row limits of two size tiers. Chunks below a limit are packed together once there are
/// [`SMALL_CHUNKS_MAX`] of them. Two tiers keep a stream of single-row writes from copying a large
/// chunk again and again.
const SMALL_CHUNK_ROWS: [usize; 2] = [64, 4096];
const SMALL_CHUNKS_MAX: usize = 16;
const SMALL_CHUNK_BYTES: u64 = 2 << 20;

impl Shard {
    /// Switches to a checkpoint at `position`, which this shard has reached or passed. `listed`
    /// names all the checkpoint's segments, and `added` contains the chunks of the new ones, in the
    /// checkpoint's `schema`. Returns how many added rows have changed since the checkpoint, and so
    /// are dead from the start.
    pub fn adopt(
        &mut self,
        position: Position,
        schema: &Schema,
        listed: &[SegmentId],
        added: Vec<Part>,
    ) -> usize {
        assert!(position <= self.state.position);
        self.removals.retain(|(at, _)| *at > position);
        let (mut outdated, mut deleted) = (0, Vec::new());
        for (_, removal) in &self.removals {
            if let Removal::Deleted(ids) = removal {
                deleted.extend_from_slice(ids);
            }
        }
        deleted.sort_unstable();
        for part in added {
            // After a TRUNCATE, the schema may be one that the old rows do not fit.
            if self.state.truncated_at > position {
                outdated += part.live_rows;
                continue;
            }
            let Part { chunk, home, mut live, .. } = part.altered(schema, &self.schema);
            if self.schema.is_keyed() {
                outdated += self.move_rows_to(chunk, home);
                continue;
            }
            for (_, removal) in &self.removals {
                let removed = match *removal {
                    Removal::Before(cut_off) => chunk.rows_before(&self.schema, cut_off),
                    Removal::Expired(before) if chunk.has_deletes() => {
                        BooleanBuffer::collect_bool(live.len(), |row| {
                            has_expired(&chunk, row, before)
                        })
                    }
                    _ => continue,
                };
                live = &live & &!&removed;
            }
            let deleted = chunk.rows_with_ids(&deleted);
            if !deleted.is_empty() {
                live = &live
                    & &BooleanBuffer::collect_bool(live.len(), |row| {
                        deleted.binary_search(&row).is_err()
                    });
            }
            outdated += live.len() - live.count_set_bits();
            self.slots.add(&Part::new(chunk, home, live));
        }
        for slot in self.slots.in_use().collect::<Vec<_>>() {
            match self.slots.home(slot).segment() {
                Some(segment) if listed.contains(&segment) => {}
                Some(_) => {
                    let left = self.slots.remove(slot);
                    assert!(left == 0 || !self.schema.is_keyed(), "a checkpoint lost live rows");
                }
                None => {
                    let chunk = self.slots.chunk(slot).clone();
                    for row in self.slots.live_rows(slot) {
                        if chunk.positions[row] <= position.0 {
                            assert!(!self.schema.is_keyed(), "a checkpoint lost live rows");
                            self.slots.kill(Address::new(slot, row));
                        }
                    }
                }
            }
        }
        outdated
    }

    /// Adds a chunk of copied rows to a keyed shard. If a row's original is still live, the copy
    /// becomes live and the original dies. Returns the number of copies that are dead.
    fn move_rows_to(&mut self, chunk: Arc<Chunk>, home: Home) -> usize {
        let (slot, hashes) = (self.slots.next(), chunk.keys.hashes());
        let mut originals = Vec::with_capacity(chunk.rows());
        let live = BooleanBuffer::collect_bool(chunk.rows(), |row| {
            let is_original = |found: Address| {
                found.slot() != slot && {
                    let other = self.slots.chunk(found.slot());
                    other.positions[found.row()] == chunk.positions[row]
                        && other.ordinals[found.row()] == chunk.ordinals[row]
                }
            };
            self.index.warm(&hashes, row);
            let original = self.index.repoint(hashes[row], is_original, Address::new(slot, row));
            originals.extend(original);
            original.is_some()
        });
        assert_eq!(self.slots.add(&Part::new(chunk, home, live)), slot);
        originals.iter().for_each(|&original| self.slots.kill(original));
        hashes.len() - originals.len()
    }

    /// Keeps the number of chunks in proportion to the rows, however small the writes are.
    pub(super) fn pack_small_chunks(&mut self) -> Result<()> {
        for rows_max in SMALL_CHUNK_ROWS {
            let mut small: Vec<usize> = self.slots.in_memory().collect();
            small.retain(|&slot| self.slots.chunk(slot).rows() < rows_max);
            if small.len() >= SMALL_CHUNKS_MAX {
                small.retain(|&slot| self.slots.chunk(slot).memory_bytes() < SMALL_CHUNK_BYTES);
            }
            if small.len() < SMALL_CHUNKS_MAX {
                continue;
            }
            let mut rewrite = Rewrite::new(self.schema.clone(), self.slots.parts_of(&small));
            while let Some(chunk) = rewrite.next_chunk()? {
                match self.schema.is_keyed() {
                    true => self.move_rows_to(Arc::new(chunk), Home::Memory),
                    false => self.slots.add(&Part::all_live(Arc::new(chunk), Home::Memory)),
                };
            }
            if !self.schema.is_keyed() {
                for slot in small {
                    self.slots.remove(slot);
                }
            }
        }
        Ok(())
    }
}
