//! The state that outlives any process: the real catalog on in-memory SQLite, the store, the
//! streams, the disk's free space and the true time.

pub(crate) mod database;
pub(crate) mod sinks;
mod topics;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures::FutureExt;
use keelstore_catalog::{Catalog, Definitions, FormatVersion, NewCatalog, SqliteCatalog};
use keelstore_core::{Micros, Pool};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

pub use topics::{Slot, Topics};

use crate::faults::{Fault, Faults, Journey};
use crate::oracle::Oracle;
use crate::run::reach_if;
use crate::{Call, Process, Rare};

/// The time at which every run starts: early in 2027.
pub(crate) const EPOCH: Micros = Micros(1_800_000_000_000_000);
/// A run that makes more calls than this is stuck in a loop.
const CALLS_MAX: u32 = 2_000_000;

#[derive(Default)]
pub struct Files(Mutex<BTreeMap<String, Bytes>>);

impl Files {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Bytes>> {
        self.0.lock()
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let prefix = format!("{folder}/");
        self.lock().keys().filter(|path| path.starts_with(&prefix)).cloned().collect()
    }
}

pub struct Sim {
    pub(crate) seed: u64,
    pub(crate) started_in_the_first_format: bool,
    pub catalog: SqliteCatalog,
    /// The newest format version that the installed binary supports. New processes run that binary.
    installed: Mutex<FormatVersion>,
    pub store: Files,
    /// `topics` and `backups` are shared with any other deployment.
    pub topics: Arc<Topics>,
    pub backups: Arc<Files>,
    pub(crate) sink_topics: Mutex<BTreeMap<String, sinks::SinkTopic>>,
    /// The source of mirrors.
    pub database: Mutex<database::Database>,
    /// The deployment that this one's replications reach, whatever their URLs.
    pub(crate) upstream: Option<Arc<Self>>,
    /// Every process that has been started, including dead ones.
    pub(crate) processes: Mutex<Vec<Weak<Process>>>,
    /// For each address, the last process that listened on it.
    pub(crate) addresses: Mutex<BTreeMap<String, Weak<Process>>>,
    pub(crate) oracle: Mutex<Oracle>,
    pub(crate) random: Mutex<Rng>,
    faults: Mutex<Faults>,
    disk: Mutex<Disk>,
    started: Instant,
    /// The time by which every call sent so far will have taken effect.
    last_landing: Mutex<Instant>,
    last_process_id: Arc<AtomicU32>,
    calls: AtomicU32,
}

struct Disk {
    free_bytes: u64,
    full_until: Instant,
}

struct Inline;

impl Pool for Inline {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        job();
    }

    fn parallelism(&self) -> usize {
        1
    }
}

/// Returns the result of a direct call to the catalog, which runs inline and never waits.
pub(crate) fn at_once<T>(call: impl Future<Output = T>) -> T {
    tokio::task::unconstrained(call).now_or_never().expect("the catalog runs inline")
}

/// Whether a seed's first deployment starts with the first release's format, and is upgraded later.
pub fn starts_in_the_first_format(seed: u64) -> bool {
    seed / 6 % 2 == 1
}

impl Sim {
    /// Creates the world for a seed. It injects no faults until `set_faults` is called.
    pub(crate) fn new(seed: u64) -> Arc<Self> {
        Arc::new(Self::alone(seed, Rng::with_seed(seed), starts_in_the_first_format(seed)))
    }

    /// Creates a second deployment, which can replicate from this one.
    pub fn follower(self: &Arc<Self>) -> Arc<Self> {
        let mut random = self.random.lock().fork();
        let is_old = random.u8(..3) == 0;
        Arc::new(Self {
            topics: self.topics.clone(),
            backups: self.backups.clone(),
            upstream: Some(self.clone()),
            last_process_id: self.last_process_id.clone(),
            started: self.started,
            ..Self::alone(self.seed, random, is_old)
        })
    }

    fn alone(seed: u64, mut random: Rng, is_old: bool) -> Self {
        let version = if is_old { FormatVersion::V1 } else { FormatVersion::NEWEST };
        let started = Instant::now();
        let catalog = SqliteCatalog::open(
            None,
            Arc::new(Inline),
            NewCatalog { identity: random.u64(..), version },
        );
        Self {
            seed,
            started_in_the_first_format: is_old,
            installed: Mutex::new(version),
            addresses: Mutex::default(),
            catalog: catalog.expect("memory does not fail"),
            store: Files::default(),
            topics: Arc::new(Topics::new(random.fork())),
            backups: Arc::default(),
            sink_topics: Mutex::default(),
            database: Mutex::new(database::Database::new(Rng::with_seed(seed))),
            upstream: None,
            processes: Mutex::default(),
            oracle: Mutex::default(),
            random: Mutex::new(random),
            faults: Mutex::default(),
            disk: Mutex::new(Disk { free_bytes: u64::MAX, full_until: started }),
            started,
            last_landing: Mutex::new(started),
            last_process_id: Arc::default(),
            calls: AtomicU32::new(0),
        }
    }

    pub fn installed(&self) -> FormatVersion {
        *self.installed.lock()
    }

    /// Installs a binary: processes that start from now on support formats up to `newest`.
    pub fn install(&self, newest: FormatVersion) {
        *self.installed.lock() = newest;
    }

    /// Panics if these bytes are an envelope that some node of this deployment could not read.
    pub(crate) fn check_version(&self, bytes: &[u8]) {
        if let Some(version) = bytes.strip_prefix(b"KEEL").and_then(|rest| rest.get(4)) {
            let allowed = self.catalog.write_version();
            assert!(
                u64::from(*version) <= allowed.number(),
                "format {version} was written under {allowed}"
            );
        }
    }

    pub(crate) fn definitions(&self) -> Definitions {
        at_once(self.catalog.definitions(None)).ok().flatten().expect("none are known")
    }

    pub(crate) fn set_faults(&self, faults: Faults) {
        self.topics.set_reordering(faults.on.contains(&Fault::Reorder));
        *self.faults.lock() = faults;
    }

    pub(crate) fn journey(&self, call: Call) -> Journey {
        assert!(self.calls.fetch_add(1, Ordering::Relaxed) < CALLS_MAX, "the run never rests");
        self.faults.lock().journey(&mut self.random.lock(), call)
    }

    pub(crate) fn expect_landing(&self, after: Duration) {
        let mut last = self.last_landing.lock();
        *last = (Instant::now() + after).max(*last);
    }

    /// Waits until the calls sent so far have taken effect, and the disk has free space.
    pub(crate) async fn calm_down(&self) {
        let calm_at = self.disk.lock().full_until.max(*self.last_landing.lock());
        tokio::time::sleep_until(calm_at + Duration::from_millis(2)).await;
    }

    pub(crate) fn cache_fails(&self) -> bool {
        self.faults.lock().fails_cache(&mut self.random.lock())
    }

    pub(crate) fn next_process_id(&self) -> u32 {
        self.last_process_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(crate) fn true_time(&self) -> Micros {
        Micros(EPOCH.0 + self.started.elapsed().as_micros() as i64)
    }

    pub fn files_ever_put(&self, extension: &str) -> usize {
        self.oracle.lock().files.keys().filter(|path| path.ends_with(extension)).count()
    }

    pub fn set_free_disk_bytes(&self, bytes: u64) {
        self.disk.lock().free_bytes = bytes;
    }

    /// Fills the disk for `span`, as another program might.
    pub(crate) fn fill_disk(&self, span: Duration) {
        self.disk.lock().full_until = Instant::now() + span;
    }

    pub(crate) fn free_disk_bytes(&self) -> u64 {
        let disk = self.disk.lock();
        if disk.full_until > Instant::now() { 0 } else { disk.free_bytes }
    }

    pub(crate) fn meets_full_disk(&self) -> bool {
        let is_full = self.free_disk_bytes() == 0;
        reach_if(is_full, Rare::WriteMetAFullDisk);
        is_full
    }
}
