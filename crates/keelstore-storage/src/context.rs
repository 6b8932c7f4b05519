//! What storage needs from the rest of the program: once for the node, and once for each table.

mod deletions;
mod epochs;
mod latest;
mod new_files;
mod open_segments;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use bytes::Bytes;
use keelstore_catalog::{Catalog, FileName, FormatVersion, SegmentRecord, TableRecord};
use keelstore_core::{Error, IndexExpressions, Pool, Random, Result, Summarizers, TableId};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};

pub use deletions::DeletionQueue;
pub use epochs::Epochs;
pub use latest::LatestCheckpoints;
pub use new_files::NewFiles;
pub(crate) use open_segments::SegmentUse;

use crate::cache::{BlockCache, CacheMetrics, CacheSettings};
use crate::files::{Cache, Store};
use open_segments::{LastFields, OpenSegments};

/// The most fetches from the store at one time, however small they are.
const FETCHES_MAX: u32 = 256;

#[derive(Clone, Debug)]
pub struct StorageSettings {
    pub cache: CacheSettings,
    /// The memory for blocks on their way from the store to the cache.
    pub fetch_bytes_max: u64,
    pub chunk_rows_max: usize,
    pub chunk_bytes_max: usize,
    pub segment_rows_max: usize,
    pub segment_bytes_max: u64,
    /// A shard with this many small segments compacts some of them.
    pub small_segments_max: usize,
    /// The free space on the cache's disk that writes must leave.
    pub disk_reserve_bytes: u64,
    /// The longest that a checkpoint pauses between two chunks when it yields to queries.
    pub yield_pause: Duration,
    /// How long to wait before a catalog transaction whose outcome is unknown is sent again.
    pub retry_pause: Duration,
    /// How long a discarded file is kept in a cluster, because another node may still be reading
    /// it. `None` on one machine.
    pub shared_for: Option<Duration>,
}

/// Tells background work how busy the node is.
pub trait Pressure: Send + Sync {
    /// The bytes of the rows in memory, all of which must still be flushed.
    fn unflushed_bytes(&self) -> u64;
    /// Whether a query is running, and no writer needs the memory that a flush would free.
    fn should_yield(&self) -> bool;
}

/// The services that storage works with.
#[derive(Clone)]
pub struct Backends {
    pub catalog: Arc<dyn Catalog>,
    pub store: Arc<dyn Store>,
    pub cache: Arc<dyn Cache>,
    pub pool: Arc<dyn Pool>,
    pub random: Arc<dyn Random>,
    pub expressions: Arc<dyn IndexExpressions>,
    pub summarizers: Arc<dyn Summarizers>,
}

/// One node's storage.
pub struct Storage {
    pub(crate) backends: Backends,
    pub(crate) settings: StorageSettings,
    pressure: Arc<dyn Pressure>,
    /// Limits the checkpoints that are written at once, so that cores are left for writes and queries.
    pub(crate) checkpoint_permits: Semaphore,
    /// Each stands for an equal part of `fetch_bytes_max`.
    fetch_permits: Arc<Semaphore>,
    pub(crate) cache: Arc<BlockCache>,
    pub open: OpenSegments,
    /// Loads run here, whoever starts them.
    pub(crate) runtime: Handle,
    pub deletions: DeletionQueue,
    /// Readers of a checkpoint's files take this lock for reading, which keeps queued files from
    /// being deleted.
    pub file_pins: RwLock<()>,
    /// How many reads have found that an open segment's file was deleted.
    pub deleted_segment_reads: AtomicU64,
}

fn spare_disk_bytes(disk: &dyn Cache, reserve: u64, pressure: &dyn Pressure) -> u64 {
    let needed = reserve.saturating_add(2 * pressure.unflushed_bytes());
    disk.free_bytes().unwrap_or(u64::MAX).saturating_sub(needed)
}

impl Storage {
    pub fn new(backends: Backends, settings: StorageSettings, pressure: Arc<dyn Pressure>) -> Self {
        let parallelism = backends.pool.parallelism();
        let (disk, reserve, busy) =
            (backends.cache.clone(), settings.disk_reserve_bytes, pressure.clone());
        let spare = move || spare_disk_bytes(&*disk, reserve, &*busy);
        Self {
            cache: BlockCache::new(backends.cache.clone(), settings.cache.clone(), spare),
            open: OpenSegments::default(),
            runtime: Handle::current(),
            backends,
            settings,
            pressure,
            checkpoint_permits: Semaphore::new(parallelism.div_ceil(2)),
            fetch_permits: Arc::new(Semaphore::new(FETCHES_MAX as usize)),
            deletions: DeletionQueue::default(),
            file_pins: RwLock::default(),
            deleted_segment_reads: AtomicU64::new(0),
        }
    }

    pub(crate) fn write_version(&self) -> FormatVersion {
        self.backends.catalog.write_version()
    }

    /// The free disk space that is left after the reserve, and after flushing the rows in memory. A
    /// flush writes its rows twice: to a segment and to the cache.
    pub fn spare_disk_bytes(&self) -> u64 {
        spare_disk_bytes(&*self.backends.cache, self.settings.disk_reserve_bytes, &*self.pressure)
    }

    pub fn cache_metrics(&self) -> CacheMetrics {
        self.cache.metrics()
    }

    /// Waits until a fetch of this size fits in the memory for fetches, or is alone.
    pub(crate) async fn admit_fetch(&self, bytes: u64) -> OwnedSemaphorePermit {
        let permits = bytes.div_ceil(self.settings.fetch_bytes_max.div_ceil(FETCHES_MAX.into()));
        let permits = permits.clamp(1, FETCHES_MAX.into()) as u32;
        self.fetch_permits.clone().acquire_many_owned(permits).await.expect("it is never closed")
    }

    /// Reads a segment's whole file into memory.
    pub(crate) async fn fetch_whole(
        &self,
        record: &SegmentRecord,
    ) -> Result<(Bytes, OwnedSemaphorePermit)> {
        let memory = self.admit_fetch(record.bytes).await;
        Ok((self.backends.store.get(&record.file.to_string(), None).await?, memory))
    }

    /// Pauses a checkpoint while queries run. A low thread priority would not be enough: the
    /// scheduler would then leave the query's threads sharing the other cores.
    ///
    /// The pause is as long as the checkpoint has `worked`, so it keeps half of its speed on a busy server.
    pub(crate) async fn yield_to_queries(&self, worked: Duration) {
        if self.pressure.should_yield() {
            let longest = self.settings.yield_pause;
            tokio::time::sleep(worked.clamp(longest / 100, longest)).await;
        }
    }

    /// Queues files for deletion. Those that a checkpoint still names by then are kept.
    pub fn discard(&self, files: impl IntoIterator<Item = FileName>) {
        self.deletions.add(files, self.settings.shared_for.unwrap_or_default());
    }
}

/// One table's storage on this node.
pub struct TableStorage {
    pub id: TableId,
    /// The latest name that this node knows, for messages.
    name: Mutex<String>,
    pub(crate) storage: Arc<Storage>,
    pub epochs: Arc<Epochs>,
    pub latest: LatestCheckpoints,
    pub(crate) last_fields: LastFields,
    /// Called when the rows that this node serves are found to be damaged, and must be loaded again.
    on_damage: Box<dyn Fn(Error) + Send + Sync>,
}

impl TableStorage {
    pub fn new(
        storage: Arc<Storage>,
        record: &TableRecord,
        on_damage: impl Fn(Error) + Send + Sync + 'static,
    ) -> Self {
        let epochs = Arc::<Epochs>::default();
        epochs.observe(record.epoch);
        Self {
            id: record.id,
            name: Mutex::new(record.name.clone()),
            storage,
            epochs,
            latest: LatestCheckpoints::default(),
            last_fields: LastFields::default(),
            on_damage: Box::new(on_damage),
        }
    }

    pub fn name(&self) -> String {
        self.name.lock().clone()
    }

    pub fn set_name(&self, name: &str) {
        name.clone_into(&mut self.name.lock());
    }

    /// Has the table loaded again, which replaces the cached files that are damaged.
    pub fn report_damage(&self, cause: &Error) {
        (self.on_damage)(cause.clone());
    }

    pub fn new_files(&self) -> NewFiles {
        NewFiles::new(self.storage.clone(), self.id, self.epochs.clone())
    }
}
