//! Carries our errors through DataFusion, and sorts its own.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use keelstore_core::{Error, ErrorKind};
use tokio::task::JoinError;

pub(crate) fn to_datafusion(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// The result of a task that has ended, in whatever way.
pub fn ended<T>(joined: Result<Result<T, Error>, JoinError>) -> Result<T, Error> {
    joined.unwrap_or_else(|error| {
        Err(match error.try_into_panic() {
            Ok(panic) => Error::from_panic(&*panic),
            Err(_) => Error::unavailable("the server is stopping"),
        })
    })
}

const CRASHED: &str = "a task has panicked: ";

/// It is known by its text, which is all that reaches another node.
pub(crate) fn crashed(panic: Error) -> DataFusionError {
    to_datafusion(Error::bug(format!("{CRASHED}{}", panic.message)))
}

/// Its messages can quote a whole statement, or a constant of any size.
const MESSAGE_BYTES_MAX: usize = 4096;

pub(crate) fn from_datafusion(error: DataFusionError) -> Error {
    let mut error = sort(error);
    if error.message.len() > MESSAGE_BYTES_MAX {
        error.message.truncate(error.message.floor_char_boundary(MESSAGE_BYTES_MAX));
        error.message.push('…');
    }
    error
}

fn node_failed(cause: &str) -> Error {
    Error::unavailable(format!("a node has failed the query: {cause}"))
}

fn sort(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(external) => match external.downcast_ref::<Error>() {
            Some(ours) => ours.clone(),
            None => match external.to_string() {
                // A gRPC status, which is mere text once a second node has passed it on.
                cause if cause.starts_with("code: '") => node_failed(&cause),
                cause if cause.starts_with(CRASHED) => Error::bug(cause),
                cause => Error::invalid(cause),
            },
        },
        DataFusionError::Execution(cause)
            if cause.starts_with("Worker::execute_task timed-out") =>
        {
            node_failed("it was not sent its task in time")
        }
        DataFusionError::ResourcesExhausted(cause) => Error::new(
            ErrorKind::Exhausted,
            format!("the query needs more memory than --memory leaves it: {cause}"),
        ),
        DataFusionError::IoError(cause) => Error::unavailable(format!("the query failed: {cause}")),
        DataFusionError::Plan(message) => {
            let table = message
                .strip_prefix("table 'keelstore.")
                .and_then(|m| m.strip_suffix("' not found"));
            match table {
                Some(table) => {
                    Error::not_found("table", table.strip_prefix("public.").unwrap_or(table))
                }
                None => Error::invalid(message),
            }
        }
        DataFusionError::ArrowError(arrow, _) => Error::invalid(match &**arrow {
            ArrowError::DivideByZero => "division by zero".to_owned(),
            other => other.to_string(),
        }),
        // Its "internal" errors are mostly queries that it cannot run, and are the caller's too.
        other => Error::invalid(other.message()),
    }
}
