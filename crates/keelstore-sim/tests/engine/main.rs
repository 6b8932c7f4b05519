//! The engine in the simulator: the random search, and scripts that force one case each.

mod cluster;
mod cold;
mod damage;
mod format;
mod harness;
mod hazards;
mod history;
mod limits;
mod races;
mod replication;
mod search;
mod upgrade;
