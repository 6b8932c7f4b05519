//! INSERT, UPDATE, DELETE and PURGE. Each finds its rows with a query, at one position, and adds them as
//! events to the client's transaction.

mod conflict;
mod load;
mod values;

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    self, AssignmentTarget, Expr, FromTable, Ident, ObjectName, SelectItem, SetExpr, TableAlias,
    TableFactor, TableObject, TableWithJoins,
};
use futures::TryStreamExt;
use keelstore_core::{ColumnBuilder, Draft, Error, Given, Op, Result, Violation};
use keelstore_engine::Table;
use keelstore_formats::{Epoch, convert_column};

pub use load::Load;
pub(crate) use values::{constant, is_default, varies};

use crate::Rows;
use crate::client::{Running, Transaction};
use crate::names::{TO_CHANGE, TO_PURGE};
use crate::parse::{identifier, table_name, template};
use crate::query::Planner;

/// The events of one statement. The first bad one fails it, and nothing is written.
struct Writer<'a> {
    table: &'a Table,
    transaction: &'a mut Transaction,
    /// With an ON CONFLICT that merges, the columns in which it would store a NULL.
    refuses_null: Option<Vec<usize>>,
    events: usize,
}

impl<'a> Writer<'a> {
    async fn begin(
        table: &'a Arc<Table>,
        transaction: &'a mut Transaction,
        planner: &Planner,
    ) -> Result<Self> {
        transaction.open(table, planner.now()).await?;
        Ok(Self { table, transaction, refuses_null: None, events: 0 })
    }

    async fn push(&mut self, draft: Draft, mut known: Vec<Violation>) -> Result<()> {
        let schema = self.table.schema();
        known.extend(
            self.refuses_null.iter().flat_map(|it| conflict::differences(schema, &draft, it)),
        );
        let (events, violations) = draft.check(schema, self.transaction.now, known)?;
        if let Some(Violation { event, message }) = violations.first() {
            return Err(Error::invalid(format!("record {}: {message}", self.events + event + 1)));
        }
        self.events += events.len();
        self.transaction.push(self.table.id(), vec![events]).await
    }

    /// Writes a query's rows, whose columns go to `targets`. `defaults` are set to their DEFAULT.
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
                    convert_column(array, &schema.columns[target], Epoch::Millis, true)?;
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

/// Ends a statement that writes. It commits, unless its events are to be held.
pub(crate) async fn finish(running: &Running, transaction: &mut Transaction) -> Result<()> {
    transaction.drop_empty_writes();
    if !transaction.holds() {
        running.begin_to_finish()?;
        transaction.commit(&running.client).await?;
    }
    Ok(())
}

fn refuse(clauses: &[(bool, &str)]) -> Result<()> {
    match clauses.iter().find(|(is_given, _)| *is_given) {
        Some((_, clause)) => Err(Error::invalid(format!("{clause} is not supported"))),
        None => Ok(()),
    }
}

/// The columns that a statement names, each at most once.
fn targets<'a>(table: &Table, names: impl Iterator<Item = &'a ObjectName>) -> Result<Vec<usize>> {
    let name = |name: &ObjectName| {
        let single = name.0.first().filter(|_| name.0.len() == 1).and_then(|part| part.as_ident());
        single.map_or_else(|| name.to_string(), identifier)
    };
    columns_named(table, names.map(name))
}

fn columns_named(table: &Table, names: impl Iterator<Item = String>) -> Result<Vec<usize>> {
    let mut targets = Vec::new();
    for name in names {
        let missing = || Error::invalid(format!("table {:?} has no column {name:?}", table.name()));
        let column = table.schema().column_named(&name).ok_or_else(missing)?;
        if targets.contains(&column) {
            return Err(Error::invalid(format!("column {name:?} is given twice")));
        }
        targets.push(column);
    }
    Ok(targets)
}

/// This and the next two give the number of events.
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
    let (TableObject::TableName(name), Some(query)) = (&insert.table, insert.source) else {
        return Err(Error::invalid("INSERT needs a table, and VALUES or a query"));
    };
    let table = planner.names.table_named(&table_name(name)?)?;
    let named = targets(&table, insert.columns.iter())?;
    // Without a list the values fill the first columns, and the others are absent.
    let targets_of = |width: usize| match (named.len(), table.schema().columns.len()) {
        (0, all) if width <= all => Ok((0..width).collect()),
        (listed, _) if listed == width => Ok(named.clone()),
        (0, columns) | (columns, _) => {
            Err(Error::invalid(format!("INSERT has {width} values for {columns} columns")))
        }
    };
    let alias = insert.table_alias.map(|it| identifier(&it.alias));
    let check_conflict = |targets: &[usize]| match &insert.on {
        Some(clause) => conflict::check(&table, alias.as_deref(), targets, clause),
        None => Ok(None),
    };
    let mut writer = Writer::begin(&table, transaction, planner).await?;
    let is_bare = query.with.is_none()
        && query.order_by.is_none()
        && query.limit_clause.is_none()
        && query.fetch.is_none();
    match &*query.body {
        SetExpr::Values(values) if is_bare => {
            let rows: Vec<&[Expr]> = values.rows.iter().map(|row| &row.content[..]).collect();
            let targets = targets_of(rows.first().map_or(0, |row| row.len()))?;
            writer.refuses_null = check_conflict(&targets)?;
            let (draft, known) = values::draft(planner, table.schema(), &targets, &rows).await?;
            writer.push(draft, known).await?;
        }
        _ => {
            let rows = planner.run(ast::Statement::Query(query)).await?;
            let targets = targets_of(rows.schema.fields().len())?;
            writer.refuses_null = check_conflict(&targets)?;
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
    refuse(&[
        (update.from.is_some(), "UPDATE with FROM, unlike one with a subquery,"),
        (update.returning.is_some() || update.output.is_some(), "RETURNING"),
        (
            update.or.is_some() || update.limit.is_some() || !update.order_by.is_empty(),
            "this form of UPDATE",
        ),
    ])?;
    let table = keyed_table(planner, &update.table)?;
    let names = update.assignments.iter().map(|assignment| match &assignment.target {
        AssignmentTarget::ColumnName(name) => Ok(name),
        AssignmentTarget::Tuple(_) => Err(Error::invalid("SET takes one column at a time")),
    });
    let assigned = targets(&table, names.collect::<Result<Vec<_>>>()?.into_iter())?;
    let (mut computed, mut defaults) = (Vec::new(), Vec::new());
    for (column, assignment) in assigned.into_iter().zip(update.assignments) {
        if table.schema().identifies(column) {
            let name = &table.schema().columns[column].name;
            return Err(Error::invalid(format!(
                "column {name:?}: UPDATE cannot assign the key or the version"
            )));
        } else if values::is_default(&assignment.value) {
            defaults.push(column);
        } else {
            computed.push((column, assignment.value));
        }
    }
    let change =
        Change { op: Op::Assign, from: update.table, filter: update.selection, computed, defaults };
    change.run(&table, transaction, planner).await
}

pub(crate) async fn delete(
    planner: &Planner,
    transaction: &mut Transaction,
    delete: ast::Delete,
    is_purge: bool,
) -> Result<usize> {
    let (FromTable::WithFromKeyword(mut from) | FromTable::WithoutKeyword(mut from)) = delete.from;
    refuse(&[
        (delete.using.is_some(), "DELETE with USING, unlike one with a subquery,"),
        (delete.returning.is_some() || delete.output.is_some(), "RETURNING"),
        (from.len() != 1 || !delete.tables.is_empty(), "DELETE from several tables"),
        (delete.limit.is_some() || !delete.order_by.is_empty(), "this form of DELETE"),
    ])?;
    let from = from.remove(0);
    let table = keyed_table(planner, &from)?;
    let (computed, defaults) = Default::default();
    let op = if is_purge { Op::Purge } else { Op::Delete };
    Change { op, from, filter: delete.selection, computed, defaults }
        .run(&table, transaction, planner)
        .await
}

fn keyed_table(planner: &Planner, from: &TableWithJoins) -> Result<Arc<Table>> {
    let (TableFactor::Table { name, args: None, .. }, []) = (&from.relation, &from.joins[..])
    else {
        return Err(Error::invalid("UPDATE and DELETE take one table"));
    };
    let table = planner.names.table_named(&table_name(name)?)?;
    if !table.schema().is_keyed() {
        let name = table.name();
        return Err(Error::invalid(format!(
            "table {name:?} has no PRIMARY KEY, so it takes no UPDATE, DELETE or PURGE"
        )));
    }
    Ok(table)
}

/// An UPDATE, a DELETE or a PURGE.
struct Change {
    op: Op,
    from: TableWithJoins,
    filter: Option<Expr>,
    computed: Vec<(usize, Expr)>,
    defaults: Vec<usize>,
}

impl Change {
    async fn run(
        mut self,
        table: &Arc<Table>,
        transaction: &mut Transaction,
        planner: &Planner,
    ) -> Result<usize> {
        // An alias would hide `public.t`, so the table gets one only where it must.
        if let TableFactor::Table { name, alias, .. } = &mut self.from.relation
            && (self.op == Op::Purge || transaction.held.contains_key(&table.id()))
        {
            let own = Ident::with_quote('"', table.name());
            alias.get_or_insert(TableAlias {
                explicit: true,
                name: own,
                columns: Vec::new(),
                at: None,
            });
            let mark = if self.op == Op::Purge { TO_PURGE } else { TO_CHANGE };
            *name = vec![Ident::with_quote('"', format!("{mark}{}", table.name()))].into();
        }
        let schema = table.schema();
        let key =
            |&c: &usize| (c, Expr::Identifier(Ident::with_quote('"', &schema.columns[c].name)));
        let (targets, exprs): (Vec<_>, Vec<_>) =
            schema.key_columns().iter().map(key).chain(self.computed).unzip();
        let mut writer = Writer::begin(table, transaction, planner).await?;
        let rows = planner.run(select(exprs, Some(self.from), self.filter)).await?;
        if rows.schema.fields().len() != targets.len() {
            return Err(Error::invalid("each assignment takes one value"));
        }
        writer.push_query(rows, self.op, &targets, &self.defaults).await?;
        Ok(writer.events)
    }
}

pub(crate) fn select(
    exprs: Vec<Expr>,
    from: Option<TableWithJoins>,
    filter: Option<Expr>,
) -> ast::Statement {
    let mut query = template("SELECT 1");
    let SetExpr::Select(select) = &mut *query.body else {
        unreachable!("the template is a SELECT")
    };
    // Names that start with _ are no column's.
    let item =
        |(index, expr)| SelectItem::ExprWithAlias { expr, alias: Ident::new(format!("_{index}")) };
    select.projection = exprs.into_iter().enumerate().map(item).collect();
    (select.from, select.selection) = (Vec::from_iter(from), filter);
    ast::Statement::Query(Box::new(query))
}
