//! Creates, alters and drops tables and views.

use std::sync::Arc;

use keelstore_core::{Error, Result, Schema, SqlState, TableDefinition};

use super::{Engine, check_name};
use crate::Table;
use crate::catalog::Change;
use crate::log::Action;

impl Engine {
    pub async fn create_table(&self, name: &str, definition: TableDefinition) -> Result<()> {
        check_name(name)?;
        let schema = Arc::new(Schema::new(definition)?);
        if self.table(name).is_err() {
            self.check_replicas(schema.replicas).await?;
        }
        self.change(Change::CreateTable { name: name.to_owned(), schema }).await
    }

    /// `definition` must be the table's own, with columns added, dropped or renamed, or with other
    /// options that can change.
    pub async fn alter_table(&self, table: &Table, definition: TableDefinition) -> Result<()> {
        let schema =
            Schema::new(TableDefinition { revision: definition.revision + 1, ..definition })?;
        assert_eq!(schema.revision, table.schema.revision + 1);
        // As text, since a DEFAULT can be NaN.
        let rest = |schema: &Schema| {
            let definition = schema.definition().clone();
            format!("{:?}", TableDefinition { replicas: 1, revision: 0, ..definition })
        };
        if (schema.read_only || table.copied_by.is_some()) && rest(&schema) != rest(&table.schema) {
            table.check_writable()?;
        }
        if schema.replicas > table.schema.replicas {
            self.check_replicas(schema.replicas).await?;
        }
        // Another retention lifts the old cut-off, and no event may come before the new one.
        let from =
            schema.cut_off(self.now()).filter(|_| schema.retention != table.schema.retention);
        let mut actions = vec![Action::Alter(Arc::new(schema))];
        actions.extend(from.map(|from| Action::Retain { from }));
        self.follow(table.log(actions).await).await
    }

    pub async fn rename_table(&self, name: &str, to: &str) -> Result<()> {
        check_name(to)?;
        let rename = (self.table(name)?.id(), name.to_owned(), to.to_owned());
        self.change(Change::RenameTables(vec![rename])).await
    }

    /// Each takes the other's name. Their sources stay with their rows.
    pub async fn swap_tables(&self, a: &str, b: &str) -> Result<()> {
        if a == b {
            return Err(Error::invalid("a table cannot be swapped with itself"));
        }
        let rename = |from: &str, to: &str| {
            self.table(from).map(|table| (table.id(), from.to_owned(), to.to_owned()))
        };
        self.change(Change::RenameTables(vec![rename(a, b)?, rename(b, a)?])).await
    }

    /// With `cascade`, its sources go too.
    pub async fn drop_table(&self, name: &str, cascade: bool) -> Result<()> {
        let id = self.table(name)?.id();
        self.change(Change::DropTable { id, name: name.to_owned(), cascade }).await
    }

    pub async fn create_view(&self, name: &str, query: String, or_replace: bool) -> Result<()> {
        check_name(name)?;
        self.change(Change::CreateView { name: name.to_owned(), query, or_replace }).await
    }

    pub async fn drop_view(&self, name: &str) -> Result<()> {
        if self.table(name).is_ok() {
            return Err(SqlState::WrongObjectType.error(format!("{name:?} is a table, not a view")));
        }
        self.change(Change::DropView { name: name.to_owned() }).await
    }
}
