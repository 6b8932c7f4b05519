//! Mends the sorts from which DataFusion has dropped a column that it found to be constant.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::{AcrossPartitions, LexOrdering};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

#[derive(Debug)]
pub(super) struct MendSorts;

impl PhysicalOptimizerRule for MendSorts {
    fn name(&self) -> &str {
        "mend_sorts"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_up(|step| restore_lost_sort(step)?.transform_data(mend_merge)).data()
    }
}

type Step = Arc<dyn ExecutionPlan>;

/// It moves a sort below a join and drops it there, and its last check would then fail the plan.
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

/// A sort with a limit that leaves out a column which is constant in each partition, but not in all.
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

/// The partitions of a sort with a limit share the least row that any has kept. That is wrong unless
/// it sorts by all that their merge does, as in `SELECT 1, x … UNION ALL SELECT 2, x … ORDER BY 1, 2`.
fn mend_merge(step: Step) -> Result<Transformed<Step>> {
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
        // Further down the columns have other places, so it sorts all its rows.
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
