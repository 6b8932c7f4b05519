//! A WITH query that is computed once, because computing it again could return different rows.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::Result;
use keelstore_formats::plain_bytes;
use tokio::sync::Mutex;

use super::Batches;
use super::statement::StatementContext;
use crate::common::error::{from_datafusion, to_datafusion};

pub(crate) fn shared_rows(
    statement: &Arc<StatementContext>,
    plan: LogicalPlan,
) -> Result<Arc<dyn TableProvider>> {
    let fields =
        plan.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let memory =
        MemoryConsumer::new("a WITH query").register(&statement.session.runtime_env().memory_pool);
    let kept = Kept { statement: statement.clone(), plan, rest: None, batches: Vec::new(), memory };
    let reader = Shared { schema: schema.clone(), kept: Arc::new(Mutex::new(kept)) };
    Ok(Arc::new(StreamingTable::try_new(schema, vec![Arc::new(reader)]).map_err(from_datafusion)?))
}

struct Shared {
    schema: SchemaRef,
    kept: Arc<Mutex<Kept>>,
}

/// The buffered result of a WITH query. The query runs only as far as its furthest reader has read.
struct Kept {
    statement: Arc<StatementContext>,
    plan: LogicalPlan,
    rest: Option<Batches>,
    batches: Vec<Result<RecordBatch>>,
    memory: MemoryReservation,
}

impl Kept {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let rest = match &mut self.rest {
            Some(rest) => rest,
            none => {
                none.insert(super::run(&self.statement, self.plan.clone()).await?.fuse().boxed())
            }
        };
        let Some(batch) = rest.try_next().await? else { return Ok(None) };
        self.memory.try_grow(plain_bytes(&batch)).map_err(from_datafusion)?;
        Ok(Some(batch))
    }

    async fn batch(&mut self, index: usize) -> Result<Option<RecordBatch>> {
        if index == self.batches.len() {
            let next = self.next().await.transpose();
            self.batches.extend(next);
        }
        self.batches.get(index).cloned().transpose()
    }
}

/// Returns the columns of `batch` with the names and nullability of `schema`.
pub(crate) fn with_schema(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    // The fields inside an array can differ in their metadata.
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
        match column.data_type() == field.data_type() {
            true => Ok(column.clone()),
            false => cast_with_options(
                column,
                field.data_type(),
                &CastOptions { safe: false, ..CastOptions::default() },
            ),
        }
    });
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns.collect::<Result<_, _>>()?,
        &options,
    )?)
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a WITH query")
    }
}

impl PartitionStream for Shared {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let start = (self.kept.clone(), self.schema.clone(), 0);
        let batches = stream::try_unfold(start, |(kept, schema, index)| async move {
            // Read in a separate task, so that a reader that is no longer polled cannot keep the
            // lock.
            let own = kept.clone();
            let read = tokio::spawn(async move { own.lock().await.batch(index).await });
            let Some(batch) = crate::ended(tokio_util::task::AbortOnDropHandle::new(read).await)?
            else {
                return Ok(None);
            };
            Ok(Some((with_schema(&batch, &schema)?, (kept, schema, index + 1))))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.map_err(to_datafusion)))
    }
}
