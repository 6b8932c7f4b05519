//! TRUNCATE, tombstone expiry and retention. They remove rows without leaving tombstones, and so
//! raise the shard's horizon. Deletes in a table without a key are here too, and do leave tombstones.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::Shard;
use super::slots::Indexed;
use crate::gather::Pick;
use crate::index::Address;
use crate::snapshot::LOADS_AT_ONCE;
use crate::{Chunk, CutOffs, Keys, Micros, Part, Position, Reader, Result, RowId};

/// A removal that a checkpoint in progress may have missed.
pub(super) enum Removal {
    /// Retention has removed the rows before this time.
    Before(Micros),
    /// The tombstones that were committed before this time have expired.
    Expired(Micros),
    Deleted(Vec<RowId>),
    /// The keys of rows that were removed from memory, with their size. Those rows may have replaced
    /// others that the checkpoint has.
    Keys(Keys, u64),
}

impl Removal {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Deleted(ids) => size_of_val(&ids[..]) as u64,
            Self::Keys(_, bytes) => *bytes,
            Self::Before(_) | Self::Expired(_) => 0,
        }
    }
}

impl Shard {
    /// Applies the TRUNCATE at `position`.
    pub fn truncate(&mut self, position: Position) {
        (self.state.horizon, self.state.truncated_at) = (position, position);
        let dropped_bytes = self.slots.sizes.dropped_bytes + self.slots.sizes.memory_bytes;
        *self = Self::load(self.with_parts(Arc::default()));
        self.slots.sizes.dropped_bytes = dropped_bytes;
    }

    /// Loads the [identities](crate::ChunkRef::identities) of the chunks that have live rows and pass a test.
    fn identities(
        &mut self,
        is_wanted: impl Fn(&Part) -> bool,
    ) -> BoxStream<'static, Result<(usize, Part, Arc<Chunk>)>> {
        let mut loads = Vec::new();
        for slot in self.slots.in_use() {
            let part = self.slots.part(slot);
            if part.live_rows > 0 && is_wanted(&part) {
                loads.push(async move {
                    let chunk = part.chunk.identities(&Reader::BACKGROUND).await?;
                    Ok((slot, part, chunk))
                });
            }
        }
        stream::iter(loads).buffered(LOADS_AT_ONCE).boxed()
    }

    /// Kills the rows that have one of the sorted `ids`. Returns their ids, sorted.
    pub(super) async fn kill_ids(&mut self, ids: &[RowId]) -> Result<Vec<RowId>> {
        let mut found = Vec::new();
        if ids.is_empty() {
            return Ok(found);
        }
        let mut chunks =
            self.identities(|part| !RowId::within(ids, part.chunk.id_range()).is_empty());
        while let Some((slot, part, chunk)) = chunks.try_next().await? {
            let ids = RowId::within(ids, part.chunk.id_range());
            for row in part.visible().set_indices() {
                if ids.binary_search(&chunk.row_id(row)).is_ok() {
                    self.slots.kill(Address::new(slot, row));
                    found.push(chunk.row_id(row));
                }
            }
        }
        found.sort_unstable();
        Ok(found)
    }

    /// Removes the rows that the chunk's tombstones name. Returns what to append: the chunk without
    /// the tombstones whose rows are not in this shard.
    pub(super) async fn delete_by_id(
        &mut self,
        position: Position,
        chunk: Chunk,
    ) -> Result<Option<Chunk>> {
        if !chunk.has_deletes() {
            return Ok(Some(chunk));
        }
        let chunk = chunk.with_ids(|id| id.seen_from(position));
        let tombstones = (0..chunk.rows()).filter(|&row| chunk.is_tombstone(row));
        let mut ids: Vec<_> = tombstones.map(|row| chunk.row_id(row)).collect();
        ids.sort_unstable();
        let found = self.kill_ids(&ids).await?;
        let is_kept = |&row: &usize| {
            !chunk.is_tombstone(row) || found.binary_search(&chunk.row_id(row)).is_ok()
        };
        let kept: Vec<_> = (0..chunk.rows()).filter(is_kept).map(|row| Pick::new(0, row)).collect();
        self.removals.push((position, Removal::Deleted(found)));
        (!kept.is_empty()).then(|| Chunk::gather(&self.schema, &[&chunk], &kept)).transpose()
    }

    /// Expires the deletes that were committed before `before`, and drops their tombstones.
    pub async fn expire(&mut self, position: Position, before: Micros) -> Result<()> {
        let expired_before = self.state.cut_offs.expired_before.max(before);
        self.state.cut_offs.expired_before = expired_before;
        let mut chunks = self.identities(|part| {
            part.chunk.delete_times().is_some_and(|(oldest, newest)| {
                oldest < before && (newest >= before || part.visible_rows() < part.live_rows)
            })
        });
        while let Some((slot, part, chunk)) = chunks.try_next().await? {
            let time = |row| Some((row, chunk.delete(row)?.committed_at));
            let deletes: Vec<_> = part.live.set_indices().filter_map(time).collect();
            let later = deletes.iter().map(|it| it.1).filter(|&time| time >= expired_before);
            self.slots.note_expiry(slot, expired_before, Some(later.min()));
            let expired = deletes.iter().filter(|it| it.1 < before && chunk.is_tombstone(it.0));
            let rows: Vec<_> = expired.map(|it| it.0).collect();
            if !self.schema.is_keyed() {
                let positions = rows.iter().map(|&row| Position(chunk.positions[row]));
                self.state.expired_through = positions.fold(self.state.expired_through, Ord::max);
            }
            self.forget(position, slot, &chunk, &rows)?;
        }
        for slot in self.slots.in_use() {
            self.slots.note_expiry(slot, expired_before, None);
        }
        self.end_removal(position, Removal::Expired(before));
        Ok(())
    }

    /// Applies the retention cut-off logged at `position`: drops the rows before `from`, and
    /// accepts no more such rows.
    pub async fn retain(&mut self, position: Position, from: Micros) -> Result<()> {
        self.state.cut_offs.retained_from = self.state.cut_offs.retained_from.max(from);
        let schema = self.schema.clone();
        let mut chunks = self.identities(|part| part.chunk.may_have_rows_before(&schema, from));
        while let Some((slot, part, chunk)) = chunks.try_next().await? {
            let rows = &chunk.rows_before(&schema, from) & &part.live;
            self.forget(position, slot, &chunk, &rows.set_indices().collect::<Vec<_>>())?;
        }
        self.end_removal(position, Removal::Before(from));
        Ok(())
    }

    /// Sets a replica table's cut-offs to exactly those of its source table.
    pub async fn follow(&mut self, position: Position, to: CutOffs) -> Result<()> {
        if to.expired_before > self.state.cut_offs.expired_before {
            self.expire(position, to.expired_before).await?;
        }
        if to.retained_from < self.state.cut_offs.retained_from {
            self.state.lift(position);
        }
        if to.retained_from > self.state.cut_offs.retained_from
            && self.schema.partition_by.is_some()
        {
            self.retain(position, to.retained_from).await?;
        }
        Ok(())
    }

    fn end_removal(&mut self, position: Position, removal: Removal) {
        self.removals.push((position, removal));
        self.index.shrink();
        self.oldest_delete = self.slots.oldest_delete();
    }

    fn forget(&mut self, at: Position, slot: usize, chunk: &Chunk, rows: &[usize]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        if self.schema.is_keyed() && self.slots.indexed(slot) != Indexed::None {
            for (hash, &row) in chunk.keys.hashes_of(rows.iter().copied()).into_iter().zip(rows) {
                self.index.remove(hash, Address::new(slot, row));
            }
        }
        if self.schema.is_keyed() && self.slots.chunk(slot).in_memory().is_some() {
            let picks: Vec<_> = rows.iter().map(|&row| Pick::new(0, row)).collect();
            let column =
                |&column: &usize| Chunk::gather_column(&self.schema, column, &[chunk], &picks);
            let columns =
                self.schema.key_columns().iter().map(column).collect::<Result<Vec<_>>>()?;
            let bytes = columns.iter().map(|it| it.get_array_memory_size() as u64).sum();
            self.removals.push((at, Removal::Keys(Keys::new(&columns), bytes)));
        }
        for &row in rows {
            self.slots.kill(Address::new(slot, row));
            self.state.horizon = self.state.horizon.max(Position(chunk.positions[row]));
        }
        Ok(())
    }
}
