//! The definitions of all tables. A copy shares its memory with the original, so copying them, changing
//! one, and finding what has changed all take a time that hardly depends on the number of tables.

use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use keelstore_core::{Schema, TableId};

use super::sharding::Sharding;

#[derive(Clone, Debug, PartialEq)]
pub struct TableRecord {
    pub id: TableId,
    pub name: String,
    pub schema: Arc<Schema>,
    pub sharding: Sharding,
    pub epoch: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Tables {
    by_id: OrdMap<TableId, TableRecord>,
    by_name: OrdMap<String, TableId>,
}

impl Tables {
    pub fn get(&self, id: TableId) -> Option<&TableRecord> {
        self.by_id.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&TableRecord> {
        self.get(*self.by_name.get(name)?)
    }

    /// In the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = &TableRecord> {
        self.by_id.values()
    }

    /// Adds or replaces a table. Two tables may swap their names one after the other.
    pub fn insert(&mut self, record: TableRecord) {
        self.remove(record.id);
        self.by_name.insert(record.name.clone(), record.id);
        self.by_id.insert(record.id, record);
    }

    pub fn remove(&mut self, id: TableId) {
        if let Some(old) = self.by_id.remove(&id)
            && self.by_name.get(&old.name) == Some(&id)
        {
            self.by_name.remove(&old.name);
        }
    }

    pub fn update(&mut self, id: TableId, change: impl FnOnce(&mut TableRecord)) {
        if let Some(mut record) = self.get(id).cloned() {
            change(&mut record);
            self.insert(record);
        }
    }

    /// The tables that have been created, changed or dropped since `before`, in the order of their ids.
    pub fn changed_since(&self, before: &Self) -> Vec<TableId> {
        let id = |item: DiffItem<TableId, TableRecord>| match item {
            DiffItem::Add(id, _) | DiffItem::Remove(id, _) => *id,
            DiffItem::Update { new: (id, _), .. } => *id,
        };
        before.by_id.diff(&self.by_id).map(id).collect()
    }
}
