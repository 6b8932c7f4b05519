//! Keeps a query's expressions away from the rows that a policy, or another role's view, hides from it.
//!
//! An expression that fails shows its operand in the error. So only conditions that cannot fail are pushed through a
//! barrier. They still lead to key look-ups and indexes. The barrier is removed once the plan is optimized.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Barrier(LogicalPlan);

impl Barrier {
    pub fn over(input: LogicalPlan) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Self(input)) })
    }

    /// The input of a step, if the step is a barrier.
    pub fn below(step: &LogicalPlan) -> Option<&LogicalPlan> {
        let LogicalPlan::Extension(own) = step else { return None };
        own.node.as_any().downcast_ref().map(|Self(input)| input)
    }

    pub fn remove_all(plan: LogicalPlan) -> Result<LogicalPlan> {
        let remove = |step: LogicalPlan| {
            Ok(Self::below(&step).cloned().map_or_else(|| Transformed::no(step), Transformed::yes))
        };
        Ok(plan.transform_up(remove)?.data)
    }
}

impl PartialOrd for Barrier {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.0.partial_cmp(&other.0)
    }
}

impl UserDefinedLogicalNodeCore for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![output.to_vec()])
    }

    fn supports_limit_pushdown(&self) -> bool {
        true
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Barrier")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(inputs.remove(0)))
    }
}
