//! The means to test the engine: a plain row-by-row [`Model`] of what a table holds, seeded
//! [`Workload`]s, and a world that lies in memory.

mod model;
mod workload;
mod world;

pub use model::{Event, Model, Row};
pub use workload::{Workload, to_events};
pub use world::MemoryWorld;
