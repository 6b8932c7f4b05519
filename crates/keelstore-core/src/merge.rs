//! Merges a batch of events with the existing rows of their keys, and returns the new rows.
//!
//! The result equals applying the events one at a time. Merging does not modify the shard, so a
//! batch that cannot be merged whole can be tried again in pieces.
//!
//! 1. `steps` walks the events once and decides, from versions, deletes and times, what each does.
//! 2. `by_age`, `by_value`, `sum`, `lists` and `sketches` then apply those steps to one column at a
//!    time.

mod by_age;
mod by_value;
mod lists;
mod sketches;
mod steps;
mod sum;
mod times;

use std::ops::Range;

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::compute::cast;

use crate::chunk::CHUNK_BYTES_MAX;
use crate::gather::{Pick, gather};
use crate::growth::default_bytes;
use crate::limits::ROW_BYTES_MAX;
use crate::{
    Chunk, Error, Events, MergeRule, Micros, Position, Result, Schema, ShardEvents, ShardState,
    plain, size,
};
use steps::Decided;

/// A shard batch (one shard's events of a log entry), with the entry's position and commit time.
#[derive(Clone, Debug)]
pub struct CommittedBatch {
    pub position: Position,
    pub committed_at: Micros,
    pub numbered: ShardEvents,
}

impl CommittedBatch {
    pub(crate) fn len(&self) -> usize {
        self.numbered.events.len()
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self { numbered: self.numbered.slice(range), ..*self }
    }
}

/// The events of consecutive log entries, concatenated.
pub(crate) struct Batch<'a> {
    entries: &'a [CommittedBatch],
    pub events: Events,
    /// For each event, the index of its entry.
    entry_of: Vec<u32>,
    ordinals: Vec<u32>,
}

impl<'a> Batch<'a> {
    pub fn new(entries: &'a [CommittedBatch]) -> Result<Self> {
        let pieces: Vec<_> = entries.iter().map(|entry| &entry.numbered.events).collect();
        let (mut entry_of, mut ordinals) = (Vec::new(), Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            entry_of.resize(entry_of.len() + entry.len(), index as u32);
            ordinals.extend_from_slice(&entry.numbered.ordinals);
        }
        Ok(Self { entries, events: Events::concat(&pieces)?, entry_of, ordinals })
    }

    fn entry(&self, event: usize) -> &CommittedBatch {
        &self.entries[self.entry_of[event] as usize]
    }
}

/// The shard's existing rows for the distinct keys of a batch.
pub(crate) struct ExistingRows<'a> {
    /// For each event, the number of its key.
    pub key_of: Vec<u32>,
    /// For each key, its row in `chunks`, or `Pick::NONE`. The new rows come in this order.
    pub rows: Vec<Pick>,
    pub chunks: Vec<&'a Chunk>,
    pub state: ShardState,
}

impl ExistingRows<'_> {
    fn sources(&self, column: usize) -> Vec<&dyn Array> {
        self.chunks.iter().map(|chunk| chunk.columns[column].as_ref()).collect()
    }
}

pub(crate) struct Merged {
    /// A row for each key that changed; `None` if none did.
    pub chunk: Option<Chunk>,
    /// For each of those rows, the number of its key.
    pub keys: Vec<u32>,
    /// How many events were late, too old to retain, or repeated a key of a `first` table.
    pub dropped: u64,
}

/// Why a batch was not merged.
pub(crate) enum Refusal {
    /// An event would exceed a limit. If the batch is a single event, this is the reason to reject
    /// it. A larger batch must be split and retried.
    Limit(Error),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// The inputs that the merge of each column needs.
struct Work<'a> {
    schema: &'a Schema,
    batch: &'a Batch<'a>,
    existing: &'a ExistingRows<'a>,
    decided: Decided,
}

impl Work<'_> {
    /// Returns the column's old values (one for each new row) and its values in the events. Both
    /// arrays are plain-encoded.
    fn old_and_given(&self, column: usize) -> Result<(ArrayRef, ArrayRef)> {
        let ty = self.schema.columns[column].ty.arrow();
        let old = gather(&ty, &self.existing.sources(column), &self.decided.old)?;
        Ok((plain(&old, &ty), plain(&self.given(column), &ty)))
    }

    /// Returns the column's values in the events, or all NULLs if no event has the field.
    fn given(&self, column: usize) -> ArrayRef {
        let events = &self.batch.events;
        let absent = || new_null_array(&self.schema.columns[column].ty.arrow(), events.len());
        events.column(column).map_or_else(absent, |given| given.values.clone())
    }

    fn is_present(&self, column: usize, event: u32) -> bool {
        self.batch.events.column(column).is_some_and(|given| given.is_present(event as usize))
    }
}

pub(crate) fn merge(
    schema: &Schema,
    batch: &Batch,
    existing: &ExistingRows,
) -> Result<Merged, Refusal> {
    if batch.events.len() > 1 {
        check_capacity(schema, batch, existing)?;
    }
    let decided = steps::decide(schema, batch, existing)?;
    if decided.keys.is_empty() {
        return Ok(Merged { chunk: None, keys: Vec::new(), dropped: decided.dropped });
    }
    let work = Work { schema, batch, existing, decided };
    let last_events = &work.decided.last_events;
    let (mut by_age, cell_versions) = by_age::merge(&work)?;
    let mut columns = Vec::new();
    for (index, column) in schema.columns.iter().enumerate() {
        columns.push(if schema.key_columns().contains(&index) {
            gather(&column.ty.arrow(), &[&work.given(index)], last_events)?
        } else if schema.version_column() == Some(index) {
            cast(&work.decided.versions, &column.ty.arrow())?
        } else {
            schema.reduce_bit_width(
                index,
                match schema.rule(index) {
                    MergeRule::Sum => sum::merge(&work, index)?,
                    MergeRule::Union | MergeRule::Append => lists::merge(&work, index)?,
                    MergeRule::Hll => sketches::merge(&work, index)?,
                    MergeRule::Min | MergeRule::Max => by_value::merge(&work, index)?,
                    MergeRule::Last | MergeRule::LastNonNull | MergeRule::First => {
                        by_age[index].take().expect("it is merged by age")
                    }
                },
            )
        });
    }
    if batch.events.len() == 1 {
        let size = size::row_size_bound(columns.iter().map(AsRef::as_ref), 0..1);
        if size > ROW_BYTES_MAX {
            let reason = format!("the row would have {size} bytes, past the limit of 16 MiB");
            return Err(Refusal::Limit(Error::past_limit(reason)));
        }
    }
    let positions = last_events.iter().map(|event| batch.entry(event.row()).position.0).collect();
    let ordinals = last_events.iter().map(|event| batch.ordinals[event.row()]).collect();
    let Decided { keys, deletes, dropped, .. } = work.decided;
    let chunk = Chunk::new(schema, columns, cell_versions, positions, ordinals, deletes);
    Ok(Merged { chunk: Some(chunk), keys, dropped })
}

/// Refuses a batch in which a row could exceed the size limit, even temporarily between two events,
/// or whose rows might not fit in one chunk.
fn check_capacity(schema: &Schema, batch: &Batch, existing: &ExistingRows) -> Result<(), Refusal> {
    let defaults = default_bytes(schema);
    let largest =
        defaults + existing.chunks.iter().map(|chunk| chunk.size_bound).max().unwrap_or(0);
    let given = batch.events.size_bound() * batch.events.len();
    // The union of sketches can be several times larger than the sum of their sizes.
    let has_sketches = schema.columns.iter().any(|column| column.merge == Some(MergeRule::Hll));
    let row_bytes_max = ROW_BYTES_MAX / if has_sketches { 4 } else { 1 };
    if largest + given <= row_bytes_max && largest * existing.rows.len() + given <= CHUNK_BYTES_MAX
    {
        return Ok(());
    }
    let stored = |pick: &Pick| {
        existing.chunks.get(pick.source()).map_or(0, |chunk| chunk.row_size_bound(pick.row()))
    };
    let mut bounds: Vec<_> = existing.rows.iter().map(|row| defaults + stored(row)).collect();
    for (&key, size) in existing.key_of.iter().zip(batch.events.sizes()) {
        bounds[key as usize] += size;
    }
    if bounds.iter().any(|&bound| bound > row_bytes_max)
        || bounds.iter().sum::<usize>() > CHUNK_BYTES_MAX
    {
        return Err(Refusal::Limit(Error::past_limit("the batch is too large")));
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    /// Begin a row that inherits nothing, then merge the event into it.
    Start,
    Merge,
    Assign,
    /// Leave a tombstone.
    Clear,
}
