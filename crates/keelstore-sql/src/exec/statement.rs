//! The context shared by all plans of one statement.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use datafusion::execution::SessionState;
use keelstore_core::{Result, TableId};
use keelstore_engine::{Engine, ReadView, Table};
use parking_lot::Mutex;

use super::scan::{IndexBinder, TableAtOnePosition};

/// A table, and the position if it is read in the past.
type TableKey = (TableId, Option<keelstore_core::Position>);

/// A statement's session and open tables. All of them, including those in views, are read at one
/// cut. Other nodes keep their snapshots only while this context exists.
pub(crate) struct StatementContext {
    pub session: Arc<SessionState>,
    /// Whether a policy or a view hides rows, about which EXPLAIN must then tell nothing.
    pub hides_rows: AtomicBool,
    /// Whether an expression of that policy or view can fail on a hidden row, so that an error may quote it.
    pub may_fail_on_hidden_rows: AtomicBool,
    view: ReadView,
    bind_indexes: IndexBinder,
    opened: Mutex<BTreeMap<TableKey, Arc<TableAtOnePosition>>>,
}

impl StatementContext {
    pub fn new(session: Arc<SessionState>, view: ReadView, bind_indexes: IndexBinder) -> Arc<Self> {
        Arc::new(Self {
            session,
            hides_rows: false.into(),
            may_fail_on_hidden_rows: false.into(),
            view,
            bind_indexes,
            opened: Mutex::default(),
        })
    }

    pub fn open(&self, table: &Arc<Table>) -> Arc<TableAtOnePosition> {
        let new = || {
            let indexes = (self.bind_indexes)(&self.session, table.schema());
            Arc::new(TableAtOnePosition::new(table.clone(), self.view.clone(), indexes))
        };
        self.opened.lock().entry((table.id(), table.past_position())).or_insert_with(new).clone()
    }

    /// The statement's view, if the statement reads this table.
    pub fn view_of(&self, table: &Table) -> Option<&ReadView> {
        self.opened.lock().contains_key(&(table.id(), None)).then_some(&self.view)
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.opened.lock().values().map(|it| it.table.clone()).collect()
    }

    /// The size of the largest table that the statement reads.
    pub fn largest_table_bytes(&self) -> u64 {
        self.opened.lock().values().map(|it| it.table.row_bytes()).max().unwrap_or(0)
    }

    /// Takes the cut. Call it once the whole statement is bound, and before any of it runs.
    pub async fn pin(&self, engine: &Engine) -> Result<()> {
        engine.pin(&self.view, &self.tables()).await
    }
}
