//! The clock, random numbers and the thread pool. They are injected, so that tests can control
//! them.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use tokio::sync::{Notify, oneshot};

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

/// Wakes the task that drives a future.
struct Woken(Notify);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl dyn Pool {
    /// Runs a future that computes for long between its waits. Each poll is one job, so the future has
    /// no thread while it waits.
    pub async fn drive<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (mut work, woken) = (Box::pin(work), Arc::new(Woken(Notify::new())));
        loop {
            let waker = Waker::from(woken.clone());
            let poll = move || match work.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => result.map(ControlFlow::Break),
                Poll::Pending => Ok(ControlFlow::Continue(work)),
            };
            match self.run(poll).await? {
                ControlFlow::Break(done) => return Ok(done),
                ControlFlow::Continue(pending) => work = pending,
            }
            woken.0.notified().await;
        }
    }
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
