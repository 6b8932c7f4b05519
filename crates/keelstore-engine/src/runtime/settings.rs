//! Sizes and times that shape the engine's work. None of them changes an answer.

use std::time::Duration;

use keelstore_catalog::FormatVersion;
use keelstore_storage::{CacheSettings, StorageSettings};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The newest format version that this node claims to know. Only the simulator lowers it, to
    /// imitate a node of an earlier release.
    pub newest_format: FormatVersion,
    /// The single budget for rows in memory, indexes, writes in progress and queries.
    pub memory_bytes: u64,
    /// The key indexes take their share as if the budget were at most this. Only the simulator lowers it.
    pub memory_bytes_for_indexes: u64,
    /// The most disk space that the cache takes. `None` means half of what the disk has for it.
    pub cache_bytes: Option<u64>,
    /// The most files of the cache that are mapped into memory at one time.
    pub mappings_max: usize,
    /// Upserts are refused while the disk has less free space than this, plus what flushes need.
    pub disk_reserve_bytes: u64,

    pub entry_events_max: usize,

    /// A payload up to this size is stored in the catalog, which saves a file and two syncs.
    pub inline_bytes_max: usize,
    /// Writers wait while a table has this many bytes of rows that are committed but not yet
    /// applied.
    pub backlog_bytes_max: u64,
    /// How long a writer waits for admission or for its commit, before it gets a retryable error.
    pub write_wait_max: Duration,

    /// A shard is flushed when its rows in memory, or the log past its checkpoint, reach one of
    /// these four limits.
    pub flush_bytes: u64,
    pub flush_log_bytes: u64,
    pub flush_log_entries: u64,
    pub flush_log_age: Duration,

    pub chunk_rows_max: usize,
    pub segment_rows_max: usize,
    /// A shard with this many small segments merges some of them.
    pub small_segments_max: usize,

    /// How often background work checks whether anything is due, and retries after an error.
    pub tick: Duration,
    /// How often a cluster's node looks for other nodes' commits and checkpoints.
    pub catalog_poll_interval: Duration,
    /// How long a read in a cluster looks for replicas that can serve it.
    pub read_wait_max: Duration,
    /// A node that has been silent for this long loses all its replicas.
    pub absence_max: Duration,
    /// An export lease expires once its reader has not used it for this long.
    pub export_lease_ttl: Duration,
    /// How often the collector looks for orphan files.
    pub sweep_interval: Duration,
    pub rejects_kept: Duration,
    pub idempotency_keys_kept: Duration,
    pub idempotency_writes_kept: u64,
}

impl Settings {
    /// How long to wait before a catalog transaction whose outcome is unknown is sent again.
    pub(crate) fn retry_pause(&self) -> Duration {
        self.tick / 10
    }

    /// How long a table's turn to commit may be held, for work that needs about `needed`. Other
    /// writers wait meanwhile, so it stays below their timeout.
    pub(crate) fn turn_span(&self, needed: Duration) -> Duration {
        needed.max(self.tick).min(self.write_wait_max / 3 * 2)
    }

    pub(crate) fn for_storage(&self, is_in_cluster: bool) -> StorageSettings {
        StorageSettings {
            cache: CacheSettings {
                bytes_max: self.cache_bytes,
                mappings_max: self.mappings_max,
                resident_blocks_max: (self.memory_bytes >> 12).max(1024) as usize,
            },
            fetch_bytes_max: self.memory_bytes / 16,
            chunk_rows_max: self.chunk_rows_max,
            chunk_bytes_max: self.chunk_bytes_max(),
            segment_rows_max: self.segment_rows_max,
            segment_bytes_max: self.segment_bytes_max(),
            small_segments_max: self.small_segments_max,
            disk_reserve_bytes: self.disk_reserve_bytes,
            yield_pause: self.tick / 10,
            retry_pause: self.retry_pause(),
            shared_for: is_in_cluster.then(|| self.failure_timeout()),
        }
    }

    /// A node that has been silent for this long is considered dead.
    pub(crate) fn failure_timeout(&self) -> Duration {
        self.tick * 3
    }

    /// Limits the size of a chunk. A scan emits each chunk as one batch, and a sort must be able to
    /// keep many batches in memory.
    pub(crate) fn chunk_bytes_max(&self) -> usize {
        (self.memory_bytes / 128).clamp(64 << 10, 8 << 20) as usize
    }

    /// Limits the bytes of rows that one entry, or one pass of the applier, produces. A checkpoint
    /// can start only between entries, so this is how far memory can overshoot.
    pub(crate) fn entry_bytes_max(&self) -> u64 {
        (self.memory_bytes / 16).min(16 << 20)
    }

    /// How many of a write's entries are encoded and stored concurrently.
    pub fn entries_at_once(&self) -> usize {
        (self.memory_bytes >> 30).clamp(1, 4) as usize
    }

    /// How many of a delta's splits are transferred concurrently.
    pub(crate) fn splits_at_once(&self) -> usize {
        self.entries_at_once().max(2)
    }

    /// A segment's Parquet file is built in memory, so a small budget needs small segments.
    pub(crate) fn segment_bytes_max(&self) -> u64 {
        (self.memory_bytes / 8).clamp(1 << 20, 256 << 20)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            newest_format: FormatVersion::NEWEST,
            memory_bytes: 4 << 30,
            memory_bytes_for_indexes: u64::MAX,
            cache_bytes: None,
            // A quarter of what Linux allows a process by default.
            mappings_max: 16_384,
            disk_reserve_bytes: 64 << 20,
            entry_events_max: 65_536,

            inline_bytes_max: 256 << 10,
            backlog_bytes_max: 64 << 20,
            write_wait_max: Duration::from_secs(30),
            flush_bytes: 128 << 20,
            flush_log_bytes: 1 << 30,
            flush_log_entries: 100_000,
            flush_log_age: Duration::from_secs(60),
            chunk_rows_max: usize::MAX,
            segment_rows_max: 1 << 20,
            small_segments_max: 8,
            tick: Duration::from_secs(1),
            catalog_poll_interval: Duration::from_millis(100),
            read_wait_max: Duration::from_secs(15),
            absence_max: Duration::from_secs(60),
            export_lease_ttl: Duration::from_mins(10),
            sweep_interval: Duration::from_secs(300),
            rejects_kept: Duration::from_hours(7 * 24),
            idempotency_keys_kept: Duration::from_hours(24),
            idempotency_writes_kept: 1_000_000,
        }
    }
}
