//! Errors as PostgreSQL's clients expect them, each with its SQLSTATE.

use keelstore_core::Error;
use pgwire::messages::response::ErrorResponse;

pub enum Failure {
    /// Once it has begun, the connection outlives this and the next. The number is that of the
    /// character at fault.
    Error(Error, Option<usize>),
    ChangedResult,
    /// With its SQLSTATE. It ends the connection.
    Fatal(&'static str, String),
    /// There is nobody left to tell.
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

/// A client that does not keep to the protocol.
pub fn violation(cause: impl Into<String>) -> Failure {
    Failure::Fatal("08P01", cause.into())
}

impl Failure {
    /// Gives an error the place that it has in a client's text. `before` is what that has before the
    /// statement.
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
        // Drivers that see this prepare the statement again.
        fields
            .extend(matches!(self, Self::ChangedResult).then_some((b'R', "RevalidateCachedQuery")));
        let position = if let Self::Error(_, Some(position)) = self {
            Some((b'P', position.to_string()))
        } else {
            None
        };
        // A zero byte would end the field, and start one of the user's choosing.
        ErrorResponse::new(
            fields
                .iter()
                .map(|(tag, text)| (*tag, text.replace('\0', "\\0")))
                .chain(position)
                .collect(),
        )
    }
}
