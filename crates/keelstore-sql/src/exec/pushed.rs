//! Refuses a plan whose filters would blow up on their way to the scans.
//!
//! A filter that passes a projection takes in the expression of each column that it names, as often
//! as it names it. Through `SELECT n + n AS n` it doubles.

use std::collections::HashMap;

use arrow::datatypes::FieldRef;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::error::to_datafusion;
use crate::parse::{GROWTH_MAX, too_heavy};

/// For each computed column, by name, how many nodes it adds to an expression that names it.
type Growth<'a> = HashMap<&'a str, u64>;

/// The expression's own nodes, and those that its columns add.
fn size(expr: &Expr, columns: &Growth) -> Result<(u64, u64)> {
    let (mut own, mut added) = (0, 0_u64);
    expr.apply(|node| {
        let growth = node.try_as_col().and_then(|column| columns.get(column.name.as_str()));
        (own, added) = (own + 1, added.saturating_add(*growth.unwrap_or(&0)));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok((own, added))
}

/// Gives the growth of each of the plan's columns, in order.
#[recursive::recursive]
pub(super) fn check(plan: &LogicalPlan) -> Result<Vec<u64>> {
    let mut columns = Growth::new();
    for input in plan.inputs() {
        let named = if let LogicalPlan::Union(_) = plan { plan } else { input };
        for (field, growth) in named.schema().fields().iter().zip(check(input)?) {
            columns
                .entry(field.name())
                .and_modify(|most| *most = growth.max(*most))
                .or_insert(growth);
        }
    }
    let computed = match plan {
        LogicalPlan::Projection(projection) => &projection.expr[..],
        LogicalPlan::Aggregate(aggregate) => &aggregate.group_expr[..],
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
            plan.apply_expressions(|expr| match size(expr, &columns)? {
                (_, ..=GROWTH_MAX) => Ok(TreeNodeRecursion::Continue),
                _ => Err(to_datafusion(too_heavy())),
            })?;
            &[]
        }
        _ => &[],
    };
    let growth = |(nth, field): (usize, &FieldRef)| match computed.get(nth) {
        Some(expr) => size(expr, &columns).map(|(own, added)| added.saturating_add(own - 1)),
        None => Ok(*columns.get(field.name().as_str()).unwrap_or(&0)),
    };
    plan.schema().fields().iter().enumerate().map(growth).collect()
}
