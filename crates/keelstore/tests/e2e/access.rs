//! Privileges, row-level security and the limits of roles.

mod concurrent;
mod lifetime;
mod like_postgresql;
mod limits;
mod owners;
mod ways;
