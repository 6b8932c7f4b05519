//! A copy of the tables' definitions, so that a change of one table does not read all the others. It stays
//! valid because no other process has the file open.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelstore_core::{Result, Schema, TableId};

use super::transaction::{Tx, column, number, record};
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

    /// The transaction must not have written yet, or the copy would have what may never commit.
    pub fn refresh(&mut self, tx: &Tx) -> Result<Tables> {
        let mut tables = self.tables.clone().unwrap_or_default();
        if self.tables.is_none() {
            self.stale
                .extend(tx.rows("SELECT id FROM tables", [], |row| number(row, 0).map(TableId))?);
        }
        for &id in &self.stale {
            match read(tx, id)? {
                Some(record) => tables.insert(record),
                None => tables.remove(id),
            }
        }
        self.stale.clear();
        Ok(self.tables.insert(tables).clone())
    }
}

fn read(tx: &Tx, id: TableId) -> Result<Option<TableRecord>> {
    let mut found =
        tx.rows("SELECT name, record FROM tables WHERE id = ?", [id.0 as i64], |row| {
            let ((_, schema), head): ((Arc<Schema>, _), _) = (record(row, 1)?, tx.head(id)?);
            let (name, sharding, epoch) = (column(row, 0)?, head.sharding(), head.epoch);
            Ok(TableRecord { id, name, schema, sharding, epoch })
        })?;
    Ok(found.pop())
}
