//! Events in columnar form. Writers produce them, the log stores them and shards apply them.

mod draft;
mod shard_events;

use std::ops::Range;

use arrow::array::{Array, ArrayRef, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;

pub use draft::Draft;
pub use shard_events::ShardEvents;

use crate::gather::{Pick, gather};
use crate::{Column, ColumnDefault, ColumnType, Keys, Result, Schema, WriteTime, size};

/// The operation that an event performs. The numbers are part of the storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Upsert = 0,
    Delete = 1,
    /// SQL's UPDATE: sets the given columns of an existing row, whatever their rules.
    Assign = 2,
    /// A delete that applies whatever the row's version, and does not block later events.
    Purge = 3,
    /// An upsert that requires an existing row. Absent fields keep their stored values.
    Patch = 4,
}

impl Op {
    pub(crate) const ALL: [Self; 5] =
        [Self::Upsert, Self::Delete, Self::Assign, Self::Purge, Self::Patch];

    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::Purge)
    }

    fn is_upsert(self) -> bool {
        matches!(self, Self::Upsert | Self::Patch)
    }
}

/// One column of a batch of events. An absent field differs from NULL, so presence has its own
/// bitmap.
#[derive(Clone, Debug)]
pub struct Given {
    /// The values, with NULL wherever the field is absent. After events are concatenated or split,
    /// the array may have any encoding.
    pub values: ArrayRef,
    /// Which events have the field. `None` means all of them.
    pub present: Option<BooleanBuffer>,
}

impl Given {
    pub fn everywhere(values: ArrayRef) -> Self {
        Self { values, present: None }
    }

    #[inline]
    pub fn is_present(&self, event: usize) -> bool {
        self.present.as_ref().is_none_or(|present| present.value(event))
    }
}

/// Events that have passed their table's checks, so that applying them cannot fail. They are made
/// from a [`Draft`].
#[derive(Clone, Debug)]
pub struct Events {
    ops: Vec<Op>,
    /// One for each column of the table; `None` where no event has the field.
    columns: Vec<Option<Given>>,
    /// The value of `DEFAULT now()` for these events.
    now: WriteTime,
}

impl Events {
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn column(&self, column: usize) -> Option<&Given> {
        self.columns[column].as_ref()
    }

    pub fn now(&self) -> WriteTime {
        self.now
    }

    /// The value of `now()` to log with these events. It has the writer's time zone only if some event
    /// leaves a TIMESTAMP or a DATE to `DEFAULT now()`, as only a newer format can store a zone.
    pub fn now_if_used(&self, schema: &Schema) -> WriteTime {
        let uses_zone = |(index, column): (usize, &Column)| {
            column.default == Some(ColumnDefault::Now)
                && column.ty != ColumnType::TimestampTz
                && self.column(index).is_none_or(|given| {
                    given.present.as_ref().is_some_and(|it| it.count_set_bits() < it.len())
                })
        };
        if schema.columns.iter().enumerate().any(uses_zone) {
            self.now
        } else {
            WriteTime::utc(self.now.instant)
        }
    }

    fn arrays(&self) -> impl Iterator<Item = &dyn Array> {
        self.columns.iter().flatten().map(|given| given.values.as_ref())
    }

    /// Each event's size, as the row limit counts it.
    pub fn sizes(&self) -> Vec<usize> {
        size::row_sizes(self.arrays(), self.len())
    }

    pub fn total_size(&self) -> usize {
        size::total(self.arrays())
    }

    /// Returns an upper bound on the size of any one event.
    pub fn size_bound(&self) -> usize {
        size::row_size_bound(self.arrays(), 0..self.len())
    }

    pub fn keys(&self, schema: &Schema) -> Keys {
        let column = |&c: &usize| &self.column(c).expect("checked events have their key").values;
        Keys::new(schema.key_columns().iter().map(column))
    }

    /// Returns a range of the events without copying their columns.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let slice = |given: &Given| Given {
            values: given.values.slice(range.start, range.len()),
            present: given.present.as_ref().map(|bits| bits.slice(range.start, range.len())),
        };
        let columns = self.columns.iter().map(|given| given.as_ref().map(slice)).collect();
        Self { ops: self.ops[range].to_vec(), columns, now: self.now }
    }

    /// Returns a copy of the chosen events that shares no memory with `self`.
    pub fn take(&self, rows: &[u32]) -> Result<Self> {
        let picks: Vec<_> = rows.iter().map(|&row| Pick::new(0, row as usize)).collect();
        self.select(rows, |array| gather(array.data_type(), &[array], &picks))
    }

    fn select(&self, rows: &[u32], cells: impl Fn(&dyn Array) -> Result<ArrayRef>) -> Result<Self> {
        let take = |given: &Given| -> Result<Given> {
            let take_bits = |bits: &BooleanBuffer| {
                BooleanBuffer::collect_bool(rows.len(), |index| bits.value(rows[index] as usize))
            };
            Ok(Given {
                values: cells(&given.values)?,
                present: given.present.as_ref().map(take_bits),
            })
        };
        let columns = self.columns.iter().map(|given| given.as_ref().map(take).transpose());
        Ok(Self {
            ops: rows.iter().map(|&row| self.ops[row as usize]).collect(),
            columns: columns.collect::<Result<_>>()?,
            now: self.now,
        })
    }

    /// Concatenates the events of several writes. The result takes its `now` from the first write.
    pub fn concat(pieces: &[&Self]) -> Result<Self> {
        if let [only] = pieces {
            return Ok((*only).clone());
        }
        let column = |c: usize| -> Result<Option<Given>> {
            let Some(sample) = pieces.iter().find_map(|piece| piece.column(c)) else {
                return Ok(None);
            };
            let (mut present, mut sources, mut picks) =
                (BooleanBufferBuilder::new(0), vec![], vec![]);
            for piece in pieces {
                let Some(given) = piece.column(c) else {
                    present.append_n(piece.len(), false);
                    picks.resize(present.len(), Pick::NONE);
                    continue;
                };
                match &given.present {
                    Some(bits) => present.append_buffer(bits),
                    None => present.append_n(piece.len(), true),
                }
                picks.extend((0..piece.len()).map(|row| Pick::new(sources.len(), row)));
                sources.push(given.values.as_ref());
            }
            let values = gather(sample.values.data_type(), &sources, &picks)?;
            let present = Some(present.finish()).filter(|bits| bits.count_set_bits() < bits.len());
            Ok(Some(Given { values, present }))
        };
        Ok(Self {
            ops: pieces.iter().map(|piece| &piece.ops[..]).collect::<Vec<_>>().concat(),
            columns: (0..pieces[0].columns.len()).map(column).collect::<Result<_>>()?,
            now: pieces[0].now,
        })
    }
}
