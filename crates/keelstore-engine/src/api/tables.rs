//! The statements on tables that are part of no transaction.

use std::sync::Arc;

use keelstore_catalog::CatalogChange;
use keelstore_core::{Result, Schema, TableDefinition};

use super::{Engine, check_name};
use crate::maintenance::vacuum;
use crate::table::Table;
use std::time::Duration;

impl Engine {
    /// Creates a table in one step. A [`Transaction`](super::Transaction) needs two.
    pub async fn create_table(&self, name: &str, definition: TableDefinition) -> Result<()> {
        check_name(name)?;
        let schema = Arc::new(Schema::new(definition)?);
        if self.table(name).is_err() {
            self.inner.check_replicas(schema.replicas).await?;
        }
        self.inner.change(CatalogChange::CreateTable { name: name.to_owned(), schema }).await
    }

    /// The history of a new table. Format 1 has none.
    pub fn default_history(&self) -> Duration {
        self.inner.node.default_history()
    }

    /// Returns once no row that was deleted before this call is left in any file or cache. Says whether that has ended a history.
    pub async fn vacuum(&self, table: &Table, removes_rejects: bool) -> Result<bool> {
        vacuum(table, removes_rejects).await.map_err(|error| table.handle.explain(error))
    }
}
