//! Creates, alters and drops tables, views and the other objects of a schema within a transaction.

use std::sync::Arc;

use keelstore_catalog::records::Record;
use keelstore_catalog::{
    CatalogChange, DroppedName, FormatVersion, LogAction, Object, ObjectKind, Securable,
    TableRecord, View, draft_owner, temporary_owner,
};
use keelstore_core::{Column, Error, Result, Schema, TableDefinition, TableId};

use super::Transaction;
use crate::api::check_name;
use crate::api::drafts::DraftClaim;
use crate::table::Table;

/// The part of a definition that a mirror decides, as text.
fn mirrored_part(table: &TableDefinition) -> String {
    let columns =
        Vec::from_iter(table.columns.iter().map(|it| Column { comment: None, ..it.clone() }));
    let TableDefinition {
        key,
        version,
        upsert,
        late,
        partition_by,
        retention,
        read_only,
        mirrored,
        ..
    } = table;
    format!(
        "{:?}",
        (columns, key, version, upsert, late, partition_by, retention, read_only, mirrored)
    )
}

impl Transaction {
    pub async fn create_table(&mut self, name: &str, definition: TableDefinition) -> Result<()> {
        self.claim_name(name)?;
        let (schema, names) = (Arc::new(Schema::new(definition)?), self.names()?);
        if names.find_table(name).is_some() {
            return Err(Error::already_exists("table", name));
        } else if names.views.contains_key(name) {
            return Err(Error::already_exists("view", name));
        }
        self.engine.check_replicas(schema.replicas).await?;
        let claim = DraftClaim::new(&self.engine);
        let draft = claim.table_name();
        self.engine.change(CatalogChange::CreateTable { name: draft.clone(), schema }).await?;
        self.see_draft(&draft);
        let id = self.view()?.0.tables.named(&draft).ok_or_else(Error::outdated)?.id;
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
        schema.to_stored(self.engine.node.write_version())?;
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
        if schema.mirrored.is_some() && mirrored_part(&schema) != mirrored_part(&table.schema) {
            table.check_writable()?;
        }
        if schema.replicas > table.schema.replicas {
            self.engine.check_replicas(schema.replicas).await?;
        }
        let is_off = |table: &Arc<Table>| table.schema.history.is_zero();
        if !schema.history.is_zero()
            && self
                .engine
                .running
                .lock()
                .names
                .tables
                .get(&table.name)
                .is_some_and(|it| it.id() == table.id() && is_off(it))
        {
            // The leader may not have come to it yet.
            let ended = crate::history::turn_off(&table.handle, &table.handle.history).await;
            ended.map_err(|error| {
                if error.kind == keelstore_core::ErrorKind::Conflict {
                    Error::outdated()
                } else {
                    Error::unavailable(error.message)
                }
            })?;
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
        self.claim_name(to)?;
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

    /// Drops a table, and with `cascade` its sources. One with a history can be [undropped](crate::Engine::undrop_table) for that long.
    pub fn drop_table(&mut self, name: &str, cascade: bool) -> Result<()> {
        let ((all, _), table) = (self.view()?, self.table(name)?);
        let (id, sources) =
            (table.id(), Vec::from_iter(all.sources.iter().filter(|it| it.table == table.id())));
        let is_new = self.changes.iter().any(|it| matches!(it, CatalogChange::RenameTables(all) if all.iter().any(|it| it.0 == id && draft_owner(&it.1).is_some())));
        let is_copy =
            table.schema.mirrored.is_some() || all.replications.iter().any(|it| it.table == id);
        if table.schema.history.is_zero()
            || is_new
            || is_copy
            || temporary_owner(name).is_some()
            || !cascade && !sources.is_empty()
        {
            return self.purge_table(name, cascade);
        }
        for source in sources {
            self.change(CatalogChange::DropSource { id: source.id, name: source.name.clone() })?;
        }
        let dropped = DroppedName { at: self.engine.node.world.clock.now(), was: name }
            .for_table(self.redefine(name)?);
        self.change(CatalogChange::RenameTables(vec![(id, name.to_owned(), dropped)]))
    }

    /// Drops a table for good.
    pub fn purge_table(&mut self, name: &str, cascade: bool) -> Result<()> {
        let id = self.redefine(name)?;
        self.forget_privileges(&Securable::Table(id))?;
        self.change(CatalogChange::DropTable { id, name: name.to_owned(), cascade })
    }

    /// Removes a table that was kept after it was dropped.
    pub fn purge_dropped(&mut self, table: &TableRecord) -> Result<()> {
        self.forget_privileges(&Securable::Table(table.id))?;
        let name = table.name.clone();
        self.change(CatalogChange::DropTable { id: table.id, name, cascade: true })
    }

    /// Checks a name that is about to be given to a live view, which the catalog does not know as a name.
    pub fn claim_live_view(&mut self, name: &str) -> Result<()> {
        self.claim_name(name)?;
        if self.names()?.has_relation(name) {
            Err(Error::already_exists("view", name))
        } else {
            Ok(())
        }
    }

    /// Stores a view. A view whose id is 0 gets one.
    pub fn create_view(&mut self, name: &str, mut view: View, or_replace: bool) -> Result<()> {
        self.claim_name(name)?;
        if view.id == 0 {
            // Far above the ids of tables.
            view.id = self.engine.node.world.random.next() | 1 << 63;
        }
        view.to_stored(self.engine.node.write_version())?;
        self.change(CatalogChange::CreateView { name: name.to_owned(), view, or_replace })
    }

    pub fn drop_view(&mut self, name: &str) -> Result<()> {
        self.names()?.view(name)?;
        self.change(CatalogChange::DropView { name: name.to_owned() })
    }

    /// Creates or replaces a schema, an enum or a sequence. With `None`, drops it.
    pub fn set_object(&mut self, kind: ObjectKind, name: &str, next: Option<Object>) -> Result<()> {
        match next {
            Some(_) if kind == ObjectKind::Schema => check_name(name)?,
            Some(_) => self.claim_name(name)?,
            None => {}
        }
        next.to_stored(self.engine.node.write_version())?;
        let was = self.names()?.objects.get(kind, name).cloned();
        self.change(CatalogChange::SetObject { kind, name: name.to_owned(), was, next })
    }

    /// Checks a new name, and makes the commit fail if its schema is dropped first.
    fn claim_name(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        if temporary_owner(name).is_some() {
            return self
                .engine
                .node
                .write_version()
                .require(FormatVersion::V2, "a temporary table");
        }
        let objects = &self.names()?.objects;
        let (schema, _) = objects.split(name);
        match objects.get(ObjectKind::Schema, schema) {
            Some(object) => self.set_object(ObjectKind::Schema, schema, Some(object.clone())),
            None => Ok(()),
        }
    }
}
