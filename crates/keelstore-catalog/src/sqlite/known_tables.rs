//! A copy of the tables' definitions, so that a change of one table does not read all the others. It stays
//! valid because no other process has the file open.

use std::collections::BTreeSet;

use keelstore_core::{Result, TableId};

use crate::model::{TableRecord, Tables};

#[derive(Default)]
pub struct KnownTables {
    /// `None` until they are first read.
    tables: Option<Tables>,
    /// The tables that a transaction has written to since, whether or not it has committed.
    stale: BTreeSet<TableId>,
}

impl KnownTables {
    pub fn mark_stale(&mut self, table: TableId) {
        self.stale.insert(table);
    }

    /// `all` lists the tables, and `read` reads one. Their transaction must not have written yet, or the
    /// copy would have what may never commit.
    pub fn refresh(
        &mut self,
        all: impl FnOnce() -> Result<Vec<TableId>>,
        read: impl Fn(TableId) -> Result<Option<TableRecord>>,
    ) -> Result<Tables> {
        let mut tables = self.tables.clone().unwrap_or_default();
        if self.tables.is_none() {
            self.stale.extend(all()?);
        }
        for &id in &self.stale {
            match read(id)? {
                Some(record) => tables.insert(record),
                None => tables.remove(id),
            }
        }
        self.stale.clear();
        Ok(self.tables.insert(tables).clone())
    }
}
