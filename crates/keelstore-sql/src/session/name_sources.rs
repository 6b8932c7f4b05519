//! Combines all the names that a statement can use: the user's tables and views, the schema
//! `system`, and `pg_catalog`.

use std::sync::Arc;

use datafusion::execution::SessionState;
use keelstore_core::Result;
use keelstore_engine::ReadView;

use crate::client::Client;

use crate::exec::statement::StatementContext;
use crate::pg_catalog::{Catalog, Inventory};
use crate::planner::names::{BuiltInSchemas, Found, Names, Relation};
use crate::planner::query::Planner;
use crate::postgres_semantics::functions::catalog::ServerInfo;
use crate::system;

#[derive(Clone)]
pub(super) struct NameSources {
    pub client: Arc<Client>,
    pub session: Arc<SessionState>,
    /// The tables and views as they were when the statement began.
    pub defined: Arc<keelstore_engine::Names>,
}

impl NameSources {
    pub fn planner(&self, view: ReadView) -> Planner {
        let Self { client, session, defined } = self.clone();
        let catalog = Catalog::new(client.clone(), defined.clone(), Box::new(self.clone()));
        let built_in = Arc::new(Schemas {
            client: client.clone(),
            defined: defined.clone(),
            catalog: Arc::new(catalog),
        });
        let statement = StatementContext::new(session, view);
        Planner::new(Arc::new(Names { client, statement, built_in, defined }))
    }
}

impl Inventory for NameSources {
    fn system_tables(&self) -> Vec<&'static str> {
        system::list(&self.client).map(|(name, _)| name).collect()
    }

    fn relations(&self) -> Vec<Relation> {
        let mut relations = self.planner(ReadView::default()).relations();
        relations.extend(system::list(&self.client).map(|(name, columns)| Relation {
            schema: "system",
            name: name.to_owned(),
            columns,
            table: None,
            query: None,
        }));
        relations
    }
}

struct Schemas {
    client: Arc<Client>,
    defined: Arc<keelstore_engine::Names>,
    catalog: Arc<Catalog>,
}

impl BuiltInSchemas for Schemas {
    fn find(&self, schema: &str, name: &str) -> Result<Option<Found>> {
        if schema != "system" {
            return Ok(self.catalog.relation(schema, name));
        }
        Ok(system::table(&self.client, &self.defined, name)?
            .map(|rows| Found::Table { rows, key: Vec::new() }))
    }

    fn server_info(&self) -> Arc<dyn ServerInfo> {
        self.catalog.clone()
    }
}
