//! Derives a range on a time column from a comparison of its truncated value, such as
//! `at::DATE = '2026-03-04'`. The range lets a scan skip the chunks of other days.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};
use keelstore_core::{Grain, MICROS_PER_DAY, MICROS_RANGE, Micros};

use crate::exec::call_of;
use crate::postgres_semantics::types::Type;

/// The longest IN list to derive ranges from. Each value adds two comparisons for every row read.
const LISTED_MAX: usize = 64;

/// A time column, truncated in some time zone.
struct Truncation<'a> {
    column: &'a Column,
    grain: Option<Grain>,
    /// The number of time zone conversions. Each one shifts the value by less than a day.
    shifts: i64,
}

fn truncation(expr: &Expr) -> Option<Truncation<'_>> {
    if let Expr::Column(column) = expr {
        return Some(Truncation { column, grain: None, shifts: 0 });
    }
    let (call, args) = call_of(expr)?;
    let is_time = |ty: &Type| matches!(ty, Type::Date | Type::Timestamp | Type::TimestampTz);
    let is_zoned = call.args.iter().chain([&call.result]).any(|ty| *ty == Type::TimestampTz)
        && call.zone().fixed_offset() != Some(0);
    let (inner, grain, shifts) = match (call.function.name, args) {
        _ if !is_time(&call.result) => return None,
        ("$cast", [time]) if is_time(&call.args[0]) => {
            (time, (call.result == Type::Date).then_some(Grain::Day), i64::from(is_zoned))
        }
        ("timezone", [_, time]) if call.args[0] == Type::Text => (time, None, 1),
        ("date_trunc", [unit, time, zone @ ..]) => {
            let word = unit.as_literal()?.try_as_str()??;
            let named = Grain::BY_NAME.iter().find(|(name, _)| name.eq_ignore_ascii_case(word))?;
            (time, Some(named.1), 2 * i64::from(is_zoned || !zone.is_empty()))
        }
        _ => return None,
    };
    let inner = truncation(inner).filter(|inner| inner.grain.zip(grain).is_none())?;
    Some(Truncation {
        column: inner.column,
        grain: inner.grain.or(grain),
        shifts: inner.shifts + shifts,
    })
}

/// Returns a condition on the bare column that is true whenever `expr` is true.
pub(super) fn implied_range(expr: &Expr, table: &Schema) -> Option<Expr> {
    let implied = |expr| implied_range(expr, table);
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            Some(implied(left)?.or(implied(right)?))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            implied(left).into_iter().chain(implied(right)).reduce(Expr::and)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => compared(left, *op, right, table),
        Expr::InList(InList { expr, list, negated: false }) if list.len() <= LISTED_MAX => {
            let each = list.iter().map(|given| compared(expr, Operator::Eq, given, table));
            each.collect::<Option<Vec<_>>>()?.into_iter().reduce(Expr::or)
        }
        _ => None,
    }
}

fn compared(left: &Expr, op: Operator, right: &Expr, table: &Schema) -> Option<Expr> {
    let (time, op, given) = match right.as_literal() {
        Some(given) => (left, op, given),
        None => (right, op.swap()?, left.as_literal()?),
    };
    let given = match given {
        ScalarValue::Date32(days) => i64::from((*days)?).checked_mul(MICROS_PER_DAY)?,
        ScalarValue::TimestampMicrosecond(micros, _) => (*micros)?,
        _ => return None,
    };
    let Truncation { column, grain, shifts } = truncation(time)?;
    let margin = shifts * MICROS_PER_DAY;
    // Returns the start of the first bucket that begins at or after `time`.
    let first_from = |time: i64| grain.map_or(time, |grain| grain.end(Micros(time - 1)).0);
    let literal = |time: i64| match table.field_with_name(&column.name).ok()?.data_type() {
        DataType::Date32 => {
            Some(lit(ScalarValue::Date32(Some(-(-time).div_euclid(MICROS_PER_DAY) as i32))))
        }
        DataType::Timestamp(_, zone) => {
            Some(lit(ScalarValue::TimestampMicrosecond(Some(time), zone.clone())))
        }
        _ => None,
    };
    let from = |time| {
        Some(Expr::Column(column.clone()).gt_eq(literal(first_from(time - margin) - margin)?))
    };
    let before =
        |time| Some(Expr::Column(column.clone()).lt(literal(first_from(time + margin) + margin)?));
    match op {
        _ if !MICROS_RANGE.contains(&given.saturating_sub(margin + 1))
            || !MICROS_RANGE.contains(&given.saturating_add(margin)) =>
        {
            None
        }
        Operator::Eq => Some(from(given)?.and(before(given + 1)?)),
        Operator::GtEq => from(given),
        Operator::Gt => from(given + 1),
        Operator::Lt => before(given),
        Operator::LtEq => before(given + 1),
        _ => None,
    }
}
