//! What all of a process's tables and sources share.

use std::sync::Arc;

use keelstore_core::{ErrorKind, Result, ShardId, TableId};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Notify, RwLock, Semaphore};

use crate::cluster::{Cluster, LOCAL};
use crate::collect::Garbage;
use crate::read::Pins;
use crate::round::Offers;
use crate::statements::Statements;
use crate::{FileName, Memory, Settings, World};

pub(crate) struct Node {
    pub world: World,
    pub settings: Settings,
    pub memory: Arc<Memory>,
    /// Where tables and sources run, whichever runtime's statement has created them.
    pub runtime: Handle,
    /// Bounds the checkpoints being written, so that they leave cores to writes and queries.
    pub checkpoint_turns: Semaphore,
    /// Bounds the segments that are in memory on their way from the store to the cache.
    pub download_turns: Semaphore,
    pub garbage: Garbage,
    /// Held for reading by whoever reads a checkpoint's files; no collector then deletes any.
    pub file_pins: RwLock<()>,
    /// Each running query holds a clone.
    pub queries: Arc<()>,
    pub statements: Arc<Statements>,
    /// The writer of commits to several tables, and its last sequence number.
    pub joint_writer: Mutex<Option<(u64, u64)>>,
    pub pins: Pins,
    pub offers: Offers,
    /// One of its own tasks has changed a definition, which need not wait for the next pulse.
    pub changed: Notify,
    /// `None` on one machine.
    pub cluster: Option<Cluster>,
}

impl Node {
    pub fn new(world: World, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            memory: Memory::new(settings.memory_bytes),
            checkpoint_turns: Semaphore::new(world.pool.parallelism().div_ceil(2)),
            runtime: Handle::current(),
            download_turns: Semaphore::new(world.pool.parallelism()),
            garbage: Garbage::default(),
            pins: Pins::default(),
            offers: Offers::default(),
            changed: Notify::new(),
            cluster: world.member.clone().map(|member| Cluster::new(member, world.random.next())),
            file_pins: RwLock::default(),
            queries: Arc::default(),
            statements: Arc::default(),
            joint_writer: Mutex::default(),
            world,
            settings,
        })
    }

    pub fn name(&self) -> &str {
        self.cluster.as_ref().map_or(LOCAL, |cluster| &cluster.member.name)
    }

    pub fn is_steward(&self) -> bool {
        self.cluster.as_ref().is_none_or(Cluster::is_steward)
    }

    /// Whether this node's replica is the one that writes the shard's checkpoints.
    pub fn is_preferred(&self, table: TableId, shard: ShardId) -> bool {
        let is_it = |cluster: &Cluster| cluster.view().preferred(table, shard) == Some(self.name());
        self.cluster.as_ref().is_none_or(is_it)
    }

    /// The free disk beyond the reserve and beyond what flushing the rows in memory needs. A flush
    /// writes its rows twice, to a segment and to the cache.
    pub fn spare_disk_bytes(&self) -> u64 {
        let needed = self.settings.disk_reserve_bytes.saturating_add(2 * self.memory.rows_bytes());
        self.world.cache.free_bytes().unwrap_or(u64::MAX).saturating_sub(needed)
    }

    /// Pauses a checkpoint between two chunks while a query runs, unless writers need its memory.
    /// A low thread priority would not do: the scheduler then leaves the query's threads sharing
    /// the other cores.
    pub async fn give_way_to_queries(&self) {
        if Arc::strong_count(&self.queries) > 1 && !self.memory.is_short() {
            tokio::time::sleep(self.settings.tick / 10).await;
        }
    }

    /// Nothing may name these files, now or later. Another node may still be reading them, so in a
    /// cluster they stay for a while.
    pub fn discard(&self, files: impl IntoIterator<Item = FileName>) {
        let grace = self.cluster.as_ref().map(|_| self.settings.lease());
        self.garbage.add(files, grace.unwrap_or_default());
    }

    /// Sends a catalog transaction until its outcome is known. It must be harmless to repeat.
    ///
    /// Once an attempt's outcome is unknown, a later one that fails proves nothing, and nor would a
    /// look-up: the first may still land. Only an answer from the catalog settles it.
    pub async fn settle<T, F>(&self, mut send: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut in_doubt = false;
        loop {
            match send().await {
                Err(error)
                    if error.kind == ErrorKind::OutcomeUnknown
                        || in_doubt && error.is_retryable() =>
                {
                    if !std::mem::replace(&mut in_doubt, true) {
                        tracing::warn!(
                            error = error.message,
                            "a commit's outcome is unknown; sending it again"
                        );
                    }
                    tokio::time::sleep(self.settings.tick / 10).await;
                }
                Err(mut error) if in_doubt && error.kind != ErrorKind::Conflict => {
                    error.kind = ErrorKind::OutcomeUnknown;
                    return Err(error);
                }
                settled => return settled,
            }
        }
    }
}
