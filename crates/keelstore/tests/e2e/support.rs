//! What the tests start and drive: servers, services and clients. It has no test of its own.

pub mod broker;
pub mod certificate;
pub mod connect;
pub mod docs;
pub mod fault_proxy;
pub mod file_source;
pub mod ledger;
pub mod mirror;
pub mod nodes;
pub mod ports;
pub mod postgresql;
pub mod programs;
pub mod registry;
pub mod replication;
pub mod s3;
pub mod s3_front;
pub mod server;
pub mod slt;
pub mod sources;
