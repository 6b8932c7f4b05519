//! Carries Keelstore's errors through DataFusion, and classifies DataFusion's own errors.

use std::fmt;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use keelstore_core::{Error, ErrorKind, SqlState};
use tokio::task::JoinError;

/// The prefix that marks a Keelstore error inside a DataFusion error. Only an error's text reaches
/// another node, so the whole error follows the prefix as JSON.
const CARRIED: &str = "Keelstore: ";

#[derive(Debug)]
struct Carried(Error);

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{CARRIED}{}", serde_json::to_string(&self.0).map_err(|_| fmt::Error)?)
    }
}

impl std::error::Error for Carried {}

pub(crate) fn to_datafusion(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(Carried(error)))
}

/// Returns the result of a joined task. A panic or a cancellation of the task becomes an error.
pub fn ended<T>(joined: Result<Result<T, Error>, JoinError>) -> Result<T, Error> {
    joined.unwrap_or_else(|error| {
        Err(match error.try_into_panic() {
            Ok(panic) => Error::from_panic(&*panic),
            Err(_) => Error::unavailable("the server is stopping"),
        })
    })
}

/// Longer messages are truncated. DataFusion's can quote a whole statement, or a constant of any
/// size.
const MESSAGE_BYTES_MAX: usize = 4096;

pub(crate) fn from_datafusion(error: DataFusionError) -> Error {
    let mut error = sort(error);
    if error.message.len() > MESSAGE_BYTES_MAX {
        error.message.truncate(error.message.floor_char_boundary(MESSAGE_BYTES_MAX));
        error.message.push('…');
    }
    error
}

pub(crate) const SPILL_IS_FULL: &str =
    "the temporary files of queries have taken half of the free disk space";

/// How the memory pool starts its refusal if a role's limit is the cause.
pub(crate) const ROLE_MEMORY: &str = "the max_memory of role";

fn node_failed(cause: &str) -> Error {
    Error::unavailable(format!("a node has failed the query: {cause}"))
}

fn sort(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(external) => match external.downcast_ref::<Carried>() {
            Some(Carried(ours)) => ours.clone(),
            None => match external.to_string() {
                cause
                    if let Some(Ok(ours)) =
                        cause.strip_prefix(CARRIED).map(serde_json::from_str) =>
                {
                    ours
                }
                // A gRPC status, which is only text once a second node has forwarded it.
                cause if cause.starts_with("code: '") => node_failed(&cause),
                cause => SqlState::DataException.error(cause),
            },
        },
        DataFusionError::Execution(cause)
            if cause.starts_with("Worker::execute_task timed-out") =>
        {
            node_failed("it was not sent its task in time")
        }
        root if root.to_string().contains(SPILL_IS_FULL) => {
            Error::new(ErrorKind::Exhausted, SPILL_IS_FULL)
        }
        DataFusionError::ResourcesExhausted(cause) if let Some(at) = cause.find(ROLE_MEMORY) => {
            let own = cause[at..].lines().next().unwrap_or_default();
            Error::new(ErrorKind::Exhausted, format!("the query needs more memory than {own}"))
        }
        DataFusionError::ResourcesExhausted(cause) => Error::new(
            ErrorKind::Exhausted,
            format!("the query needs more memory than --memory leaves it: {cause}"),
        ),
        DataFusionError::IoError(cause) => Error::unavailable(format!("the query failed: {cause}")),
        DataFusionError::NotImplemented(cause) => {
            Error::unsupported(format!("this is not supported: {cause}"))
        }
        DataFusionError::ArrowError(arrow, _) => match &**arrow {
            ArrowError::DivideByZero => division_by_zero(),
            ArrowError::ArithmeticOverflow(cause) => SqlState::NumericValueOutOfRange.error(cause),
            other => SqlState::DataException.error(other.to_string()),
        },
        DataFusionError::Execution(cause) => SqlState::DataException.error(cause),
        // DataFusion cannot run the query, although the query may be valid.
        DataFusionError::Internal(cause) => {
            Error::unsupported(format!("this is not supported: {cause}"))
        }
        other => Error::invalid(other.message()),
    }
}

pub(crate) fn division_by_zero() -> Error {
    SqlState::DivisionByZero.error("division by zero")
}

/// Ignores an error of the given `kind` if `excused`, which is true when the statement has IF
/// EXISTS or IF NOT EXISTS.
pub(crate) fn unless(
    excused: bool,
    kind: ErrorKind,
    result: Result<(), Error>,
) -> Result<(), Error> {
    result.or_else(|error| if excused && error.kind == kind { Ok(()) } else { Err(error) })
}

pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    SqlState::InvalidParameterValue.error(message)
}
