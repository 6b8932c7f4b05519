//! The clock, random numbers and the thread pool. They are injected, so that tests can control
//! them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::sync::oneshot;

use crate::{Error, Micros, Result};

/// The wall clock, which may jump. Timeouts use Tokio's clock instead, which tests can pause.
pub trait Clock: Send + Sync {
    fn now(&self) -> Micros;
}

pub trait Random: Send + Sync {
    fn next(&self) -> u64;
}

/// A thread pool for work that is CPU-heavy or blocks.
pub trait Pool: Send + Sync {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);
    /// How many jobs are worth running at once.
    fn parallelism(&self) -> usize;
}

impl dyn Pool {
    /// Starts `job` at once. A panic in it becomes an error.
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.spawn(Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(job));
            let _ = sender.send(result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))));
        }));
        async {
            receiver.await.unwrap_or_else(|_| Err(Error::unavailable("the server is stopping")))
        }
    }
}
