//! Users' own files, in a local folder or in an object store. An outage is a retryable error.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::{Micros, Result};
use keelstore_formats::{Cutting, Piece};

pub trait Locations: Send + Sync {
    /// Checks that the URL may be used, and connects to nothing yet.
    fn open(&self, url: &str) -> Result<Arc<dyn Location>>;
    /// Likewise.
    fn archive(&self, url: &str) -> Result<Arc<dyn Archive>>;
}

/// A folder for a backup.
#[async_trait]
pub trait Archive: Send + Sync {
    /// The files directly in it, with their sizes. One that does not exist has none.
    async fn list(&self) -> Result<BTreeMap<String, u64>>;
    async fn get(&self, name: &str) -> Result<Option<Bytes>>;
    /// Writes a file, whole and durably or not at all, unless there is one of that name. Gives
    /// whether there was none. Whatever a crash leaves behind has a name that starts with this one.
    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool>;
    /// Deleting a missing file succeeds.
    async fn delete(&self, name: &str) -> Result<()>;
}

/// A file, or a folder of them.
#[async_trait]
pub trait Location: Send + Sync {
    /// The file itself, or all those at any depth below the folder.
    async fn list(&self) -> Result<Vec<Listed>>;
    async fn read(&self, file: &Listed, cutting: &Cutting) -> Result<Box<dyn Pieces>>;
    /// Writes the file, in the place of any that is there.
    async fn create(&self) -> Result<Box<dyn Upload>>;
}

#[derive(Clone, Debug)]
pub struct Listed {
    /// From the folder; empty for the file itself.
    pub path: String,
    /// Differs once the file has changed.
    pub version: String,
    pub modified: Micros,
}

impl Listed {
    /// Writers give such names to their unfinished files and their notes.
    pub fn is_hidden(name: &str) -> bool {
        name.starts_with(['.', '_'])
    }
}

#[async_trait]
pub trait Pieces: Send {
    /// A bounded number of whole records. A file that cannot be read on is invalid input.
    async fn next(&mut self) -> Result<Option<Piece>>;
}

/// The file is there whole once `finish` has returned, and until then not at all.
#[async_trait]
pub trait Upload: Send {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<()>;
    async fn finish(self: Box<Self>) -> Result<()>;
}
