//! Exports stored rows to another table: finds the changed rows, cuts them into splits of bounded
//! size, and routes each row to its destination shard. Rows keep their whole state, hidden columns
//! included.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;
use futures::{StreamExt, TryStreamExt, stream};

use crate::limits::{REQUEST_BYTES_MAX, ROW_BYTES_MAX};
use crate::snapshot::LOADS_AT_ONCE;
use crate::{
    Chunk, ChunkRef, Error, HashRange, MergeRule, Part, Position, Reader, Result, Rewrite, Schema,
    Sketch, size,
};

impl Part {
    /// Returns this part with only the rows that last changed after `position` left live, or `None`
    /// if there are none. Unchanged chunks are not read, so the cost is proportional to the changes.
    pub async fn changed_after(&self, position: Position) -> Result<Option<Self>> {
        let (oldest, newest) = self.chunk.position_range();
        if self.live_rows == 0 || newest <= position {
            return Ok(None);
        } else if oldest > position {
            return Ok(Some(self.clone()));
        }
        let positions = &self.chunk.identities(&Reader::BACKGROUND).await?.positions;
        let later = BooleanBuffer::collect_bool(positions.len(), |row| positions[row] > position.0);
        Ok(Some(self.only(&later)).filter(|part| part.live_rows > 0))
    }

    /// [`Self::changed_after`] for many parts.
    pub async fn all_changed_after(parts: Vec<Self>, position: Position) -> Result<Vec<Self>> {
        let loads: Vec<_> = parts.iter().map(|part| part.changed_after(position)).collect();
        let changed: Vec<_> = stream::iter(loads).buffered(LOADS_AT_ONCE).try_collect().await?;
        Ok(changed.into_iter().flatten().collect())
    }

    pub(crate) fn row_sizes(&self, schema: &Schema) -> RowSizes<'_> {
        // A segment's rows are not read for this. Together they are no larger than their chunk.
        let share = || {
            (self.chunk.bytes() / self.live_rows.max(1) as u64).min(self.chunk.size_bound() as u64)
        };
        let in_memory = self.chunk.in_memory().map(AsRef::as_ref);
        RowSizes {
            in_memory,
            least: schema.fixed_row_bytes() + if in_memory.is_some() { 0 } else { share() },
        }
    }

    /// Returns the position of each live row, with the hash of its key or its id.
    pub async fn live_identities(&self) -> Result<Vec<(u64, Position)>> {
        let chunk = self.chunk.identities(&Reader::BACKGROUND).await?;
        let positions = self.live.set_indices().map(|row| Position(chunk.positions[row]));
        Ok(chunk.identity_hashes(self.live.set_indices()).into_iter().zip(positions).collect())
    }
}

/// About how much memory each of a part's rows takes.
pub(crate) struct RowSizes<'a> {
    in_memory: Option<&'a Chunk>,
    least: u64,
}

impl RowSizes<'_> {
    pub fn of(&self, row: usize) -> u64 {
        self.least + self.in_memory.map_or(0, |chunk| chunk.row_size_bound(row) as u64)
    }
}

/// A group of rows that is transferred as one unit.
#[derive(Clone, Debug, Default)]
pub struct Split {
    pub parts: Vec<Part>,
    pub rows: u64,
    /// The approximate size of the rows in memory.
    pub bytes: u64,
}

impl Split {
    /// Cuts the parts' live rows into splits. A split ends with the row that reaches either limit.
    pub fn cut(
        schema: &Schema,
        parts: impl IntoIterator<Item = Part>,
        rows_max: u64,
        bytes_max: u64,
    ) -> Vec<Self> {
        let (mut splits, mut open) = (Vec::new(), Self::default());
        for part in parts {
            let (mut start, size) = (0, part.row_sizes(schema));
            for row in part.live.set_indices() {
                open.rows += 1;
                open.bytes += size.of(row);
                if open.rows >= rows_max || open.bytes >= bytes_max {
                    open.take(&part, start, row + 1);
                    splits.push(std::mem::take(&mut open));
                    start = row + 1;
                }
            }
            open.take(&part, start, part.live.len());
        }
        splits.extend((open.rows > 0).then_some(open));
        splits
    }

    fn take(&mut self, part: &Part, start: usize, end: usize) {
        let mut live = BooleanBufferBuilder::new(part.live.len());
        live.append_n(start, false);
        live.append_buffer(&part.live.slice(start, end - start));
        live.resize(part.live.len());
        let part = Part::new(part.chunk.clone(), live.finish());
        self.parts.extend((part.live_rows > 0).then_some(part));
    }

    /// Copies the split's rows into new chunks that share no memory with the shard.
    pub async fn packed(&self, schema: &Arc<Schema>) -> Result<Vec<Chunk>> {
        pack(schema, self.parts.clone()).await
    }
}

async fn pack(schema: &Arc<Schema>, parts: Vec<Part>) -> Result<Vec<Chunk>> {
    let (mut rewrite, mut chunks) = (Rewrite::new(schema.clone(), parts), Vec::new());
    while let Some(chunk) = rewrite.next_chunk().await? {
        chunks.push(chunk);
    }
    Ok(chunks)
}

/// Groups rows by destination shard, omitting shards that get none. Without a key, all rows go to
/// the shard that owns `any_hash`, and tombstones go to every shard, since any may have their rows.
/// Those tombstones come first, so that each has the same ordinal in every shard, and no row has it.
pub async fn route_rows(
    schema: &Arc<Schema>,
    shards: u32,
    chunks: Vec<Chunk>,
    any_hash: u64,
) -> Result<Vec<(HashRange, Vec<Chunk>)>> {
    // The last list has the parts that every shard gets.
    let for_all = shards as usize;
    let mut parts = vec![Vec::new(); for_all + 1];
    for chunk in chunks.into_iter().map(Arc::new) {
        let hashes =
            if schema.is_keyed() { chunk.keys.hashes() } else { vec![any_hash; chunk.rows()] };
        let mut masks: Vec<Option<BooleanBufferBuilder>> = parts.iter().map(|_| None).collect();
        for (row, hash) in hashes.into_iter().enumerate() {
            let empty = || {
                let mut mask = BooleanBufferBuilder::new(chunk.rows());
                mask.resize(chunk.rows());
                mask
            };
            let is_for_all = !schema.is_keyed() && chunk.is_tombstone(row);
            let list = if is_for_all { for_all } else { HashRange::index_of(hash, shards) };
            masks[list].get_or_insert_with(empty).set_bit(row, true);
        }
        for (parts, mask) in parts.iter_mut().zip(masks) {
            parts.extend(
                mask.map(|mut rows| Part::new(ChunkRef::Memory(chunk.clone()), rows.finish())),
            );
        }
    }
    let (tombstones, mut routes) = (pack(schema, parts.remove(for_all)).await?, Vec::new());
    for (index, parts) in (0..).zip(parts) {
        let mut chunks = tombstones.clone();
        chunks.extend(pack(schema, parts).await?);
        if !chunks.is_empty() {
            routes.push((HashRange::nth(index, shards), chunks));
        }
    }
    Ok(routes)
}

/// Validates imported rows, and refuses any that could make a later merge fail.
pub fn check_rows(schema: &Schema, chunks: &[Chunk]) -> Result<()> {
    let mut bytes = 0;
    for chunk in chunks {
        let columns = || chunk.columns.iter().map(AsRef::as_ref);
        bytes += size::total(columns());
        let is_too_large = |size| size > 2 * ROW_BYTES_MAX;
        if bytes > REQUEST_BYTES_MAX
            || is_too_large(chunk.size_bound)
                && size::row_sizes(columns(), chunk.rows()).into_iter().any(is_too_large)
        {
            return Err(Error::corrupt("its rows are larger than any table's"));
        }
        for (column, values) in schema.columns.iter().zip(&chunk.columns) {
            if column.merge == Some(MergeRule::Hll) {
                let mut sketches = values.as_binary_view().iter().flatten();
                let damaged = |cause| Error::corrupt(format!("column {:?}: {cause}", column.name));
                sketches.try_for_each(|bytes| Sketch::parse(bytes).map(drop).map_err(damaged))?;
            }
        }
    }
    Ok(())
}
