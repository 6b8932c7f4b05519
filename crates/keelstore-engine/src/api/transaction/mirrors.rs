//! Creates and drops mirrors within a transaction.

use keelstore_catalog::{CatalogChange, LogAction, MirrorRecord, Object, ObjectKind};
use keelstore_core::{Error, Result, TableDefinition};

use super::Transaction;

impl Transaction {
    pub(in crate::api) fn create_mirror(&mut self, record: MirrorRecord) -> Result<()> {
        let schema = self.names()?.objects.get(ObjectKind::Schema, &record.name).cloned();
        self.set_object(
            ObjectKind::Schema,
            &record.name,
            schema.or(Some(Object::Schema { comment: None })),
        )?;
        self.change(CatalogChange::SetMirror(record))
    }

    /// Drops a mirror, and returns its record. Its complete tables become ordinary ones, and the others are dropped.
    pub async fn drop_mirror(&mut self, name: &str) -> Result<MirrorRecord> {
        let (all, names) = self.view()?;
        let record = all
            .mirrors
            .iter()
            .find(|it| it.name == name)
            .ok_or_else(|| Error::not_found("mirror", name))?;
        self.change(CatalogChange::DropMirror(record.clone()))?;
        for table in names.tables.values() {
            match table.schema.mirrored.as_ref().filter(|it| it.mirror == name) {
                Some(mirrored) if mirrored.is_complete => {
                    let freed = table.altered(TableDefinition {
                        mirrored: None,
                        ..table.schema.definition().clone()
                    })?;
                    self.edited = None;
                    self.write_to(table)?.push_action(LogAction::Alter(freed)).await?;
                }
                Some(_) => self.drop_table(table.name(), true)?,
                None => {}
            }
        }
        Ok(record.clone())
    }
}
