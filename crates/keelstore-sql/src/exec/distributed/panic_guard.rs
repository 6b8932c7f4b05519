//! The operator through which a task's output passes. It works around two behaviours of
//! `datafusion-distributed`:
//!
//! - The library reports a task that panicked as finished, so the result would be missing rows.
//! - The library polls a stream again after an error, which some operators cannot handle.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, stream};
use keelstore_core::Error;

use crate::common::error::to_datafusion;

#[derive(Debug)]
pub(super) struct PanicGuardExec(pub Arc<dyn ExecutionPlan>);

impl DisplayAs for PanicGuardExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for PanicGuardExec {
    fn name(&self) -> &str {
        "PanicGuardExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.0]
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
        Ok(Arc::new(Self(children.remove(0))))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = AssertUnwindSafe(self.0.execute(partition, task)?).catch_unwind();
        let batches =
            batches.map(|it| it.map_err(|panic| to_datafusion(Error::from_panic(&*panic)))?);
        let batches = stream::unfold(Some(batches), async |batches| {
            let mut batches = batches?;
            let next = batches.next().await?;
            let rest = next.is_ok().then_some(batches);
            Some((next, rest))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.fuse())))
    }
}
