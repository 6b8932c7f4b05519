//! Sorts rows by time bucket and then by `sort_by`. Each time bucket gets its own chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::compute::{SortColumn, lexsort_to_indices};

use super::Window;
use crate::bucket::micros;

use crate::{Chunk, Micros, Result, Schema, plain};

/// With more buckets than this, neighbouring buckets share a chunk of up to [`SHARED_ROWS`] rows.
const SEPARATE_BUCKETS_MAX: usize = 256;
const SHARED_ROWS: usize = 1024;

pub(super) fn arrange(schema: &Schema, window: &mut Window) -> Result<()> {
    let column = |column: usize| -> Result<ArrayRef> {
        let ty = schema.columns[column].ty.arrow();
        Ok(plain(&Chunk::gather_column(schema, column, &window.chunks, &window.picks)?, &ty))
    };
    let mut buckets = Int64Array::new_null(window.picks.len());
    if let Some((by, times)) = schema.partition_by.zip(schema.time_column()) {
        buckets = micros(&column(times)?).unary(|time| by.grain.start(Micros(time)).0);
    }
    let mut columns = vec![Arc::new(buckets.clone()) as ArrayRef];
    for &sorted in schema.sort_columns() {
        columns.push(column(sorted)?);
    }
    let columns = columns.into_iter().map(|values| SortColumn { values, options: None });
    let order = lexsort_to_indices(&columns.collect::<Vec<_>>(), None)?;
    let (order, buckets) = (order.values(), buckets.iter().collect::<Vec<_>>());

    window.picks = order.iter().map(|&row| window.picks[row as usize]).collect();
    let runs = order.chunk_by(|&a, &b| buckets[a as usize] == buckets[b as usize]);
    window.cuts = cuts(&runs.map(<[u32]>::len).collect::<Vec<_>>());
    Ok(())
}

/// Returns the row offsets at which new chunks begin. `buckets` has the row count of each bucket.
fn cuts(buckets: &[usize]) -> VecDeque<usize> {
    let shared = if buckets.len() > SEPARATE_BUCKETS_MAX { SHARED_ROWS } else { 0 };
    let (mut cuts, mut start, mut end) = (VecDeque::new(), 0, 0);
    for rows in buckets {
        if end - start + rows > shared {
            cuts.push_back(end);
            start = end;
        }
        end += rows;
    }
    cuts
}
