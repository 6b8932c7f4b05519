//! A shard's checkpoint: its segments, which of their rows are live, and the position applied.
//!
//! - A checkpoint's position is that of the snapshot it was written from.
//! - It contains exactly that snapshot's live rows, so the log up to there is no longer needed.
//! - It is published by one compare-and-swap, after all its files are durable.
//!
//! Flush and compaction are one step. `plan` chooses segments to rewrite, and `write` copies their
//! live rows, with those in memory, into new ones. So a row is dropped only by a checkpoint in
//! which it is dead, and a row that is flushed and compacted at once is written once.

mod check;
mod fetch;
mod live;
mod load;
mod plan;
mod reshard;
mod rollups;
mod segments;
mod write;

pub use check::{CheckResult, check};
pub use fetch::fetch;
pub use load::load;
pub use plan::{compaction_debt_bytes, compaction_is_due};
pub use reshard::reshard;
pub use rollups::{StoredRollup, StoredRollups, covered};
pub use write::{CheckpointJob, PublishedCheckpoint, write, write_private};
