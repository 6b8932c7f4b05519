//! TRUNCATE, tombstone expiry and retention. They remove rows without leaving tombstones, and so
//! raise the shard's horizon. Deletes in a table without a key are here too, and do leave tombstones.

use super::Shard;
use crate::gather::Pick;
use crate::index::Address;
use crate::{Chunk, CutOffs, Micros, Position, Result, RowId};

/// A removal from a table without a key, which a checkpoint in progress may have missed.
pub(super) enum Removal {
    /// Retention has removed the rows before this time.
    Before(Micros),
    /// The tombstones that were committed before this time have expired.
    Expired(Micros),
    Deleted(Vec<RowId>),
}

pub(super) fn has_expired(chunk: &Chunk, row: usize, before: Micros) -> bool {
    chunk.is_tombstone(row) && chunk.delete(row).is_some_and(|it| it.committed_at < before)
}

impl Shard {
    /// Applies the TRUNCATE at `position`.
    pub fn truncate(&mut self, position: Position) {
        (self.state.horizon, self.state.truncated_at) = (position, position);
        *self = Self::load(self.schema.clone(), self.state, Vec::new());
    }

    /// Removes the rows that the chunk's tombstones name. Returns what to append: the chunk without
    /// the tombstones whose rows are not in this shard.
    pub(super) fn delete_by_id(
        &mut self,
        position: Position,
        chunk: Chunk,
    ) -> Result<Option<Chunk>> {
        if !chunk.has_deletes() {
            return Ok(Some(chunk));
        }
        let chunk = chunk.with_ids(|id| id.seen_from(position));
        let tombstones = (0..chunk.rows()).filter(|&row| chunk.is_tombstone(row));
        let (mut ids, mut found): (Vec<_>, _) =
            (tombstones.map(|row| chunk.row_id(row)).collect(), Vec::new());
        ids.sort_unstable();
        for slot in self.slots.in_use().collect::<Vec<_>>() {
            let stored = self.slots.chunk(slot).clone();
            let mut rows = stored.rows_with_ids(&ids);
            rows.retain(|&row| self.slots.is_live(Address::new(slot, row)));
            for row in rows {
                self.slots.kill(Address::new(slot, row));
                found.push(stored.row_id(row));
            }
        }
        found.sort_unstable();
        let is_kept = |&row: &usize| {
            !chunk.is_tombstone(row) || found.binary_search(&chunk.row_id(row)).is_ok()
        };
        let kept: Vec<_> = (0..chunk.rows()).filter(is_kept).map(|row| Pick::new(0, row)).collect();
        self.note_removal(position, Removal::Deleted(found));
        (!kept.is_empty()).then(|| Chunk::gather(&self.schema, &[&chunk], &kept)).transpose()
    }

    /// Expires the deletes that were committed before `before`, and drops their tombstones.
    pub fn expire(&mut self, position: Position, before: Micros) {
        self.state.cut_offs.expired_before = self.state.cut_offs.expired_before.max(before);
        for slot in self.slots_with_deletes() {
            let (chunk, mut rows) = (self.slots.chunk(slot), self.slots.live_rows(slot));
            rows.retain(|&row| has_expired(chunk, row, before));
            if !self.schema.is_keyed() {
                let positions = rows.iter().map(|&row| Position(chunk.positions[row]));
                self.state.expired_through = positions.fold(self.state.expired_through, Ord::max);
            }
            self.forget(slot, &rows);
        }
        self.note_removal(position, Removal::Expired(before));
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
        self.note_removal(position, Removal::Before(from));
    }

    /// Sets a replica table's cut-offs to exactly those of its source table.
    pub fn follow(&mut self, position: Position, to: CutOffs) {
        if to.expired_before > self.state.cut_offs.expired_before {
            self.expire(position, to.expired_before);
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

    fn note_removal(&mut self, position: Position, removal: Removal) {
        self.removals.extend((!self.schema.is_keyed()).then_some((position, removal)));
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
