//! Combines all the names that a statement can use: the user's tables and views, the schema
//! `system`, and `pg_catalog`.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::execution::SessionState;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use keelstore_core::Result;
use keelstore_engine::ReadView;

use super::connections::Connections;
use crate::client::PastTables;
use crate::client::{Client, SearchPath};
use crate::common::presentation::Presentation;
use crate::exec::statement::StatementContext;
use crate::parser::stored_query;
use crate::pg_catalog::{Catalog, Inventory};
use crate::planner::index_keys;
use crate::planner::names::{BuiltInSchemas, Found, Names, Relation};
use crate::planner::query::Planner;
use crate::postgres_semantics::functions::catalog::ServerInfo;
use crate::system;

#[derive(Clone)]
pub(super) struct NameSources {
    pub client: Arc<Client>,
    pub session: Arc<SessionState>,
    /// The tables and views as they were when the statement began.
    pub path: SearchPath,
    pub connections: Arc<Connections>,
    pub past: Arc<PastTables>,
}

impl NameSources {
    pub fn planner(&self, view: ReadView) -> Planner {
        self.planner_with(self, view, true)
    }

    /// `described` has the names that `pg_catalog` lists.
    pub fn planner_with(&self, described: &Self, view: ReadView, only_reads: bool) -> Planner {
        let Self { client, session, path, past, .. } = self.clone();
        let catalog = Catalog::new(
            client.clone(),
            described.path.clone(),
            Box::new(described.clone()),
            only_reads,
        );
        let built_in = Arc::new(Schemas {
            client: client.clone(),
            defined: path.defined.clone(),
            catalog: Arc::new(catalog),
        });
        let statement = StatementContext::new(session, view, index_keys::indexes);
        let access = client.access(path.defined.clone());
        Planner::new(Arc::new(Names { client, access, statement, built_in, path, past }))
    }
}

impl Inventory for NameSources {
    fn system_tables(&self) -> Vec<&'static str> {
        system::list(&self.client).map(|(name, _)| name).collect()
    }

    fn number(&self, query: String) -> BoxFuture<'_, Result<Option<i64>>> {
        Box::pin(async move {
            let client = Client::for_the_server(&self.client.engine, &self.client.shared, None);
            let rows = Self { client, ..self.clone() }
                .planner(ReadView::default())
                .run(&*stored_query(&query)?, Presentation::Arrow)
                .await?;
            let batches: Vec<_> = rows.batches.try_collect().await?;
            Ok(batches
                .iter()
                .flat_map(|it| it.column(0).as_primitive::<Int64Type>())
                .flatten()
                .next())
        })
    }

    fn connections(&self) -> Vec<Arc<Client>> {
        self.connections.all()
    }

    fn relations(&self, presentation: Presentation) -> Vec<Relation> {
        let mut relations = self.planner(ReadView::default()).relations(presentation);
        relations.extend(system::list(&self.client).map(|(name, columns)| Relation {
            schema: "system".to_owned(),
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
            .map(|rows| Found::Table { rows, table: None }))
    }

    fn server_info(&self) -> Arc<dyn ServerInfo> {
        self.catalog.clone()
    }
}
