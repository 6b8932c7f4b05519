//! Lets work that never awaits, such as planning or a slow function, notice that its statement has been cancelled.

use std::any::Any;

use datafusion::common::runtime::JoinSetTracer;
use futures::FutureExt;
use futures::future::BoxFuture;
use keelstore_core::Result;
use keelstore_engine::StatementCanceller;
use tokio::time::Instant;

tokio::task_local! {
    static STATEMENT: (StatementCanceller, Option<Instant>);
}

/// Runs `work` as a part of the statement that has this canceller and deadline.
pub(crate) fn within<T>(
    canceller: StatementCanceller,
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> impl Future<Output = T> {
    STATEMENT.scope((canceller, deadline), work)
}

pub(crate) fn time_out(canceller: &StatementCanceller) {
    canceller.stop("by statement_timeout");
}

/// Fails if the current task's statement has been cancelled, or is past its deadline.
pub(crate) fn check() -> Result<()> {
    let check = |(canceller, deadline): &(StatementCanceller, Option<Instant>)| {
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            time_out(canceller);
        }
        canceller.check()
    };
    STATEMENT.try_with(check).unwrap_or(Ok(()))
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
