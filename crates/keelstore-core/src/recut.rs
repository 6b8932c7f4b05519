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
