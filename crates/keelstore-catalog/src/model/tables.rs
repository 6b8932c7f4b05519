//! The definitions of all tables. A copy shares its memory with the original, so copying them, changing
//! one, and finding what has changed all take a time that hardly depends on the number of tables.

use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use keelstore_core::{Micros, Schema, TableId};

use super::sharding::Sharding;
use keelstore_core::limits::NAME_BYTES_MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct TableRecord {
    pub id: TableId,
    pub name: String,
    pub schema: Arc<Schema>,
    pub sharding: Sharding,
    pub epoch: u64,
}

/// A table with a history is dropped by giving it a name that no user can write. It then does not run, but keeps its files.
#[derive(Clone, Copy, Debug)]
pub struct DroppedName<'a> {
    pub at: Micros,
    pub was: &'a str,
}

/// A dropped table's name starts with its id in this many digits, which is longer than any other name.
const DROPPED_ID_DIGITS: usize = NAME_BYTES_MAX + 3;

impl<'a> DroppedName<'a> {
    pub fn for_table(self, id: TableId) -> String {
        format!("{:0DROPPED_ID_DIGITS$} {} {}", id.0, self.at.0, self.was)
    }

    pub fn parse(name: &'a str) -> Option<Self> {
        let (at, was) = name.get(DROPPED_ID_DIGITS + 1..)?.split_once(' ')?;
        Some(Self { at: Micros(at.parse().ok()?), was })
    }
}

/// Only [`Self::named`] and [`Self::dropped`] find a dropped table.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    by_id: OrdMap<TableId, TableRecord>,
    dropped: OrdMap<TableId, TableRecord>,
    by_name: OrdMap<String, TableId>,
}

impl Tables {
    pub fn get(&self, id: TableId) -> Option<&TableRecord> {
        self.by_id.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&TableRecord> {
        self.any(*self.by_name.get(name)?)
    }

    fn any(&self, id: TableId) -> Option<&TableRecord> {
        self.get(id).or_else(|| self.dropped.get(&id))
    }

    pub fn dropped(&self) -> impl Iterator<Item = (DroppedName<'_>, &TableRecord)> {
        self.dropped.values().filter_map(|it| Some((DroppedName::parse(&it.name)?, it)))
    }

    /// In the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = &TableRecord> {
        self.by_id.values()
    }

    /// Adds or replaces a table. Two tables may swap their names one after the other.
    pub fn insert(&mut self, record: TableRecord) {
        self.remove(record.id);
        self.by_name.insert(record.name.clone(), record.id);
        let place = if DroppedName::parse(&record.name).is_some() {
            &mut self.dropped
        } else {
            &mut self.by_id
        };
        place.insert(record.id, record);
    }

    pub fn remove(&mut self, id: TableId) {
        if let Some(old) = self.by_id.remove(&id).or_else(|| self.dropped.remove(&id))
            && self.by_name.get(&old.name) == Some(&id)
        {
            self.by_name.remove(&old.name);
        }
    }

    pub fn update(&mut self, id: TableId, change: impl FnOnce(&mut TableRecord)) {
        if let Some(mut record) = self.any(id).cloned() {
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
