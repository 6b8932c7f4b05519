//! Wraps DataFusion's filter pushdown rule, and blocks the moves that would change a result.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule, push_down_filter};

use crate::common::error::to_datafusion;
use crate::exec::can_fail;
use crate::exec::plan::{self, Barrier};

#[derive(Debug, Default)]
pub(super) struct PushDownFilter(push_down_filter::PushDownFilter);

/// Whether `step` is an aggregate without GROUP BY, or with grouping sets. Such an aggregate can
/// return a row even if a filter below it removes all rows.
fn has_empty_group(step: &LogicalPlan) -> bool {
    matches!(step, LogicalPlan::Aggregate(step) if matches!(step.group_expr[..], [] | [Expr::GroupingSet(_)]))
}

impl OptimizerRule for PushDownFilter {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        step: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let (mut input, mut terms) = (&step, Vec::new());
        while let LogicalPlan::Filter(filter) = input {
            terms.splice(..0, split_conjunction(&filter.predicate));
            input = &filter.input;
        }
        if !terms.is_empty() && has_empty_group(input) {
            return Ok(Transformed::no(step));
        } else if let Some(hidden) = Barrier::below(input).filter(|_| !terms.is_empty()) {
            let (safe, others): (Vec<_>, _) =
                terms.into_iter().cloned().partition(|term| !can_fail(term) && !term.is_volatile());
            if safe.is_empty() {
                return Ok(Transformed::no(step));
            }
            let moved = plan::filter(hidden.clone(), safe)
                .and_then(|it| plan::filter(Barrier::over(it), others));
            return moved.map(Transformed::yes).map_err(to_datafusion);
        } else if !terms.iter().any(|term| term.is_volatile()) {
            return self.0.rewrite(step, config);
        }
        // A volatile term must be evaluated once for each row at this point, so it stays. The other
        // terms move to a filter below it, which the rule visits next.
        let (volatile, others) = terms.into_iter().cloned().partition(Expr::is_volatile);
        plan::filter(input.clone(), others)
            .and_then(|rest| plan::filter(rest, volatile))
            .map(Transformed::no)
            .map_err(to_datafusion)
    }
}
