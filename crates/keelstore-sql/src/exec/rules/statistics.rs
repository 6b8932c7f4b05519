//! Wraps DataFusion's rule that answers `count(*)` from a scan's row count, and applies it only
//! where it is correct.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_optimizer::{PhysicalOptimizerRule, aggregate_statistics};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;

#[derive(Debug, Default)]
pub(super) struct AggregateStatistics(aggregate_statistics::AggregateStatistics);

fn aggregates(plan: &Arc<dyn ExecutionPlan>) -> usize {
    usize::from(plan.is::<AggregateExec>())
        + plan.children().into_iter().map(aggregates).sum::<usize>()
}

impl PhysicalOptimizerRule for AggregateStatistics {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }

    /// The rule can mistake an unrelated aggregate deeper in the plan for the partial phase of this
    /// one. So it is applied only to aggregates that have no other aggregate below them.
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let answer = |step: Arc<dyn ExecutionPlan>| match step.downcast_ref::<AggregateExec>() {
            Some(last) if last.input().is::<AggregateExec>() && aggregates(&step) == 2 => {
                self.0.optimize(step, config).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(step)),
        };
        plan.transform_down(answer).data()
    }
}
