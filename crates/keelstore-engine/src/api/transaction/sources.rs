//! Creates, alters and drops sources within a transaction.

use keelstore_catalog::{
    CatalogChange, SourceDefinition, SourceRecord, SourceState, temporary_owner,
};
use keelstore_core::{Error, Result};

use super::Transaction;
use crate::api::check_name;
use crate::source::{first_cursor, prepare};

impl Transaction {
    pub async fn create_source(
        &mut self,
        name: &str,
        table: &str,
        mut definition: SourceDefinition,
        state: SourceState,
    ) -> Result<()> {
        check_name(name)?;
        let (table, node) = (self.table(table)?, self.engine.node.clone());
        table.check_writable()?;
        if temporary_owner(table.name()).is_some() {
            return Err(Error::invalid("a temporary table takes no source"));
        }
        prepare(&node, table.schema(), &mut definition).await?;
        let cursor = first_cursor(&node, &mut definition).await?;
        let (name, table) = (name.to_owned(), table.id());
        self.change(CatalogChange::CreateSource { name, table, definition, state, cursor })
    }

    async fn source(&mut self, name: &str) -> Result<SourceRecord> {
        // A source changes its own state when it fails or finishes.
        self.engine.reconcile().await?;
        match self.view()?.0.sources.iter().find(|source| source.name == name) {
            Some(source) => Ok(source.clone()),
            None => Err(self.engine.missing_source(name).await),
        }
    }

    /// Alters a source. After the commit, nothing that was read under the old settings can commit.
    pub async fn alter_source(
        &mut self,
        name: &str,
        alter: impl FnOnce(&mut SourceDefinition, &mut SourceState) -> Result<()>,
    ) -> Result<()> {
        let mut record = self.source(name).await?;
        let before = record.definition.clone();
        alter(&mut record.definition, &mut record.state)?;
        if record.definition != before {
            let all = self.view()?.0;
            let table = all.tables.get(record.table).ok_or_else(Error::outdated)?;
            prepare(&self.engine.node, &table.schema, &mut record.definition).await?;
        }
        self.change(CatalogChange::AlterSource(record, None))
    }

    pub async fn drop_source(&mut self, name: &str) -> Result<()> {
        let SourceRecord { id, name, .. } = self.source(name).await?;
        self.change(CatalogChange::DropSource { id, name })
    }
}
