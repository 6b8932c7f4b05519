//! The condition of a WHERE, an ON or a HAVING, where NULL has the same effect as false.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::utils::{split_binary_owned, split_conjunction_owned};
use datafusion::logical_expr::{BinaryExpr, Expr, Like, LogicalPlan, Operator, binary_expr, lit};
use keelstore_core::Result;

use super::Binder;
use super::compare::{all_of, any_of};
use crate::exec::plan;

fn truth(expr: &Expr) -> Option<bool> {
    if let ScalarValue::Boolean(value) = expr.as_literal()? { *value } else { None }
}

/// Returns a condition that is true for the same rows as `expr`, or as its negation if
/// `is_negated`. NOT is pushed down, because scans and joins do not recognize it.
#[recursive::recursive]
pub(super) fn passing(expr: Expr, is_negated: bool) -> Expr {
    match expr {
        Expr::Literal(..) => lit(truth(&expr) == Some(!is_negated)),
        Expr::Not(inner) => passing(*inner, !is_negated),
        Expr::IsTrue(inner) if !is_negated => passing(*inner, false),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let (left, right, is_or) = (
                passing(*left, is_negated),
                passing(*right, is_negated),
                (op == Operator::Or) != is_negated,
            );
            match (truth(&left), truth(&right)) {
                (Some(known), _) => {
                    if known == is_or {
                        left
                    } else {
                        right
                    }
                }
                (_, Some(known)) => {
                    if known == is_or {
                        right
                    } else {
                        left
                    }
                }
                _ => {
                    if is_or {
                        left.or(right)
                    } else {
                        left.and(right)
                    }
                }
            }
        }
        _ if !is_negated => expr,
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op.negate() {
            Some(opposite) => binary_expr(*left, opposite, *right),
            None => Expr::Not(binary_expr(*left, op, *right).into()),
        },
        Expr::IsNull(inner) => Expr::IsNotNull(inner),
        Expr::IsNotNull(inner) => Expr::IsNull(inner),
        Expr::InList(list) => Expr::InList(InList { negated: !list.negated, ..list }),
        Expr::Like(like) => Expr::Like(Like { negated: !like.negated, ..like }),
        _ => Expr::Not(expr.into()),
    }
}

/// Factors out of an OR the terms that all its branches share, such as the keys of a join.
fn factored(term: Expr) -> Vec<Expr> {
    if !matches!(&term, Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. })) || term.is_volatile()
    {
        return vec![term];
    }
    let mut branches: Vec<_> =
        split_binary_owned(term, Operator::Or).into_iter().map(split_conjunction_owned).collect();
    let is_common = |term: &&Expr| {
        !crate::exec::can_fail(term) && branches.iter().all(|branch| branch.contains(term))
    };
    let mut common: Vec<_> = branches[0].iter().filter(is_common).cloned().collect();
    branches.iter_mut().for_each(|branch| branch.retain(|term| !common.contains(term)));
    if !branches.iter().any(Vec::is_empty) {
        common.push(any_of(branches.into_iter().map(all_of).collect()));
    }
    common
}

/// Splits a condition into terms that must all be true.
pub(super) fn terms(condition: Expr) -> Vec<Expr> {
    let terms = split_conjunction_owned(passing(condition, false)).into_iter();
    terms.filter(|term| truth(term) != Some(true)).flat_map(factored).collect()
}

impl Binder<'_> {
    /// Filters the plan by `condition`. Terms with subqueries come last, so that they run only for
    /// the rows that pass the other terms.
    pub(super) fn filter(
        &mut self,
        mut plan: LogicalPlan,
        condition: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let (with_steps, plain): (Vec<_>, Vec<_>) =
            condition.into_iter().flat_map(terms).partition(|term| self.has_steps(term));
        let plain =
            plain.into_iter().map(|term| self.attach(&mut plan, term)).collect::<Result<_>>()?;
        with_steps
            .into_iter()
            .try_fold(plan::filter(plan, plain)?, |plan, term| self.keep_where(plan, term))
    }
}
