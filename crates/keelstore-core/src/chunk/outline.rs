//! The facts about a chunk that let work skip it. A segment keeps them in memory for each of its chunks.

use arrow::array::{
    Array, ArrayRef, AsArray, PrimitiveArray, downcast_primitive_array, make_comparator,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{SortOptions, max, max_string_view, min, min_string_view};
use arrow::datatypes::{ArrowPrimitiveType, DataType};

use super::{Chunk, RowId};
use crate::{ColumnType, DictionaryText, Micros, Position, Schema, Value, is_encoding_of, plain};

/// A zone map leaves out a longer value.
const BOUND_BYTES_MAX: usize = 128;

/// A column's zone map in one chunk. Dead rows count too.
#[derive(Clone, Debug, PartialEq)]
pub struct Zone {
    /// No value is below the first or above the second. NULL means that no such bound is known.
    pub bounds: [Value<'static>; 2],
    pub nulls: u32,
}

impl Zone {
    pub(crate) const UNKNOWN: Self = Self { bounds: [Value::Null, Value::Null], nulls: 0 };

    /// `cells` may have any encoding, or a type from before the column was widened to `ty`.
    pub(crate) fn of(cells: &ArrayRef, ty: &ColumnType) -> Self {
        let ty = ty.arrow();
        let widened = (!is_encoding_of(cells, &ty)).then(|| plain(cells, &ty));
        let array = widened.as_ref().unwrap_or(cells).as_ref();
        let array = DictionaryText::of(array).map_or(array, |encoded| encoded.values);
        let [least, greatest] = extremes(array).unwrap_or([Value::Null, Value::Null]);
        let least = match least {
            Value::Text(text) => {
                Value::Text(text[..text.floor_char_boundary(BOUND_BYTES_MAX)].to_owned().into())
            }
            other => short(other),
        };
        Self { bounds: [least, short(greatest)], nulls: cells.null_count() as u32 }
    }
}

fn short(value: Value) -> Value<'static> {
    match value {
        Value::Text(text) if text.len() > BOUND_BYTES_MAX => Value::Null,
        Value::Bytes(bytes) if bytes.len() > BOUND_BYTES_MAX => Value::Null,
        other => other.into_owned(),
    }
}

fn extremes(array: &dyn Array) -> Option<[Value<'_>; 2]> {
    Some(downcast_primitive_array! {
        array => primitive_extremes(array)?,
        DataType::Utf8View => {
            let texts = array.as_string_view();
            [min_string_view(texts)?, max_string_view(texts)?].map(|end| Value::Text(end.into()))
        }
        DataType::List(_) => return None,
        _ => {
            let compare = make_comparator(array, array, SortOptions::default()).ok()?;
            let rows = || (0..array.len()).filter(|&row| array.is_valid(row));
            let order = |a: &usize, b: &usize| compare(*a, *b);
            [rows().min_by(order)?, rows().max_by(order)?].map(|row| Value::at(array, row))
        }
    })
}

fn primitive_extremes<T: ArrowPrimitiveType>(
    array: &PrimitiveArray<T>,
) -> Option<[Value<'static>; 2]> {
    let ends = PrimitiveArray::<T>::from_iter_values([min(array)?, max(array)?]);
    Some([0, 1].map(|end| Value::at(&ends, end).into_owned()))
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Outline {
    pub rows: usize,
    /// The chunk's size in memory.
    pub bytes: u64,
    /// An upper bound on the size of any row.
    pub size_bound: usize,
    /// The position and the ordinal of the first row.
    pub first: (u64, u32),
    pub oldest: Position,
    pub newest: Position,
    /// The commit times of the earliest and the latest delete, if the chunk has any.
    pub delete_times: Option<(Micros, Micros)>,
    pub tombstones: Option<BooleanBuffer>,
    /// The least and the greatest row id. They mean nothing in a table with a key.
    pub ids: (RowId, RowId),
}

impl Outline {
    pub fn of(schema: &Schema, chunk: &Chunk) -> Self {
        let (oldest, newest) = chunk.position_range();
        Self {
            rows: chunk.rows(),
            bytes: chunk.memory_bytes(),
            size_bound: chunk.size_bound,
            first: (chunk.positions[0], chunk.ordinals[0]),
            oldest,
            newest,
            delete_times: chunk.delete_times(),
            tombstones: chunk.deletes.as_ref().map(|deletes| deletes.tombstones.clone()),
            ids: if schema.is_keyed() { Default::default() } else { chunk.id_range() },
        }
    }
}
