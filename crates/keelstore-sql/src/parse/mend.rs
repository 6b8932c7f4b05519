//! Mends the trees that the parser builds wrongly, and refuses the forms that DataFusion would
//! answer wrongly.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, JoinConstraint, JoinOperator, Query, Select, SelectItem, Statement,
    UnaryOperator, Value, Visit, VisitMut, VisitorMut, visit_expressions,
};
use keelstore_core::{Error, Result};

use super::identifier;

pub(super) fn mend(statement: &mut Statement) -> Result<()> {
    VisitMut::visit(statement, &mut Mender)
        .break_value()
        .map_or(Ok(()), |cause| Err(Error::invalid(cause)))
}

struct Mender;

impl VisitorMut for Mender {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        query
            .body
            .as_select()
            .map_or(ControlFlow::Continue(()), |select| check_using(select, &query.order_by))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        let is_wildcard = |item: &SelectItem| matches!(item, SelectItem::Wildcard(_));
        if select.projection.iter().any(is_wildcard) && outer_using(select).next().is_some() {
            return ControlFlow::Break(OUTER_USING);
        }
        check_using(select, select)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        use BinaryOperator::{HashArrow, HashLongArrow};
        match expr {
            Expr::SimilarTo { .. } => {
                return ControlFlow::Break("SIMILAR TO is not supported; use LIKE or ~");
            }
            Expr::BinaryOp { op: HashArrow | HashLongArrow, .. } => {
                return ControlFlow::Break("#> and #>> are not supported; chain -> and ->>");
            }
            _ => regroup(expr),
        }
        ControlFlow::Continue(())
    }
}

const OUTER_USING: &str = "after a RIGHT or FULL JOIN with USING or NATURAL, name each join column \
    with its table, as in coalesce(a.k, b.k), and do not use *";

/// The joins for whose shared columns DataFusion gives the left side's value, even if that is
/// missing. `None` is a NATURAL one, which may share any column.
fn outer_using(select: &Select) -> impl Iterator<Item = Option<Vec<String>>> {
    use JoinOperator::{FullOuter, Right, RightOuter};
    select.from.iter().flat_map(|from| &from.joins).filter_map(|join| match &join.join_operator {
        Right(on) | RightOuter(on) | FullOuter(on) => match on {
            JoinConstraint::Natural => Some(None),
            JoinConstraint::Using(names) => Some(Some(
                names.iter().filter_map(|name| name.0.last()?.as_ident()).map(identifier).collect(),
            )),
            _ => None,
        },
        _ => None,
    })
}

fn check_using(select: &Select, uses: &impl Visit) -> ControlFlow<&'static str> {
    outer_using(select).try_for_each(|shared| {
        visit_expressions(uses, |expr| match expr {
            Expr::Identifier(name)
                if shared.as_ref().is_none_or(|shared| shared.contains(&identifier(name))) =>
            {
                ControlFlow::Break(OUTER_USING)
            }
            _ => ControlFlow::Continue(()),
        })
    })
}

/// How tightly an expression binds, and its last operand, for those that [`regroup`] moves.
fn last_operand(expr: &mut Expr) -> Option<(u8, &mut Expr)> {
    match expr {
        Expr::BinaryOp { op: BinaryOperator::And, right, .. } => Some((2, right)),
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => Some((3, expr)),
        Expr::IsDistinctFrom(_, right) | Expr::IsNotDistinctFrom(_, right) => Some((4, right)),
        _ => None,
    }
}

/// The parser reads `a IS DISTINCT FROM b AND c` with all of `b AND c` on the right. Wherever a
/// last operand binds more loosely than its parent, with no parentheses, the two change places.
fn regroup(expr: &mut Expr) {
    let Some((binding, operand)) = last_operand(expr) else { return };
    match operand {
        Expr::BinaryOp { op: BinaryOperator::Or, .. } => {}
        Expr::BinaryOp { op: BinaryOperator::And, .. } if binding > 2 => {}
        _ => return,
    }
    let hole = || Expr::value(Value::Null);
    let Expr::BinaryOp { left, op, right } = std::mem::replace(operand, hole()) else { return };
    *operand = *left;
    regroup(expr);
    *expr = Expr::BinaryOp { left: Box::new(std::mem::replace(expr, hole())), op, right };
}
