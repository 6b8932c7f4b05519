//! INSERT.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::sql::sqlparser::ast::{self, Expr, SetExpr, TableObject};
use keelstore_catalog::Privilege;
use keelstore_core::{ColumnType, Error, Result, Upsert};
use keelstore_engine::Table;

use super::returning::{self, Kept};
use super::values::{self, is_default};
use super::{Writer, Written, check_not_generated, conflict, inserted_columns, target_table};
use crate::client::Transaction;
use crate::parser::{Insert, identifier, refuse};
use crate::planner::bind::Binder;
use crate::planner::query::Planner;

fn table_of(planner: &Planner, insert: &ast::Insert) -> Result<Arc<Table>> {
    let is_odd = insert.or.is_some()
        || insert.overwrite
        || insert.partitioned.is_some()
        || insert.output.is_some();
    refuse(&[(is_odd || !insert.assignments.is_empty(), "this form of INSERT")])?;
    let TableObject::TableName(name) = &insert.table else {
        return Err(Error::invalid("INSERT needs a table"));
    };
    let table = target_table(planner, name)?;
    planner.names.access.require_some(table.name(), Privilege::Insert).map(|()| table)
}

/// Returns the rows of an INSERT that has only VALUES, or DEFAULT VALUES. Otherwise returns its query.
fn bare_values(insert: &ast::Insert) -> Result<Vec<&[Expr]>, &ast::Query> {
    let Some(query) = &insert.source else { return Ok(vec![&[]]) };
    let is_bare = query.with.is_none()
        && query.order_by.is_none()
        && query.limit_clause.is_none()
        && query.fetch.is_none();
    match &*query.body {
        SetExpr::Values(values) if is_bare => {
            Ok(values.rows.iter().map(|row| &row.content[..]).collect())
        }
        _ => Err(query),
    }
}

fn types_of<'t>(
    table: &'t Table,
    insert: &ast::Insert,
    width: usize,
) -> Result<Vec<&'t ColumnType>> {
    let columns = inserted_columns(table, &insert.columns, width)?;
    Ok(columns.into_iter().map(|column| &table.schema().columns[column].ty).collect())
}

pub(super) fn bind(
    planner: &Planner,
    binder: &mut Binder,
    Insert { written, .. }: &Insert,
) -> Result<SchemaRef> {
    let table = table_of(planner, written)?;
    match bare_values(written) {
        Err(query) => drop(binder.inserted(query, |width| types_of(&table, written, width))?),
        Ok(rows) => {
            for row in rows {
                let cells = row.iter().zip(types_of(&table, written, row.len())?);
                binder.cells(&cells.filter(|(cell, _)| !is_default(cell)).collect::<Vec<_>>())?;
            }
        }
    }
    match written.returning {
        Some(_) => Ok(returning::plan(planner, binder, &table, written, Vec::new())?.schema),
        None => Ok(Arc::new(Schema::empty())),
    }
}

pub(crate) async fn insert(
    planner: &Planner,
    transaction: &mut Transaction,
    insert: &Insert,
) -> Result<Written> {
    let (written, table) = (&insert.written, table_of(planner, &insert.written)?);
    let alias = written.table_alias.as_ref().map(|it| identifier(&it.alias));
    // `is_given` says whether the value at a place is other than DEFAULT in some row.
    let check = |targets: &[usize], is_given: &dyn Fn(usize) -> bool| {
        for place in (0..targets.len()).filter(|_| !insert.overrides_identity) {
            check_not_generated(&table.schema().columns[targets[place]])
                .or_else(|error| if is_given(place) { Err(error) } else { Ok(()) })?;
        }
        let own = planner.path().defined.objects.split(table.name()).1;
        written.on.as_ref().map_or(Ok(None), |clause| {
            conflict::check((&table, own), alias.as_deref(), targets, clause)
        })
    };
    let mut writer = Writer::begin(&table, transaction, planner).await?;
    if written.returning.is_some() {
        // Bind it first, so that its tables are in the statement's cut, and its errors come early.
        returning::plan(planner, &mut planner.binder(), &table, written, Vec::new())?;
        if table.schema().upsert == Upsert::First {
            planner.names.statement.open(&table);
        }
        writer.kept = Some(Kept::new(planner));
    }
    match bare_values(written) {
        Ok(rows) => {
            let targets = inserted_columns(
                &table,
                &written.columns,
                rows.first().map_or(0, |row| row.len()),
            )?;
            writer.refuses_null = check(&targets, &|place| {
                rows.iter().filter_map(|row| row.get(place)).any(|it| !is_default(it))
            })?;
            let (draft, known) = values::draft(planner, table.schema(), &targets, &rows).await?;
            writer.push(draft, known).await?;
        }
        Err(query) => {
            let plan =
                planner.binder().inserted(query, |width| types_of(&table, written, width))?;
            let targets = inserted_columns(&table, &written.columns, plan.schema.fields().len())?;
            writer.refuses_null = check(&targets, &|_| true)?;
            writer.push_query(plan, &targets).await?;
        }
    }
    writer.finish(written.returning.is_some()).await?;
    match writer.kept {
        Some(kept) => returning::of_insert(planner, transaction, &table, written, kept)
            .await
            .map(Written::Rows),
        None => Ok(Written::Count(writer.events)),
    }
}
