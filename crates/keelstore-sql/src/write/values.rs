//! The cells of INSERT … VALUES, and defaults.
//!
//! A literal goes straight to its column's type, so its digits are never squeezed through another.
//! Only the cells that compute something are planned.

use std::borrow::Cow;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{self, LogicalPlan, Volatility};
use datafusion::sql::sqlparser::ast::{self, Expr, UnaryOperator};
use futures::TryStreamExt;
use keelstore_core::{
    ColumnBuilder, ColumnType, Draft, Error, Given, Op, Result, Schema, Value, Violation,
};
use keelstore_formats::{Epoch, Raw, RawCells, convert};

use super::select;
use crate::error::from_datafusion;
use crate::parse::column_type;
use crate::query::Planner;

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
    literal(expr).filter(|raw| !matches!(raw, Raw::List(_)) || matches!(ty, ColumnType::Array(_)))
}

/// The one cell of a cast of text, an integer or NULL, which is what a typed parameter is.
fn cast_literal(expr: &Expr) -> Option<ArrayRef> {
    let Expr::Cast { expr: inner, data_type, .. } = expr else { return None };
    let ty = column_type(data_type).ok()?;
    if let Expr::Cast { data_type: first, .. } = &**inner {
        return cast_literal(inner).filter(|_| column_type(first).as_ref() == Ok(&ty));
    }
    let raw = literal(inner).filter(|raw| match raw {
        Raw::SqlNumber(digits) => ty.is_integer() && digits.parse::<i64>().is_ok(),
        _ => matches!(raw, Raw::Null | Raw::Text(_)),
    })?;
    Some(ColumnBuilder::collect(&ty, [convert(&raw, &ty, Epoch::Millis).ok()?]))
}

/// Runs a SELECT of expressions, and gives an array of one cell for each.
async fn evaluate(planner: &Planner, plan: &LogicalPlan) -> Result<Vec<ArrayRef>> {
    let mut batches: Vec<_> = planner.execute(plan).await?.batches.try_collect().await?;
    batches.retain(|batch| batch.num_rows() > 0);
    match &batches[..] {
        [batch] if batch.num_rows() == 1 => Ok(batch.columns().to_vec()),
        _ => Err(Error::invalid("a cell takes one value")),
    }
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
        let casts: Vec<_> = cells().filter(is_computed).map(cast_literal).collect();
        let rest = cells().filter(is_computed).zip(&casts).filter(|(_, cast)| cast.is_none());
        let mut planned = Vec::new();
        for exprs in
            rest.map(|(expr, _)| expr.clone()).collect::<Vec<_>>().chunks(EXPRESSIONS_PER_QUERY)
        {
            let plan = planner.plan(select(exprs.to_vec(), None, None)).await?;
            planned.extend(evaluate(planner, &plan).await?);
        }
        let mut planned = planned.into_iter();
        let computed = casts.into_iter().filter_map(|cast| cast.or_else(|| planned.next()));
        let computed =
            computed.map(|array| RawCells::new(&array, true)).collect::<Result<Vec<_>>>()?;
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
            values.push(&convert(&raw, &column.ty, Epoch::Millis).unwrap_or_else(|message| {
                known.push(Violation {
                    event,
                    message: format!("column {:?}: {message}", column.name),
                });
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
    let to_value =
        |raw: Raw| convert(&raw, ty, Epoch::Millis).map(Value::into_owned).map_err(Error::invalid);
    if let Some(raw) = literal_for(expr, ty) {
        return to_value(raw);
    }
    let plan = planner.plan(select(vec![expr.clone()], None, None)).await?;
    if can_vary(&plan).map_err(from_datafusion)? {
        return Err(Error::invalid("it must be a constant, or now()"));
    }
    to_value(RawCells::new(&evaluate(planner, &plan).await?[0], true)?.at(0, ty)?)
}

/// Whether this node of an expression can give another value at another time.
pub(crate) fn varies(expr: &logical_expr::Expr) -> datafusion::common::Result<bool> {
    Ok(matches!(expr, logical_expr::Expr::ScalarFunction(call)
        if call.func.signature().volatility != Volatility::Immutable))
}

fn can_vary(plan: &LogicalPlan) -> datafusion::common::Result<bool> {
    let mut found = false;
    plan.apply_with_subqueries(|node| {
        found |= matches!(node, LogicalPlan::TableScan(_));
        node.apply_expressions(|expr| {
            expr.exists(varies).map(|varies| found |= varies).map(|()| TreeNodeRecursion::Continue)
        })
    })?;
    Ok(found)
}
