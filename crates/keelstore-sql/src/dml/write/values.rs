//! The rows of INSERT … VALUES. Only cells that contain a computed expression go through the
//! planner.

use arrow::array::BooleanBufferBuilder;
use datafusion::sql::sqlparser::ast::Expr;
use keelstore_core::{ColumnBuilder, Draft, Error, Given, Op, Result, Schema, Value, Violation};
use keelstore_formats::{Raw, RawCells};

use crate::planner::cells::{evaluate, literal_for, read};
use crate::planner::query::Planner;

/// Computed cells are planned in groups of this size, because the time to plan a SELECT grows
/// faster than its number of columns.
const EXPRESSIONS_PER_QUERY: usize = 128;

pub(super) fn is_default(expr: &Expr) -> bool {
    matches!(expr, Expr::Identifier(name) if name.quote_style.is_none() && name.value.eq_ignore_ascii_case("default"))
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
    // Bind all cells before any runs, so that their subqueries read at one cut.
    let plans_of = |(place, &target): (usize, &usize)| {
        let ty = &schema.columns[target].ty;
        let is_computed = |expr: &&Expr| !is_default(expr) && literal_for(expr, ty).is_none();
        let exprs: Vec<_> =
            rows.iter().map(|row| &row[place]).filter(is_computed).map(|expr| (expr, ty)).collect();
        exprs.chunks(EXPRESSIONS_PER_QUERY).map(|exprs| planner.binder().cells(exprs)).collect()
    };
    let plans: Vec<Vec<_>> = targets.iter().enumerate().map(plans_of).collect::<Result<_>>()?;
    let (mut columns, mut known) = (vec![None; schema.columns.len()], Vec::new());
    for ((place, &target), plans) in targets.iter().enumerate().zip(plans) {
        let (column, mut computed) = (&schema.columns[target], Vec::new());
        let cells = || rows.iter().map(|row| &row[place]);
        for plan in plans {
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
