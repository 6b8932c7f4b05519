//! The cells of INSERT … VALUES, and defaults.
//!
//! A literal goes straight to its column's type, so its digits are never squeezed through another.
//! Only the cells that compute something are planned.

use std::borrow::Cow;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, Expr, UnaryOperator};
use futures::TryStreamExt;
use keelstore_core::{
    ColumnBuilder, ColumnType, Draft, Error, Given, Op, Result, Schema, Value, Violation,
};
use keelstore_formats::{Epoch, Raw, RawCells, convert_value};

use crate::bind::Plan;
use crate::exec::InitPlan;
use crate::functions::Context;
use crate::functions::cast::from_text;
use crate::plan;
use crate::query::Planner;
use crate::types::{Type, array_of};

/// Planning a SELECT takes more than linear time in its width.
const EXPRESSIONS_PER_QUERY: usize = 128;

pub(crate) fn is_default(expr: &Expr) -> bool {
    matches!(expr, Expr::Identifier(name) if name.quote_style.is_none() && name.value.eq_ignore_ascii_case("default"))
}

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

/// [`literal`], where a column of this type can take it as it is.
fn literal_for<'a>(expr: &'a Expr, ty: &ColumnType) -> Option<Raw<'a>> {
    let has_times = matches!(ty, ColumnType::Array(element) if element.is_time());
    // As text, 1e3 is 1000.
    let is_respelled = |raw: &Raw| matches!(raw, Raw::SqlNumber(_)) && *ty == ColumnType::Text;
    literal(expr).filter(|raw| !is_respelled(raw)).filter(|raw| {
        !has_times && (!matches!(raw, Raw::List(_)) || matches!(ty, ColumnType::Array(_)))
    })
}

/// A time in quotes is read as in any other place of a statement, so on the session's clock.
fn read<'a>(raw: &Raw<'a>, ty: &ColumnType, context: &Context) -> Result<Value<'a>> {
    let Raw::Text(text) = raw else { return convert_value(raw, ty, Epoch::Millis) };
    if !ty.is_time() {
        return convert_value(raw, ty, Epoch::Millis);
    }
    let own = Type::from(ty);
    let time = from_text(text, &own, context)?;
    array_of(&own, [time.borrowed()]).map(|_| Value::Integer(time.int()))
}

/// An array of one cell for each column of a plan that gives one row.
async fn evaluate(planner: &Planner, plan: Plan) -> Result<Vec<ArrayRef>> {
    // That is what typed parameters are.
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

pub(super) async fn draft(
    planner: &Planner,
    schema: &Schema,
    targets: &[usize],
    rows: &[&[Expr]],
) -> Result<(Draft, Vec<Violation>)> {
    if let Some(row) = rows.iter().position(|row| row.len() != targets.len()) {
        return Err(Error::invalid(format!(
            "record {}: it has another number of values than the first",
            row + 1
        )));
    }
    let (mut columns, mut known) = (vec![None; schema.columns.len()], Vec::new());
    for (place, &target) in targets.iter().enumerate() {
        let column = &schema.columns[target];
        let cells = || rows.iter().map(|row| &row[place]);
        let is_computed =
            |expr: &&Expr| !is_default(expr) && literal_for(expr, &column.ty).is_none();
        let (exprs, mut computed): (Vec<_>, _) =
            (cells().filter(is_computed).map(|expr| (expr, &column.ty)).collect(), Vec::new());
        for exprs in exprs.chunks(EXPRESSIONS_PER_QUERY) {
            let plan = planner.binder().cells(None, None, exprs)?;
            for array in evaluate(planner, plan).await? {
                computed.push(RawCells::new(&array, true)?);
            }
        }
        let mut computed = computed.iter();
        let (mut values, mut present) =
            (ColumnBuilder::new(&column.ty), BooleanBufferBuilder::new(rows.len()));
        for (event, expr) in cells().enumerate() {
            present.append(!is_default(expr));
            let raw = match literal_for(expr, &column.ty) {
                Some(raw) => raw,
                None if is_default(expr) => Raw::Null,
                None => computed
                    .next()
                    .ok_or_else(|| Error::invalid("a cell takes one value"))?
                    .at(0, &column.ty)?,
            };
            values.push(&read(&raw, &column.ty, &planner.context).unwrap_or_else(|error| {
                known.push(Violation::of_error(
                    event,
                    error.at(format_args!("column {:?}", column.name)),
                ));
                Value::Null
            }));
        }
        columns[target] = Some(Given { values: values.finish(), present: Some(present.finish()) });
    }
    Ok((Draft { ops: vec![Op::Upsert; rows.len()], columns }, known))
}

/// The value of an expression that is the same whenever it is evaluated.
pub(crate) async fn constant(
    planner: &Planner,
    expr: &Expr,
    ty: &ColumnType,
) -> Result<Value<'static>> {
    let to_value = |raw: Raw| read(&raw, ty, &planner.context).map(Value::into_owned);
    if let Some(raw) = literal_for(expr, ty) {
        return to_value(raw);
    }
    let plan = {
        let mut binder = planner.binder();
        let plan = binder.cells(None, None, &[(expr, ty)])?;
        if binder.reads_clock
            || plan::is_volatile(&plan.steps)
            || !InitPlan::all_in(&plan.steps, |_| true).is_empty()
        {
            return Err(Error::invalid("it must be a constant, or now()"));
        }
        plan
    };
    to_value(RawCells::new(&evaluate(planner, plan).await?[0], true)?.at(0, ty)?)
}
