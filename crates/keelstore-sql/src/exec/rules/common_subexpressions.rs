//! DataFusion's rule that computes a repeated expression once, guarded against a fault.
//!
//! The rule compares the calls of neighbouring window steps, and takes `OVER (PARTITION BY a)` and
//! `OVER (ORDER BY a)` for the same window. It is therefore not used on a plan with such steps.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule, common_subexpr_eliminate};

#[derive(Debug, Default)]
pub(super) struct CommonSubexprEliminate(common_subexpr_eliminate::CommonSubexprEliminate);

fn is_window_over_window(step: &LogicalPlan) -> bool {
    matches!(step, LogicalPlan::Window(own) if matches!(*own.input, LogicalPlan::Window(_)))
}

impl OptimizerRule for CommonSubexprEliminate {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if plan.exists(|step| Ok(is_window_over_window(step)))? {
            return Ok(Transformed::no(plan));
        }
        self.0.rewrite(plan, config)
    }
}
