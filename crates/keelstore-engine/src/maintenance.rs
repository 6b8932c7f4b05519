//! Work on a table's files that changes no answer. `collector` removes unneeded data in the background,
//! `vacuum` does so on demand, and `reshard` changes the number of shards.

mod collector;
pub(crate) mod reshard;
mod vacuum;

pub(crate) use collector::Collector;
pub(crate) use vacuum::vacuum;
