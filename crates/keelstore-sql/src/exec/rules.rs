//! The optimizer's rules: the DataFusion rules that never change a result, some behind a guard.
//!
//! DataFusion's simplifier unwraps casts and merges IN lists incorrectly, and its subquery rules
//! lose NULLs, counts and offsets. The binder does that work instead. Add a rule here only if the
//! differential tests still pass with it.

mod common_subexpressions;

mod null_padding;
mod projections;
mod push_down;
mod sorts;
mod statistics;
mod stoppable;

use std::sync::{Arc, LazyLock};

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::optimizer::{self as rules, Optimizer, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

use super::short_circuit::guard_arguments;
use super::{evaluate_constant, pushed};
use crate::common::error::to_datafusion;
use common_subexpressions::CommonSubexprEliminate;

use null_padding::HidePaddedColumns;
use projections::ProjectionPushdown;
use push_down::PushDownFilter;
use sorts::RestoreSorts;
use statistics::AggregateStatistics;
use stoppable::Stoppable;

static OPTIMIZER: LazyLock<Optimizer> = LazyLock::new(|| {
    let rules: Vec<Arc<dyn OptimizerRule + Send + Sync>> = vec![
        Arc::new(rules::optimize_unions::OptimizeUnions::new()),
        Arc::new(rules::extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        Arc::new(rules::eliminate_filter::EliminateFilter::new()),
        Arc::new(rules::eliminate_limit::EliminateLimit::new()),
        Arc::new(rules::eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(rules::push_down_limit::PushDownLimit::new()),
        Arc::new(PushDownFilter::default()),
        Arc::new(CommonSubexprEliminate::default()),
        Arc::new(rules::optimize_projections::OptimizeProjections::new()),
    ];
    stoppable(rules)
});

/// Finishes joins that have been built anew.
pub(super) static AFTER_JOIN_ORDER: LazyLock<Optimizer> = LazyLock::new(|| {
    stoppable(vec![
        Arc::new(rules::extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        Arc::new(rules::optimize_projections::OptimizeProjections::new()),
    ])
});

fn stoppable(rules: Vec<Arc<dyn OptimizerRule + Send + Sync>>) -> Optimizer {
    Optimizer::with_rules(rules.into_iter().map(|rule| Arc::new(Stoppable(rule)) as _).collect())
}

pub(super) fn apply_rules(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    pushed::check(&plan)?;
    let guard = |step: LogicalPlan| match step {
        LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => {
            step.map_expressions(|expr| Ok(Transformed::yes(guard_arguments(expr))))
        }
        _ => Ok(Transformed::no(step)),
    };
    let plan = plan.transform_up(evaluate_limits)?.data.transform_up(guard)?.data;
    OPTIMIZER.optimize(plan, session, |_, _| {})
}

/// Evaluates the LIMIT and OFFSET expressions, because DataFusion accepts only literals there.
fn evaluate_limits(step: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let count = |expr: Expr| {
        evaluate_constant(&expr).map(|value| Transformed::yes(lit(value))).map_err(to_datafusion)
    };
    if let LogicalPlan::Limit(_) = step {
        step.map_expressions(count)
    } else {
        Ok(Transformed::no(step))
    }
}

pub(crate) fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    // The physical filter pushdown rules match columns by name, so they can move a filter to the
    // wrong side of a join. The logical plan already has its filters in the right places.
    rules.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    let guards: [Arc<dyn PhysicalOptimizerRule + Send + Sync>; 2] =
        [Arc::new(AggregateStatistics::default()), Arc::new(ProjectionPushdown::default())];
    for rule in &mut rules {
        if let Some(guard) = guards.iter().find(|guard| guard.name() == rule.name()) {
            *rule = guard.clone();
        }
    }
    rules.insert(0, Arc::new(HidePaddedColumns));
    // Insert before the last rule, which validates the plan.
    rules.insert(rules.len() - 1, Arc::new(RestoreSorts));
    rules.into_iter().map(|rule| Arc::new(Stoppable(rule)) as _).collect()
}
