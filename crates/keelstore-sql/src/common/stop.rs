//! Lets work that never awaits, such as planning or a slow function, notice that its statement has been cancelled.
//! It also tells the memory pool whose operators it serves.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::runtime::JoinSetTracer;
use futures::FutureExt;
use futures::future::BoxFuture;
use keelstore_core::Result;
use keelstore_engine::StatementCanceller;
use tokio::time::Instant;

use super::memory_account::MemoryAccount;

tokio::task_local! {
    static STATEMENT: Statement;
}

#[derive(Clone)]
pub(crate) struct Statement {
    pub canceller: StatementCanceller,
    pub deadline: Option<Deadline>,
    pub memory: Arc<MemoryAccount>,
}

#[derive(Clone)]
pub(crate) struct Deadline {
    pub at: Instant,
    /// The role whose limit it is, unless it is the session's own.
    pub role: Option<Arc<str>>,
}

/// Runs `work` as a part of a statement.
pub(crate) fn within<T>(
    statement: Statement,
    work: impl Future<Output = T>,
) -> impl Future<Output = T> {
    STATEMENT.scope(statement, work)
}

pub(crate) fn time_out(canceller: &StatementCanceller, role: Option<&str>) {
    canceller.stop(&role.map_or("by statement_timeout".to_owned(), |role| {
        format!("by the statement_timeout of role {role:?}")
    }));
}

/// Fails if the current task's statement has been cancelled, or is past its deadline.
pub(crate) fn check() -> Result<()> {
    let check = |Statement { canceller, deadline, .. }: &Statement| {
        if let Some(deadline) = deadline.as_ref().filter(|it| it.at <= Instant::now()) {
            time_out(canceller, deadline.role.as_deref());
        }
        canceller.check()
    };
    STATEMENT.try_with(check).unwrap_or(Ok(()))
}

pub(crate) fn memory_account() -> Option<Arc<MemoryAccount>> {
    STATEMENT.try_with(|statement| statement.memory.clone()).ok()
}

/// Makes the tasks that DataFusion spawns parts of the statement that spawns them.
pub(crate) struct Inherited;

type Output = Box<dyn Any + Send>;

impl JoinSetTracer for Inherited {
    fn trace_future(&self, work: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        match STATEMENT.try_get() {
            Ok(statement) => STATEMENT.scope(statement, work).boxed(),
            Err(_) => work,
        }
    }

    fn trace_block(
        &self,
        work: Box<dyn FnOnce() -> Output + Send>,
    ) -> Box<dyn FnOnce() -> Output + Send> {
        work
    }
}
