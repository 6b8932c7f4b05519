//! The statements that run on this node, so that any node can list and stop them.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Micros};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatementStatus {
    pub id: u64,
    pub node: String,
    pub user: Option<String>,
    pub sql: String,
    pub started_at: Micros,
}

#[derive(Default)]
enum Course {
    #[default]
    Running,
    Stopped(String),
    /// It is taking effect, which cannot be undone.
    Finishing,
}

/// Stops one statement, if that is still possible.
#[derive(Clone, Default)]
pub struct Stopper(Arc<(Mutex<Course>, Notify)>);

impl Stopper {
    /// `cause` goes on after "the statement was cancelled".
    pub fn stop(&self, cause: &str) {
        self.leave_running(Course::Stopped(format!("the statement was cancelled {cause}")));
    }

    fn leave_running(&self, next: Course) {
        let (mut course, changed) = (self.0.0.lock(), &self.0.1);
        if matches!(*course, Course::Running) {
            *course = next;
            changed.notify_waiters();
        }
    }

    fn check(&self) -> Result<(), Error> {
        let Course::Stopped(cause) = &*self.0.0.lock() else { return Ok(()) };
        Err(Error::new(ErrorKind::Cancelled, cause))
    }
}

#[derive(Default)]
pub(crate) struct Statements(Mutex<BTreeMap<u64, (StatementStatus, Stopper)>>);

impl Statements {
    pub fn start(self: &Arc<Self>, status: StatementStatus) -> RunningStatement {
        let (id, stopper) = (status.id, Stopper::default());
        self.0.lock().insert(id, (status, stopper.clone()));
        RunningStatement { all: self.clone(), id, stopper }
    }

    pub fn list(&self) -> Vec<StatementStatus> {
        self.0.lock().values().map(|(status, _)| status.clone()).collect()
    }

    pub fn cancel(&self, id: u64) {
        if let Some((_, stopper)) = self.0.lock().get(&id) {
            stopper.stop("by CANCEL QUERY");
        }
    }
}

/// The statement is listed until this is dropped.
pub struct RunningStatement {
    all: Arc<Statements>,
    id: u64,
    pub stopper: Stopper,
}

impl RunningStatement {
    /// Returns once it has been stopped.
    pub async fn stopped(&self) -> Error {
        loop {
            let changed = self.stopper.0.1.notified();
            match self.stopper.check() {
                Ok(()) => changed.await,
                Err(error) => return error,
            }
        }
    }

    /// From here on nothing stops it, so one that is said to be cancelled has changed nothing.
    pub fn begin_to_finish(&self) -> Result<(), Error> {
        self.stopper.leave_running(Course::Finishing);
        self.stopper.check()
    }
}

impl Drop for RunningStatement {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.id);
    }
}
