//! Reads the [secondary indexes](crate::secondary) of a snapshot.

mod first_rows;
mod hits;
mod search;
#[cfg(test)]
mod tests;

pub use first_rows::IndexOrder;
pub use hits::Hits;
pub use search::{IndexCondition, IndexSearch, IndexedParts};
