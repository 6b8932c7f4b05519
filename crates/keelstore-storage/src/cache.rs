//! The cache: local copies of segments' blocks, in the form that queries and merges read in place.
//!
//! Each segment has one sparse file, in which every block has a fixed place. A block is there if its
//! checksum matches, so the cache needs no index of its own, and survives any crash. Evicting a block
//! punches a hole. Nothing fails for want of room: a block that cannot be cached is used from memory.
//!
//! `file` has one segment's file, and `eviction` chooses the blocks that go.

mod eviction;
mod file;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use keelstore_catalog::{FileName, TABLES_FOLDER};
use parking_lot::Mutex;

pub(crate) use file::CachedFile;

use crate::files::Cache;

/// The limits of a [`BlockCache`].
#[derive(Clone, Debug)]
pub struct CacheSettings {
    /// The most disk space that the cache takes. `None` means half of what the disk has for it.
    pub bytes_max: Option<u64>,
    /// The most files that are mapped into memory. A process can have only so many mappings.
    pub mappings_max: usize,
    /// The most blocks that are resident. Each takes about 400 bytes that no file backs.
    pub resident_blocks_max: usize,
}

/// The cache's size, and its counters since this process started.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheMetrics {
    pub bytes: u64,
    pub bytes_max: u64,
    pub evicted_bytes: u64,
    pub fetches: u64,
    pub fetched_bytes: u64,
}

#[derive(Default)]
struct Entry {
    disk_bytes: u64,
    /// It is dead unless the segment is open.
    file: Weak<CachedFile>,
}

#[derive(Default)]
struct Entries {
    by_name: BTreeMap<FileName, Entry>,
    /// The disk space of all files, and that which writes in progress have reserved.
    bytes: u64,
}

pub(crate) struct BlockCache {
    disk: Arc<dyn Cache>,
    settings: CacheSettings,
    /// Returns the free disk space that writes and flushes do not need.
    spare_disk_bytes: Box<dyn Fn() -> u64 + Send + Sync>,
    entries: Mutex<Entries>,
    /// Held during an eviction. It is taken before any file's lock.
    evicting: Mutex<()>,
    /// It advances whenever blocks become resident, and orders their uses.
    clock: AtomicU64,
    mappings: AtomicUsize,
    resident_blocks: AtomicUsize,
    counters: Mutex<CacheMetrics>,
}

impl BlockCache {
    pub fn new(
        disk: Arc<dyn Cache>,
        settings: CacheSettings,
        spare_disk_bytes: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (entries, evicting, clock, mappings, resident_blocks, counters) = Default::default();
        let spare_disk_bytes = Box::new(spare_disk_bytes);
        Arc::new(Self {
            disk,
            settings,
            spare_disk_bytes,
            entries,
            evicting,
            clock,
            mappings,
            resident_blocks,
            counters,
        })
    }

    fn bytes(&self) -> u64 {
        self.entries.lock().bytes
    }

    /// The present limit. It shrinks as the disk fills up with other files, and always leaves room for writes.
    pub fn bytes_max(&self) -> u64 {
        let room = self.bytes().saturating_add((self.spare_disk_bytes)());
        self.settings.bytes_max.unwrap_or(room / 2).min(room / 4 * 3)
    }

    pub fn metrics(&self) -> CacheMetrics {
        let (bytes, bytes_max) = (self.bytes(), self.bytes_max());
        CacheMetrics { bytes, bytes_max, ..*self.counters.lock() }
    }

    pub fn count_fetch(&self, bytes: u64) {
        let mut counters = self.counters.lock();
        (counters.fetches, counters.fetched_bytes) =
            (counters.fetches + 1, counters.fetched_bytes + bytes);
    }

    fn now(&self) -> u64 {
        self.clock.load(Ordering::Relaxed)
    }

    /// Reserves disk space, and evicts blocks if that is needed. Returns whether there is room.
    fn reserve(&self, bytes: u64) -> bool {
        let limit = self.bytes_max();
        let take = || {
            let mut entries = self.entries.lock();
            let fits = entries.bytes + bytes <= limit;
            entries.bytes += if fits { bytes } else { 0 };
            fits
        };
        take()
            || bytes <= limit && {
                let _turn = self.evicting.lock();
                take() || {
                    // Free a tenth more, so that the next writes need no eviction.
                    self.evict_down_to(limit.saturating_sub(bytes.max(limit / 10)), limit);
                    take()
                }
            }
    }

    fn release(&self, reserved: u64) {
        self.entries.lock().bytes -= reserved;
    }

    fn note_size(&self, name: FileName, disk_bytes: u64) {
        let entries = &mut *self.entries.lock();
        let entry = entries.by_name.entry(name).or_default();
        entries.bytes = entries.bytes + disk_bytes - entry.disk_bytes;
        entry.disk_bytes = disk_bytes;
    }

    fn open_files(&self) -> Vec<Arc<CachedFile>> {
        self.entries.lock().by_name.values().filter_map(|entry| entry.file.upgrade()).collect()
    }

    /// Lists the files on the disk. It also counts those that this process has not used yet, and evicts
    /// blocks if they take the cache past its limit.
    pub fn survey(&self) -> io::Result<Vec<FileName>> {
        let paths = self.disk.list(TABLES_FOLDER)?;
        let names: Vec<_> = paths.iter().filter_map(|path| FileName::parse(path)).collect();
        for &name in &names {
            let is_known =
                || self.entries.lock().by_name.get(&name).is_some_and(|it| it.disk_bytes > 0);
            if !is_known()
                && let Some(stat) = self.disk.stat(&name.cache_path())?
                && !is_known()
            {
                self.note_size(name, stat.disk_bytes);
            }
        }
        let is_needed = |entry: &mut Entry| entry.disk_bytes > 0 || entry.file.strong_count() > 0;
        self.entries.lock().by_name.retain(|_, entry| is_needed(entry));
        self.reserve(0);
        Ok(names)
    }

    /// Deletes a segment's file. If the segment is open, it keeps its resident blocks and caches no more.
    pub fn delete(&self, name: FileName) -> io::Result<()> {
        let open = self.entries.lock().by_name.get(&name).and_then(|entry| entry.file.upgrade());
        open.inspect(|file| file.retire());
        self.disk.delete(&name.cache_path())?;
        self.note_size(name, 0);
        Ok(())
    }
}
