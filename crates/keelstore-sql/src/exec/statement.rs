//! The context shared by all plans of one statement.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::execution::SessionState;
use keelstore_engine::Table;
use parking_lot::Mutex;

use super::scan::TableAtOnePosition;
use super::scan::buffered::BufferedTables;

/// A statement's session and open tables. Each table is opened once, so all uses of it, including
/// those in views, read at one position. Other nodes keep their snapshots only while this context
/// exists.
pub(crate) struct StatementContext {
    pub session: Arc<SessionState>,
    buffered: BufferedTables,
    opened: Mutex<HashMap<String, Arc<TableAtOnePosition>>>,
}

impl StatementContext {
    pub fn new(session: Arc<SessionState>, buffered: BufferedTables) -> Arc<Self> {
        Arc::new(Self { session, buffered, opened: Mutex::default() })
    }

    pub fn open(&self, table: &Arc<Table>) -> Arc<TableAtOnePosition> {
        let buffered = || self.buffered.get(&table.id()).cloned();
        let new = || Arc::new(TableAtOnePosition::new(table.clone(), buffered()));
        self.opened.lock().entry(table.name().to_owned()).or_insert_with(new).clone()
    }
}
