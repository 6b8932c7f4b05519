//! Errors as PostgreSQL's clients expect them, each with its SQLSTATE.

use keelstore_core::{Error, ErrorKind};
use pgwire::messages::response::ErrorResponse;

pub enum Failure {
    /// Once it has begun, the connection outlives this.
    Error(Error),
    /// With its SQLSTATE. It ends the connection.
    Fatal(&'static str, String),
    /// There is nobody left to tell.
    Gone,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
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

/// Most of DataFusion's errors differ only in their words. The phrase that comes first decides,
/// since a user's own text mostly follows it.
const INVALID: [(&str, &str); 27] = [
    ("syntax error", "42601"),
    ("takes one statement", "42601"),
    ("No field named", "42703"),
    ("has no column", "42703"),
    ("Ambiguous reference", "42702"),
    ("Invalid function", "42883"),
    ("No function matches", "42883"),
    ("is not a type", "42704"),
    ("Cannot coerce", "42804"),
    ("Cannot infer common", "42804"),
    ("must be in GROUP BY", "42803"),
    ("is a view, not", "42809"),
    ("is a table, not", "42809"),
    ("there is no parameter", "42P02"),
    ("division by zero", "22012"),
    ("overflow", "22003"),
    ("is not a valid", "22P02"),
    ("Cast error", "22P02"),
    ("is not UTF-8", "22021"),
    (" cells for ", "22P04"),
    ("it is NOT NULL", "23502"),
    ("is missing or NULL", "23502"),
    ("the transaction has failed", "25P02"),
    ("that this transaction holds", "25000"),
    ("is read-only", "25006"),
    ("not supported", "0A000"),
    ("past the limit", "54000"),
];

/// What stands in quotes is a user's name or value, which may hold any of the phrases.
fn without_quoted(message: &str) -> String {
    let (mut words, mut chars) = (String::new(), message.chars());
    while let Some(next) = chars.next() {
        let is_apostrophe = next == '\'' && words.ends_with(char::is_alphanumeric);
        words.push(next);
        if !matches!(next, '"' | '\'') || is_apostrophe {
            continue;
        }
        while let Some(quoted) = chars.next().filter(|&quoted| quoted != next) {
            if quoted == '\\' && next == '"' {
                chars.next();
            }
        }
    }
    words
}

fn sqlstate(Error { kind, message }: &Error) -> &'static str {
    use ErrorKind as K;
    let subject = message.split_once(" \"").map_or("", |(subject, _)| subject);
    match (kind, subject) {
        (K::Invalid, _) => {
            let words = without_quoted(message);
            let found =
                INVALID.iter().filter_map(|&(phrase, code)| Some((words.find(phrase)?, code)));
            match found.min() {
                Some((_, "22P02")) if message.ends_with("out of range") => "22003",
                Some((_, code)) => code,
                None if message.starts_with("record ") => "22000",
                None => "42000",
            }
        }
        (K::NotFound, "table" | "view") => "42P01",
        (K::NotFound, "column") => "42703",
        (K::NotFound, "savepoint") => "3B001",
        (K::NotFound, "prepared statement") => "26000",
        (K::NotFound, "portal") => "34000",
        (K::NotFound, _) => "42704",
        (K::AlreadyExists, "table" | "view") => "42P07",
        (K::AlreadyExists, "prepared statement") => "42P05",
        (K::AlreadyExists, _) => "42710",
        (K::TooLarge, _) => "54000",
        (K::Unauthenticated, _) if message.contains("password is wrong") => "28P01",
        (K::Unauthenticated, _) => "28000",
        (K::Forbidden, _) if message.starts_with("a read-only") => "25006",
        (K::Forbidden, _) => "42501",
        (K::Cancelled, _) => "57014",
        (K::Conflict | K::Outdated, _) => "40001",
        (K::OutcomeUnknown, _) => "40003",
        (K::Busy, _) => "53000",
        (K::Exhausted, _) => "53200",
        (K::Unavailable, _) => "58000",
        (K::Corrupt, _) => "XX001",
        (K::Bug, _) => "XX000",
    }
}

/// Drivers that see this prepare the statement again.
pub const CHANGED_RESULT: &str =
    "changing a prepared statement's result type is not supported; prepare it again";

impl Failure {
    pub fn response(&self, severity: &str) -> ErrorResponse {
        let (code, message) = match self {
            Self::Error(error) => (sqlstate(error), error.message.as_str()),
            Self::Fatal(code, message) => (*code, message.as_str()),
            Self::Gone => ("08006", "the connection is broken"),
        };
        let mut fields = vec![(b'S', severity), (b'V', severity), (b'C', code), (b'M', message)];
        fields.extend((message == CHANGED_RESULT).then_some((b'R', "RevalidateCachedQuery")));
        // A zero byte would end the field, and start one of the user's choosing.
        ErrorResponse::new(
            fields.iter().map(|(tag, text)| (*tag, text.replace('\0', "\\0"))).collect(),
        )
    }
}
