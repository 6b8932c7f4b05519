//! Loads the columns that a scan needs, for several chunks at a time.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use keelstore_core::{Columns, Part, Reader, check_segments};

use crate::common::error::to_datafusion;
use crate::exec::config::batch_bytes;

/// How many chunks all the partitions of a scan may be fetching at once. It hides the store's latency.
const LOADS_AT_ONCE: usize = 32;
/// Those chunks may have the size of this many batches.
const BATCHES_WAITING_MAX: usize = 16;

/// A reader that counts its requests to the store, for EXPLAIN ANALYZE.
pub(super) fn counting_reader(metrics: &ExecutionPlanMetricsSet, partition: usize) -> Reader {
    let counter = |name| MetricBuilder::new(metrics).counter(name, partition);
    let (requests, bytes) = (counter("store_requests"), counter("store_bytes"));
    let count = move |size| {
        requests.add(1);
        bytes.add(size as usize);
    };
    Reader { on_fetch: Some(Arc::new(count)), ..Reader::FOREGROUND }
}

/// Returns each part with its `columns`. It fails if a segment's cached blocks have been written to, before
/// or while they are read.
pub(super) fn load(
    parts: Arc<[Part]>,
    columns: Arc<[usize]>,
    reader: Reader,
    partitions: usize,
    task: &TaskContext,
) -> BoxStream<'static, Result<(Part, Columns)>> {
    let check = |parts: Arc<[Part]>| {
        stream::once(async move { stream::iter(check_segments(parts.iter()).err().map(Err)) })
            .flatten()
    };
    let (before, after) = (check(parts.clone()), check(parts.clone()));
    // Blocks that the cache has no room for wait in memory, and are not charged.
    let largest = parts.iter().map(|part| part.chunk.bytes() as usize).fold(1, usize::max);
    let at_once =
        LOADS_AT_ONCE.min(BATCHES_WAITING_MAX * batch_bytes(&**task.memory_pool()) / largest);
    let loads = (0..parts.len()).map(move |nth| {
        let (part, columns, reader) = (parts[nth].clone(), columns.clone(), reader.clone());
        async move { part.chunk.load_columns(&columns, &reader).await.map(|loaded| (part, loaded)) }
    });
    let loads = stream::iter(loads).buffered((at_once / partitions).max(2));
    before.chain(loads).chain(after).map(|loaded| loaded.map_err(to_datafusion)).boxed()
}
