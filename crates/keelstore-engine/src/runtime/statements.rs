//! The statements that run on this node, so that any node can list and stop them.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Micros, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Debug)]
pub struct StatementStatus {
    pub id: u64,
    pub node: String,
    pub user: Option<String>,
    pub sql: String,
    pub started_at: Micros,
}

#[derive(Default)]
enum StatementState {
    #[default]
    Running,
    Stopped(String),
    /// The statement is taking effect, and can no longer be cancelled.
    Finishing,
}

/// Stops one statement, if that is still possible.
#[derive(Clone, Default)]
pub struct StatementCanceller(Arc<(Mutex<StatementState>, Notify)>);

impl StatementCanceller {
    /// Cancels the statement. The error is "the statement was cancelled", followed by `cause`.
    pub fn stop(&self, cause: &str) {
        self.leave_running(StatementState::Stopped(format!("the statement was cancelled {cause}")));
    }

    fn leave_running(&self, next: StatementState) {
        let (mut course, changed) = (self.0.0.lock(), &self.0.1);
        if matches!(*course, StatementState::Running) {
            *course = next;
            changed.notify_waiters();
        }
    }

    /// Fails if the statement has been cancelled.
    pub fn check(&self) -> Result<(), Error> {
        let StatementState::Stopped(cause) = &*self.0.0.lock() else { return Ok(()) };
        Err(Error::new(ErrorKind::Cancelled, cause))
    }
}

#[derive(Default)]
pub(crate) struct Statements(Mutex<BTreeMap<u64, (StatementStatus, StatementCanceller)>>);

impl Statements {
    pub fn start(self: &Arc<Self>, status: StatementStatus) -> RunningStatement {
        let (id, canceller) = (status.id, StatementCanceller::default());
        self.0.lock().insert(id, (status, canceller.clone()));
        RunningStatement { all: self.clone(), id, canceller }
    }

    pub fn list(&self) -> Vec<StatementStatus> {
        self.0.lock().values().map(|(status, _)| status.clone()).collect()
    }

    pub fn cancel(&self, id: u64) {
        if let Some((_, canceller)) = self.0.lock().get(&id) {
            canceller.stop("by CANCEL QUERY");
        }
    }
}

/// The statement is listed until this is dropped.
pub struct RunningStatement {
    all: Arc<Statements>,
    id: u64,
    pub canceller: StatementCanceller,
}

impl RunningStatement {
    /// Returns once the statement has been cancelled.
    pub async fn stopped(&self) -> Error {
        loop {
            let changed = self.canceller.0.1.notified();
            match self.canceller.check() {
                Ok(()) => changed.await,
                Err(error) => return error,
            }
        }
    }

    /// Makes the statement impossible to cancel, or fails if it was already cancelled. So a
    /// statement that is reported as cancelled has changed nothing.
    pub fn begin_to_finish(&self) -> Result<(), Error> {
        self.canceller.leave_running(StatementState::Finishing);
        self.canceller.check()
    }

    /// Undoes [`Self::begin_to_finish`], for a statement that had no effect and runs again.
    pub fn resume(&self) {
        let mut state = self.canceller.0.0.lock();
        if matches!(*state, StatementState::Finishing) {
            *state = StatementState::Running;
        }
    }
}

impl Drop for RunningStatement {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.id);
    }
}
