//! A deterministic simulator. It runs the production engine on one thread and in simulated time, in
//! a world that one seed determines, and checks it against a row-by-row model.
//!
//! - `world` is what outlasts a crash: the catalog, the store and the streams. A `process` reaches
//!   it only through calls, and each call can meet `faults`.
//! - A `node` is an engine in a process. A `client` uses it as a user would.
//! - The `oracle` watches what reaches the catalog and the store, and checks each answer.
//! - A `search` draws a `plan` and a `workload` from the seed. A test can instead script the
//!   clients, and pause calls at breakpoints to force one interleaving.
//!
//! A broken guarantee panics in whichever task finds it. `run` turns that panic into the outcome.

mod breakpoint;
mod client;
mod faults;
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

pub use breakpoint::Breakpoint;
pub use client::{Client, Request, load, rows_of};
pub use faults::{Call, Cut, Fate};
pub use model::{Event, Model, Row};
pub use node::{Node, eventually};
pub use plan::source_of;
pub use process::Process;
pub use rare::Rare;
pub use run::{RunOutcome, simulate};
pub use search::{has_a_follower, is_a_cluster, search};
pub use seeds::{Summary, run_seeds};
pub use workload::{Workload, to_events};
pub use world::{Files, Sim, Slot, Topics, starts_in_the_first_format};
