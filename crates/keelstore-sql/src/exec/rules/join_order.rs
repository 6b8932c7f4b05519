//! Wraps DataFusion's rule that reorders inner joins so that each has join keys. The rule runs only
//! on plans in which it preserves every condition.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{NullEquality, Result};
use datafusion::logical_expr::{JoinType, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule, eliminate_cross_join};

#[derive(Debug, Default)]
pub(super) struct EliminateCrossJoin(eliminate_cross_join::EliminateCrossJoin);

/// Whether the rule could change this join's result. The rule loses a key such as `a.x + b.y = c.z`
/// if it joins `c` before `b`. It also makes all joins compare NULLs in the same way.
fn would_be_changed(step: &LogicalPlan) -> bool {
    let LogicalPlan::Join(join) = step else { return false };
    let mut keys = join.on.iter().flat_map(|(left, right)| [left, right]);
    join.join_type == JoinType::Inner
        && (join.null_equality == NullEquality::NullEqualsNull
            || keys.any(|key| key.column_refs().len() != 1))
}

impl OptimizerRule for EliminateCrossJoin {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if plan.exists(|step| Ok(would_be_changed(step)))? {
            Ok(Transformed::no(plan))
        } else {
            self.0.rewrite(plan, config)
        }
    }
}
