//! What sinks write to, besides folders. An outage is a retryable error.

use async_trait::async_trait;
use keelstore_core::{Result, Schema};
use keelstore_formats::Records;
use keelstore_formats::iceberg::{Commit, Metadata};

/// A transactional producer of one topic. Each transaction also stores a **marker**. After an error it must not be
/// used again, and whatever it has sent since its last commit is aborted.
#[async_trait]
pub trait Producer: Send {
    /// The marker of the last transaction that any producer of this name has committed.
    async fn marker(&mut self) -> Result<Option<String>>;
    async fn send(&mut self, records: Records) -> Result<()>;
    async fn commit(&mut self, marker: String) -> Result<()>;
}

/// One version of an Iceberg table's metadata.
pub struct IcebergVersion {
    pub metadata: Metadata,
    /// The URL of its file.
    pub location: Option<String>,
}

/// Where an Iceberg table's commits are decided.
#[async_trait]
pub trait IcebergCatalog: Send + Sync {
    /// Returns `None` if there is no such table.
    async fn load(&mut self) -> Result<Option<IcebergVersion>>;
    async fn create(&mut self, schema: &Schema) -> Result<IcebergVersion>;
    /// Fails with a conflict unless `table`, which is what it has last returned, is still current.
    async fn commit(&mut self, table: &Metadata, commit: &Commit) -> Result<IcebergVersion>;
}
