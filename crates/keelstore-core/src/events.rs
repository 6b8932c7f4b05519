//! Events in columns: what a writer makes, the log stores and a shard folds.

mod draft;
mod numbered;

use std::ops::Range;

use arrow::array::{Array, ArrayRef, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;

pub use draft::{Draft, Violation};
pub use numbered::Numbered;

use crate::gather::{Pick, gather};
use crate::{Keys, Result, Schema, WriteTime, size};

/// What an event asks for. The numbers are stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Upsert = 0,
    Delete = 1,
    /// SQL's UPDATE: sets the given columns of an existing row, whatever their rules.
    Assign = 2,
    /// A delete that is never late, and holds nothing back afterwards.
    Purge = 3,
    /// An upsert that needs a stored row, and keeps its cells where fields are absent.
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

/// One column of some events. Absent is not NULL, so it has a bitmap of its own.
#[derive(Clone, Debug)]
pub struct Given {
    /// NULL wherever the field is absent. Once events are joined or split, it may have any form.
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

/// Events that have passed their table's checks, so that folding them cannot fail.
/// They come from a [`Draft`].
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

    /// No event is larger than this.
    pub fn size_bound(&self) -> usize {
        size::row_size_bound(self.arrays(), 0..self.len())
    }

    pub fn keys(&self, schema: &Schema) -> Keys {
        let column = |&c: &usize| &self.column(c).expect("checked events have their key").values;
        Keys::new(schema.key_columns().iter().map(column))
    }

    /// A view of some of the events; it copies no column.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let slice = |given: &Given| Given {
            values: given.values.slice(range.start, range.len()),
            present: given.present.as_ref().map(|bits| bits.slice(range.start, range.len())),
        };
        let columns = self.columns.iter().map(|given| given.as_ref().map(slice)).collect();
        Self { ops: self.ops[range].to_vec(), columns, now: self.now }
    }

    /// A copy of the chosen events that shares no memory with these.
    pub(crate) fn take(&self, rows: &[u32]) -> Result<Self> {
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

    /// Joins the events of several writes. The result's `now` is the first one's.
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
