//! Removes data that is no longer needed: `collector` in the background, and `vacuum` on demand.

mod collector;
mod vacuum;

pub(crate) use collector::Collector;
pub(crate) use vacuum::vacuum;
