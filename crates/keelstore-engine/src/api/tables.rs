//! The statements on tables that are part of no transaction.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{CatalogChange, SinkTarget};
use keelstore_core::{Error, Result, Schema, TableDefinition};

use super::{Engine, check_name};
use crate::maintenance::vacuum;
use crate::table::Table;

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

    /// Returns once no row that was deleted before this call is left in any file or cache, or in the newest snapshot
    /// of an Iceberg sink.
    pub async fn vacuum(&self, table: &Table, removes_rejects: bool) -> Result<Vacuumed> {
        // A Kafka sink needs the tombstones and the history that are about to go.
        let started_at = self.now();
        self.flush_sinks(table.id(), |sink| matches!(sink.target, SinkTarget::Kafka(_))).await;
        let has_ended_history = vacuum(table, removes_rejects, started_at)
            .await
            .map_err(|error| table.handle.explain(error))?;
        Ok(Vacuumed {
            has_ended_history,
            sinks_behind: self.flush_sinks(table.id(), |_| true).await,
        })
    }
}

pub struct Vacuumed {
    pub has_ended_history: bool,
    /// For each sink whose target may still have deleted rows, the reason.
    pub sinks_behind: Vec<Error>,
}
