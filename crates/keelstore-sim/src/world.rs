//! A world in memory, on one thread: the real catalog code on in-memory SQLite, files in maps, and
//! a clock that moves only when told to. The store yields a seeded number of times in each call,
//! so checkpoints overlap with writes in many ways.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::{Error, Micros, Result};
use keelstore_engine::World;
use keelstore_engine::catalog::SqliteCatalog;
use keelstore_engine::world::{Cache, Clock, Pool, Random, Store, Streams, Topic, TopicAddress};
use parking_lot::Mutex;

type Files = Arc<Mutex<BTreeMap<String, Bytes>>>;

pub struct MemoryWorld {
    pub stored: Files,
    pub cached: Files,
    pub free_disk_bytes: AtomicU64,
    now: AtomicI64,
    random: Mutex<fastrand::Rng>,
}

impl MemoryWorld {
    /// Gives the world, and the handle through which a test looks into it and changes it.
    pub fn create(seed: u64) -> (World, Arc<Self>) {
        let this = Arc::new(Self {
            stored: Files::default(),
            cached: Files::default(),
            free_disk_bytes: u64::MAX.into(),
            now: 1_800_000_000_000_000.into(),
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
        });
        let catalog = SqliteCatalog::open(None, this.clone(), seed).expect("memory does not fail");
        let world = World {
            catalog: Arc::new(catalog),
            store: this.clone(),
            cache: this.clone(),
            streams: this.clone(),
            clock: this.clone(),
            random: this.clone(),
            pool: this.clone(),
        };
        (world, this)
    }

    pub fn advance_clock(&self, by: Duration) {
        self.now.fetch_add(by.as_micros() as i64, Ordering::SeqCst);
    }

    async fn delay(&self) {
        for _ in 0..1 << (self.next() % 6) {
            tokio::task::yield_now().await;
        }
    }
}

fn list(files: &Files, folder: &str) -> Vec<String> {
    files.lock().keys().filter(|path| path.starts_with(&format!("{folder}/"))).cloned().collect()
}

#[async_trait]
impl Store for MemoryWorld {
    async fn put(&self, path: &str, pieces: Vec<Bytes>) -> Result<()> {
        self.delay().await;
        let before = self.stored.lock().insert(path.to_owned(), pieces.concat().into());
        assert!(before.is_none(), "{path} was written twice");
        self.delay().await;
        Ok(())
    }

    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.delay().await;
        let whole = self.stored.lock().get(path).cloned();
        let part = whole.and_then(|whole| match range {
            Some(range) => {
                whole.get(range.start as usize..range.end as usize).map(Bytes::copy_from_slice)
            }
            None => Some(whole),
        });
        part.ok_or_else(|| Error::corrupt(format!("{path} is missing or cut short")))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.stored.lock().remove(path);
        Ok(())
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.delay().await;
        Ok(list(&self.stored, folder))
    }
}

struct CacheFile {
    files: Files,
    path: String,
    bytes: Vec<u8>,
}

impl io::Write for CacheFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.files.lock().insert(self.path.clone(), self.bytes.clone().into());
        Ok(())
    }
}

impl Cache for MemoryWorld {
    fn create(&self, path: &str) -> io::Result<Box<dyn io::Write + Send>> {
        Ok(Box::new(CacheFile {
            files: self.cached.clone(),
            path: path.to_owned(),
            bytes: Vec::new(),
        }))
    }

    fn map(&self, path: &str) -> io::Result<Bytes> {
        self.cached.lock().get(path).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        self.cached.lock().remove(path);
        Ok(())
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        Ok(list(&self.cached, folder))
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(self.free_disk_bytes.load(Ordering::SeqCst))
    }
}

impl Streams for MemoryWorld {
    fn topic(&self, address: &TopicAddress) -> Arc<dyn Topic> {
        panic!(
            "this world has no streams, and {address:?} was asked for; sources are tested on a real broker"
        )
    }
}

impl Clock for MemoryWorld {
    fn now(&self) -> Micros {
        Micros(self.now.load(Ordering::SeqCst))
    }
}

impl Random for MemoryWorld {
    fn next(&self) -> u64 {
        self.random.lock().u64(..)
    }
}

impl Pool for MemoryWorld {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        job();
    }

    fn parallelism(&self) -> usize {
        4
    }
}
