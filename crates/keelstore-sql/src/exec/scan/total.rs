//! A partial result of `count` or `sum` that a scan computes for each chunk itself.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Int64Type, UInt8Type, UInt16Type, UInt32Type,
};
use datafusion::common::Result;

use keelstore_core::{Columns, Part};

use super::select::Selection;
use crate::exec::{PARTIAL_SUM, total};

#[derive(Clone, Copy)]
pub(super) enum Total {
    Rows,
    /// The number of non-NULL values in a column.
    Count(usize),
    /// The sum of a BIGINT column.
    Sum(usize),
}

impl Total {
    pub fn column(self) -> Option<usize> {
        if let Self::Count(column) | Self::Sum(column) = self { Some(column) } else { None }
    }

    pub fn of(self, part: &Part, chunk: &Columns) -> Result<Option<i128>> {
        let counted = |column| match chunk.get(column).nulls() {
            Some(nulls) => &part.visible() & nulls.inner(),
            None => part.visible(),
        };
        match self {
            Self::Rows => Ok(Some(part.visible_rows() as i128)),
            Self::Count(column) => Ok(Some(counted(column).count_set_bits() as i128)),
            Self::Sum(column) => sum(chunk.get(column), &counted(column)),
        }
    }

    /// Makes the partial results of an aggregate from those of [`Self::of`].
    pub fn array(self, totals: impl Iterator<Item = Option<i128>>) -> ArrayRef {
        match self {
            Self::Sum(_) => {
                Arc::new(totals.collect::<Decimal128Array>().with_data_type(PARTIAL_SUM))
            }
            _ => Arc::new(totals.map(|count| Some(count? as i64)).collect::<Int64Array>()),
        }
    }
}

fn sum(array: &ArrayRef, rows: &BooleanBuffer) -> Result<Option<i128>> {
    if rows.set_indices().next().is_none() {
        return Ok(None);
    }
    Ok(Some(match array.data_type() {
        DataType::UInt8 => sum_reduced::<UInt8Type>(array, rows),
        DataType::UInt16 => sum_reduced::<UInt16Type>(array, rows),
        DataType::UInt32 => sum_reduced::<UInt32Type>(array, rows),
        _ => {
            let values = Selection::new(rows).of(array, &DataType::Int64)?;
            total(values.as_primitive::<Int64Type>().values().iter().copied())
        }
    }))
}

/// Sums a bit-width reduced column. So that the loop is vectorised, it uses eight lanes and sums
/// the low and high 16 bits separately. A chunk has too few rows to overflow those sums.
fn sum_reduced<T>(array: &ArrayRef, rows: &BooleanBuffer) -> i128
where
    T: ArrowPrimitiveType<Native: Into<u32>>,
{
    let (bytes, (eights, rest)) =
        (rows.sliced(), array.as_primitive::<T>().values().as_chunks::<8>());
    let (mut low, mut high) = ([0_u32; 8], [0_u32; 8]);
    let mut add = |values: &[T::Native; 8], byte: u8| {
        for lane in 0..8 {
            let value = values[lane].into() & MASKS[usize::from(byte)][lane];
            low[lane] += value & 0xffff;
            high[lane] += value >> 16;
        }
    };
    eights.iter().zip(bytes.iter()).for_each(|(values, &byte)| add(values, byte));
    if !rest.is_empty() {
        add(
            &std::array::from_fn(|nth| rest.get(nth).copied().unwrap_or_default()),
            bytes[eights.len()],
        );
    }
    (0..8).map(|lane| i128::from(low[lane]) + (i128::from(high[lane]) << 16)).sum()
}

/// For each byte value, its eight bits expanded to 32-bit masks.
static MASKS: [[u32; 8]; 256] = {
    let (mut table, mut cell) = ([[0; 8]; 256], 0);
    while cell < 256 * 8 {
        table[cell / 8][cell % 8] = u32::MAX * ((cell as u32 / 8) >> (cell % 8) & 1);
        cell += 1;
    }
    table
};
