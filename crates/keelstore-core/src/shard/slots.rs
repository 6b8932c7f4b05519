//! A shard's chunks with their live-row bitmaps, each in a numbered slot that row addresses refer
//! to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::util::bit_util;

use crate::index::Address;
use crate::segment::key_pages::Place;
use crate::{ChunkRef, Micros, Part, Schema, Segment, SegmentId};

struct Slot {
    /// The part that snapshots share. It is up to date unless `changed` is set.
    shared: Part,
    /// The bitmap, if a row has died since the last snapshot.
    changed: Option<Vec<u8>>,
    live_rows: usize,
    /// A lower bound on the commit times of the chunk's deletes that have not expired.
    oldest_delete: Option<Micros>,
}

/// Which of a segment's live rows are in the shard's key index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Indexed {
    None,
    Some,
    All,
}

pub(super) struct SegmentSlots {
    pub segment: Arc<dyn Segment>,
    /// The slot of each chunk.
    pub slots: Vec<usize>,
    pub indexed: Indexed,
}

impl SegmentSlots {
    #[inline]
    pub fn address(&self, (chunk, row): Place) -> Address {
        Address::new(self.slots[chunk], row)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ShardSizes {
    /// The size and the number of all rows, dead ones included, in memory and in segments.
    pub bytes: u64,
    pub rows: u64,
    pub live_rows: u64,
    /// The size of the rows that are in no segment yet.
    pub memory_bytes: u64,
    /// The memory that segments take although their rows are not in it: summaries and bitmaps.
    pub summary_bytes: u64,
    /// The size of all the chunks that have been dropped so far.
    pub dropped_bytes: u64,
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Vec<Option<Slot>>,
    free: Vec<usize>,
    in_memory: BTreeSet<usize>,
    pub segments: BTreeMap<SegmentId, SegmentSlots>,
    pub sizes: ShardSizes,
    /// The last snapshot's parts, cached until something changes.
    parts: Option<Arc<[Part]>>,
}

impl Slots {
    #[inline]
    fn slot(&self, slot: usize) -> &Slot {
        self.slots[slot].as_ref().expect("the slot is in use")
    }

    #[inline]
    fn slot_mut(&mut self, slot: usize) -> &mut Slot {
        self.slots[slot].as_mut().expect("the slot is in use")
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Returns an exclusive upper bound on the slot numbers.
    pub fn end(&self) -> usize {
        self.slots.len()
    }

    pub fn in_use(&self) -> Vec<usize> {
        (0..self.slots.len()).filter(|&slot| self.slots[slot].is_some()).collect()
    }

    pub fn in_memory(&self) -> Vec<usize> {
        self.in_memory.iter().copied().collect()
    }

    #[inline]
    pub fn chunk(&self, slot: usize) -> &ChunkRef {
        &self.slot(slot).shared.chunk
    }

    pub fn indexed(&self, slot: usize) -> Indexed {
        self.chunk(slot).segment_id().map_or(Indexed::All, |id| self.segments[&id].indexed)
    }

    pub fn live_rows(&self, slot: usize) -> usize {
        self.slot(slot).live_rows
    }

    #[inline]
    pub fn is_live(&self, address: Address) -> bool {
        match self.slots.get(address.slot()) {
            Some(Some(Slot { changed: Some(live), .. })) => bit_util::get_bit(live, address.row()),
            Some(Some(slot)) => slot.shared.live.value(address.row()),
            _ => false,
        }
    }

    pub fn oldest_delete(&self) -> Option<Micros> {
        self.slots.iter().flatten().filter_map(|slot| slot.oldest_delete).min()
    }

    /// Records that the deletes before `before` have expired. `oldest` is the oldest that is left in a
    /// slot, if that is known.
    pub fn note_expiry(&mut self, slot: usize, before: Micros, oldest: Option<Option<Micros>>) {
        let Some(slot) = &mut self.slots[slot] else { return };
        let has_later = slot.shared.chunk.delete_times().is_some_and(|times| times.1 >= before);
        let bound = slot.oldest_delete.filter(|_| has_later).map(|time| time.max(before));
        slot.oldest_delete = oldest.unwrap_or(bound);
    }

    /// The slot that the next chunk will get.
    pub fn next(&self) -> usize {
        self.free.last().copied().unwrap_or(self.slots.len())
    }

    fn count(&mut self, part: &Part, change: fn(u64, u64) -> u64) {
        let (sizes, bytes, rows) = (&mut self.sizes, part.chunk.bytes(), part.chunk.rows());
        (sizes.bytes, sizes.rows) = (change(sizes.bytes, bytes), change(sizes.rows, rows as u64));
        sizes.live_rows = change(sizes.live_rows, part.live_rows as u64);
        match part.chunk.stored() {
            None => sizes.memory_bytes = change(sizes.memory_bytes, bytes),
            // The shard, a snapshot and the checkpoint may each have their own bitmap.
            Some(stored) => {
                let bytes = stored.segment.summary().bytes_per_chunk() + 3 * rows / 8;
                sizes.summary_bytes = change(sizes.summary_bytes, bytes as u64);
            }
        }
        self.parts = None;
    }

    /// Adds a chunk. All chunks of a segment must be added before any of its keys is searched for.
    pub fn add(&mut self, part: Part) -> usize {
        let number = self.next();
        assert!(number < Address::SLOTS_MAX, "writes stop long before the addresses run out");
        if self.free.pop().is_none() {
            self.slots.push(None);
        }
        self.count(&part, u64::strict_add);
        match part.chunk.stored() {
            None => drop(self.in_memory.insert(number)),
            Some(stored) => {
                let new = || SegmentSlots {
                    segment: stored.segment.clone(),
                    slots: vec![usize::MAX; stored.segment.summary().chunks()],
                    indexed: Indexed::None,
                };
                self.segments.entry(stored.segment.id()).or_insert_with(new).slots[stored.index] =
                    number;
            }
        }
        let oldest_delete = part.chunk.delete_times().map(|times| times.0);
        self.slots[number] =
            Some(Slot { live_rows: part.live_rows, shared: part, changed: None, oldest_delete });
        number
    }

    /// Converts every chunk to the later schema `to`. Row addresses do not change.
    pub fn alter(&mut self, from: &Schema, to: &Arc<Schema>) {
        for number in self.in_use() {
            let old = self.part(number);
            let new = old.clone().altered(from, to);
            self.count(&old, u64::strict_sub);
            self.count(&new, u64::strict_add);
            self.slot_mut(number).shared = new;
        }
    }

    /// Drops a chunk that is in memory.
    pub fn remove(&mut self, number: usize) {
        let Slot { shared, live_rows, .. } = self.slots[number].take().expect("the slot is in use");
        self.sizes.dropped_bytes += shared.chunk.bytes();
        self.count(&Part { live_rows, ..shared }, u64::strict_sub);
        self.in_memory.remove(&number);
        self.free.push(number);
    }

    pub fn remove_segment(&mut self, id: SegmentId) {
        let removed = self.segments.remove(&id).into_iter();
        removed.flat_map(|segment| segment.slots).for_each(|slot| self.remove(slot));
    }

    /// Clears a row's live bit. An in-memory chunk is dropped when its last row dies. A segment's
    /// chunk stays until a checkpoint no longer lists the segment.
    #[inline]
    pub fn kill(&mut self, address: Address) {
        let slot = self.slots[address.slot()].as_mut().expect("the slot is in use");
        let live = slot.changed.get_or_insert_with(|| slot.shared.live.sliced().to_vec());
        assert!(bit_util::get_bit(live, address.row()));
        bit_util::unset_bit(live, address.row());
        slot.live_rows -= 1;
        self.sizes.live_rows -= 1;
        self.parts = None;
        if slot.live_rows == 0 && slot.shared.chunk.in_memory().is_some() {
            self.remove(address.slot());
        }
    }

    pub fn part(&mut self, slot: usize) -> Part {
        let slot = self.slot_mut(slot);
        if let Some(live) = slot.changed.take() {
            slot.shared.live =
                BooleanBuffer::new(Buffer::from_vec(live), 0, slot.shared.live.len());
            slot.shared.live_rows = slot.live_rows;
        }
        slot.shared.clone()
    }

    /// The parts of these slots, oldest first.
    pub fn parts_of(&mut self, slots: &[usize]) -> Vec<Part> {
        let mut slots = slots.to_vec();
        slots.sort_by_cached_key(|&slot| self.chunk(slot).first());
        slots.into_iter().map(|slot| self.part(slot)).collect()
    }

    pub fn parts(&mut self) -> Arc<[Part]> {
        if let Some(parts) = &self.parts {
            return parts.clone();
        }
        let parts = self.parts_of(&self.in_use());
        self.parts.insert(parts.into()).clone()
    }
}
