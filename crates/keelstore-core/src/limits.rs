//! The limits that users can meet. `docs/limits.md` lists them.

/// A request's body, after decompression.
pub const REQUEST_BYTES_MAX: usize = 256 << 20;
/// One input record, and one stored row.
pub const ROW_BYTES_MAX: usize = 16 << 20;
pub const STATEMENT_BYTES_MAX: usize = 16 << 20;
pub const COLUMNS_MAX: usize = 1600;
/// Of JSON values and of SQL's parentheses.
pub const NESTING_MAX: usize = 128;
pub const SHARDS_MAX: u32 = 256;
/// Of a table, a column, a view, a source, a replication or a user.
pub const NAME_BYTES_MAX: usize = 255;
