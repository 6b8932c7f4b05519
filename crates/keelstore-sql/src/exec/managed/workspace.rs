//! The memory and the spill files of one partition of an operator.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SpillFile, TaskContext};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricValue, SpillMetrics,
};
use futures::stream::Fuse;
use futures::{StreamExt, TryStreamExt};
use keelstore_formats::plain_bytes;

use super::{Batches, Plan, feed};
use crate::exec::config::batch_bytes;

/// What a hash table or a sort's indices take for each row.
const ROW_OVERHEAD_BYTES: usize = 40;

#[derive(Clone)]
pub(super) struct Workspace {
    pub task: Arc<TaskContext>,
    pub partition: usize,
    metrics: ExecutionPlanMetricsSet,
}

/// An input, cut into batches of bounded size.
pub(super) struct Input {
    pub schema: SchemaRef,
    stream: Fuse<Batches>,
    /// The batches that come before the stream's, last first.
    pending: Vec<RecordBatch>,
    bytes_max: usize,
}

/// As much of an input as fits in memory.
pub(super) struct Block {
    pub batches: Vec<RecordBatch>,
    pub memory: MemoryReservation,
    /// The mean size of a row, in the batch where that is largest.
    pub row_bytes: usize,
    /// Whether the input has ended.
    pub is_last: bool,
}

/// Rows in a spill file, which is deleted when its last reader is dropped.
#[derive(Clone)]
pub(crate) struct Spool {
    files: SpillManager,
    file: Option<Arc<dyn SpillFile>>,
    pub rows: usize,
    pub row_bytes: usize,
    pub batch_bytes: usize,
}

/// Appends a batch, or ends the file and returns it. DataFusion does not export the type of an open file.
type Append = dyn FnMut(Option<&RecordBatch>) -> Result<Option<Arc<dyn SpillFile>>> + Send;

pub(super) struct SpoolWriter {
    spool: Spool,
    write: Box<Append>,
}

/// Writes batches to a spill file, outside any operator.
pub(crate) fn spill(
    task: &Arc<TaskContext>,
    schema: SchemaRef,
    batches: &[RecordBatch],
) -> Result<Spool> {
    let mut writer =
        Workspace::new(task, &ExecutionPlanMetricsSet::new(), 0).spool_writer(schema)?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    writer.finish()
}

impl Workspace {
    pub fn new(
        task: &Arc<TaskContext>,
        metrics: &ExecutionPlanMetricsSet,
        partition: usize,
    ) -> Self {
        Self { task: task.clone(), partition, metrics: metrics.clone() }
    }

    pub fn batch_rows(&self) -> usize {
        self.task.session_config().batch_size()
    }

    pub fn batch_bytes(&self) -> usize {
        batch_bytes(&**self.task.memory_pool())
    }

    pub fn reservation(&self, name: &str, can_spill: bool) -> MemoryReservation {
        MemoryConsumer::new(name).with_can_spill(can_spill).register(self.task.memory_pool())
    }

    pub fn input(&self, stream: Batches) -> Input {
        let (schema, bytes_max) = (stream.schema(), self.batch_bytes());
        Input { schema, stream: stream.fuse(), pending: Vec::new(), bytes_max }
    }

    /// Reads until the input ends or memory runs short, for an operator that keeps this many `copies` of
    /// it. However short memory is, it takes one batch's worth, so that the operator makes progress.
    pub async fn fill(&self, input: &mut Input, copies: usize) -> Result<Block> {
        let memory = self.reservation("a sort, join or window", true);
        let mut block = Block { batches: Vec::new(), memory, row_bytes: 1, is_last: true };
        while let Some((batch, bytes)) = input.next().await? {
            let cost = copies * bytes + ROW_OVERHEAD_BYTES * batch.num_rows();
            if block.memory.size() < copies * input.bytes_max {
                block.memory.grow(cost);
            } else if block.memory.try_grow(cost).is_err() {
                input.put_back(batch);
                block.is_last = false;
                break;
            }
            block.row_bytes = block.row_bytes.max(bytes / batch.num_rows());
            block.batches.push(batch);
        }
        Ok(block)
    }

    /// Reads two batches, since the first may be a short one that was put back.
    pub async fn fill_little(&self, input: &mut Input) -> Result<Block> {
        let memory = self.reservation("a window", true);
        let mut block = Block { batches: Vec::new(), memory, row_bytes: 1, is_last: true };
        while let Some((batch, bytes)) = input.next().await? {
            if block.batches.len() == 2 {
                input.put_back(batch);
                block.is_last = false;
                break;
            }
            block.memory.grow(bytes);
            block.batches.push(batch);
        }
        Ok(block)
    }

    /// Runs an operator whose memory the caller has reserved. It is charged nothing, so it neither fails
    /// nor spills by itself. (DataFusion's nested loop join gives wrong results when it spills.)
    pub fn run(&self, operator: &Plan, partition: usize, row_bytes: usize) -> Result<Batches> {
        let rows = (self.batch_bytes() / row_bytes.max(1)).clamp(1, self.batch_rows());
        let mut config = self.task.session_config().clone();
        if rows < self.batch_rows() {
            config = config.with_batch_size(rows);
        }
        let memory_pool = Arc::new(UnboundedMemoryPool::default());
        let runtime =
            Arc::new(RuntimeEnv { memory_pool, ..RuntimeEnv::clone(&self.task.runtime_env()) });
        let none = Default::default;
        let task = TaskContext::new(
            None,
            String::new(),
            config,
            none(),
            Default::default(),
            Default::default(),
            Default::default(),
            runtime,
        );
        let batches = operator.execute(partition, Arc::new(task))?;
        for metric in operator.metrics().iter().flat_map(|all| all.iter()) {
            if metric.partition() == Some(partition)
                && matches!(
                    metric.value(),
                    MetricValue::ElapsedCompute(_) | MetricValue::Time { .. }
                )
            {
                self.metrics.register(metric.clone());
            }
        }
        Ok(batches)
    }

    /// Counts the operator's output, for EXPLAIN ANALYZE.
    pub fn counted(&self, output: Batches) -> Batches {
        let rows = MetricBuilder::new(&self.metrics).output_rows(self.partition);
        feed::batches(output.schema(), output.inspect_ok(move |batch| rows.add(batch.num_rows())))
    }

    pub fn spool_writer(&self, schema: SchemaRef) -> Result<SpoolWriter> {
        let metrics = SpillMetrics::new(&self.metrics, self.partition);
        let files = SpillManager::new(self.task.runtime_env(), metrics, schema);
        let mut file = files.create_in_progress_file("a query")?;
        let write = Box::new(move |batch: Option<&RecordBatch>| match batch {
            Some(batch) => file.append_batch(batch).map(|_| None),
            None => file.finish(),
        });
        Ok(SpoolWriter {
            spool: Spool { files, file: None, rows: 0, row_bytes: 1, batch_bytes: 0 },
            write,
        })
    }

    /// Writes the rest of an input to a file.
    pub async fn spool(&self, mut input: Input) -> Result<Spool> {
        let mut writer = self.spool_writer(input.schema.clone())?;
        while let Some((batch, _)) = input.next().await? {
            writer.write(&batch)?;
            tokio::task::yield_now().await;
        }
        writer.finish()
    }
}

impl Input {
    /// Returns the next batch, which is not empty, and its size.
    pub async fn next(&mut self) -> Result<Option<(RecordBatch, usize)>> {
        loop {
            let batch = match self.pending.pop() {
                Some(batch) => batch,
                None => match self.stream.try_next().await? {
                    Some(batch) => batch,
                    None => return Ok(None),
                },
            };
            let (rows, bytes) = (batch.num_rows(), plain_bytes(&batch));
            if bytes > self.bytes_max && rows > 1 {
                self.pending
                    .extend([batch.slice(rows / 2, rows - rows / 2), batch.slice(0, rows / 2)]);
            } else if rows > 0 {
                return Ok(Some((batch, bytes)));
            }
        }
    }

    pub fn put_back(&mut self, batch: RecordBatch) {
        self.pending.push(batch);
    }
}

impl SpoolWriter {
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let (spool, bytes) = (&mut self.spool, plain_bytes(batch));
        if let Some(row_bytes) = bytes.checked_div(batch.num_rows()) {
            spool.rows += batch.num_rows();
            spool.row_bytes = spool.row_bytes.max(row_bytes);
            spool.batch_bytes = spool.batch_bytes.max(bytes);
            (self.write)(Some(batch))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Spool> {
        Ok(Spool { file: (self.write)(None)?, ..self.spool })
    }
}

impl Spool {
    pub fn read(&self) -> Result<Batches> {
        match &self.file {
            Some(file) => self.files.read_spill_as_stream_unbuffered(file.clone(), None),
            None => Ok(feed::listed(self.files.schema().clone(), Vec::new())),
        }
    }
}
