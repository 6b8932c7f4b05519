//! Runs the engine that ships in a world that one seed decides, on one thread and in simulated
//! time, and holds it to a row-by-row model.
//!
//! - `world` is what outlasts a crash: the catalog, the store and the streams. A `process` reaches
//!   it only through calls, and each call can meet `faults`.
//! - A `node` is an engine in a process. A `client` uses it as a user would.
//! - The `oracle` watches what reaches the catalog and the store, and judges each answer.
//! - A `search` draws a `plan` and a `workload` from the seed. A test can instead script the
//!   clients, and hold calls back to force one interleaving.
//!
//! A broken guarantee is a panic, in whatever task finds it. `run` turns that into the outcome.

mod client;
mod faults;
mod hold;
mod model;
mod node;
mod oracle;
mod plan;
mod process;
mod rare;
mod run;
mod search;
mod seeds;
mod workload;
mod world;

pub use client::{Client, Request, rows_of};
pub use faults::{Call, Cut, Fate};
pub use hold::Hold;
pub use model::{Event, Model, Row};
pub use node::{Node, eventually};
pub use plan::source_of;
pub use process::Process;
pub use rare::Rare;
pub use run::{Outcome, simulate};
pub use search::{has_a_follower, is_a_cluster, search};
pub use seeds::{Summary, run_seeds};
pub use workload::{Workload, to_events};
pub use world::{Files, Sim, Slot, Topics};
