//! The value of one cell of a statement, such as one of INSERT … VALUES or a column's DEFAULT.
//!
//! A literal is converted directly to its column's type, so it never loses digits in an
//! intermediate type.

use std::borrow::Cow;

use arrow::array::ArrayRef;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, Expr, UnaryOperator};
use futures::TryStreamExt;
use keelstore_core::{ColumnType, Error, Micros, Position, Result, Value};
use keelstore_formats::{Epoch, Raw, RawCells, convert_value};

use super::bind::Plan;
use super::query::Planner;
use crate::client::typed_moment;
use crate::exec::{InitPlan, plan};
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::{from_text, to_text};
use crate::postgres_semantics::types::{Type, array_of};
use keelstore_engine::Moment;

fn literal(expr: &Expr) -> Option<Raw<'_>> {
    use ast::Value as V;
    match expr {
        Expr::Value(value) => match &value.value {
            V::Null => Some(Raw::Null),
            V::Boolean(value) => Some(Raw::Boolean(*value)),
            V::Number(digits, _) => Some(Raw::SqlNumber(Cow::Borrowed(digits))),
            V::SingleQuotedString(text) | V::EscapedStringLiteral(text) => {
                Some(Raw::Text(Cow::Borrowed(text)))
            }
            V::DollarQuotedString(text) => Some(Raw::Text(Cow::Borrowed(&text.value))),
            _ => None,
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match literal(expr)? {
            Raw::SqlNumber(digits) if !digits.starts_with('-') => {
                Some(Raw::SqlNumber(format!("-{digits}").into()))
            }
            _ => None,
        },
        Expr::Array(array) => array.elem.iter().map(literal).collect::<Option<_>>().map(Raw::List),
        _ => None,
    }
}

/// Returns the result of [`literal`], if a column of type `ty` can accept it without planning.
pub(crate) fn literal_for<'a>(expr: &'a Expr, ty: &ColumnType) -> Option<Raw<'a>> {
    let has_times = matches!(ty, ColumnType::Array(element) if element.is_time());
    // A number cast to text is normalized (1e3 becomes 1000), so it needs the planner.
    let is_respelled = |raw: &Raw| matches!(raw, Raw::SqlNumber(_)) && *ty == ColumnType::Text;
    literal(expr).filter(|raw| !is_respelled(raw)).filter(|raw| {
        !has_times && (!matches!(raw, Raw::List(_)) || matches!(ty, ColumnType::Array(_)))
    })
}

/// Converts a raw value to type `ty`. A quoted time is parsed as anywhere else in a statement, so
/// in the session's time zone.
pub(crate) fn read<'a>(raw: &Raw<'a>, ty: &ColumnType, context: &Context) -> Result<Value<'a>> {
    let Raw::Text(text) = raw else { return convert_value(raw, ty, Epoch::default()) };
    if matches!(ty, ColumnType::Time | ColumnType::Interval) {
        let own = Type::from(ty);
        let text = to_text(&from_text(text, &own, context)?, &own, context)?.into_owned();
        return convert_value(&Raw::Text(text.into()), ty, Epoch::default());
    } else if !ty.is_time() {
        return convert_value(raw, ty, Epoch::default());
    }
    let own = Type::from(ty);
    let time = from_text(text, &own, context)?;
    array_of(&own, [time.borrowed()]).map(|_| Value::Integer(time.int()))
}

/// Evaluates a plan that returns one row. Returns a one-element array for each column.
pub(crate) async fn evaluate(planner: &Planner, plan: Plan) -> Result<Vec<ArrayRef>> {
    // A row of literals needs no execution. Typed parameters have this form.
    if let LogicalPlan::Projection(row) = &plan.steps
        && let Some(cells) = row
            .expr
            .iter()
            .map(|cell| cell.clone().unalias().as_literal()?.to_array().ok())
            .collect()
    {
        return Ok(cells);
    }
    let batches: Vec<_> = planner.execute(plan).await?.batches.try_collect().await?;
    let row = batches.into_iter().find(|batch| batch.num_rows() == 1);
    row.map(|row| row.columns().to_vec())
        .ok_or_else(|| Error::bug("the cells of VALUES have given no row"))
}

/// Evaluates what follows AS OF.
pub(crate) async fn moment(planner: &Planner, expr: &Expr) -> Result<Moment> {
    if matches!(expr, Expr::Value(it) if matches!(it.value, datafusion::sql::sqlparser::ast::Value::Number(..)))
    {
        return Err(Error::invalid(format!(
            "{expr} is no time; for a position of the log, write AS OF POSITION {expr}"
        )));
    }
    let (expr, ty) = typed_moment(expr);
    let plan = planner.binder().cells(&[(expr, ty)])?;
    match (Value::at(&evaluate(planner, plan).await?[0], 0), ty) {
        (Value::Integer(micros), ColumnType::TimestampTz) => Ok(Moment::Time(Micros(micros))),
        (Value::Integer(position @ 0..), _) => Ok(Moment::Position(Position(position as u64))),
        _ => Err(Error::invalid(
            "AS OF takes a time or a position, which cannot be NULL or negative",
        )),
    }
}

/// Evaluates a TIMESTAMPTZ, which may be NULL.
pub(crate) async fn time(planner: &Planner, expr: &Expr) -> Result<Option<Micros>> {
    let plan = planner.binder().cells(&[(expr, &ColumnType::TimestampTz)])?;
    match Value::at(&evaluate(planner, plan).await?[0], 0) {
        Value::Integer(micros) => Ok(Some(Micros(micros))),
        _ => Ok(None),
    }
}

/// Evaluates a DEFAULT. Returns `None` if its value can differ from one write to the next.
pub(crate) async fn constant(
    planner: &Planner,
    expr: &Expr,
    ty: &ColumnType,
) -> Result<Option<Value<'static>>> {
    let to_value = |raw: Raw| read(&raw, ty, &planner.context).map(|it| Some(it.into_owned()));
    if let Some(raw) = literal_for(expr, ty) {
        return to_value(raw);
    }
    let plan = {
        let mut binder = planner.binder();
        let plan = binder.cells(&[(expr, ty)])?;
        if !InitPlan::all_in(&plan.steps, |_| true).is_empty() {
            return Err(Error::unsupported("a subquery is not supported here"));
        } else if binder.reads_clock || binder.reads_session || plan::is_volatile(&plan.steps) {
            return Ok(None);
        }
        plan
    };
    to_value(RawCells::new(&evaluate(planner, plan).await?[0], true)?.at(0, ty)?)
}
