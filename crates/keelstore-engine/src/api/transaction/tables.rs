//! Creates, alters and drops tables and views within a transaction.

use std::sync::Arc;

use keelstore_catalog::{CatalogChange, LogAction};
use keelstore_core::{Error, Result, Schema, SqlState, TableDefinition, TableId};

use super::Transaction;
use crate::api::check_name;
use crate::api::drafts::DraftClaim;
use crate::table::Table;

impl Transaction {
    pub async fn create_table(&mut self, name: &str, definition: TableDefinition) -> Result<()> {
        check_name(name)?;
        let (schema, names) = (Arc::new(Schema::new(definition)?), self.names()?);
        if names.tables.contains_key(name) {
            return Err(Error::already_exists("table", name));
        } else if names.views.contains_key(name) {
            return Err(Error::already_exists("view", name));
        }
        self.engine.check_replicas(schema.replicas).await?;
        let claim = DraftClaim::new(&self.engine);
        let draft = claim.table_name();
        self.engine.change(CatalogChange::CreateTable { name: draft.clone(), schema }).await?;
        let all = self.view()?.0;
        let id =
            all.tables.iter().find(|table| table.name == draft).ok_or_else(Error::outdated)?.id;
        self.drafts.push(claim);
        self.change(CatalogChange::RenameTables(vec![(id, draft, name.to_owned())]))
    }

    /// Alters a table. `definition` must be the table's current one, changed only by adding,
    /// dropping, renaming or widening columns, or by setting options that can be altered.
    pub async fn alter_table(
        &mut self,
        table: &Arc<Table>,
        definition: TableDefinition,
    ) -> Result<()> {
        let schema = table.altered(definition)?;
        // Compare the definitions as text, since a DEFAULT can be NaN, which is not equal to
        // itself.
        let rest = |schema: &Schema| {
            let definition = schema.definition().clone();
            format!("{:?}", TableDefinition { replicas: 1, revision: 0, ..definition })
        };
        if (schema.read_only || table.replicated_by.is_some())
            && rest(&schema) != rest(&table.schema)
        {
            table.check_writable()?;
        }
        if schema.replicas > table.schema.replicas {
            self.engine.check_replicas(schema.replicas).await?;
        }
        // Changing the retention removes the old cut-off. The new cut-off goes in the same commit,
        // so that no event is applied between the two.
        let now = self.engine.node.world.clock.now();
        let from = schema.cut_off(now).filter(|_| schema.retention != table.schema.retention);
        self.edited = None;
        self.redefined.push(table.clone());
        let write = self.write_to(table)?;
        write.push_action(LogAction::Alter(schema)).await?;
        if let Some(from) = from {
            write.push_action(LogAction::Retain { from }).await?;
        }
        Ok(())
    }

    pub async fn truncate(&mut self, table: &Arc<Table>) -> Result<()> {
        table.check_writable()?;
        self.redefined.push(table.clone());
        self.write_to(table)?.push_action(LogAction::Truncate).await
    }

    fn redefine(&mut self, name: &str) -> Result<TableId> {
        let table = self.table(name)?;
        Ok(self.redefined.push_mut(table).id())
    }

    pub fn rename_table(&mut self, name: &str, to: &str) -> Result<()> {
        check_name(to)?;
        if name == to {
            return Err(Error::already_exists("table", to));
        }
        let rename = (self.redefine(name)?, name.to_owned(), to.to_owned());
        self.change(CatalogChange::RenameTables(vec![rename]))
    }

    /// Swaps the names of two tables. Sources follow the table's rows, not its name.
    pub fn swap_tables(&mut self, a: &str, b: &str) -> Result<()> {
        if a == b {
            return Err(Error::invalid("a table cannot be swapped with itself"));
        }
        let mut rename = |from: &str, to: &str| {
            self.redefine(from).map(|id| (id, from.to_owned(), to.to_owned()))
        };
        let renames = vec![rename(a, b)?, rename(b, a)?];
        self.change(CatalogChange::RenameTables(renames))
    }

    /// Drops a table. With `cascade`, also drops its sources.
    pub fn drop_table(&mut self, name: &str, cascade: bool) -> Result<()> {
        let id = self.redefine(name)?;
        self.change(CatalogChange::DropTable { id, name: name.to_owned(), cascade })
    }

    pub fn create_view(&mut self, name: &str, query: String, or_replace: bool) -> Result<()> {
        check_name(name)?;
        self.change(CatalogChange::CreateView { name: name.to_owned(), query, or_replace })
    }

    pub fn drop_view(&mut self, name: &str) -> Result<()> {
        if self.table(name).is_ok() {
            return Err(SqlState::WrongObjectType.error(format!("{name:?} is a table, not a view")));
        }
        self.change(CatalogChange::DropView { name: name.to_owned() })
    }
}
