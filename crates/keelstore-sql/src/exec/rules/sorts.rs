//! Fixes sorts from which DataFusion has dropped a column that it found to be constant.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::{AcrossPartitions, LexOrdering};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

#[derive(Debug)]
pub(super) struct RestoreSorts;

impl PhysicalOptimizerRule for RestoreSorts {
    fn name(&self) -> &str {
        "restore_sorts"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_up(|step| restore_lost_sort(step)?.transform_data(restore_merge_order))
            .data()
    }
}

type Step = Arc<dyn ExecutionPlan>;

/// Adds a sort to each input that lacks the order that `step` requires. DataFusion can move a sort
/// below a join and drop it there, and its final check would then reject the plan.
fn restore_lost_sort(step: Step) -> Result<Transformed<Step>> {
    let mut required = step.required_input_ordering().into_iter();
    step.map_children(|input| match required.next().flatten().map(|order| order.into_single()) {
        Some(order)
            if !input.equivalence_properties().ordering_satisfy_requirement(order.clone())? =>
        {
            Ok(Transformed::yes(Arc::new(
                SortExec::new(order.into(), input).with_preserve_partitioning(true),
            ) as _))
        }
        _ => Ok(Transformed::no(input)),
    })
}

/// Returns `step` if it is a sort with a limit that omits a column which is constant within each
/// partition, but differs between partitions.
fn shortened_top<'a>(step: &'a Step, order: &LexOrdering) -> Option<&'a SortExec> {
    let sort = step
        .downcast_ref::<SortExec>()
        .filter(|sort| sort.fetch().is_some() && sort.expr().len() < order.len())?;
    let constants = sort.input().equivalence_properties().constants();
    constants
        .iter()
        .any(|it| it.across_partitions == AcrossPartitions::Heterogeneous)
        .then_some(sort)
}

/// Fixes the top-k sorts below a merge. The partitions of a top-k sort share one cutoff: the least
/// row that any of them has kept. That is correct only if the sort uses all the columns that the
/// merge does. A query that needs the fix is `SELECT 1, x … UNION ALL SELECT 2, x … ORDER BY 1, 2`.
fn restore_merge_order(step: Step) -> Result<Transformed<Step>> {
    let Some(order) =
        step.downcast_ref::<SortPreservingMergeExec>().map(|merge| merge.expr().clone())
    else {
        return Ok(Transformed::no(step));
    };
    let sorted = |sort: &SortExec, order: &LexOrdering| {
        SortExec::new(order.clone(), sort.input().clone())
            .with_preserve_partitioning(sort.preserve_partitioning())
    };
    step.map_children(|input| match shortened_top(&input, &order) {
        Some(sort) => {
            Ok(Transformed::yes(Arc::new(sorted(sort, &order).with_fetch(sort.fetch())) as _))
        }
        // Deeper in the plan the columns have other indexes, so the merge's order cannot be reused.
        // Sort all rows there, and apply the limit afterwards.
        None => input.transform_down(|below| {
            Ok(match shortened_top(&below, &order).and_then(|sort| Some((sort, sort.fetch()?))) {
                Some((sort, rows)) => Transformed::yes(Arc::new(LocalLimitExec::new(
                    Arc::new(sorted(sort, sort.expr())),
                    rows,
                )) as _),
                None => Transformed::no(below),
            })
        }),
    })
}
