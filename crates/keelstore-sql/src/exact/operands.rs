//! Decides, as PostgreSQL would, the type in which two values meet.
//!
//! DataFusion would squeeze a float into a decimal of 15 places, turn a number into text beside a
//! string literal, and drop the hours of an interval added to a date.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::type_coercion::binary::binary_numeric_coercion;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, cast};
use datafusion::sql::sqlparser::ast::BinaryOperator;
use datafusion_functions_json::udfs::json_get_json_udf;
use keelstore_core::ColumnType;

use super::relations;
use crate::parse::number_type;

/// The type that a value of type `own` takes beside one of type `peer`, if it is to be cast.
pub(super) fn beside(own: &DataType, peer: &DataType) -> Option<DataType> {
    use ColumnType::{Array, Boolean, Bytea, Text, Uuid};
    if own.is_decimal() && peer.is_floating() {
        return Some(DataType::Float64);
    }
    match (ColumnType::of_arrow(own)?, ColumnType::of_arrow(peer)?) {
        (Text, to @ (Uuid | Boolean | Bytea | Array(_))) => Some(to.arrow()),
        (Text, to) if to.is_time() => Some(to.arrow()),
        (Array(own), Array(peer)) => {
            let element = ColumnType::of_arrow(&beside(&own.arrow(), &peer.arrow())?)?;
            Some(Array(Box::new(element)).arrow())
        }
        _ => None,
    }
}

fn cast_in_place(expr: &mut Expr, to: DataType) {
    *expr = cast(std::mem::take(expr), to);
}

fn text_literal(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

/// Casts those of some values, compared or chosen among, that should take another's type.
pub(super) fn unify(mut values: Vec<&mut Expr>, schema: &DFSchema) -> bool {
    let types: Vec<_> =
        values.iter().map(|value| value.get_type(schema).unwrap_or(DataType::Null)).collect();
    let mut distinct = types.clone();
    distinct.dedup();
    // A timestamp takes the text of a date, but not the other way round.
    distinct.sort_by_key(|ty| (!ty.is_floating(), *ty == DataType::Date32));
    let mut changed = false;
    for (value, own) in values.iter_mut().zip(&types) {
        let as_number = || match (text_literal(value)?, distinct.iter().find(|ty| ty.is_numeric())?)
        {
            // With its own digits: rounding it to the other's places could make it equal.
            (digits, peer) if peer.is_decimal() => Some(number_type(digits)?.arrow()),
            (_, peer) => Some(if peer.is_floating() { peer.clone() } else { DataType::Int64 }),
        };
        if let Some(to) = distinct.iter().find_map(|peer| beside(own, peer)).or_else(as_number) {
            cast_in_place(value, to);
            changed = true;
        }
    }
    changed
}

/// Until DataFusion has settled types, a CASE claims that of its first result and a UNION that of
/// its first input. So numbers get their common type here, before anything is decided by it.
pub(super) fn common_number<'a>(types: impl Iterator<Item = &'a DataType>) -> Option<DataType> {
    let meet = |a: DataType, b: &DataType| {
        beside(&a, b).or_else(|| beside(b, &a)).or_else(|| binary_numeric_coercion(&a, b))
    };
    let mut numbers = types.filter(|ty| ty.is_numeric());
    let first = numbers.next()?.clone();
    numbers.try_fold(first, meet)
}

fn unify_numbers(left: &mut Expr, right: &mut Expr, schema: &DFSchema) -> bool {
    [&*right, &*left].iter().any(|side| side.get_type(schema).is_ok_and(|ty| ty.is_numeric()))
        && unify(vec![left, right], schema)
}

fn unify_results(case: &mut Case, schema: &DFSchema) -> bool {
    let results = case.when_then_expr.iter_mut().map(|(_, then)| then).chain(&mut case.else_expr);
    let mut results: Vec<&mut Expr> = results.map(|result| &mut **result).collect();
    let mut changed = unify(results.iter_mut().map(|result| &mut **result).collect(), schema);
    let types: Vec<_> =
        results.iter().map(|result| result.get_type(schema).unwrap_or(DataType::Null)).collect();
    if let Some(common) = common_number(types.iter()) {
        for (result, _) in
            results.into_iter().zip(&types).filter(|(_, own)| own.is_numeric() && **own != common)
        {
            cast_in_place(result, common.clone());
            changed = true;
        }
    }
    changed
}

pub(crate) fn is_comparison(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

/// The values that an expression compares with each other.
pub(super) fn compared(expr: &mut Expr) -> Vec<&mut Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => vec![left, right],
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => std::iter::once(&mut *list.expr).chain(&mut list.list).collect(),
        Expr::Case(case) => match &mut case.expr {
            Some(subject) => std::iter::once(&mut **subject)
                .chain(case.when_then_expr.iter_mut().map(|(when, _)| &mut **when))
                .collect(),
            None => Vec::new(),
        },
        _ => Vec::new(),
    }
}

pub(super) fn mend(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let mut changed = unify(compared(&mut expr), schema);
    match &mut expr {
        Expr::Case(case) => {
            changed |= unify_results(case, schema);
        }
        // Planning saw to this already, unless an operand has shown its real type only now.
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.is_numerical_operators() => {
            changed |= unify_numbers(left, right, schema)
        }
        Expr::InSubquery(test) => {
            changed |= relations::unify_with_subquery(&mut test.expr, &mut test.subquery, schema)?
        }
        Expr::SetComparison(test) => {
            changed |= relations::unify_with_subquery(&mut test.expr, &mut test.subquery, schema)?
        }
        Expr::ScalarFunction(call) => {
            let types: Vec<_> = call
                .args
                .iter()
                .map(|arg| arg.get_type(schema).unwrap_or(DataType::Null))
                .collect();
            match (call.func.name(), &types[..]) {
                ("make_array" | "array_has_all" | "array_has_any", _) => {
                    changed |= unify(call.args.iter_mut().collect(), schema)
                }
                // What `x = ANY(list)` becomes.
                ("array_has", [DataType::List(item), needle]) => {
                    let element =
                        beside(item.data_type(), needle).and_then(|to| ColumnType::of_arrow(&to));
                    let to = [
                        element.map(|to| ColumnType::Array(Box::new(to)).arrow()),
                        beside(needle, item.data_type()),
                    ];
                    for (arg, to) in
                        call.args.iter_mut().zip(to).filter_map(|(arg, to)| Some((arg, to?)))
                    {
                        cast_in_place(arg, to);
                        changed = true;
                    }
                }
                // They would go through a float, which holds only 53 bits.
                ("floor" | "ceil" | "trunc" | "round", [integer]) if integer.is_integer() => {
                    return Ok(Transformed::yes(call.args.remove(0)));
                }
                // 9.5 has no room for 10.
                ("floor" | "ceil", &[DataType::Decimal128(precision @ ..38, scale)]) => {
                    cast_in_place(&mut call.args[0], DataType::Decimal128(precision + 1, scale));
                    changed = true;
                }
                ("to_char", [_, _])
                    if text_literal(&call.args[1]).is_some_and(|format| !format.contains('%')) =>
                {
                    return plan_err!("to_char takes a format like '%Y-%m-%d %H:%M:%S'");
                }
                _ => {}
            }
        }
        _ => {}
    }
    Ok(Transformed::new_transformed(expr, changed))
}

/// Operators are mended as they are planned, because planning already needs their types.
#[derive(Debug)]
pub(super) struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        mut raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator as B;
        match raw.op {
            // As in PostgreSQL the result is JSON, with its numbers' own digits.
            B::Arrow => {
                return Ok(PlannerResult::Planned(
                    json_get_json_udf().call(vec![raw.left, raw.right]),
                ));
            }
            B::Eq | B::NotEq | B::Lt | B::LtEq | B::Gt | B::GtEq | B::AtArrow | B::ArrowAt => {
                unify(vec![&mut raw.left, &mut raw.right], schema);
            }
            B::Plus | B::Minus | B::Multiply | B::Divide | B::Modulo => {
                let [left, right] = [&raw.left, &raw.right]
                    .map(|side| side.get_type(schema).unwrap_or(DataType::Null));
                for (side, own, peer) in
                    [(&mut raw.left, &left, &right), (&mut raw.right, &right, &left)]
                {
                    match (own, peer) {
                        (DataType::Date32, DataType::Interval(_) | DataType::Duration(_)) => {
                            cast_in_place(side, ColumnType::Timestamp.arrow());
                        }
                        // Such as `row_number()`. With a signed integer it would become a decimal.
                        (DataType::UInt64, _) if side.as_literal().is_none() => {
                            cast_in_place(side, DataType::Int64)
                        }
                        _ => {}
                    }
                }
                unify_numbers(&mut raw.left, &mut raw.right, schema);
            }
            _ => {}
        }
        Ok(PlannerResult::Original(raw))
    }
}
