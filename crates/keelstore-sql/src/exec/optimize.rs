//! Turns a bound plan into the one that DataFusion runs, by applying `rules` and then
//! `short_circuit`.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Explain, Expr, LogicalPlan, PlanType, StringifiedPlan, lit};
use keelstore_core::Result;

use super::call::portable;
use super::rules::OPTIMIZER;
use super::short_circuit::{guard, guard_filter};
use super::{InitPlan, evaluate_constant, plan, pushed};
use crate::common::error::{from_datafusion, to_datafusion};

pub(super) fn optimize(
    plan: LogicalPlan,
    session: &SessionState,
    is_in_cluster: bool,
) -> Result<LogicalPlan> {
    if let LogicalPlan::Explain(explain) = plan {
        let plan = optimize(Arc::unwrap_or_clone(explain.plan), session, is_in_cluster)?;
        let stringified_plans = vec![StringifiedPlan::new(
            PlanType::FinalLogicalPlan,
            with_subqueries(&plan, &mut HashSet::new()),
        )];
        return Ok(LogicalPlan::Explain(Explain {
            plan: plan.into(),
            stringified_plans,
            logical_optimization_succeeded: true,
            ..explain
        }));
    } else if let LogicalPlan::Analyze(_) = plan {
        let inner = |query| {
            optimize(query, session, is_in_cluster).map(Transformed::yes).map_err(to_datafusion)
        };
        return plan.map_children(inner).map(|it| it.data).map_err(from_datafusion);
    }
    pushed::check(&plan).map_err(from_datafusion)?;
    let plan = plan
        .transform_up(evaluate_limits)
        .and_then(|it| OPTIMIZER.optimize(it.data, session, |_, _| {}));
    let finish = |step: LogicalPlan| {
        let is_filter = matches!(step, LogicalPlan::Filter(_));
        let finish = |expr| {
            let expr = if is_filter { guard_filter(expr) } else { guard(expr) };
            Ok(Transformed::yes(if is_in_cluster { plan::replace(expr, portable) } else { expr }))
        };
        // A scan evaluates no function calls, so its filters need no rewriting.
        if let LogicalPlan::TableScan(_) = step {
            Ok(Transformed::no(step))
        } else {
            step.map_expressions(finish)
        }
    };
    plan.and_then(|plan| plan.transform_up(finish)).map(|it| it.data).map_err(from_datafusion)
}

/// Returns the text of a plan, followed by that of each init plan that runs before it.
fn with_subqueries(plan: &LogicalPlan, seen: &mut HashSet<Expr>) -> String {
    let mut text = plan.display_indent().to_string();
    for call in InitPlan::all_in(plan, |_| true) {
        if let Some(init) = InitPlan::of(&call).filter(|_| seen.insert(call.clone())) {
            text += &format!("\n{call}:\n{}", with_subqueries(&init.plan, seen));
        }
    }
    text
}

/// Evaluates the LIMIT and OFFSET expressions, because DataFusion accepts only literals there.
fn evaluate_limits(step: LogicalPlan) -> datafusion::common::Result<Transformed<LogicalPlan>> {
    let count = |expr: Expr| {
        evaluate_constant(&expr).map(|value| Transformed::yes(lit(value))).map_err(to_datafusion)
    };
    if let LogicalPlan::Limit(_) = step {
        step.map_expressions(count)
    } else {
        Ok(Transformed::no(step))
    }
}
