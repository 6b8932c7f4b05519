//! Binds and runs the queries of one statement, which share one value of `now()`.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast;
use futures::StreamExt;
use keelstore_core::{Result, WriteTime};

use crate::bind::{Binder, Plan};
use crate::functions::Context;
use crate::names::Names;
use crate::{Presentation, Rows, exec};

pub(crate) struct Planner {
    pub names: Arc<Names>,
    pub context: Context,
}

impl Planner {
    pub fn new(names: Arc<Names>) -> Self {
        let (zone, now) = (names.client.zone(), chrono::Utc::now().timestamp_micros());
        Self { context: Context { zone, now, catalog: Some(names.catalog.clone()) }, names }
    }

    pub fn now(&self) -> WriteTime {
        self.context.write_time()
    }

    pub fn binder(&self) -> Binder<'_> {
        Binder::new(&self.names.session, Some(&self.names), self.context.clone())
    }

    pub async fn execute(&self, Plan { steps, schema }: Plan) -> Result<Rows> {
        let (batches, own) = (exec::run(&self.names, steps).await?, schema.clone());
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
