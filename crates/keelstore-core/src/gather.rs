//! Copies chosen cells into a new column that shares no memory with its sources.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::{interleave, take};
use arrow::datatypes::DataType;

use crate::Result;

/// A cell to copy: which source, and which row of it.
pub(crate) type Pick = (usize, usize);

pub(crate) fn gather(sources: &[&dyn Array], picks: &[Pick]) -> Result<ArrayRef> {
    Ok(detach(interleave(sources, picks)?))
}

pub(crate) fn gather_from(source: &dyn Array, rows: &UInt32Array) -> Result<ArrayRef> {
    Ok(detach(take(source, rows, None)?))
}

/// Arrow's kernels copy a long string's view but not its bytes, so one live row would keep a
/// whole dead chunk in memory, and write it to every file.
fn detach(array: ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Utf8View if !array.as_string_view().data_buffers().is_empty() => {
            Arc::new(array.as_string_view().gc())
        }
        DataType::BinaryView if !array.as_binary_view().data_buffers().is_empty() => {
            Arc::new(array.as_binary_view().gc())
        }
        _ => array,
    }
}
