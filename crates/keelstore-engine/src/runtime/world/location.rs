//! Users' own files, in a local folder or in an object store. An outage is a retryable error.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_catalog::RestCatalog;
use keelstore_core::{Micros, Result};
use keelstore_formats::{Cutting, Piece};

use super::targets::IcebergCatalog;

pub trait Locations: Send + Sync {
    /// Opens a file or a folder. It checks that the URL is allowed, but does not connect yet.
    fn open(&self, url: &str) -> Result<Arc<dyn Location>>;
    /// Opens a backup's or a sink's folder. It checks that the URL is allowed, but does not connect yet.
    /// If it `is_private`, local files are hidden from the machine's other users.
    fn archive(&self, url: &str, is_private: bool) -> Result<Arc<dyn Archive>>;
    /// Opens a table in a REST catalog, without connecting yet. The other arguments are for creating it.
    fn iceberg_catalog(
        &self,
        catalog: &RestCatalog,
        location: Option<String>,
        format_version: u8,
    ) -> Result<Box<dyn IcebergCatalog>>;
}

/// A folder for a backup, or for an Iceberg table.
#[async_trait]
pub trait Archive: Send + Sync {
    /// The absolute URL, under which other programs find the folder.
    fn url(&self) -> Result<String>;
    /// Lists the files directly in the folder, with their sizes. A missing folder counts as empty.
    async fn list(&self) -> Result<BTreeMap<String, u64>>;
    async fn get(&self, name: &str) -> Result<Option<Bytes>>;
    /// Writes a file atomically and durably, unless one of that name exists. Returns whether it
    /// wrote the file. Anything that a crash leaves behind has a name that starts with `name`.
    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool>;
    /// Like `create`, but it replaces a file of that name.
    async fn replace(&self, name: &str, bytes: Bytes) -> Result<()>;
    /// Deleting a missing file succeeds.
    async fn delete(&self, name: &str) -> Result<()>;
}

/// A file, or a folder of them.
#[async_trait]
pub trait Location: Send + Sync {
    /// Lists the file itself, or all files at any depth below the folder.
    async fn list(&self) -> Result<Vec<Listed>>;
    async fn read(&self, file: &Listed, cutting: &Cutting) -> Result<Box<dyn Pieces>>;
    /// Starts writing the file, replacing any that exists.
    async fn create(&self) -> Result<Box<dyn Upload>>;
}

#[derive(Clone, Debug)]
pub struct Listed {
    /// The path relative to the folder. It is empty if the location is the file itself.
    pub path: String,
    /// A value that changes whenever the file does.
    pub version: String,
    pub modified: Micros,
}

impl Listed {
    /// Whether a name starts with `.` or `_`. Other programs use such names for unfinished files
    /// and metadata.
    pub fn is_hidden(name: &str) -> bool {
        name.starts_with(['.', '_'])
    }
}

#[async_trait]
pub trait Pieces: Send {
    /// Returns a bounded number of whole records. If the rest of the file cannot be parsed, the
    /// error is invalid input.
    async fn next(&mut self) -> Result<Option<Piece>>;
}

/// A file that is being written. It appears, complete, only once `finish` has returned.
#[async_trait]
pub trait Upload: Send {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<()>;
    async fn finish(self: Box<Self>) -> Result<()>;
}
