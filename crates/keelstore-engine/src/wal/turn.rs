//! A table's turn to commit, on one node.
//!
//! A write that was checked against the rows commits only if the log has not moved since. Holding
//! the turn keeps other writers from moving it. Correctness does not depend on the turn: it ends by
//! itself, and a holder that has lost it only has to check again.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

#[derive(Default)]
pub(crate) struct CommitTurn {
    /// Orders the waiters. Only the first of them waits for `freed`.
    queue: tokio::sync::Mutex<()>,
    /// The holder's id, and the time at which its turn ends.
    holder: Mutex<Option<(u64, Instant)>>,
    freed: Notify,
}

impl CommitTurn {
    /// Waits for the turn, and gives it to `id` for at most `span`.
    pub async fn take(&self, id: u64, span: Duration) {
        let _first = self.queue.lock().await;
        let taken_until = || self.holder.lock().map(|(_, until)| until);
        while let Some(until) = taken_until().filter(|until| *until > Instant::now()) {
            let _ = timeout_at(until, self.freed.notified()).await;
        }
        *self.holder.lock() = Some((id, Instant::now() + span));
    }

    pub fn release(&self, id: u64) {
        if self.holder.lock().take_if(|(holder, _)| *holder == id).is_some() {
            self.freed.notify_one();
        }
    }
}
