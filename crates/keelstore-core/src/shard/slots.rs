//! A shard's chunks with their live-row bitmaps, each in a numbered slot that row addresses refer
//! to.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::util::bit_iterator::BitIndexIterator;
use arrow::util::bit_util;

use crate::index::Address;
use crate::{Chunk, Home, Part, Schema};

struct Slot {
    chunk: Arc<Chunk>,
    home: Home,
    live: Vec<u8>,
    live_rows: usize,
    /// The copy of `live` that snapshots share. It is up to date if its live-row count equals
    /// `live_rows`.
    shared: Part,
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Vec<Option<Slot>>,
    free: Vec<usize>,
    in_memory: BTreeSet<usize>,
    memory_bytes: u64,
    /// The size of all chunks, in memory and in segments.
    bytes: u64,
    rows: u64,
    /// The last snapshot's parts, cached until something changes.
    parts: Option<Arc<[Part]>>,
}

impl Slots {
    #[inline]
    fn slot(&self, slot: usize) -> &Slot {
        self.slots[slot].as_ref().expect("the slot is in use")
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Returns an exclusive upper bound on the slot numbers.
    pub fn end(&self) -> usize {
        self.slots.len()
    }

    pub fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(|&slot| self.slots[slot].is_some())
    }

    pub fn in_memory(&self) -> impl Iterator<Item = usize> {
        self.in_memory.iter().copied()
    }

    pub fn bytes_and_rows(&self) -> (u64, u64) {
        (self.bytes, self.rows)
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    #[inline]
    pub fn chunk(&self, slot: usize) -> &Arc<Chunk> {
        &self.slot(slot).chunk
    }

    pub fn home(&self, slot: usize) -> Home {
        self.slot(slot).home
    }

    pub fn live_rows(&self, slot: usize) -> Vec<usize> {
        let slot = self.slot(slot);
        BitIndexIterator::new(&slot.live, 0, slot.chunk.rows()).collect()
    }

    pub fn is_live(&self, address: Address) -> bool {
        bit_util::get_bit(&self.slot(address.slot()).live, address.row())
    }

    /// The slot that the next chunk will get.
    pub fn next(&self) -> usize {
        self.free.last().copied().unwrap_or(self.slots.len())
    }

    pub fn add(&mut self, part: &Part) -> usize {
        let number = self.next();
        assert!(number < Address::SLOTS_MAX, "writes stop long before the addresses run out");
        if self.free.pop().is_none() {
            self.slots.push(None);
        }
        let bytes = part.chunk.memory_bytes();
        self.bytes += bytes;
        self.rows += part.chunk.rows() as u64;
        if part.home == Home::Memory {
            self.in_memory.insert(number);
            self.memory_bytes += bytes;
        }
        self.slots[number] = Some(Slot {
            chunk: part.chunk.clone(),
            home: part.home,
            live: part.live.sliced().to_vec(),
            live_rows: part.live_rows,
            shared: part.clone(),
        });
        self.parts = None;
        number
    }

    /// Converts every chunk to the later schema `to`. Row addresses do not change.
    pub fn alter(&mut self, from: &Schema, to: &Schema) {
        for number in self.in_use().collect::<Vec<_>>() {
            let part = self.part(number).altered(from, to);
            self.remove(number);
            assert_eq!(self.add(&part), number);
        }
    }

    /// Drops a chunk, and returns the number of live rows that it still had.
    pub fn remove(&mut self, number: usize) -> usize {
        let slot = self.slots[number].take().expect("the slot is in use");
        let bytes = slot.chunk.memory_bytes();
        self.bytes -= bytes;
        self.rows -= slot.chunk.rows() as u64;
        if self.in_memory.remove(&number) {
            self.memory_bytes -= bytes;
        }
        self.free.push(number);
        self.parts = None;
        slot.live_rows
    }

    /// Clears a row's live bit. An in-memory chunk is dropped when its last row dies. A segment's
    /// chunk stays until a checkpoint no longer lists the segment.
    #[inline]
    pub fn kill(&mut self, address: Address) {
        let slot = self.slots[address.slot()].as_mut().expect("the slot is in use");
        assert!(bit_util::get_bit(&slot.live, address.row()));
        bit_util::unset_bit(&mut slot.live, address.row());
        slot.live_rows -= 1;
        self.parts = None;
        if slot.live_rows == 0 && slot.home == Home::Memory {
            self.remove(address.slot());
        }
    }

    pub fn part(&mut self, slot: usize) -> Part {
        let slot = self.slots[slot].as_mut().expect("the slot is in use");
        if slot.shared.live_rows != slot.live_rows {
            let bits = Buffer::from_slice_ref(&slot.live);
            slot.shared.live = BooleanBuffer::new(bits, 0, slot.chunk.rows());
            slot.shared.live_rows = slot.live_rows;
        }
        slot.shared.clone()
    }

    /// The parts of these slots, oldest first.
    pub fn parts_of(&mut self, slots: &[usize]) -> Vec<Part> {
        let mut parts: Vec<Part> = slots.iter().map(|&slot| self.part(slot)).collect();
        parts.sort_by_key(|part| (part.chunk.positions[0], part.chunk.ordinals[0]));
        parts
    }

    pub fn parts(&mut self) -> Arc<[Part]> {
        if let Some(parts) = &self.parts {
            return parts.clone();
        }
        let parts = self.parts_of(&self.in_use().collect::<Vec<_>>());
        self.parts.insert(parts.into()).clone()
    }
}
