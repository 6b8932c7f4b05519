//! Secondary indexes: from the values of some columns or expressions to the rows that have them.
//!
//! - An index never changes. A segment has its own, among its blocks. A chunk in memory builds its own
//!   when a query first needs it. So a write costs an index nothing.
//! - An index has dead rows too. Each hit is checked against the snapshot's live-row bitmap.
//! - A hit is only a candidate, since a [`key`] may be cut short. The reader must test the row.
//! - Rows that lack an index are reported as such, and the reader scans them.
//!
//! This module has the stored form. `schema::index` has what a table declares, `chunk::index_builder`
//! builds an index, and `index_search` reads a snapshot's indexes.

pub(crate) mod key;
pub(crate) mod page;

pub use key::{IndexKey, KeyRange};
