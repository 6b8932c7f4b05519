//! The tables and views that one statement can name, as they were when it began.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use keelstore_core::{Error, Position, Result};
use keelstore_engine::Table;

use crate::client::Client;
use crate::exec::scan::Changes;
use crate::exec::statement::StatementContext;
use crate::postgres_semantics::functions::catalog::ServerInfo;

/// A table or a view, as tools list it.
pub struct Relation {
    pub schema: &'static str,
    pub name: String,
    /// Empty for a view that fails to bind.
    pub columns: SchemaRef,
    /// `table` is set for a user's table, and `query` for a view. Neither is set for a system
    /// table.
    pub table: Option<Arc<Table>>,
    pub query: Option<String>,
}

/// What a name in FROM resolves to.
pub(crate) enum Found {
    /// `key` lists the column indexes of the primary key. It is empty if the key can contain NULL.
    Table {
        rows: Arc<dyn TableProvider>,
        key: Vec<usize>,
    },
    View(String),
}

/// The schemas `system`, `pg_catalog` and `information_schema`, which are built on top of the
/// planner.
pub(crate) trait BuiltInSchemas: Send + Sync {
    fn find(&self, schema: &str, name: &str) -> Result<Option<Found>>;
    fn server_info(&self) -> Arc<dyn ServerInfo>;
}

pub(crate) struct Names {
    pub client: Arc<Client>,
    pub statement: Arc<StatementContext>,
    pub built_in: Arc<dyn BuiltInSchemas>,
    pub defined: Arc<keelstore_engine::Names>,
}

impl Names {
    /// Returns the table that `name` refers to in this statement, the same one that its queries
    /// see.
    pub fn table_named(&self, name: &str) -> Result<Arc<Table>> {
        self.defined.table(name)
    }

    pub fn changes(&self, table: &str, after: Position) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(Changes::new((*self.statement.open(&self.table_named(table)?)).clone(), after)))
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
        Some(Found::Table { rows: self.statement.open(table), key })
    }

    /// Resolves a name to its schema and relation. An unqualified name is looked up in `public`
    /// first, and then in `pg_catalog`.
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
                _ => self.built_in.find(schema, name)?,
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
}
