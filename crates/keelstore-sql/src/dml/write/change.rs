//! UPDATE, DELETE and PURGE: writes an event for each row that matches the filter.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    self, AssignmentTarget, Expr, FromTable, Ident, TableFactor, TableWithJoins,
};
use keelstore_core::{Error, Op, Result};
use keelstore_engine::Table;

use super::{Writer, target_table, targets, values};
use crate::client::Transaction;
use crate::planner::bind::{Binder, Plan, Target, refuse};
use crate::planner::names::Names;
use crate::planner::query::Planner;

fn keyed_table(planner: &Planner, from: &TableWithJoins) -> Result<Arc<Table>> {
    let (TableFactor::Table { name, args: None, .. }, []) = (&from.relation, &from.joins[..])
    else {
        return Err(Error::invalid("UPDATE and DELETE take one table"));
    };
    let table = target_table(planner, name)?;
    if !table.schema().is_keyed() {
        let name = table.name();
        return Err(Error::invalid(format!(
            "table {name:?} has no PRIMARY KEY, so it takes no UPDATE, DELETE or PURGE"
        )));
    }
    Ok(table)
}

/// An UPDATE, a DELETE or a PURGE.
pub(super) struct Change {
    op: Op,
    from: TableWithJoins,
    filter: Option<Expr>,
    computed: Vec<(usize, Expr)>,
    defaults: Vec<usize>,
}

impl Change {
    pub fn of_update(planner: &Planner, update: ast::Update) -> Result<(Arc<Table>, Self)> {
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
            AssignmentTarget::Tuple(_) => {
                Err(Error::unsupported("SET of a list of columns is not supported; assign each"))
            }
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
        Ok((
            table,
            Self {
                op: Op::Assign,
                from: update.table,
                filter: update.selection,
                computed,
                defaults,
            },
        ))
    }

    pub fn of_delete(
        planner: &Planner,
        delete: ast::Delete,
        is_purge: bool,
    ) -> Result<(Arc<Table>, Self)> {
        let (FromTable::WithFromKeyword(mut from) | FromTable::WithoutKeyword(mut from)) =
            delete.from;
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
        Ok((table, Self { op, from, filter: delete.selection, computed, defaults }))
    }

    /// Plans the query that returns the key and the computed values of each row to change.
    pub fn bind(&self, table: &Arc<Table>, binder: &mut Binder, names: &Names) -> Result<Plan> {
        let (schema, rows) =
            (table.schema(), Arc::new(names.statement.open(table).to_change(self.op == Op::Purge)));
        let name = |&key: &usize| {
            (key, Expr::Identifier(Ident::with_quote('"', &schema.columns[key].name)))
        };
        let keys: Vec<_> = schema.key_columns().iter().map(name).collect();
        let values: Vec<_> = keys
            .iter()
            .chain(&self.computed)
            .map(|(column, value)| (value, &schema.columns[*column].ty))
            .collect();
        let alias = if let TableFactor::Table { alias, .. } = &self.from.relation {
            alias.as_ref()
        } else {
            None
        };
        binder.cells(
            Some(Target { name: table.name(), rows, alias }),
            self.filter.as_ref(),
            &values,
        )
    }

    pub async fn run(
        &self,
        table: &Arc<Table>,
        transaction: &mut Transaction,
        planner: &Planner,
    ) -> Result<usize> {
        let mut writer = Writer::begin(table, transaction, planner).await?;
        let plan = self.bind(table, &mut planner.binder(), &planner.names)?;
        let computed = self.computed.iter().map(|(column, _)| *column);
        let (rows, targets): (_, Vec<_>) = (
            planner.execute(plan).await?,
            table.schema().key_columns().iter().copied().chain(computed).collect(),
        );
        writer.push_query(rows, self.op, &targets, &self.defaults).await?;
        Ok(writer.events)
    }
}
