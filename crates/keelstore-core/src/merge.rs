//! Merges a batch of events with the rows that their keys hold, and gives the new rows.
//!
//! The result equals applying the events one at a time, and nothing is changed here, so a batch
//! that cannot be merged whole can be tried again in pieces.
//!
//! 1. `steps` walks the events once and decides, from versions and deletes alone, what each does.
//! 2. `cells`, `sum` and `lists` then apply those steps to one column at a time.

mod cells;
mod lists;
mod steps;
mod sum;

use std::ops::Range;

use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::chunk::{CHUNK_BYTES_MAX, Deletes};
use crate::gather::{Pick, gather, gather_from};
use crate::limits::ROW_BYTES_MAX;
use crate::{
    Chunk, ColumnBuilder, Error, Events, MergeRule, Micros, Numbered, Position, Result, Schema,
    size,
};
use steps::{Row, Step};

/// One shard's events of one log entry.
#[derive(Clone, Debug)]
pub struct Stamped {
    pub position: Position,
    pub committed_at: Micros,
    pub numbered: Numbered,
}

impl Stamped {
    pub(crate) fn len(&self) -> usize {
        self.numbered.events.len()
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self { numbered: self.numbered.slice(range), ..*self }
    }
}

/// The events of consecutive entries, joined.
pub(crate) struct Batch<'a> {
    entries: &'a [Stamped],
    pub events: Events,
    /// For each event, the index of its entry.
    entry_of: Vec<u32>,
    ordinals: Vec<u32>,
}

impl<'a> Batch<'a> {
    pub fn new(entries: &'a [Stamped]) -> Result<Self> {
        let pieces: Vec<_> = entries.iter().map(|entry| &entry.numbered.events).collect();
        let (mut entry_of, mut ordinals) = (Vec::new(), Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            entry_of.resize(entry_of.len() + entry.len(), index as u32);
            ordinals.extend_from_slice(&entry.numbered.ordinals);
        }
        Ok(Self { entries, events: Events::concat(&pieces)?, entry_of, ordinals })
    }

    fn entry(&self, event: u32) -> &Stamped {
        &self.entries[self.entry_of[event as usize] as usize]
    }
}

/// What a shard holds for the distinct keys of a batch.
pub(crate) struct Held<'a> {
    /// For each event, the number of its key.
    pub key_of: Vec<u32>,
    /// For each key, its row in `chunks`, if it has one.
    pub rows: Vec<Option<Pick>>,
    pub chunks: Vec<&'a Chunk>,
    /// Deletes that were committed before this no longer count.
    pub expired_before: Micros,
}

impl Held<'_> {
    fn sources(&self, column: usize) -> Vec<&dyn Array> {
        self.chunks.iter().map(|chunk| chunk.columns[column].as_ref()).collect()
    }

    /// The stored cells of some rows; NULL for a key that has none.
    fn gather(
        &self,
        column: usize,
        ty: &DataType,
        rows: impl Iterator<Item = Option<Pick>>,
    ) -> Result<ArrayRef> {
        let mut sources = self.sources(column);
        let missing = (sources.len(), 0);
        let picks: Vec<Pick> = rows.map(|row| row.unwrap_or(missing)).collect();
        let null = new_null_array(ty, 1);
        if picks.contains(&missing) {
            sources.push(&null);
        }
        gather(&sources, &picks)
    }
}

pub(crate) struct Merged {
    /// A row for each key that changed; `None` if none did.
    pub chunk: Option<Chunk>,
    /// For each of those rows, the number of its key.
    pub keys: Vec<u32>,
    /// How many events were late, or repeated a key of a `first` table.
    pub dropped: u64,
}

/// Why a batch was not merged.
pub(crate) enum Refusal {
    /// A limit is in the way. For a single event this is the reason to reject it; several must be
    /// tried in pieces.
    Limit(String),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What the merge of one column works from.
struct Work<'a> {
    schema: &'a Schema,
    batch: &'a Batch<'a>,
    held: &'a Held<'a>,
    steps: Vec<Step>,
    rows: Vec<Row>,
}

impl Work<'_> {
    /// The column as it was, one cell for each new row.
    fn old(&self, column: usize, ty: &DataType) -> Result<ArrayRef> {
        self.held.gather(column, ty, self.rows.iter().map(|row| row.old))
    }

    /// The column as the events give it.
    fn given(&self, column: usize) -> ArrayRef {
        let events = &self.batch.events;
        let absent = || new_null_array(&self.schema.columns[column].ty.arrow(), events.len());
        events.column(column).map_or_else(absent, |given| given.values.clone())
    }

    fn is_present(&self, column: usize, event: u32) -> bool {
        self.batch.events.column(column).is_some_and(|given| given.is_present(event as usize))
    }
}

pub(crate) fn merge(schema: &Schema, batch: &Batch, held: &Held) -> Result<Merged, Refusal> {
    if batch.events.len() > 1 {
        check_room(schema, batch, held)?;
    }
    let (steps, rows, dropped) = steps::decide(schema, batch, held)?;
    if rows.is_empty() {
        return Ok(Merged { chunk: None, keys: Vec::new(), dropped });
    }
    let work = Work { schema, batch, held, steps, rows };
    let rows = &work.rows;
    let last_events = UInt32Array::from_iter_values(rows.iter().map(|row| row.last_event));
    let (mut columns, mut cell_versions) = (Vec::new(), Vec::new());
    for (index, column) in schema.columns.iter().enumerate() {
        columns.push(if schema.key_columns().contains(&index) {
            gather_from(&work.given(index), &last_events)?
        } else if schema.version_column() == Some(index) {
            let versions: Int64Array = rows.iter().map(|row| row.version).collect();
            cast(&versions, &column.ty.arrow())?
        } else {
            match schema.rule(index) {
                MergeRule::Sum => sum::merge(&work, index)?,
                MergeRule::Union | MergeRule::Append => lists::merge(&work, index)?,
                MergeRule::Min | MergeRule::Max => cells::merge_by_value(&work, index)?,
                MergeRule::Last | MergeRule::LastNonNull | MergeRule::First => {
                    let (values, versions) = cells::merge_by_age(&work, index)?;
                    cell_versions.extend(versions);
                    values
                }
            }
        });
    }
    if batch.events.len() == 1 {
        let size = size::row_size_bound(columns.iter().map(AsRef::as_ref), 0..1);
        if size > ROW_BYTES_MAX {
            let reason = format!("the row would have {size} bytes, past the limit of 16 MiB");
            return Err(Refusal::Limit(reason));
        }
    }
    columns.extend(cell_versions);
    let chunk = Chunk::new(
        schema,
        columns,
        rows.iter().map(|row| batch.entry(row.last_event).position.0).collect(),
        rows.iter().map(|row| batch.ordinals[row.last_event as usize]).collect(),
        Deletes::collect(rows.iter().map(|row| (row.version.is_none(), row.delete))),
    );
    Ok(Merged { chunk: Some(chunk), keys: rows.iter().map(|row| row.key).collect(), dropped })
}

/// Refuses a batch in which some row could pass the size limit, if only between two events, or
/// whose rows could overfill a chunk.
fn check_room(schema: &Schema, batch: &Batch, held: &Held) -> Result<(), Refusal> {
    let defaults: usize = (schema.columns.iter().filter(|column| column.default.is_some()))
        .map(|column| {
            let default = ColumnBuilder::collect(&column.ty, [column.default_value(Micros(0))]);
            size::row_size_bound([default.as_ref()].into_iter(), 0..1)
        })
        .sum();
    let stored = |(chunk, row): Pick| held.chunks[chunk].row_size_bound(row);
    let mut bounds: Vec<_> = held.rows.iter().map(|row| defaults + row.map_or(0, stored)).collect();
    for (&key, size) in held.key_of.iter().zip(batch.events.sizes()) {
        bounds[key as usize] += size;
    }
    if bounds.iter().any(|&bound| bound > ROW_BYTES_MAX)
        || bounds.iter().sum::<usize>() > CHUNK_BYTES_MAX
    {
        return Err(Refusal::Limit("the batch is too large".to_owned()));
    }
    Ok(())
}
