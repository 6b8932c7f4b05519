//! The server's clients of other systems: Kafka, files, object stores and other deployments.

pub mod bucket;
pub mod deployments;
pub mod files;
pub mod kafka;
pub mod unpack;
