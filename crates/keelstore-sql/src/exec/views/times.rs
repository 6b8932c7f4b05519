//! What can be computed from a key that is a truncated time: a coarser truncation, and a bound between two buckets.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, binary_expr, lit};
use keelstore_formats::Zone;

use crate::exec::call::call_of;
use crate::exec::evaluate::evaluate_constant;
use crate::exec::plan;
use crate::postgres_semantics::types::Type;

/// Each unit's buckets lie within those of the later units, except that a week lies within no month.
const UNITS: [&str; 8] = ["second", "minute", "hour", "day", "week", "month", "quarter", "year"];
const DAY: usize = 3;
const WEEK: usize = 4;
const HOUR_MICROS: i64 = 3_600_000_000;

struct Truncation<'a> {
    time: &'a Expr,
    unit: usize,
    is_date: bool,
    /// `None` for a TIMESTAMP.
    zone: Option<&'a Zone>,
}

fn truncation(expr: &Expr) -> Option<Truncation<'_>> {
    let (call, args) = call_of(expr)?;
    let (time, unit) = match (call.function.name, args) {
        ("$cast", [time]) if call.result == Type::Date => (time, DAY),
        ("date_trunc", [unit, time]) => {
            let word = unit.as_literal()?.try_as_str()??;
            (time, UNITS.iter().position(|unit| unit.eq_ignore_ascii_case(word))?)
        }
        _ => return None,
    };
    let zone = match call.args.last()? {
        Type::Timestamp => None,
        Type::TimestampTz => Some(call.zone()),
        _ => return None,
    };
    Some(Truncation { time, unit, is_date: call.result == Type::Date, zone })
}

fn with(expr: &Expr, time: &Expr, other: Expr) -> Expr {
    plan::replace(expr.clone(), |node| (node == time).then(|| other.clone()))
}

/// Returns an expression over `column`, which has the values of `key`, that always equals `expr`.
pub(super) fn derived(expr: &Expr, key: &Expr, column: Expr) -> Option<Expr> {
    let own = truncation(key)?;
    if let Some(coarser) = truncation(expr) {
        let is_within = own.unit <= coarser.unit && (own.unit != WEEK || coarser.unit == WEEK);
        // A zone's offset may change in the middle of an hour, and take the start of that hour into the day before.
        let is_regular =
            own.unit >= DAY || own.zone.is_none_or(|zone| zone.fixed_offset().is_some());
        let is_alike =
            own.time == coarser.time && own.zone.map(Zone::name) == coarser.zone.map(Zone::name);
        return (is_alike && is_within && is_regular && !own.is_date)
            .then(|| with(expr, own.time, column));
    }
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = expr else { return None };
    let (op, bound) = if **left == *own.time {
        (*op, right)
    } else {
        (op.swap().filter(|_| **right == *own.time)?, left)
    };
    let ScalarValue::TimestampMicrosecond(Some(bound), label) = bound.as_literal()? else {
        return None;
    };
    let (op, first) = match op {
        Operator::GtEq | Operator::Lt => (op, *bound),
        Operator::Gt => (Operator::GtEq, bound.checked_add(1)?),
        Operator::LtEq => (Operator::Lt, bound.checked_add(1)?),
        _ => return None,
    };
    let bucket = |time| {
        evaluate_constant(&with(
            key,
            own.time,
            lit(ScalarValue::TimestampMicrosecond(Some(time), label.clone())),
        ))
        .ok()
    };
    let (before, from) = (bucket(first.checked_sub(1)?)?, bucket(first)?);
    // Where the clocks go back, a bucket may have times on both sides of the next one's start.
    let is_steady = own.zone.is_none_or(|zone| {
        zone.offset_at(first - 2 * HOUR_MICROS) == zone.offset_at(first + HOUR_MICROS - 1)
    });
    (before < from && is_steady).then(|| binary_expr(column, op, lit(from)))
}
