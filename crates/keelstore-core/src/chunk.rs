//! A chunk: up to 32,768 stored rows in columns, never changed once made.

use std::sync::{Arc, OnceLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, UInt32Array, UInt64Array,
    make_comparator,
};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Int64Type, SchemaRef, UInt32Type, UInt64Type};

use crate::gather::{Pick, gather};
use crate::{Error, Keys, Micros, Result, Schema, size};

pub(crate) const CHUNK_ROW_BITS: u32 = 15;
pub(crate) const CHUNK_ROWS_MAX: usize = 1 << CHUNK_ROW_BITS;
/// Bounds the sum of a chunk's row sizes, far below where Arrow's 32-bit offsets end.
pub(crate) const CHUNK_BYTES_MAX: usize = 64 << 20;
/// Up to here a chunk's bound on its rows' sizes stands in for each row's own size.
const SMALL_ROW_BYTES: usize = CHUNK_BYTES_MAX / CHUNK_ROWS_MAX / 2;

/// What a row remembers of its key's highest delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Delete {
    pub version: i64,
    pub committed_at: Micros,
}

/// The hidden columns of a chunk in which some key has been deleted.
#[derive(Clone, Debug)]
pub(crate) struct Deletes {
    /// Set where the key has not come back: the row is a tombstone.
    pub tombstones: BooleanBuffer,
    pub versions: Int64Array,
    pub times: Int64Array,
}

impl Deletes {
    /// From each row's tombstone flag and highest delete. `None` if no row has either.
    pub fn collect(rows: impl Iterator<Item = (bool, Option<Delete>)> + Clone) -> Option<Self> {
        rows.clone().any(|(_, delete)| delete.is_some()).then(|| Self {
            tombstones: rows.clone().map(|(tombstone, _)| tombstone).collect(),
            versions: rows.clone().map(|(_, delete)| Some(delete?.version)).collect(),
            times: rows.map(|(_, delete)| Some(delete?.committed_at.0)).collect(),
        })
    }

    fn none(len: usize) -> Self {
        let nulls = Int64Array::new_null(len);
        Self { tombstones: BooleanBuffer::new_unset(len), versions: nulls.clone(), times: nulls }
    }
}

/// The rows that hold a column's least and greatest values.
#[derive(Clone, Copy, Debug)]
pub struct ColumnRange {
    pub least_row: usize,
    pub greatest_row: usize,
}

#[derive(Debug)]
pub struct Chunk {
    /// The table's columns, then the cell versions of those that have them.
    pub(crate) columns: Vec<ArrayRef>,
    /// With the ordinal, names the event that last changed the row, and so the row itself.
    pub(crate) positions: ScalarBuffer<u64>,
    pub(crate) ordinals: ScalarBuffer<u32>,
    pub(crate) deletes: Option<Deletes>,
    pub(crate) keys: Keys,
    size_bound: usize,
    ranges: Vec<OnceLock<Option<ColumnRange>>>,
}

impl Chunk {
    pub(crate) fn new(
        schema: &Schema,
        columns: Vec<ArrayRef>,
        positions: ScalarBuffer<u64>,
        ordinals: ScalarBuffer<u32>,
        deletes: Option<Deletes>,
    ) -> Self {
        assert!((1..=CHUNK_ROWS_MAX).contains(&positions.len()));
        Self {
            keys: Keys::new(schema.key_columns().iter().map(|&column| &columns[column])),
            size_bound: size::row_size_bound(columns.iter().map(AsRef::as_ref), 0..positions.len()),
            ranges: vec![OnceLock::new(); schema.columns.len()],
            columns,
            positions,
            ordinals,
            deletes,
        }
    }

    /// Copies rows of other chunks, hidden state included.
    pub(crate) fn gather(schema: &Schema, chunks: &[&Self], picks: &[Pick]) -> Result<Self> {
        let column = |column: usize| {
            let sources: Vec<_> =
                chunks.iter().map(|chunk| chunk.columns[column].as_ref()).collect();
            gather(&sources, picks)
        };
        let rows = picks.iter().map(|&(chunk, row)| (chunks[chunk], row));
        Ok(Self::new(
            schema,
            (0..chunks[0].columns.len()).map(column).collect::<Result<_>>()?,
            rows.clone().map(|(chunk, row)| chunk.positions[row]).collect(),
            rows.clone().map(|(chunk, row)| chunk.ordinals[row]).collect(),
            Deletes::collect(rows.map(|(chunk, row)| (chunk.is_tombstone(row), chunk.delete(row)))),
        ))
    }

    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    pub fn column(&self, column: usize) -> &ArrayRef {
        &self.columns[column]
    }

    pub fn has_deletes(&self) -> bool {
        self.deletes.is_some()
    }

    #[inline]
    pub(crate) fn is_tombstone(&self, row: usize) -> bool {
        self.deletes.as_ref().is_some_and(|deletes| deletes.tombstones.value(row))
    }

    #[inline]
    pub(crate) fn delete(&self, row: usize) -> Option<Delete> {
        let deletes = self.deletes.as_ref().filter(|deletes| deletes.versions.is_valid(row))?;
        let committed_at = Micros(deletes.times.value(row));
        Some(Delete { version: deletes.versions.value(row), committed_at })
    }

    /// At least the row's size, and exactly that once it could matter.
    #[inline]
    pub(crate) fn row_size_bound(&self, row: usize) -> usize {
        if self.size_bound <= SMALL_ROW_BYTES {
            return self.size_bound;
        }
        size::row_size_bound(self.columns.iter().map(AsRef::as_ref), row..row + 1)
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        let hidden = self.rows() * if self.has_deletes() { 28 } else { 12 };
        let columns: usize = self.columns.iter().map(Array::get_array_memory_size).sum();
        (size_of::<Self>() + hidden + columns) as u64
    }

    /// The column's extremes, dead rows included; `None` if it is all NULL. They are found on
    /// first use, so columns that no query filters on cost nothing.
    pub fn range(&self, column: usize) -> Option<ColumnRange> {
        *self.ranges[column].get_or_init(|| {
            let array = &self.columns[column];
            let compare = make_comparator(array, array, SortOptions::default())
                .expect("every stored type has an order");
            let mut rows = (0..array.len()).filter(|&row| array.is_valid(row));
            let first = rows.next()?;
            let mut range = ColumnRange { least_row: first, greatest_row: first };
            for row in rows {
                if compare(row, range.greatest_row).is_gt() {
                    range.greatest_row = row;
                } else if compare(row, range.least_row).is_lt() {
                    range.least_row = row;
                }
            }
            Some(range)
        })
    }

    /// The columns of a segment. One with no deleted key leaves out the last three.
    pub fn stored_schema(schema: &Schema, with_deletes: bool) -> SchemaRef {
        let columns =
            schema.columns.iter().map(|c| Field::new(c.stored_name(), c.ty.arrow(), true));
        let cell_versions = schema.versioned_columns().iter().map(|&column| {
            Field::new(format!("v{}", schema.columns[column].id), DataType::Int64, true)
        });
        let mut fields: Vec<_> = columns.chain(cell_versions).collect();
        fields.push(Field::new("_position", DataType::UInt64, false));
        fields.push(Field::new("_ordinal", DataType::UInt32, false));
        if with_deletes {
            fields.push(Field::new("_tombstone", DataType::Boolean, false));
            fields.push(Field::new("_delete_version", DataType::Int64, true));
            fields.push(Field::new("_delete_time", DataType::Int64, true));
        }
        Arc::new(arrow::datatypes::Schema::new(fields))
    }

    /// `stored` comes from [`Self::stored_schema`].
    pub fn to_batch(&self, stored: &SchemaRef) -> Result<RecordBatch> {
        let mut columns = self.columns.clone();
        columns.push(Arc::new(UInt64Array::new(self.positions.clone(), None)));
        columns.push(Arc::new(UInt32Array::new(self.ordinals.clone(), None)));
        if self.has_deletes() || columns.len() < stored.fields().len() {
            let deletes = self.deletes.clone().unwrap_or_else(|| Deletes::none(self.rows()));
            columns.push(Arc::new(BooleanArray::new(deletes.tombstones, None)));
            columns.push(Arc::new(deletes.versions));
            columns.push(Arc::new(deletes.times));
        }
        Ok(RecordBatch::try_new(stored.clone(), columns)?)
    }

    pub fn from_batch(schema: &Schema, batch: &RecordBatch) -> Result<Self> {
        let with_deletes = batch.column_by_name("_tombstone").is_some();
        if batch.schema_ref().fields() != Self::stored_schema(schema, with_deletes).fields()
            || !(1..=CHUNK_ROWS_MAX).contains(&batch.num_rows())
        {
            return Err(Error::corrupt("its columns are not those of this table's rows"));
        }
        let visible = schema.columns.len() + schema.versioned_columns().len();
        let (columns, hidden) = batch.columns().split_at(visible);
        let deletes =
            (with_deletes && hidden[3].null_count() < batch.num_rows()).then(|| Deletes {
                tombstones: hidden[2].as_boolean().values().clone(),
                versions: hidden[3].as_primitive::<Int64Type>().clone(),
                times: hidden[4].as_primitive::<Int64Type>().clone(),
            });
        let positions = hidden[0].as_primitive::<UInt64Type>().values().clone();
        let ordinals = hidden[1].as_primitive::<UInt32Type>().values().clone();
        Ok(Self::new(schema, columns.to_vec(), positions, ordinals, deletes))
    }
}
