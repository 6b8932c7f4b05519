//! INSERT, UPDATE, DELETE and PURGE. Each finds its rows with a query in the statement's view, and
//! adds them as events to the client's transaction.

mod change;
mod conflict;
mod load;
mod values;

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, Expr, ObjectName, SetExpr, Spanned, TableObject};
use futures::TryStreamExt;
use keelstore_core::{
    ColumnBuilder, ColumnType, Draft, Error, Given, Op, Result, SqlState, Violation,
};
use keelstore_engine::Table;
use keelstore_formats::{Epoch, convert_column};

pub use load::Load;
pub(crate) use values::is_default;

use crate::client::Transaction;
use crate::common::rows::Rows;
use crate::parser::{Statement, identifier, located, table_name};
use crate::planner::bind::{Binder, refuse};
use crate::planner::query::Planner;
use change::Change;

/// Validates and writes the events of one statement. The first invalid event fails the statement,
/// and nothing is written.
struct Writer<'a> {
    table: &'a Arc<Table>,
    transaction: &'a mut Transaction,
    planner: &'a Planner,
    /// Set for ON CONFLICT DO UPDATE: the columns that reject NULL, because the clause would store
    /// a NULL that the table skips.
    refuses_null: Option<Vec<usize>>,
    events: usize,
}

impl<'a> Writer<'a> {
    async fn begin(
        table: &'a Arc<Table>,
        transaction: &'a mut Transaction,
        planner: &'a Planner,
    ) -> Result<Self> {
        transaction.open(table, &planner.context).await?;
        Ok(Self { table, transaction, planner, refuses_null: None, events: 0 })
    }

    async fn push(&mut self, draft: Draft, mut known: Vec<Violation>) -> Result<()> {
        let schema = self.table.schema();
        known.extend(
            self.refuses_null.iter().flat_map(|it| conflict::differences(schema, &draft, it)),
        );
        let (events, violations) = draft.check(schema, self.transaction.now, known)?;
        if let Some(Violation { event, message, state }) = violations.first() {
            return Err(state.error(format!("record {}: {message}", self.events + event + 1)));
        }
        self.events += events.len();
        self.transaction
            .push(self.table, vec![events], self.planner.names.statement.view_of(self.table))
            .await
    }

    /// Writes a query's rows into the columns `targets`. The columns in `defaults` are set to their
    /// DEFAULT.
    async fn push_query(
        &mut self,
        mut rows: Rows,
        op: Op,
        targets: &[usize],
        defaults: &[usize],
    ) -> Result<()> {
        let (schema, now) = (self.table.schema(), self.transaction.now);
        while let Some(batch) = rows.batches.try_next().await? {
            let len = batch.num_rows();
            let (mut columns, mut known) = (vec![None; schema.columns.len()], Vec::new());
            for (array, &target) in batch.columns().iter().zip(targets) {
                let (given, bad) =
                    convert_column(array, &schema.columns[target], Epoch::default(), true)?;
                columns[target] = Some(given);
                known.extend(bad);
            }
            for &target in defaults {
                let column = &schema.columns[target];
                let values = std::iter::repeat_n(column.default_value(now), len);
                columns[target] =
                    Some(Given::everywhere(ColumnBuilder::collect(&column.ty, values)));
            }
            self.push(Draft { ops: vec![op; len], columns }, known).await?;
        }
        Ok(())
    }
}

/// The table that a statement writes to.
fn target_table(planner: &Planner, name: &ObjectName) -> Result<Arc<Table>> {
    let table = table_name(name).and_then(|own| planner.names.table_named(&own));
    table.map_err(|error| located(error, || name.span()))
}

/// Returns the indexes of the columns that a statement names. Naming a column twice is an error.
fn targets<'a>(table: &Table, names: impl Iterator<Item = &'a ObjectName>) -> Result<Vec<usize>> {
    let mut targets = Vec::new();
    for name in names {
        let single = name.0.first().filter(|_| name.0.len() == 1).and_then(|part| part.as_ident());
        let own = single.map_or_else(|| name.to_string(), identifier);
        add_target(table, &own, &mut targets).map_err(|error| located(error, || name.span()))?;
    }
    Ok(targets)
}

fn columns_named(table: &Table, names: impl Iterator<Item = String>) -> Result<Vec<usize>> {
    let mut targets = Vec::new();
    for name in names {
        add_target(table, &name, &mut targets)?;
    }
    Ok(targets)
}

fn add_target(table: &Table, name: &str, targets: &mut Vec<usize>) -> Result<()> {
    let Some(column) = table.schema().column_named(name) else {
        let cause = format!("table {:?} has no column {name:?}", table.name());
        return Err(SqlState::UndefinedColumn.error(cause));
    };
    if targets.contains(&column) {
        return Err(SqlState::DuplicateColumn.error(format!("column {name:?} is given twice")));
    }
    targets.push(column);
    Ok(())
}

fn column_types<'t>(table: &'t Table, columns: &[usize]) -> Vec<&'t ColumnType> {
    columns.iter().map(|&column| &table.schema().columns[column].ty).collect()
}

/// Returns the columns that an INSERT's values go to. Without a column list, the values fill the
/// table's first columns, and the other columns are absent.
fn inserted_columns(table: &Table, insert: &ast::Insert, width: usize) -> Result<Vec<usize>> {
    let named = targets(table, insert.columns.iter())?;
    match (named.len(), table.schema().columns.len()) {
        (0, all) if width <= all => Ok((0..width).collect()),
        (listed, _) if listed == width => Ok(named),
        (0, columns) | (columns, _) => {
            Err(SqlState::SyntaxError
                .error(format!("INSERT has {width} values for {columns} columns")))
        }
    }
}

fn inserted<'i>(
    planner: &Planner,
    insert: &'i ast::Insert,
) -> Result<(Arc<Table>, &'i ast::Query)> {
    let (TableObject::TableName(name), Some(query)) = (&insert.table, &insert.source) else {
        return Err(Error::invalid("INSERT needs a table, and VALUES or a query"));
    };
    Ok((target_table(planner, name)?, query))
}

/// Returns the rows of a query that consists only of VALUES.
fn bare_values(query: &ast::Query) -> Option<Vec<&[Expr]>> {
    let SetExpr::Values(values) = &*query.body else { return None };
    let is_bare = query.with.is_none()
        && query.order_by.is_none()
        && query.limit_clause.is_none()
        && query.fetch.is_none();
    is_bare.then(|| values.rows.iter().map(|row| &row.content[..]).collect())
}

/// Binds a write statement without running it, so that the binder infers its parameters' types.
pub(crate) fn bind(planner: &Planner, binder: &mut Binder, statement: Statement) -> Result<()> {
    let (table, change) = match statement {
        Statement::Update(update) => Change::of_update(planner, *update)?,
        Statement::Delete { delete, is_purge } => Change::of_delete(planner, *delete, is_purge)?,
        Statement::Insert(insert) => {
            let (table, query) = inserted(planner, &insert)?;
            let types =
                |width| Ok(column_types(&table, &inserted_columns(&table, &insert, width)?));
            let Some(rows) = bare_values(query) else {
                return binder.inserted(query, types).map(drop);
            };
            for row in rows {
                let cells: Vec<_> = row
                    .iter()
                    .zip(types(row.len())?)
                    .filter(|(cell, _)| !is_default(cell))
                    .collect();
                binder.cells(None, None, &cells)?;
            }
            return Ok(());
        }
        _ => return Ok(()),
    };
    change.bind(&table, binder, &planner.names).map(drop)
}

/// Runs an INSERT. Like `update` and `delete`, it returns the number of events written.
pub(crate) async fn insert(
    planner: &Planner,
    transaction: &mut Transaction,
    insert: ast::Insert,
) -> Result<usize> {
    refuse(&[
        (insert.returning.is_some() || insert.output.is_some(), "RETURNING"),
        (
            insert.or.is_some() || insert.overwrite || insert.partitioned.is_some(),
            "this form of INSERT",
        ),
    ])?;
    let (table, query) = inserted(planner, &insert)?;
    let targets_of = |width| inserted_columns(&table, &insert, width);
    let alias = insert.table_alias.as_ref().map(|it| identifier(&it.alias));
    let check_conflict = |targets: &[usize]| match &insert.on {
        Some(clause) => conflict::check(&table, alias.as_deref(), targets, clause),
        None => Ok(None),
    };
    let mut writer = Writer::begin(&table, transaction, planner).await?;
    match bare_values(query) {
        Some(rows) => {
            let targets = targets_of(rows.first().map_or(0, |row| row.len()))?;
            writer.refuses_null = check_conflict(&targets)?;
            let (draft, known) = values::draft(planner, table.schema(), &targets, &rows).await?;
            writer.push(draft, known).await?;
        }
        None => {
            let plan = planner
                .binder()
                .inserted(query, |width| Ok(column_types(&table, &targets_of(width)?)))?;
            let targets = targets_of(plan.schema.fields().len())?;
            writer.refuses_null = check_conflict(&targets)?;
            let rows = planner.execute(plan).await?;
            writer.push_query(rows, Op::Upsert, &targets, &[]).await?;
        }
    }
    Ok(writer.events)
}

pub(crate) async fn update(
    planner: &Planner,
    transaction: &mut Transaction,
    update: ast::Update,
) -> Result<usize> {
    let (table, change) = Change::of_update(planner, update)?;
    change.run(&table, transaction, planner).await
}

pub(crate) async fn delete(
    planner: &Planner,
    transaction: &mut Transaction,
    delete: ast::Delete,
    is_purge: bool,
) -> Result<usize> {
    let (table, change) = Change::of_delete(planner, delete, is_purge)?;
    change.run(&table, transaction, planner).await
}
