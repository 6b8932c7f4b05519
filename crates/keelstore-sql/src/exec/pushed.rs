//! Rejects a plan whose filters would grow too large when they are pushed down to the scans.
//!
//! When a filter is pushed through a projection, each column reference in it is replaced by that
//! column's expression. Through `SELECT n + n AS n` the filter doubles in size.

use std::collections::HashMap;

use arrow::datatypes::FieldRef;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::common::error::to_datafusion;
use crate::parser::{GROWTH_MAX, too_heavy};

/// For each computed column, by name, the number of nodes that inlining it adds to an expression.
type Growth<'a> = HashMap<&'a str, u64>;

/// Returns the number of nodes in `expr`, and the number that inlining its columns would add.
fn size(expr: &Expr, columns: &Growth) -> Result<(u64, u64)> {
    let (mut own, mut added) = (0, 0_u64);
    expr.apply(|node| {
        let growth = node.try_as_col().and_then(|column| columns.get(column.name.as_str()));
        (own, added) = (own + 1, added.saturating_add(*growth.unwrap_or(&0)));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok((own, added))
}

/// Returns the growth of each of the plan's columns, in order. Fails if a filter or join condition
/// would grow too much.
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
