//! The tables and views that one statement can name, as they were when it began.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use keelstore_catalog::ObjectKind;
use keelstore_core::{Result, SqlState};
use keelstore_engine::Table;

use crate::client::PastTables;
use crate::client::{Access, BUILT_IN_SCHEMAS, Client, SearchPath};
use crate::exec::statement::StatementContext;
use crate::parser::Name;
use crate::postgres_semantics::functions::catalog::ServerInfo;

/// A table or a view, as tools list it.
pub struct Relation {
    pub schema: String,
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
    /// `table` is set for a user's table.
    Table {
        rows: Arc<dyn TableProvider>,
        table: Option<Arc<Table>>,
    },
    /// A table of `pg_catalog`, and the name of each column's type.
    Catalog {
        rows: Arc<dyn TableProvider>,
        types: &'static [&'static str],
    },
    View(String),
}

/// The relations that are built on top of the planner: those of the schemas `system`, `pg_catalog`
/// and `information_schema`, and the sequences of serial columns.
pub(crate) trait BuiltInSchemas: Send + Sync {
    fn find(&self, schema: &str, name: &str) -> Result<Option<Found>>;

    fn server_info(&self) -> Arc<dyn ServerInfo>;
}

pub(crate) struct Names {
    pub client: Arc<Client>,
    pub access: Access,
    pub statement: Arc<StatementContext>,
    pub built_in: Arc<dyn BuiltInSchemas>,
    pub path: SearchPath,
    pub past: Arc<PastTables>,
}

impl Names {
    /// Resolves a name to its schema and relation.
    pub fn find(&self, path: &SearchPath, name: &Name) -> Result<(String, Found)> {
        let own = |stored: String| match path.defined.find_table(&stored) {
            Some(table)
                if table
                    .schema()
                    .materializes
                    .as_ref()
                    .is_some_and(|it| it.refreshed_at.is_none()) =>
            {
                let cause =
                    format!("materialized view {stored:?} has not been populated; REFRESH it");
                Some(Err(SqlState::ObjectNotInPrerequisiteState.error(cause)))
            }
            Some(table) => Some(Ok(Found::Table {
                rows: self.statement.open(table),
                table: Some(table.clone()),
            })),
            None => path.defined.views.get(&stored).map(|view| Ok(Found::View(view.query.clone()))),
        };
        let may_be_sequence = |stored: Option<String>| {
            name.own.ends_with("_seq")
                || stored
                    .is_some_and(|it| path.defined.objects.get(ObjectKind::Sequence, &it).is_some())
        };
        for schema in path.searched(name) {
            let stored = path.within(schema, &name.own);
            let found = match stored.clone().and_then(own).transpose()? {
                None if BUILT_IN_SCHEMAS.contains(&schema) || may_be_sequence(stored) => {
                    self.built_in.find(schema, &name.own)?
                }
                found => found,
            };
            if let Some(found) = found {
                return Ok((schema.to_owned(), found));
            }
        }
        Err(path.missing(name, "table"))
    }
}
