//! Errors, classified by what the caller should do next.

mod sql_state;

use std::fmt;

use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

pub use sql_state::SqlState;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an event of a draft cannot be written.
#[derive(Debug)]
pub struct Violation {
    pub event: usize,
    pub message: String,
    pub state: SqlState,
}

impl Violation {
    pub fn new(event: usize, message: String) -> Self {
        Self { event, message, state: SqlState::DataException }
    }

    pub fn of_error(event: usize, error: Error) -> Self {
        Self { event, state: error.state(), message: error.message }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The input is wrong. Fix it.
    Invalid,
    /// The input is past a documented limit. Send less.
    TooLarge,
    NotFound,
    AlreadyExists,
    /// The caller is not logged in, or the user no longer exists.
    Unauthenticated,
    /// The user's rights do not allow the operation.
    Forbidden,
    /// The operation was cancelled or timed out. It wrote no rows.
    Cancelled,
    /// A precondition no longer holds. Read the state again, then decide.
    Conflict,
    /// The table was renamed or its columns changed. Nothing happened; look the table up again.
    Outdated,
    /// Back-pressure. Nothing happened; retry later.
    Busy,
    /// Something that the server depends on has failed. Nothing happened; retry later.
    Unavailable,
    /// The request may or may not have taken effect. Only resending the same request can resolve
    /// that.
    OutcomeUnknown,
    /// Memory or disk is used up. An operator must free or add capacity.
    Exhausted,
    /// Stored data is damaged, or newer than this program.
    Corrupt,
    Bug,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The SQLSTATE code. `None` means the default code for `kind`.
    pub state: Option<SqlState>,
    /// Where the cause is in the statement's text.
    pub position: Option<TextPosition>,
}

/// A position in a statement's text. Lines and characters are counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextPosition {
    pub line: u32,
    pub column: u32,
}

impl TextPosition {
    /// Converts a position within a fragment to a position within the whole text. `start` is where
    /// the fragment begins.
    pub fn counted_from(self, start: Self) -> Self {
        let column = if self.line == 1 { start.column + self.column - 1 } else { self.column };
        Self { line: start.line + self.line - 1, column }
    }

    /// The number of the character at this position of `text`, counted from 1.
    pub fn in_text(self, text: &str) -> usize {
        let before = text.split_inclusive('\n').take(self.line as usize - 1);
        before.map(|line| line.chars().count()).sum::<usize>() + self.column as usize
    }
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), state: None, position: None }
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Forbidden, message)
    }

    pub fn with_state(self, state: SqlState) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Sets the SQLSTATE code of an [`ErrorKind::Invalid`] error that has none yet. Other errors
    /// are returned unchanged.
    pub fn or_state(self, state: SqlState) -> Self {
        let is_general = self.state.is_none() && self.kind == ErrorKind::Invalid;
        if is_general { self.with_state(state) } else { self }
    }

    pub fn state(&self) -> SqlState {
        self.state.unwrap_or_else(|| SqlState::of_kind(self.kind))
    }

    /// Refuses a statement or a value that is past a stated limit.
    pub fn past_limit(message: impl Into<String>) -> Self {
        SqlState::ProgramLimitExceeded.error(message)
    }

    /// Refuses what Keelstore does not implement. The message names it.
    pub fn unsupported(message: impl Into<String>) -> Self {
        SqlState::FeatureNotSupported.error(message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::TooLarge, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn outdated() -> Self {
        Self::new(ErrorKind::Outdated, "the table was altered meanwhile; try again")
    }

    pub fn busy() -> Self {
        Self::new(ErrorKind::Busy, "writes are arriving faster than they can be applied; try again")
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn corrupt(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Corrupt, message)
    }

    pub fn bug(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Bug, message)
    }

    /// `kind` is what was looked for, such as "table".
    pub fn not_found(kind: &str, name: &str) -> Self {
        let state = match kind {
            "table" | "view" | "sequence" => SqlState::UndefinedTable,
            "schema" => SqlState::InvalidSchemaName,
            "column" => SqlState::UndefinedColumn,
            "savepoint" => SqlState::InvalidSavepoint,
            "prepared statement" => SqlState::InvalidStatementName,
            "portal" | "cursor" => SqlState::InvalidCursorName,
            _ => SqlState::UndefinedObject,
        };
        Self::new(ErrorKind::NotFound, format!("{kind} {name:?} does not exist")).with_state(state)
    }

    pub fn already_exists(kind: &str, name: &str) -> Self {
        let state = match kind {
            "table" | "view" | "sequence" => SqlState::DuplicateTable,
            "schema" => SqlState::DuplicateSchema,
            "cursor" => SqlState::DuplicateCursor,
            "prepared statement" => SqlState::DuplicatePreparedStatement,
            _ => SqlState::DuplicateObject,
        };
        Self::new(ErrorKind::AlreadyExists, format!("{kind} {name:?} already exists"))
            .with_state(state)
    }

    /// Turns the payload of a caught panic into an error.
    pub fn from_panic(panic: &(dyn std::any::Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Self::bug(text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("panic"))
    }

    /// Prefixes the message with the place where the error happened.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Busy | ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// An Arrow error counts as a bug, because Arrow's kernels only see validated data. Code that reads
/// user input or stored bytes must map its Arrow errors itself.
impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::bug(error.to_string())
    }
}
