//! The engine's external dependencies: I/O, time and randomness. They are passed in, so that tests
//! can run the code that ships in a simulated world.

mod database;
mod location;
mod stream;
mod targets;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_catalog::{Catalog, RemoteServer, SourceDefinition};
use keelstore_core::{Clock, IndexExpressions, Pool, Random, Result, Schema, Summarizers};
use keelstore_formats::Transform;
use keelstore_storage::{Cache, Store};

use super::keyring::Keyring;
pub use database::{
    Database, DatabaseSnapshot, Databases, Lineage, LogPiece, LogStream, SlotStatus, Survey,
};
pub use location::{Archive, Listed, Location, Locations, Pieces, Upload};
pub use stream::{Fetched, PartitionBounds, Streams, Topic, TopicReader, TopicRecord, TopicState};
pub use targets::{IcebergCatalog, IcebergVersion, Producer};

#[derive(Clone)]
pub struct World {
    pub catalog: Arc<dyn Catalog>,
    pub store: Arc<dyn Store>,
    pub cache: Arc<dyn Cache>,
    pub streams: Arc<dyn Streams>,
    pub databases: Arc<dyn Databases>,
    pub locations: Arc<dyn Locations>,
    pub transforms: Arc<dyn Transforms>,
    pub servers: Arc<dyn RemoteServers>,
    pub keyring: Keyring,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
    pub pool: Arc<dyn Pool>,
    /// This node's identity in its cluster. `None` on one machine.
    pub member: Option<Member>,
}

/// A node's place in a cluster.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    /// The address at which other nodes reach this one.
    pub address: String,
    pub peers: Arc<dyn Peers>,
}

/// The transport to the other nodes.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Delivers a request to `Engine::serve_peer` on the node at `address`, and returns the reply.
    /// The call may never return.
    async fn ask(&self, address: &str, request: Vec<u8>) -> Result<PeerReply>;
}

/// A reply as it travels between two nodes.
pub enum PeerReply {
    Json(Bytes),
    /// The rows of a split, in their envelope.
    Rows(Bytes),
}

/// The transport to other deployments.
#[async_trait]
pub trait RemoteServers: Send + Sync {
    /// Returns, in bounded time, the result of that server's
    /// [`Engine::serve_replication`](crate::Engine::serve_replication). A URL that can never work
    /// is invalid input, and any other failure is an outage.
    async fn ask(&self, server: &RemoteServer, request: Vec<u8>) -> Result<Bytes>;
}

/// Compiles the SQL of sources' transforms, of indexes and of live views.
#[async_trait]
pub trait Transforms: IndexExpressions + Summarizers {
    /// Compiles the transform of `source`, which must have one. An error says why the transform
    /// does not fit the table.
    async fn compile(
        &self,
        source: &SourceDefinition,
        table: &Arc<Schema>,
    ) -> Result<Arc<dyn Transform>>;
}
