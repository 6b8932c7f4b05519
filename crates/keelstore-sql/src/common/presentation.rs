//! The kinds of client that a result can be formatted for.

/// The kind of client that reads a result. It decides how to represent values that Arrow has no
/// type for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Presentation {
    /// PostgreSQL's protocol. NUMERICs, row values and nested arrays are sent as text.
    Postgres,
    /// JSON or CSV. A NUMERIC is sent as text.
    #[default]
    Text,
    /// Arrow. A computed NUMERIC is sent as a decimal with a fixed scale.
    Arrow,
    /// Likewise, and an interval is sent as text.
    Parquet,
}
