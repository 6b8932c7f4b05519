//! Rewrites AND, OR, filters and aggregates so that an expression that can fail is evaluated only for the rows
//! that need it.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr::{AggregateFunction, Case};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};

use super::call::can_fail;
use super::plan;

/// Rewrites a filter so that a term that can fail is evaluated only for the rows that have passed
/// the terms before it.
pub(super) fn guard_filter(predicate: Expr) -> Expr {
    let (fallible, safe): (Vec<_>, _) =
        split_conjunction_owned(predicate).into_iter().map(guard).map(opaque).partition(can_fail);
    let then = |passed: Expr, next: Expr| plan::case(vec![(passed, next)], Some(lit(false)));
    let terms = plan::balanced(safe, Expr::and).into_iter().chain(fallible).collect();
    plan::balanced(terms, then).expect("a filter has a term")
}

/// Wraps an equality in IS TRUE if its two sides share a column. After a filter on `=`, DataFusion
/// treats both sides as the same value. If one is computed from the other, DataFusion then loses
/// track of the sort order.
fn opaque(term: Expr) -> Expr {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = &term else { return term };
    if left.column_refs().is_disjoint(&right.column_refs()) { term } else { term.is_true() }
}

/// Makes AND and OR short-circuit. DataFusion evaluates both sides for every row, so
/// `n <> 0 AND 1 / n > 0` would fail.
pub(super) fn guard(expr: Expr) -> Expr {
    let guard = |node: Expr| {
        let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) =
            node
        else {
            return Ok(Transformed::no(node));
        };
        let (decides, joined) =
            (op == Operator::Or, |a, b| Expr::BinaryExpr(BinaryExpr::new(a, op, b)));
        if !can_fail(&right) {
            return Ok(Transformed::yes(joined(left, right)));
        }
        // The rewrite must duplicate one side. Duplicate the smaller one, so that each level of
        // nesting does not double the whole expression.
        Ok(Transformed::yes(if plan::size(&left) <= plan::size(&right) && !left.is_volatile() {
            let is_open =
                if decides { left.clone().is_not_true() } else { left.clone().is_not_false() };
            joined(left, plan::case(vec![(is_open, *right)], None).into())
        } else {
            let branches = vec![
                (lit(decides).into(), lit(decides).into()),
                (lit(!decides).into(), right.clone()),
            ];
            let if_null = joined(lit(ScalarValue::Boolean(None)).into(), right);
            Expr::Case(Case::new(Some(left), branches, Some(if_null.into())))
        }))
    };
    expr.transform_up(guard).expect("it cannot fail").data
}

/// Makes an aggregate with a FILTER compute its arguments only for the rows that pass, as in
/// `sum(1 / n) FILTER (WHERE n <> 0)`.
pub(super) fn guard_arguments(expr: Expr) -> Expr {
    let guard = |mut node: Expr| {
        let (filter, operands): (_, Vec<_>) = match &mut node {
            Expr::AggregateFunction(AggregateFunction { params, .. }) => {
                let order = params.order_by.iter_mut().map(|term| &mut term.expr);
                (&params.filter, params.args.iter_mut().chain(order).collect())
            }
            Expr::WindowFunction(call) => {
                (&call.params.filter, call.params.args.iter_mut().collect())
            }
            _ => return Ok(Transformed::no(node)),
        };
        let Some(filter) = filter.as_deref().filter(|it| !it.is_volatile()) else {
            return Ok(Transformed::no(node));
        };
        for operand in operands.into_iter().filter(|it| it.any_column_refs() && can_fail(it)) {
            *operand = plan::case(vec![(filter.clone(), operand.clone())], None);
        }
        Ok(Transformed::yes(node))
    };
    expr.transform_down(guard).expect("it cannot fail").data
}
