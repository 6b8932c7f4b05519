//! The step through which a task's rows leave it. It makes up for two habits of the library:
//!
//! - It passes a task that has panicked off as finished, so that the result would lack rows.
//! - It polls a stream again after an error, which some steps do not survive.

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

use crate::error::to_datafusion;

#[derive(Debug)]
pub(super) struct Outlet(pub Arc<dyn ExecutionPlan>);

impl DisplayAs for Outlet {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Outlet {
    fn name(&self) -> &str {
        "OutletExec"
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
