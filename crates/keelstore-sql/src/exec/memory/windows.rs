//! Charges the rows that a window function buffers to the memory budget. DataFusion does not
//! account for them, and `sum(x) OVER ()` buffers its whole input.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::StreamExt;
use keelstore_formats::plain_bytes;
use parking_lot::Mutex;

/// Inserts a [`WindowMemoryExec`] below and above every window operator. It must be the last rule.
#[derive(Debug)]
pub(crate) struct ChargeWindows;

impl PhysicalOptimizerRule for ChargeWindows {
    fn name(&self) -> &str {
        "charge_windows"
    }

    fn schema_check(&self) -> bool {
        false
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let add_meters = |node: Arc<dyn ExecutionPlan>| {
            if !node.is::<WindowAggExec>() && !node.is::<BoundedWindowAggExec>() {
                return Ok(Transformed::no(node));
            }
            let partitions = node.output_partitioning().partition_count();
            let buffered: Arc<[_]> = (0..partitions).map(|_| Mutex::default()).collect();
            let meter = |input, is_entry| -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
                Ok(Transformed::yes(Arc::new(WindowMemoryExec {
                    input,
                    is_entry,
                    buffered: buffered.clone(),
                })))
            };
            meter(node.map_children(|input| meter(input, true))?.data, false)
        };
        plan.transform_up(add_meters).data()
    }
}

/// The batches of one partition that have entered a window operator and have not yet been fully
/// emitted.
#[derive(Debug)]
struct BufferedBatches {
    memory: MemoryReservation,
    /// The row count and the charged bytes of each batch.
    batches: VecDeque<(usize, usize)>,
    rows_out: usize,
}

impl BufferedBatches {
    fn enter(&mut self, batch: &RecordBatch) -> Result<()> {
        // Charge twice the size, because the window operator concatenates its batches into a copy.
        let bytes = 2 * plain_bytes(batch);
        self.memory.try_grow(bytes)?;
        self.batches.push_back((batch.num_rows(), bytes));
        Ok(())
    }

    fn leave(&mut self, batch: &RecordBatch) {
        self.rows_out += batch.num_rows();
        while let Some((rows, bytes)) =
            self.batches.pop_front_if(|buffered| buffered.0 <= self.rows_out)
        {
            self.rows_out -= rows;
            self.memory.shrink(bytes);
        }
    }
}

#[derive(Debug)]
struct WindowMemoryExec {
    input: Arc<dyn ExecutionPlan>,
    is_entry: bool,
    buffered: Arc<[Mutex<Option<BufferedBatches>>]>,
}

impl DisplayAs for WindowMemoryExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for WindowMemoryExec {
    fn name(&self) -> &str {
        if self.is_entry { "ChargeMemoryExec" } else { "ReleaseMemoryExec" }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.remove(0), buffered: self.buffered.clone(), ..*self }))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (buffered, is_entry) = (self.buffered.clone(), self.is_entry);
        if is_entry {
            let memory = MemoryConsumer::new("a window").register(task.memory_pool());
            *buffered[partition].lock() =
                Some(BufferedBatches { memory, batches: VecDeque::new(), rows_out: 0 });
        }
        let pass = move |batch: Result<RecordBatch>| {
            match (&batch, &mut *buffered[partition].lock()) {
                (Ok(batch), Some(buffered)) if is_entry => buffered.enter(batch)?,
                (Ok(batch), Some(buffered)) => buffered.leave(batch),
                _ => {}
            }
            batch
        };
        let batches = self.input.execute(partition, task)?.map(pass);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
