//! What exists under which name, at one moment. Each name is a [stored one](keelstore_catalog::stored_name).

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{Definitions, Objects, View, temporary_owner};
use keelstore_core::{EnumType, Error, Modifier, Result, SqlState};

use crate::table::Table;

#[derive(Default)]
pub struct Names {
    pub tables: BTreeMap<String, Arc<Table>>,
    /// The temporary tables of all connections.
    pub temporary: BTreeMap<String, Arc<Table>>,
    pub views: BTreeMap<String, View>,
    pub objects: Objects,
    /// The enums that were created here, and those that came with a restored or a replicated table.
    pub enums: BTreeMap<String, Arc<EnumType>>,
    is_stopping: bool,
}

impl Names {
    pub(super) fn new(all: &Definitions, tables: impl Iterator<Item = Table>) -> Self {
        let tables = tables.map(|table| (table.name.clone(), Arc::new(table)));
        let (temporary, tables): (BTreeMap<_, _>, _) =
            tables.partition(|(name, _)| temporary_owner(name).is_some());
        let columns = tables.values().flat_map(|table| &table.schema.columns);
        let of_columns = columns.filter_map(|column| match &column.modifier {
            Some(Modifier::Enum(own)) => Some(own.clone()),
            _ => None,
        });
        let enums =
            of_columns.chain(all.objects.enums()).map(|own| (own.name.clone(), own)).collect();
        let (views, objects) = (all.views.clone(), all.objects.clone());
        Self { tables, temporary, views, objects, enums, is_stopping: false }
    }

    pub(super) fn of_a_stopped_engine() -> Self {
        Self { is_stopping: true, ..Self::default() }
    }

    pub fn find_table(&self, name: &str) -> Option<&Arc<Table>> {
        self.tables.get(name).or_else(|| self.temporary.get(name))
    }

    pub fn has_relation(&self, name: &str) -> bool {
        self.find_table(name).is_some() || self.views.contains_key(name)
    }

    pub fn table(&self, name: &str) -> Result<Arc<Table>> {
        match self.find_table(name) {
            Some(table) => Ok(table.clone()),
            None if self.is_stopping => Err(Error::unavailable("the server is stopping")),
            None if self.views.contains_key(name) => {
                Err(SqlState::WrongObjectType.error(format!("{name:?} is a view, not a table")))
            }
            None => Err(Error::not_found("table", name)),
        }
    }

    pub fn view(&self, name: &str) -> Result<&View> {
        match self.views.get(name) {
            Some(view) => Ok(view),
            None if self.has_relation(name) => {
                Err(SqlState::WrongObjectType.error(format!("{name:?} is a table, not a view")))
            }
            None => Err(Error::not_found("view", name)),
        }
    }
}
