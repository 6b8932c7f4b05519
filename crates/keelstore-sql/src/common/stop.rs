//! Lets work that never awaits, such as planning, notice that its statement has been cancelled.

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
