//! A WITH query that is computed once, because computing it again would take long, or could return
//! different rows.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::source_as_provider;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::Result;
use keelstore_formats::plain_bytes;
use tokio::sync::Mutex;

use super::Batches;
use super::config::batch_bytes;
use super::managed::{Spool, spill};
use super::statement::StatementContext;
use crate::common::error::{from_datafusion, to_datafusion};

/// Once memory is short, the rows go to files that each have the size of this many batches.
const BATCHES_PER_FILE: usize = 8;

pub(crate) fn shared_rows(
    statement: &Arc<StatementContext>,
    plan: LogicalPlan,
) -> Result<Arc<dyn TableProvider>> {
    let fields =
        plan.schema().fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let memory = MemoryConsumer::new("a WITH query")
        .with_can_spill(true)
        .register(&statement.session.runtime_env().memory_pool);
    let kept = Kept {
        statement: statement.clone(),
        plan: plan.clone(),
        rest: None,
        pieces: Vec::new(),
        memory,
    };
    let reader = Shared { schema: schema.clone(), kept: Arc::new(Mutex::new(kept)) };
    let table = StreamingTable::try_new(schema, vec![Arc::new(reader)]).map_err(from_datafusion)?;
    Ok(Arc::new(SharedRows { table, plan }))
}

#[derive(Debug)]
pub(super) struct SharedRows {
    table: StreamingTable,
    plan: LogicalPlan,
}

impl SharedRows {
    pub fn plan_of(scan: &TableScan) -> Option<LogicalPlan> {
        Some(source_as_provider(&scan.source).ok()?.downcast_ref::<Self>()?.plan.clone())
    }
}

#[async_trait]
impl TableProvider for SharedRows {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        self.table.scan(state, projection, filters, limit).await
    }
}

/// Some of a WITH query's rows.
#[derive(Clone)]
enum Piece {
    InMemory(RecordBatch),
    Spilled(Spool),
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
    pieces: Vec<Result<Piece>>,
    memory: MemoryReservation,
}

impl Kept {
    async fn next(&mut self, schema: &SchemaRef, task: &Arc<TaskContext>) -> Result<Option<Piece>> {
        let rest = match &mut self.rest {
            Some(rest) => rest,
            none => {
                none.insert(super::run(&self.statement, self.plan.clone()).await?.fuse().boxed())
            }
        };
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while bytes < BATCHES_PER_FILE * batch_bytes(&**task.memory_pool())
            && let Some(batch) = rest.try_next().await?
        {
            let batch = with_schema(&batch, schema)?;
            bytes += plain_bytes(&batch);
            if batches.is_empty() && self.memory.try_grow(bytes).is_ok() {
                return Ok(Some(Piece::InMemory(batch)));
            }
            batches.push(batch);
        }
        let spilled = (!batches.is_empty()).then(|| spill(task, schema.clone(), &batches));
        Ok(spilled.transpose().map_err(from_datafusion)?.map(Piece::Spilled))
    }

    async fn piece(
        &mut self,
        index: usize,
        schema: &SchemaRef,
        task: &Arc<TaskContext>,
    ) -> Result<Option<Piece>> {
        if index == self.pieces.len() {
            let next = self.next(schema, task).await.transpose();
            self.pieces.extend(next);
        }
        self.pieces.get(index).cloned().transpose()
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

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (kept, schema) = (self.kept.clone(), self.schema.clone());
        let next = move |index: usize| {
            // Read in a separate task, so that a reader that is no longer polled cannot keep the lock.
            let (kept, schema, task) = (kept.clone(), schema.clone(), task.clone());
            let read =
                tokio::spawn(async move { kept.lock().await.piece(index, &schema, &task).await });
            let read = tokio_util::task::AbortOnDropHandle::new(read);
            async move {
                let batches = match crate::ended(read.await).map_err(to_datafusion)? {
                    None => return Ok::<_, datafusion::common::DataFusionError>(None),
                    Some(Piece::InMemory(batch)) => stream::iter([Ok(batch)]).boxed(),
                    Some(Piece::Spilled(file)) => file.read()?.boxed(),
                };
                Ok(Some((batches, index + 1)))
            }
        };
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            stream::try_unfold(0, next).try_flatten(),
        ))
    }
}
