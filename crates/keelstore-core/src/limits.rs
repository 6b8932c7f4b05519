//! The limits that users can meet. `docs/limits.md` lists them.

/// The maximum size of a request's body, after decompression.
pub const REQUEST_BYTES_MAX: usize = 256 << 20;
/// The maximum size of one input record, and of one stored row.
pub const ROW_BYTES_MAX: usize = 16 << 20;
pub const STATEMENT_BYTES_MAX: usize = 16 << 20;
pub const COLUMNS_MAX: usize = 1600;
/// The maximum nesting depth of JSON values and of parentheses in SQL.
pub const NESTING_MAX: usize = 128;
pub const SHARDS_MAX: u32 = 256;
/// The maximum length of the name of a table, column, view, source, replication or user.
pub const NAME_BYTES_MAX: usize = 255;
