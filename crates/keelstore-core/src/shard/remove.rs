//! TRUNCATE, tombstone expiry and retention. They remove rows without leaving tombstones, and so
//! raise the shard's horizon.

use super::Shard;
use crate::index::Address;
use crate::{CutOffs, Micros, Position};

/// A removal from a table without a key, which a checkpoint in progress may have missed.
#[derive(Clone, Copy)]
pub(super) struct Removal {
    pub position: Position,
    /// Rows before this time were removed. `None` means that all rows were.
    pub before: Option<Micros>,
}

impl Shard {
    /// Applies the TRUNCATE at `position`.
    pub fn truncate(&mut self, position: Position) {
        (self.state.horizon, self.state.truncated_at) = (position, position);
        *self = Self::load(self.schema.clone(), self.state, Vec::new());
        self.note_removal(Removal { position, before: None });
    }

    /// Expires the deletes that were committed before `before`, and drops their tombstones.
    pub fn expire(&mut self, before: Micros) {
        self.state.cut_offs.expired_before = self.state.cut_offs.expired_before.max(before);
        for slot in self.slots_with_deletes() {
            let (chunk, mut rows) = (self.slots.chunk(slot), self.slots.live_rows(slot));
            rows.retain(|&row| {
                chunk.is_tombstone(row)
                    && chunk.delete(row).is_some_and(|d| d.committed_at < before)
            });
            self.forget(slot, &rows);
        }
        self.index.shrink();
        self.oldest_delete = self.find_oldest_delete();
    }

    /// Applies the retention cut-off logged at `position`: drops the rows before `from`, and
    /// accepts no more such rows.
    pub fn retain(&mut self, position: Position, from: Micros) {
        self.state.cut_offs.retained_from = self.state.cut_offs.retained_from.max(from);
        for slot in self.slots.in_use().collect::<Vec<_>>() {
            let before = self.slots.chunk(slot).rows_before(&self.schema, from);
            let rows = &before & &self.slots.part(slot).live;
            self.forget(slot, &rows.set_indices().collect::<Vec<_>>());
        }
        self.index.shrink();
        self.oldest_delete = self.find_oldest_delete();
        self.note_removal(Removal { position, before: Some(from) });
    }

    /// Sets a replica table's cut-offs to exactly those of its source table.
    pub fn follow(&mut self, position: Position, to: CutOffs) {
        if to.expired_before > self.state.cut_offs.expired_before {
            self.expire(to.expired_before);
        }
        if to.retained_from < self.state.cut_offs.retained_from {
            self.state.lift(position);
        }
        if to.retained_from > self.state.cut_offs.retained_from
            && self.schema.partition_by.is_some()
        {
            self.retain(position, to.retained_from);
        }
    }

    fn note_removal(&mut self, removal: Removal) {
        self.removals.extend((!self.schema.is_keyed()).then_some(removal));
    }

    fn forget(&mut self, slot: usize, rows: &[usize]) {
        let chunk = self.slots.chunk(slot).clone();
        if self.schema.is_keyed() {
            for (hash, &row) in chunk.keys.hashes_of(rows.iter().copied()).into_iter().zip(rows) {
                self.index.remove(hash, Address::new(slot, row));
            }
        }
        for &row in rows {
            self.slots.kill(Address::new(slot, row));
            self.state.horizon = self.state.horizon.max(Position(chunk.positions[row]));
        }
    }

    fn slots_with_deletes(&self) -> Vec<usize> {
        self.slots.in_use().filter(|&slot| self.slots.chunk(slot).has_deletes()).collect()
    }

    pub(super) fn find_oldest_delete(&self) -> Option<Micros> {
        let times = |slot| {
            let chunk = self.slots.chunk(slot);
            self.slots.live_rows(slot).into_iter().filter_map(|row| chunk.delete(row))
        };
        let times = self.slots_with_deletes().into_iter().flat_map(times);
        times
            .map(|delete| delete.committed_at)
            .filter(|&at| at >= self.state.cut_offs.expired_before)
            .min()
    }
}
