//! What a statement takes and gives, before it runs.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::sql::sqlparser::ast::{
    self, AssignmentTarget, Expr, FromTable, ObjectName, SetExpr, TableFactor, TableObject, Value,
    Visit, visit_expressions,
};
use keelstore_core::Result;
use keelstore_engine::Table;
use keelstore_formats::postgres::{field_type, wire_type};

use crate::client::HeldTables;
use crate::look_up::LookUp;
use crate::parse::{
    ClientStatement, CopiesStatement, Statement, column_type, identifier, param_number, table_name,
};
use crate::query::Planner;
use crate::{
    Action, Client, Param, Params, Sql, client, copies, define, preview, rows, system, write,
};

/// A statement whose syntax is sound. It is planned anew each time that it runs.
pub struct Prepared {
    pub text: String,
    pub action: Action,
    /// How many it takes.
    pub params: usize,
    look_up: Option<LookUp>,
}

impl Prepared {
    /// The whole result, if it is one key's row and is quickly found. It computes next to nothing.
    pub async fn look_up(&self, client: &Client, params: &[Param]) -> Option<RecordBatch> {
        self.look_up.as_ref()?.run(client, &*client.transaction.lock().await, params).await
    }
}

impl Sql {
    pub fn prepare(&self, text: String) -> Result<Prepared> {
        let (statement, params, _) = self.parse(&text, Params::Open)?;
        let look_up =
            if let Statement::Query(query) = &statement { LookUp::of(query) } else { None };
        Ok(Prepared { text, action: statement.action(), params, look_up })
    }

    /// Gives a type to each parameter whose `oids` is 0, where its place in the statement tells one.
    pub async fn infer(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        mut oids: Vec<u32>,
    ) -> Result<Vec<u32>> {
        oids.resize(oids.len().max(prepared.params), 0);
        if oids.contains(&0) {
            self.engine.refresh().await?;
            client.authorize(prepared.action)?;
            let (statement, _, _memory) = self.parse(&prepared.text, Params::Open)?;
            let planner = self.planner(client, HeldTables::new());
            Inference { planner, oids: &mut oids }.statement(statement).await;
        }
        Ok(oids)
    }

    /// The columns of its result; `None` if it gives no rows, or only their number.
    pub async fn describe(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        oids: &[u32],
    ) -> Result<Option<SchemaRef>> {
        let engine = &self.engine;
        engine.refresh().await?;
        client.authorize(prepared.action)?;
        let nulls: Vec<_> = oids.iter().map(|&oid| Param { text: None, oid }).collect();
        let params = if prepared.action.is_query() { Params::Typed(&nulls) } else { Params::Open };
        let (statement, _, _memory) = self.parse(&prepared.text, params)?;
        Ok(Some(match statement {
            Statement::Query(query) => {
                self.planner(client, HeldTables::new()).describe(*query).await?
            }
            Statement::ShowCreateTable(name) => define::show_table(&*engine.table(&name)?)?.schema,
            Statement::Client(ClientStatement::Show(name)) => {
                client::show(client, &*client.transaction.lock().await, name.as_deref())?.schema
            }
            Statement::PreviewSource { name, .. } => {
                preview::rows(engine.preview_source(&name, 0).await?)?.schema
            }
            Statement::Check(_) => rows::schema(system::CHECK_COLUMNS),
            Statement::Rebalance { .. } => rows::schema(system::REBALANCE_COLUMNS),
            Statement::Copies(CopiesStatement::Promote(_)) => rows::schema(copies::PROMOTE_COLUMNS),
            Statement::Copies(CopiesStatement::BackUp { .. }) => {
                rows::schema(copies::BACKUP_COLUMNS)
            }
            _ => return Ok(None),
        }))
    }
}

/// It reports no error: running the statement will.
struct Inference<'a> {
    planner: Planner,
    oids: &'a mut [u32],
}

fn placeholder(expr: &Expr) -> Option<&str> {
    let Expr::Value(value) = expr else { return None };
    if let Value::Placeholder(name) = &value.value { Some(name) } else { None }
}

impl Inference<'_> {
    fn set(&mut self, name: &str, oid: u32) {
        if let Some(open @ 0) = param_number(name).and_then(|index| self.oids.get_mut(index)) {
            *open = oid;
        }
    }

    fn assign(&mut self, table: &Table, column: Option<usize>, value: &Expr) {
        if let Some((column, name)) =
            column.and_then(|column| table.schema().columns.get(column)).zip(placeholder(value))
        {
            self.set(name, wire_type(&column.ty).oid());
        }
    }

    fn casts(&mut self, tree: &impl Visit) {
        let _ = visit_expressions(tree, |expr| {
            if let Expr::Cast { expr, data_type, .. } = expr
                && let (Some(name), Ok(ty)) = (placeholder(expr), column_type(data_type))
            {
                self.set(name, wire_type(&ty).oid());
            }
            ControlFlow::<()>::Continue(())
        });
    }

    async fn query(&mut self, query: ast::Statement) {
        self.casts(&query);
        if !self.oids.contains(&0) {
            return;
        }
        let fields = self.planner.plan(query).await.map(|plan| plan.get_parameter_fields());
        for (name, field) in fields.into_iter().flatten().flatten() {
            if let Some(field) = field.filter(|field| !field.data_type().is_null()) {
                self.set(&name, field_type(&field).oid());
            }
        }
    }

    async fn statement(&mut self, statement: Statement) -> Option<()> {
        let names = self.planner.names.clone();
        let table = |name: &ObjectName| names.table_named(&table_name(name).ok()?).ok();
        let column = |table: &Table, name: &ObjectName| {
            table.schema().column_named(&identifier(name.0.last()?.as_ident()?))
        };
        let query = match statement {
            Statement::Query(query) => *query,
            Statement::Insert(insert) => {
                let (TableObject::TableName(name), source) = (&insert.table, insert.source?) else {
                    return None;
                };
                let SetExpr::Values(values) = &*source.body else {
                    self.query(ast::Statement::Query(source)).await;
                    return None;
                };
                self.casts(values);
                let table = table(name)?;
                for (place, cell) in
                    values.rows.iter().flat_map(|row| row.content.iter().enumerate())
                {
                    let named = insert.columns.get(place);
                    self.assign(&table, named.map_or(Some(place), |it| column(&table, it)), cell);
                }
                return None;
            }
            Statement::Update(update) => {
                let TableFactor::Table { name, .. } = &update.table.relation else { return None };
                let (table, mut values) = (table(name)?, vec![Expr::value(Value::Null)]);
                for assignment in update.assignments {
                    if let AssignmentTarget::ColumnName(name) = &assignment.target {
                        self.assign(&table, column(&table, name), &assignment.value);
                    }
                    values.extend(Some(assignment.value).filter(|it| !write::is_default(it)));
                }
                write::select(values, Some(update.table), update.selection)
            }
            Statement::Delete { delete, .. } => {
                let (FromTable::WithFromKeyword(mut from) | FromTable::WithoutKeyword(mut from)) =
                    delete.from;
                write::select(vec![Expr::value(Value::Null)], from.pop(), delete.selection)
            }
            _ => return None,
        };
        self.query(query).await;
        None
    }
}
