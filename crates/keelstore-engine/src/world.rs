//! Everything that the engine does not decide itself. It is handed in, so that tests can run the
//! very code that ships in a world of their own.

mod location;
mod stream;

use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::{Error, Micros, Result, Schema};
use keelstore_formats::Transform;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use location::{Archive, Listed, Location, Locations, Pieces, Upload};
pub use stream::{
    Fetched, Offsets, PartitionBounds, Record, Registry, Secret, Streams, Topic, TopicAddress,
    TopicReader, TopicState,
};

use crate::catalog::Catalog;
use crate::{Answer, Ask, SourceDefinition};

#[derive(Clone)]
pub struct World {
    pub catalog: Arc<dyn Catalog>,
    pub store: Arc<dyn Store>,
    pub cache: Arc<dyn Cache>,
    pub streams: Arc<dyn Streams>,
    pub locations: Arc<dyn Locations>,
    pub transforms: Arc<dyn Transforms>,
    pub servers: Arc<dyn Servers>,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
    pub pool: Arc<dyn Pool>,
    /// `None` on one machine.
    pub member: Option<Member>,
}

/// A node's place in a cluster.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    /// Where the others reach it.
    pub address: String,
    pub peers: Arc<dyn Peers>,
}

/// The way to the other nodes.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Gives what that node's [`Engine::answer`](crate::Engine::answer) does. It may never return.
    async fn ask(&self, address: &str, ask: Ask) -> Result<Answer>;
}

/// Another deployment, and who to be there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub url: String,
    pub user: Option<String>,
    pub password: Option<Secret>,
}

/// The way to other deployments.
#[async_trait]
pub trait Servers: Send + Sync {
    /// Gives what that one's [`Engine::serve_copy`](crate::Engine::serve_copy) does, in bounded
    /// time. A URL that can never work is invalid input, and any other failure an outage.
    async fn ask(&self, server: &Server, request: Vec<u8>) -> Result<Bytes>;
}

/// Durable files that never change.
#[async_trait]
pub trait Store: Send + Sync {
    /// Writes a new file from these pieces. It is durable once this returns.
    async fn put(&self, path: &str, pieces: Vec<Bytes>) -> Result<()>;
    /// A file that is missing, or shorter than the range, is corruption.
    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes>;
    /// Deleting a missing file succeeds.
    async fn delete(&self, path: &str) -> Result<()>;
    /// The paths of the files in a folder, in order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;
}

/// Disposable local files, read through memory maps. Its calls block, so they run in the pool.
pub trait Cache: Send + Sync {
    fn create(&self, path: &str) -> io::Result<Box<dyn io::Write + Send>>;
    /// The bytes stay valid after the file is deleted or created anew.
    fn map(&self, path: &str) -> io::Result<Bytes>;
    fn delete(&self, path: &str) -> io::Result<()>;
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    /// This one is quick enough to call anywhere.
    fn free_bytes(&self) -> io::Result<u64>;
}

/// Turns the SQL of sources' transforms into something that runs.
#[async_trait]
pub trait Transforms: Send + Sync {
    /// The source has a transform. An error says how it does not suit the table.
    async fn compile(
        &self,
        source: &SourceDefinition,
        table: &Arc<Schema>,
    ) -> Result<Arc<dyn Transform>>;
}

/// The time of day. It may jump. Timeouts use Tokio's clock, which tests can pause.
pub trait Clock: Send + Sync {
    fn now(&self) -> Micros;
}

pub trait Random: Send + Sync {
    fn next(&self) -> u64;
}

/// Runs work that computes for long or blocks.
pub trait Pool: Send + Sync {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);
    /// How many jobs are worth running at once.
    fn parallelism(&self) -> usize;
}

impl dyn Pool {
    /// Starts `job` at once. A panic in it becomes an error.
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.spawn(Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(job));
            let _ = sender.send(result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))));
        }));
        async {
            receiver.await.unwrap_or_else(|_| Err(Error::unavailable("the server is stopping")))
        }
    }
}
