//! The tables and views that one statement can name, as they were when it began.
//!
//! Each table is resolved once, so all uses of it read one position, also those in views.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::execution::SessionState;
use keelstore_core::{Error, Position, Result};
use keelstore_engine::Table;
use parking_lot::Mutex;

use crate::client::HeldTables;
use crate::pg_catalog::Catalog;
use crate::query::Planner;
use crate::scan::{Changes, TableAtOnePosition};
use crate::{Client, system};

/// A table or a view, as tools list it.
pub struct Relation {
    pub schema: &'static str,
    pub name: String,
    /// A broken view has none.
    pub columns: SchemaRef,
    /// Neither of these is set for a system table.
    pub table: Option<Arc<Table>>,
    pub query: Option<String>,
}

/// What a name in FROM stands for.
pub(crate) enum Found {
    /// `key` has the places of the columns of a primary key that is never NULL.
    Table {
        rows: Arc<dyn TableProvider>,
        key: Vec<usize>,
    },
    View(String),
}

pub(crate) struct Names {
    pub client: Arc<Client>,
    pub session: Arc<SessionState>,
    pub catalog: Arc<Catalog>,
    held: HeldTables,
    defined: Arc<keelstore_engine::Names>,
    resolved: Mutex<HashMap<String, Arc<TableAtOnePosition>>>,
}

impl Names {
    pub fn new(client: &Arc<Client>, session: &Arc<SessionState>, held: HeldTables) -> Arc<Self> {
        Self::of(client, session, client.engine.names(), held)
    }

    pub fn of(
        client: &Arc<Client>,
        session: &Arc<SessionState>,
        defined: Arc<keelstore_engine::Names>,
        held: HeldTables,
    ) -> Arc<Self> {
        let catalog = Arc::new(Catalog::new(client.clone(), session.clone(), defined.clone()));
        Arc::new(Self {
            client: client.clone(),
            session: session.clone(),
            catalog,
            held,
            defined,
            resolved: Mutex::default(),
        })
    }

    /// The table that the statement's queries also know by this name.
    pub fn table_named(&self, name: &str) -> Result<Arc<Table>> {
        let missing = || self.client.engine.table(name).err().unwrap_or_else(Error::outdated);
        self.defined.tables.get(name).cloned().ok_or_else(missing)
    }

    pub fn at_one_position(&self, table: &Arc<Table>) -> Arc<TableAtOnePosition> {
        let new = || {
            Arc::new(TableAtOnePosition::new(table.clone(), self.held.get(&table.id()).cloned()))
        };
        self.resolved.lock().entry(table.name().to_owned()).or_insert_with(new).clone()
    }

    pub fn changes(&self, table: &str, after: Position) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(Changes::new(
            (*self.at_one_position(&self.table_named(table)?)).clone(),
            after,
        )))
    }

    fn in_public(&self, name: &str) -> Option<Found> {
        let Some(table) = self.defined.tables.get(name) else {
            return self.defined.views.get(name).cloned().map(Found::View);
        };
        let key = if table.schema().nulls_not_distinct {
            Vec::new()
        } else {
            table.schema().key_columns().to_vec()
        };
        Some(Found::Table { rows: self.at_one_position(table), key })
    }

    /// Also gives the schema. A name without one is that of a user's table, or else of `pg_catalog`.
    pub fn find(&self, path: &[String]) -> Result<(&'static str, Found)> {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let (schemas, name) = match path[..] {
            [name] => (vec!["public", "pg_catalog"], name),
            [schema, name] | ["keelstore", schema, name] => (vec![schema], name),
            _ => (Vec::new(), ""),
        };
        for schema in ["public", "system", "pg_catalog", "information_schema"]
            .into_iter()
            .filter(|own| schemas.contains(own))
        {
            let found = match schema {
                "public" => self.in_public(name),
                "system" => system::table(&self.client, name)?
                    .map(|rows| Found::Table { rows, key: Vec::new() }),
                _ => self.catalog.relation(schema, name),
            };
            if let Some(found) = found {
                return Ok((schema, found));
            }
        }
        Err(Error::not_found(
            "table",
            &if schemas.contains(&"public") { name.to_owned() } else { path.join(".") },
        ))
    }

    pub fn relations(self: &Arc<Self>) -> Vec<Relation> {
        let planner = Planner::new(self.clone());
        let tables = self.defined.tables.iter().map(|(name, table)| {
            (name, self.at_one_position(table).schema(), Some(table.clone()), None)
        });
        let views = self.defined.views.iter().map(|(name, query)| {
            let columns = planner.binder().view_columns(name, query, self.client.presentation());
            (name, columns.unwrap_or_else(|_| Arc::new(Schema::empty())), None, Some(query.clone()))
        });
        let own = tables.chain(views).map(|(name, columns, table, query)| Relation {
            schema: "public",
            name: name.clone(),
            columns,
            table,
            query,
        });
        let of_system = system::list(&self.client).map(|(name, columns)| Relation {
            schema: "system",
            name: name.to_owned(),
            columns,
            table: None,
            query: None,
        });
        own.chain(of_system).collect()
    }
}
