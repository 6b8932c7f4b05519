//! An optimizer rule that pushes part of an aggregate's work into the scan directly below it.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use super::group_by::by_codes;
use super::totals::by_totals;

#[derive(Debug)]
pub(crate) struct AggregateInScans;

impl PhysicalOptimizerRule for AggregateInScans {
    fn name(&self) -> &str {
        "aggregate_in_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let replace = |node: Arc<dyn ExecutionPlan>| {
            let better = match node.downcast_ref() {
                Some(aggregate) => by_codes(aggregate, config)?.or_else(|| by_totals(aggregate)),
                None => None,
            };
            Ok(better.map_or(Transformed::no(node), Transformed::yes))
        };
        plan.transform_up(replace).data()
    }
}
