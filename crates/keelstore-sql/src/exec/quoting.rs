//! Finds out whether a plan's errors may quote the values of its rows.

use std::collections::HashSet;

use datafusion::logical_expr::{Expr, LogicalPlan};

use super::call::is_fallible;
use super::shared::SharedRows;
use super::{InitPlan, plan};

/// Whether an expression of the plan, or of its subqueries, can fail on a value that comes from a row.
pub(crate) fn can_fail_on_a_row(plan: &LogicalPlan) -> bool {
    can_fail_within(plan, &mut HashSet::new())
}

fn can_fail_within(plan: &LogicalPlan, seen: &mut HashSet<Expr>) -> bool {
    let is_of_a_row = |node: &Expr| {
        matches!(node, Expr::Column(_) | Expr::OuterReferenceColumn(..))
            || InitPlan::of(node).is_some()
    };
    let fails = |node: &Expr| {
        InitPlan::of(node).is_none() && is_fallible(node) && plan::contains(node, is_of_a_row)
    };
    // Shared WITH queries are assumed to fail. They can read each other, and a walk would double at each.
    let is_shared = |step: &LogicalPlan| matches!(step, LogicalPlan::TableScan(scan) if SharedRows::plan_of(scan).is_some());
    plan::any_expr(plan, |expr| plan::contains(expr, fails))
        || plan::any_step(plan, is_shared)
        || InitPlan::all_in(plan, |_| true).iter().any(|call| {
            seen.insert(call.clone())
                && InitPlan::of(call).is_some_and(|init| can_fail_within(&init.plan, seen))
        })
}
