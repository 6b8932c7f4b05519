//! What all ports share: their listeners, the services behind them, and direct writes.

pub mod ingest;
pub mod port;
pub mod services;
pub mod settings;
