//! What the machine provides: threads that may block, child processes, and TLS.

pub mod address;
pub mod blocking;
pub mod child;
pub mod identity;
pub mod tls;
