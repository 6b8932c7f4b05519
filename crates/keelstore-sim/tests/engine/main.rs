//! The engine, in a world that lies in memory.

mod damage;
mod format;
mod harness;
mod limits;
mod property;
