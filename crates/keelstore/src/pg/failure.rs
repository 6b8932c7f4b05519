//! Errors as PostgreSQL's clients expect them, each with its SQLSTATE.

use keelstore_core::Error;
use pgwire::messages::response::ErrorResponse;

pub enum Failure {
    /// An ordinary error, with the position of the character at fault. Once the client has logged
    /// in, the connection survives this and `ChangedResult`.
    Error(Error, Option<usize>),
    ChangedResult,
    /// An error that ends the connection, with its SQLSTATE and its message.
    Fatal(&'static str, String),
    /// The client has disconnected, so no error can be sent.
    Gone,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error, None)
    }
}

impl From<std::io::Error> for Failure {
    fn from(_: std::io::Error) -> Self {
        Self::Gone
    }
}

/// Returns the fatal error for a client that violates the protocol.
pub fn violation(cause: impl Into<String>) -> Failure {
    Failure::Fatal("08P01", cause.into())
}

impl Failure {
    /// Converts an error's position in `statement` to a position in the client's whole text.
    /// `before` is the part of that text before the statement.
    pub fn placed(self, before: &str, statement: &str) -> Self {
        match self {
            Self::Error(error, None) => {
                let position = error
                    .position
                    .map(|position| before.chars().count() + position.in_text(statement));
                Self::Error(error, position)
            }
            other => other,
        }
    }

    pub fn response(&self, severity: &str) -> ErrorResponse {
        let (code, message) = match self {
            Self::Error(error, _) => (error.state().code(), error.message.as_str()),
            Self::ChangedResult => (
                "0A000",
                "changing a prepared statement's result type is not supported; prepare it again",
            ),
            Self::Fatal(code, message) => (*code, message.as_str()),
            Self::Gone => ("08006", "the connection is broken"),
        };
        let mut fields = vec![(b'S', severity), (b'V', severity), (b'C', code), (b'M', message)];
        // Drivers that see this routine name prepare the statement again.
        fields
            .extend(matches!(self, Self::ChangedResult).then_some((b'R', "RevalidateCachedQuery")));
        let position = if let Self::Error(_, Some(position)) = self {
            Some((b'P', position.to_string()))
        } else {
            None
        };
        // Escape zero bytes: one would end the field, and start another of the user's choosing.
        ErrorResponse::new(
            fields
                .iter()
                .map(|(tag, text)| (*tag, text.replace('\0', "\\0")))
                .chain(position)
                .collect(),
        )
    }
}
