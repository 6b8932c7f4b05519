//! The server's clients of other systems: Kafka, PostgreSQL, files, object stores, Iceberg catalogs and other deployments.

pub mod bucket;
pub mod deployments;
pub mod files;
pub mod http;
mod iceberg;
pub mod kafka;
pub mod postgres;
pub mod unpack;
