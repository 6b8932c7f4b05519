//! What a connection keeps between its statements, besides its settings and its transaction.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{ColumnId, Error, Micros, Result, TableId};
use keelstore_engine::TemporarySchema;

use super::cursors::Cursors;

const PREPARED_BYTES_MAX: usize = 64 << 20;

/// A statement from SQL's PREPARE. The protocol's prepared statements are the port's own.
pub(crate) struct PreparedText {
    pub text: String,
    /// The type OID of each parameter, or 0 if it has none.
    pub oids: Vec<u32>,
}

/// What `currval` and `lastval` give. A statement that runs again must find them as it did the first time.
#[derive(Clone, Default)]
pub(crate) struct Serials {
    /// The last value that each serial column has given this connection.
    pub by_column: BTreeMap<(TableId, ColumnId), i64>,
    pub last: Option<i64>,
}

#[derive(Default)]
pub(crate) struct Connection {
    /// The number that stands for PostgreSQL's process id. It is 0 unless the client uses that port.
    pub process_id: i32,
    pub started_at: Micros,
    /// The text of the last statement that was planned, and when it started.
    pub last_statement: Option<(Arc<str>, Micros)>,

    pub cursors: Cursors,
    pub temporary: Option<TemporarySchema>,
    pub serials: Serials,
    prepared: BTreeMap<String, Arc<PreparedText>>,
    prepared_bytes: usize,
}

fn bytes_of(name: &str, statement: &PreparedText) -> usize {
    1024 + name.len() + statement.text.len() + 4 * statement.oids.len()
}

impl Connection {
    pub fn all_prepared(&self) -> impl Iterator<Item = (&String, &Arc<PreparedText>)> {
        self.prepared.iter()
    }

    pub fn prepared(&self, name: &str) -> Result<Arc<PreparedText>> {
        self.prepared.get(name).cloned().ok_or_else(|| Error::not_found("prepared statement", name))
    }

    pub fn prepare(&mut self, name: String, statement: PreparedText) -> Result<()> {
        let bytes = self.prepared_bytes + bytes_of(&name, &statement);
        if self.prepared.contains_key(&name) {
            return Err(Error::already_exists("prepared statement", &name));
        } else if bytes > PREPARED_BYTES_MAX {
            return Err(Error::too_large("a connection keeps 64 MiB of prepared statements"));
        }
        self.prepared_bytes = bytes;
        self.prepared.insert(name, Arc::new(statement));
        Ok(())
    }

    /// Drops one prepared statement, or all of them. Returns whether it has found the named one.
    pub fn deallocate(&mut self, name: Option<&str>) -> bool {
        let Some(name) = name else {
            (self.prepared, self.prepared_bytes) = Default::default();
            return false;
        };
        self.prepared.remove(name).inspect(|it| self.prepared_bytes -= bytes_of(name, it)).is_some()
    }

    pub fn note_serial(&mut self, table: TableId, column: ColumnId, value: i64) {
        self.serials.by_column.insert((table, column), value);
        self.serials.last = Some(value);
    }

    /// Makes the connection like a new one.
    pub fn discard(&mut self) {
        *self =
            Self { process_id: self.process_id, started_at: self.started_at, ..Self::default() };
    }
}
