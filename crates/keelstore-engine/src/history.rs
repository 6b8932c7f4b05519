//! A table's history: old checkpoints, and the log after them. Any past position is one of those **bases** and a
//! replay of bounded length.
//!
//! - The log moves from the catalog to the history in one transaction, so each entry is always in one of them.
//! - A base is stored only while its checkpoints are still the present ones, so its files are never unreferenced.
//! - Pieces never change. Each node keeps an `index` of them, and asks the catalog only for what is new.
//!
//! The leader `keep`s the histories. A reader `find`s a moment's position, and `rebuild`s the table there.

mod find;
mod index;
mod keep;
mod rebuild;

pub use find::HistoryReach;
pub(crate) use find::{find, reach, sources_before};
pub(crate) use index::History;
pub use index::Moment;
pub(crate) use keep::{end, give_way, keep, turn_off};
pub(crate) use rebuild::PastSnapshots;
