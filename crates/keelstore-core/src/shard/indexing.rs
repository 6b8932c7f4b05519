//! Adds segments' rows to the key index and takes them out again. Neither changes an answer.

use super::Shard;
use super::slots::{Indexed, SegmentSlots};
use crate::index::Address;
use crate::segment::key_pages;
use crate::{Position, Reader, Result};

/// A segment is worth indexing once a written key has been searched for, for every this many of its rows.
const ROWS_PER_SEARCH: usize = 16;

impl Shard {
    fn newest_of(&self, segment: &SegmentSlots) -> Option<Position> {
        segment.slots.iter().map(|&slot| self.slots.chunk(slot).position_range().1).max()
    }

    /// Indexes cold segments, newest first, as far as the searches in their key pages have paid for it.
    pub async fn index_segments(&mut self) -> Result<()> {
        while self.cold_searches > 0
            && let Some(cold) = self.cold_segments().max_by_key(|it| self.newest_of(it))
            && let rows = cold.slots.iter().map(|&slot| self.slots.live_rows(slot)).sum::<usize>()
            && let Some(left) = self.cold_searches.checked_sub(rows / ROWS_PER_SEARCH)
        {
            let (id, slots, index) = (cold.segment.id(), &self.slots, &mut self.index);
            let cold = &slots.segments[&id];
            index.reserve(rows);
            let add = |tag: u32, place| {
                let (hash, address) = (tag.into(), cold.address(place));
                let is_there = cold.indexed == Indexed::Some
                    && index.find(hash, |it| it == address).address().is_some();
                if slots.is_live(address) && !is_there {
                    index.insert(hash, address);
                }
            };
            key_pages::for_each(&cold.segment, add).await?;
            self.slots.segments.get_mut(&id).expect("it is cold").indexed = Indexed::All;
            self.cold_searches = left;
        }
        Ok(())
    }

    pub fn has_indexed_segments(&self) -> bool {
        self.slots.segments.values().any(|segment| segment.indexed != Indexed::None)
    }

    /// Frees about a third of the key index, by making the oldest segments cold.
    pub fn shed_index(&mut self) {
        let mut entries = vec![0; self.slots.end()];
        self.index.addresses().for_each(|address| entries[address.slot()] += 1);
        let mut oldest_first: Vec<_> = self.slots.segments.values().collect();
        oldest_first.sort_by_cached_key(|segment| self.newest_of(segment));
        let (mut is_shed, mut count, mut shed) = (vec![false; entries.len()], 0, Vec::new());
        for segment in oldest_first {
            if count > self.index.len() / 3 {
                break;
            }
            for &slot in &segment.slots {
                (is_shed[slot], count) = (true, count + entries[slot]);
            }
            shed.push(segment.segment.id());
        }
        self.index.retain(self.index.len() - count, |address| !is_shed[address.slot()]);
        for id in shed {
            self.slots.segments.get_mut(&id).expect("it was listed").indexed = Indexed::None;
        }
        self.cold_searches = 0;
    }

    /// Whether the index points at every row that it should have, and at nothing else.
    pub async fn index_is_sound(&mut self) -> Result<bool> {
        let mut entries = 0;
        for slot in self.slots.in_use() {
            let (indexed, part) = (self.slots.indexed(slot), self.slots.part(slot));
            if indexed == Indexed::None || !self.schema.is_keyed() || part.live_rows == 0 {
                continue;
            }
            let chunk = part.chunk.identities(&Reader::BACKGROUND).await?;
            let rows = part.live.set_indices().zip(chunk.keys.hashes_of(part.live.set_indices()));
            let has_entry = |&(row, hash): &(usize, u64)| {
                self.index.find(hash, |it| it == Address::new(slot, row)).address().is_some()
            };
            let count = rows.filter(has_entry).count();
            if indexed == Indexed::All && count < part.live_rows {
                return Ok(false);
            }
            entries += count;
        }
        Ok(entries == self.index.len())
    }
}
