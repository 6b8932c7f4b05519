//! Merges a task's sorted partitions into one before they leave their node.
//!
//! `datafusion-distributed` sends all partitions of a task over one stream, and stops reading that
//! stream when too much data is unconsumed. A merge on the receiving node that waited for one
//! particular partition would then wait forever.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, not_impl_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};

type Plan = Arc<dyn ExecutionPlan>;

/// Wraps an ordinary merge to hide it from `datafusion-distributed`, which would otherwise put a
/// stage boundary below it.
#[derive(Debug)]
struct LocalMergeExec(Plan);

fn over(step: &Plan, input: Plan) -> Result<Plan> {
    Ok(step.clone().map_children(|_| Ok(Transformed::yes(input.clone())))?.data)
}

pub(super) fn merge_locally_first(step: Plan) -> Result<Transformed<Plan>> {
    if !step.is::<SortPreservingMergeExec>() {
        return Ok(Transformed::no(step));
    }
    over(&step, Arc::new(LocalMergeExec(step.clone()))).map(Transformed::yes)
}

impl DisplayAs for LocalMergeExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Local")?;
        self.0.fmt_as(format, f)
    }
}

impl ExecutionPlan for LocalMergeExec {
    fn name(&self) -> &str {
        "LocalMergeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.0.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(over(&self.0, children.remove(0))?)))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.0.execute(partition, task)
    }
}

#[derive(Debug)]
pub(super) struct Codec;

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Plan,
        out: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(LocalMergeExec(merge)) = node.downcast_ref() else {
            return not_impl_err!("{} cannot go to another node", node.name());
        };
        out.extend(physical_plan_to_bytes(over(merge, Arc::new(EmptyExec::new(node.schema())))?)?);
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        task: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let merge = physical_plan_from_bytes(bytes, task)?;
        Ok(Arc::new(LocalMergeExec(over(&merge, inputs[0].clone())?)))
    }
}
