//! Creates, alters and drops tables and views.

use std::sync::Arc;

use keelstore_catalog::{CatalogChange, LogAction};
use keelstore_core::{Error, Result, Schema, SqlState, TableDefinition};

use super::{Engine, check_name};
use crate::maintenance::vacuum;
use crate::table::Table;

impl Engine {
    pub async fn create_table(&self, name: &str, definition: TableDefinition) -> Result<()> {
        check_name(name)?;
        let schema = Arc::new(Schema::new(definition)?);
        if self.table(name).is_err() {
            self.check_replicas(schema.replicas).await?;
        }
        self.change(CatalogChange::CreateTable { name: name.to_owned(), schema }).await
    }

    /// Alters a table. `definition` must be the table's current one, changed only by adding,
    /// dropping or renaming columns, or by setting options that can be altered.
    pub async fn alter_table(&self, table: &Table, definition: TableDefinition) -> Result<()> {
        let schema =
            Schema::new(TableDefinition { revision: definition.revision + 1, ..definition })?;
        assert_eq!(schema.revision, table.schema.revision + 1);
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
            self.check_replicas(schema.replicas).await?;
        }
        // Changing the retention removes the old cut-off. The new cut-off goes in the same commit,
        // so that no event is applied between the two.
        let from =
            schema.cut_off(self.now()).filter(|_| schema.retention != table.schema.retention);
        let mut actions = vec![LogAction::Alter(Arc::new(schema))];
        actions.extend(from.map(|from| LogAction::Retain { from }));
        self.follow(table.log(actions).await).await
    }

    pub async fn rename_table(&self, name: &str, to: &str) -> Result<()> {
        check_name(to)?;
        let rename = (self.table(name)?.id(), name.to_owned(), to.to_owned());
        self.change(CatalogChange::RenameTables(vec![rename])).await
    }

    /// Swaps the names of two tables. Sources follow the table's rows, not its name.
    pub async fn swap_tables(&self, a: &str, b: &str) -> Result<()> {
        if a == b {
            return Err(Error::invalid("a table cannot be swapped with itself"));
        }
        let rename = |from: &str, to: &str| {
            self.table(from).map(|table| (table.id(), from.to_owned(), to.to_owned()))
        };
        self.change(CatalogChange::RenameTables(vec![rename(a, b)?, rename(b, a)?])).await
    }

    /// Drops a table. With `cascade`, also drops its sources.
    pub async fn drop_table(&self, name: &str, cascade: bool) -> Result<()> {
        let id = self.table(name)?.id();
        self.change(CatalogChange::DropTable { id, name: name.to_owned(), cascade }).await
    }

    /// Returns once no row that was deleted before this call is left in any file or cache.
    pub async fn vacuum(&self, table: &Table, removes_rejects: bool) -> Result<()> {
        vacuum(table, removes_rejects).await.map_err(|error| table.handle.explain(error))
    }

    pub async fn create_view(&self, name: &str, query: String, or_replace: bool) -> Result<()> {
        check_name(name)?;
        self.change(CatalogChange::CreateView { name: name.to_owned(), query, or_replace }).await
    }

    pub async fn drop_view(&self, name: &str) -> Result<()> {
        if self.table(name).is_ok() {
            return Err(SqlState::WrongObjectType.error(format!("{name:?} is a table, not a view")));
        }
        self.change(CatalogChange::DropView { name: name.to_owned() }).await
    }
}
