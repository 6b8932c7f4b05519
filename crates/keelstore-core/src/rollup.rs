//! A **rollup**: the partial aggregates that one shard keeps for a live view.
//!
//! - A rollup maps keys to **amounts**: integers, each in a numbered slot. SQL decides what both mean.
//! - It is linear in the rows. A row that arrives adds its amounts, and a row that goes subtracts the same.
//!   So no order of events, and no move between chunks, leaves a trace.
//! - An entry whose amounts are all zero does not exist.
//! - A key's first byte is its **family**.
//!
//! `summing` turns a [`Difference`](crate::Difference) into a `tally`, which is a rollup in a hash table. A
//! sorted tally is a `run` of `page`s. A rollup is the sum of a few runs, which `merge` reads as one.

mod merge;
mod page;
mod run;
mod summing;
mod tally;
#[cfg(test)]
mod tests;

pub use merge::Merge;
pub use page::{read_amounts, write_amount};
pub use run::{Pages, Run, RunPiece};
pub use summing::{Progress, Summarizers, Summing};
pub use tally::{Family, Tally};

/// A slot, and what it holds.
pub type Amount = (u64, i128);
