//! Binds and runs the queries of one statement, which share one value of `now()`.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::sql::sqlparser::ast;
use futures::StreamExt;
use keelstore_core::{Micros, Result, WriteTime};

use super::bind::{Binder, Plan};
use super::names::{Names, Relation};
use crate::common::presentation::Presentation;
use crate::common::rows::Rows;
use crate::exec;
use crate::postgres_semantics::functions::Context;

pub(crate) struct Planner {
    pub names: Arc<Names>,
    pub context: Context,
}

impl Planner {
    pub fn new(names: Arc<Names>) -> Self {
        let (zone, now) = (names.client.zone(), chrono::Utc::now().timestamp_micros());
        Self { context: Context { zone, now, catalog: Some(names.built_in.server_info()) }, names }
    }

    /// Lists the user's tables and views. This binds every view.
    pub fn relations(&self) -> Vec<Relation> {
        let Names { defined, statement, client, .. } = &*self.names;
        let tables = defined
            .tables
            .iter()
            .map(|(name, table)| (name, statement.open(table).schema(), Some(table.clone()), None));
        let views = defined.views.iter().map(|(name, query)| {
            let columns = self.binder().view_columns(name, query, client.presentation());
            (name, columns.unwrap_or_else(|_| Arc::new(Schema::empty())), None, Some(query.clone()))
        });
        let relation = |(name, columns, table, query): (&String, _, _, _)| Relation {
            schema: "public",
            name: name.clone(),
            columns,
            table,
            query,
        };
        tables.chain(views).map(relation).collect()
    }

    pub fn now(&self) -> WriteTime {
        self.context.write_time(Micros(self.context.now))
    }

    pub fn binder(&self) -> Binder<'_> {
        Binder::new(&self.names.statement.session, Some(&self.names), self.context.clone())
    }

    pub async fn execute(&self, Plan { steps, schema }: Plan) -> Result<Rows> {
        self.names.statement.pin(&self.names.client.engine).await?;
        let (batches, own) = (exec::run(&self.names.statement, steps).await?, schema.clone());
        Ok(Rows {
            schema,
            batches: batches.map(move |batch| exec::with_schema(&batch?, &own)).boxed(),
        })
    }

    pub async fn run(
        &self,
        statement: &ast::Statement,
        presentation: Presentation,
    ) -> Result<Rows> {
        let plan = self.binder().statement(statement, presentation)?;
        self.execute(plan).await
    }
}
