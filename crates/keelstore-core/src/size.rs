//! A row's size, as the row limit counts it: the bytes of its text, JSON and BYTEA values, plus
//! 16 for each array element. Columns of a fixed width count nothing.

use std::ops::Range;

use arrow::array::{Array, AsArray, ListArray};
use arrow::datatypes::DataType;

use crate::DictionaryText;

const ELEMENT_BYTES: usize = 16;

/// Calls `visit` with the row and size of each cell in `rows`. Fixed-width columns have none.
#[inline(always)]
fn visit_cells(array: &dyn Array, rows: Range<usize>, mut visit: impl FnMut(usize, usize)) {
    let views = match array.data_type() {
        DataType::Utf8View => array.as_string_view().views(),
        DataType::BinaryView => array.as_binary_view().views(),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            for row in rows.filter(|&row| list.is_valid(row)) {
                visit(row, list_bytes(list, row));
            }
            return;
        }
        DataType::Dictionary(..) => {
            let encoded = DictionaryText::of(array).expect("only text is dictionary-encoded");
            let (codes, views) = (encoded.codes, encoded.values.views());
            for row in rows.filter(|&row| codes.is_valid(row)) {
                visit(row, views[usize::from(codes.value(row))] as u32 as usize);
            }
            return;
        }
        _ => return,
    };
    // A view's low 32 bits are its length.
    match array.nulls() {
        None => {
            rows.clone().zip(&views[rows]).for_each(|(row, &view)| visit(row, view as u32 as usize))
        }
        Some(nulls) => rows.for_each(|row| {
            visit(row, views[row] as u32 as usize * usize::from(nulls.is_valid(row)));
        }),
    }
}

fn list_bytes(list: &ListArray, row: usize) -> usize {
    let (start, end) = (list.value_offsets()[row] as usize, list.value_offsets()[row + 1] as usize);
    let offsets = match list.values().data_type() {
        DataType::Utf8 => list.values().as_string::<i32>().value_offsets(),
        DataType::Binary => list.values().as_binary::<i32>().value_offsets(),
        _ => return (end - start) * ELEMENT_BYTES,
    };
    (end - start) * ELEMENT_BYTES + (offsets[end] - offsets[start]) as usize
}

/// The size of each of `len` rows.
pub(crate) fn row_sizes<'a>(
    columns: impl Iterator<Item = &'a dyn Array>,
    len: usize,
) -> Vec<usize> {
    let mut sizes = vec![0; len];
    columns.for_each(|array| visit_cells(array, 0..len, |row, bytes| sizes[row] += bytes));
    sizes
}

pub(crate) fn total<'a>(columns: impl Iterator<Item = &'a dyn Array>) -> usize {
    let mut total = 0;
    columns.for_each(|array| visit_cells(array, 0..array.len(), |_, bytes| total += bytes));
    total
}

/// Sums each column's largest cell among `rows`. That is the exact size of one row, and an upper
/// bound for several.
pub(crate) fn row_size_bound<'a>(
    columns: impl Iterator<Item = &'a dyn Array>,
    rows: Range<usize>,
) -> usize {
    let largest = |array| {
        let mut largest = 0;
        let (array, rows): (&dyn Array, _) = match DictionaryText::of(array) {
            Some(DictionaryText { values, .. }) if rows.len() > 1 => (values, 0..values.len()),
            _ => (array, rows.clone()),
        };
        visit_cells(array, rows, |_, bytes| largest = largest.max(bytes));
        largest
    };
    columns.map(largest).sum()
}
