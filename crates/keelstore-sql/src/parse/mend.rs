//! Mends the trees that the parser builds wrongly, and refuses the forms that DataFusion would
//! answer wrongly.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::ArrayElemTypeDef::SquareBracket;
use datafusion::sql::sqlparser::ast::{
    Array, BinaryOperator, CastKind, DataType, Expr, GroupByExpr, JoinConstraint, JoinOperator,
    ObjectNamePart, OrderBy, OrderByKind, Query, Select, SelectItem, Statement, TableFactor,
    TableWithJoins, UnaryOperator, Value, ValueWithSpan, Visit, VisitMut, VisitorMut,
    visit_expressions,
};
use keelstore_core::{ColumnType, Error, Result, Value as Cell};
use keelstore_formats::{Epoch, Raw, convert};

use super::identifier;
use super::ignored::Ignored;

pub(super) fn mend(statement: &mut Statement) -> Result<()> {
    if let ControlFlow::Break(cause) = Visit::visit(&*statement, &mut Ignored) {
        return Err(Error::invalid(cause));
    }
    VisitMut::visit(statement, &mut Mender { text_bytes_left: TEXT_ARRAY_BYTES_MAX })
        .break_value()
        .map_or(Ok(()), |cause| Err(Error::invalid(cause)))
}

/// Of the arrays in text that one statement turns into lists. They have not been weighed as those.
const TEXT_ARRAY_BYTES_MAX: usize = 256 << 10;

struct Mender {
    text_bytes_left: usize,
}

impl VisitorMut for Mender {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        if let Some(OrderBy { kind: OrderByKind::Expressions(terms), .. }) = &query.order_by {
            check_width(terms.len())?;
        }
        let Some(select) = query.body.as_select() else { return ControlFlow::Continue(()) };
        // ORDER BY looks among the result's own names first.
        let alias = |item: &SelectItem| match item {
            SelectItem::ExprWithAlias { alias, .. } => Some(identifier(alias)),
            _ => None,
        };
        check_using(
            select,
            &query.order_by,
            &select.projection.iter().filter_map(alias).collect::<Vec<_>>(),
        )
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        check_width(select.projection.len())?;
        if let GroupByExpr::Expressions(terms, _) = &select.group_by {
            check_width(terms.len())?;
        }
        let is_wildcard = |item: &SelectItem| matches!(item, SelectItem::Wildcard(_));
        let joins = using_joins(&select.from);
        if let Some(outer) = joins.iter().position(|join| join.is_outer)
            && (outer + 1 < joins.len() || select.projection.iter().any(is_wildcard))
        {
            return ControlFlow::Break(OUTER_USING);
        }
        check_using(select, select, &[])
    }

    /// DataFusion looks a table function up by its name as it was typed.
    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        if let TableFactor::Table { name, args: Some(_), .. } = factor
            && let [ObjectNamePart::Identifier(name)] = &mut name.0[..]
        {
            name.value = identifier(name);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        use BinaryOperator::{HashArrow, HashLongArrow};
        let negated = matches!(expr, Expr::AllOp { .. });
        match expr {
            Expr::SimilarTo { .. } => {
                return ControlFlow::Break("SIMILAR TO is not supported; use LIKE or ~");
            }
            Expr::BinaryOp { op: HashArrow | HashLongArrow, .. } => {
                return ControlFlow::Break("#> and #>> are not supported; chain -> and ->>");
            }
            Expr::AnyOp { compare_op: BinaryOperator::Eq, right, .. }
            | Expr::AllOp { compare_op: BinaryOperator::NotEq, right, .. }
                if string(right).is_some_and(|text| text.len() > self.text_bytes_left) =>
            {
                return ControlFlow::Break(
                    "a statement's arrays with no type are past the limit of 256 KiB; cast them, \
                     as in ANY($1::TEXT[])",
                );
            }
            // As IN or NOT IN, which are NULL where nothing matches and an element is NULL.
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. }
            | Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => {
                if let Some(list) = take_elements(right, &mut self.text_bytes_left) {
                    let left = std::mem::replace(left, Expr::value(Value::Null).into());
                    *expr = match list.is_empty() {
                        true => Expr::value(Value::Boolean(negated)),
                        false => Expr::InList { expr: left, list, negated },
                    };
                }
            }
            Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } if string(right).is_some() => {
                return ControlFlow::Break(
                    "an array with no type is not supported here, only after = ANY and <> ALL; \
                     cast it, as in ANY($1::INT[])",
                );
            }
            _ => regroup(expr),
        }
        ControlFlow::Continue(())
    }
}

fn string(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(text), .. }) => Some(text),
        _ => None,
    }
}

/// Of an array that is written out and not empty, or that is given as text.
fn take_elements(array: &mut Expr, text_bytes_left: &mut usize) -> Option<Vec<Expr>> {
    let (text, element) = match array {
        Expr::Array(Array { elem, .. }) => return (!elem.is_empty()).then(|| std::mem::take(elem)),
        Expr::Cast { expr, data_type: DataType::Array(SquareBracket(element, _)), .. } => {
            (&**expr, Some(&**element))
        }
        other => (&*other, None),
    };
    let text = string(text)?;
    *text_bytes_left = text_bytes_left.checked_sub(text.len())?;
    let texts = ColumnType::Array(Box::new(ColumnType::Text));
    let Ok(Cell::List(items)) = convert(&Raw::Text(text.into()), &texts, Epoch::Millis) else {
        return None;
    };
    let literal = |item: Cell| {
        let Cell::Text(text) = item else { return Expr::value(Value::Null) };
        let text = Expr::value(Value::SingleQuotedString(text.into_owned()));
        let Some(data_type) = element.cloned() else { return text };
        let (kind, expr) = (CastKind::DoubleColon, Box::new(text));
        Expr::Cast { kind, expr, data_type, array: false, format: None }
    };
    Some(items.into_iter().map(literal).collect())
}

/// As in PostgreSQL. The time to plan such a list grows faster than its length.
fn check_width(terms: usize) -> ControlFlow<&'static str> {
    match terms {
        ..=1664 => ControlFlow::Continue(()),
        _ => ControlFlow::Break("a SELECT, GROUP BY or ORDER BY is past the limit of 1664 terms"),
    }
}

/// For a shared column DataFusion gives the left side's value, even where that side has no row.
const OUTER_USING: &str = "after a RIGHT or FULL JOIN with USING or NATURAL, name each join column \
    with its table, as in coalesce(a.k, b.k); use neither * nor a further USING";

struct UsingJoin {
    /// RIGHT or FULL.
    is_outer: bool,
    /// `None` for a NATURAL join, which may share any column.
    shared: Option<Vec<String>>,
}

/// In the order in which they are made, those in parentheses too.
fn using_joins(from: &[TableWithJoins]) -> Vec<UsingJoin> {
    use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
    let nested = |relation: &TableFactor| match relation {
        TableFactor::NestedJoin { table_with_joins, .. } => {
            using_joins(std::slice::from_ref(table_with_joins))
        }
        _ => Vec::new(),
    };
    let mut found = Vec::new();
    for table in from {
        found.extend(nested(&table.relation));
        for join in &table.joins {
            found.extend(nested(&join.relation));
            let (is_outer, on) = match &join.join_operator {
                Right(on) | RightOuter(on) | FullOuter(on) => (true, on),
                Join(on) | Inner(on) | Left(on) | LeftOuter(on) => (false, on),
                _ => continue,
            };
            let shared = match on {
                JoinConstraint::Natural => None,
                JoinConstraint::Using(names) => Some(
                    names
                        .iter()
                        .filter_map(|name| name.0.last()?.as_ident())
                        .map(identifier)
                        .collect(),
                ),
                _ => continue,
            };
            found.push(UsingJoin { is_outer, shared });
        }
    }
    found
}

fn check_using(
    select: &Select,
    uses: &impl Visit,
    allowed: &[String],
) -> ControlFlow<&'static str> {
    for UsingJoin { shared, .. } in using_joins(&select.from).iter().filter(|join| join.is_outer) {
        let is_shared = |name: String| {
            !allowed.contains(&name) && shared.as_ref().is_none_or(|shared| shared.contains(&name))
        };
        visit_expressions(uses, |expr| match expr {
            Expr::Identifier(name) if is_shared(identifier(name)) => {
                ControlFlow::Break(OUTER_USING)
            }
            _ => ControlFlow::Continue(()),
        })?;
    }
    ControlFlow::Continue(())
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
