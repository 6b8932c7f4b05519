//! Cuts a log entry again, for a shard whose hash range is not one that the writer knew.
//!
//! A writer splits its entry by the table's shards of the moment. While their number changes, two sets of
//! shards apply the same entries. With a key, a shard takes the rows whose hashes it owns. Without one,
//! rows go to the shard that owns the first hash of their range, and each shard takes the tombstones once.

use crate::gather::Pick;
use crate::{Chunk, HashRange, Position, Result, Schema, ShardEvents};

/// The stored rows that a `put` has for one hash range.
#[derive(Clone, Debug)]
pub struct ShardRows {
    pub chunks: Vec<Chunk>,
    /// The ordinal of the first row.
    pub first_ordinal: u32,
}

impl ShardEvents {
    /// Of the events that were written for the range `from`, returns those of the shard with `to`.
    pub fn recut(self, schema: &Schema, from: HashRange, to: HashRange) -> Result<Option<Self>> {
        if to.covers(from) || !schema.is_keyed() {
            return Ok(to.contains(from.first).then_some(self));
        }
        let own = self.select(schema, |hash| to.contains(hash))?;
        Ok((!own.events.is_empty()).then_some(own))
    }
}

impl ShardRows {
    /// Gives the rows their place in the log, and then does what [`ShardEvents::recut`] does.
    pub fn recut(
        self,
        schema: &Schema,
        position: Position,
        from: HashRange,
        to: HashRange,
    ) -> Result<Vec<Chunk>> {
        let (mut ordinal, mut own) = (self.first_ordinal, Vec::new());
        for chunk in self.chunks {
            let chunk = chunk.placed_at(position, ordinal);
            ordinal += chunk.rows() as u32;
            if from == to {
                own.push(chunk);
                continue;
            }
            let hashes = chunk.keys.hashes();
            let is_own = |&row: &usize| match hashes.get(row) {
                Some(&hash) => to.contains(hash),
                None if chunk.is_tombstone(row) => from.contains(to.first),
                None => to.contains(from.first),
            };
            let rows = (0..chunk.rows()).filter(is_own);
            let picks: Vec<_> = rows.map(|row| Pick::new(0, row)).collect();
            if !picks.is_empty() {
                own.push(Chunk::gather(schema, &[&chunk], &picks)?);
            }
        }
        Ok(own)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use futures::executor::block_on;

    use super::*;
    use crate::{Column, ColumnId, ColumnType, Micros, RowId, TableDefinition, route_rows};

    #[test]
    fn without_a_key_a_tombstone_has_one_ordinal_however_the_entry_is_cut() {
        let columns = vec![Column::new(ColumnId(1), "n", ColumnType::BigInt)];
        let schema = Arc::new(Schema::new(TableDefinition::new(columns)).unwrap());
        let tombstone =
            |id| Chunk::tombstones(&schema, &[RowId::from_bits(id)], Micros(0)).remove(0);
        let row = |id| {
            let mut row = tombstone(id);
            row.deletes = None;
            row
        };
        let written = vec![row(1), tombstone(2), row(3), tombstone(4)];
        for (writers, readers) in (1..5).flat_map(|it| (1..5).map(move |other| (it, other))) {
            let routes = block_on(route_rows(&schema, writers, written.clone(), u64::MAX)).unwrap();
            let mut places = BTreeSet::new();
            for to in (0..readers).map(|nth| HashRange::nth(nth, readers)) {
                for (from, chunks) in routes.iter().filter(|it| it.0.overlaps(to)).cloned() {
                    let rows = ShardRows { chunks, first_ordinal: 0 };
                    for chunk in rows.recut(&schema, Position(1), from, to).unwrap() {
                        let place = |row| (chunk.ordinals[row], chunk.row_id(row).bits());
                        places.extend((0..chunk.rows()).map(place));
                    }
                }
            }
            let expected = [(0, 2), (1, 4), (2, 1), (3, 3)].into();
            assert_eq!(places, expected, "{writers} shards are read as {readers}");
        }
    }
}
