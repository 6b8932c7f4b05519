//! The memory budget. Everything large that is not backed by a file has a [`Reservation`].
//!
//! | Use | Share | When the share is exceeded |
//! |---|---|---|
//! | rows in memory | a quarter | the largest shards are flushed |
//! | rows in memory, plus writes not yet applied | half | writers wait |
//! | key indexes | two fifths if that fits all keys, or else a quarter | the oldest keys become cold |
//! | segments' summaries and bitmaps | what they need | |
//! | the tails of rollups | an eighth | live views scan their tables until the next flush |
//! | requests' bodies | an eighth | further requests wait |
//! | queries | whatever is left, and a tenth at least | the query spills to disk |

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Error, INDEX_BYTES_PER_KEY, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryUse {
    Rows,
    Index,
    Segments,
    Rollups,
    Writes,
    Requests,
    Queries,
}

#[derive(Debug, Default)]
struct Used {
    bytes: [u64; 7],
    /// The number of non-empty reservations for each use.
    reservations: [u64; 7],
    /// The number of keys in all replicas, whether they are indexed or cold.
    keys: u64,
}

impl Used {
    fn of(&self, uses: &[MemoryUse]) -> u64 {
        uses.iter().map(|&used| self.bytes[used as usize]).sum()
    }
}

#[derive(Debug)]
pub struct Memory {
    limit: u64,
    /// What the key indexes' shares are parts of.
    index_base: u64,
    used: Mutex<Used>,
    freed: Notify,
    /// Notified when the key indexes have grown past their share.
    pub(crate) index_is_over: Notify,
}

impl Memory {
    pub(crate) fn new(limit: u64, index_base: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            index_base,
            used: Mutex::default(),
            freed: Notify::new(),
            index_is_over: Notify::new(),
        })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn used(&self, by: MemoryUse) -> u64 {
        self.used.lock().of(&[by])
    }

    /// An empty reservation.
    pub fn reservation(self: &Arc<Self>, used: MemoryUse) -> Reservation {
        Reservation { memory: self.clone(), used, bytes: 0 }
    }

    /// Whether a shard with this many bytes of rows should be flushed to relieve the budget. Only
    /// shards at or above the mean size qualify, and there is always at least one.
    pub(crate) fn wants_flushed(&self, shard_bytes: u64) -> bool {
        let used = self.used.lock();
        let rows = used.of(&[MemoryUse::Rows]);
        rows > self.rows_share()
            && shard_bytes * used.reservations[MemoryUse::Rows as usize] >= rows
    }

    pub(crate) fn rows_bytes(&self) -> u64 {
        self.used.lock().of(&[MemoryUse::Rows])
    }

    pub(crate) fn is_short(&self) -> bool {
        self.rows_bytes() > self.rows_share()
    }

    /// Whether memory is so short that a replica should no longer wait for another node to flush
    /// its shard.
    pub(crate) fn is_very_short(&self) -> bool {
        self.rows_bytes() > self.rows_share() / 2 * 3
    }

    fn rows_share(&self) -> u64 {
        self.limit / 4
    }

    pub(crate) fn is_full_of_rows(&self) -> bool {
        self.rows_bytes() > self.limit / 2
    }

    fn all_keys_fit(&self, used: &Used) -> bool {
        used.keys * INDEX_BYTES_PER_KEY as u64 <= self.index_base / 5 * 2
    }

    /// Whether cold keys should be indexed. Unless all fit, that would only push out others.
    pub(crate) fn has_room_for_all_keys(&self) -> bool {
        self.all_keys_fit(&self.used.lock())
    }

    /// Whether a shard with a key index of this size should make some of its keys cold. As with flushes,
    /// only shards at or above the mean size qualify.
    pub(crate) fn wants_index_shed(&self, shard_bytes: u64) -> bool {
        let used = self.used.lock();
        let all = used.of(&[MemoryUse::Index]);
        !self.all_keys_fit(&used)
            && all > self.index_base / 4
            && shard_bytes * used.reservations[MemoryUse::Index as usize] >= all
    }

    pub(crate) fn has_room_for_rollups(&self) -> bool {
        self.used(MemoryUse::Rollups) <= self.limit / 8
    }

    pub(crate) fn admits_writes(&self) -> bool {
        self.used.lock().of(&[MemoryUse::Rows, MemoryUse::Writes]) <= self.limit / 2
    }

    /// Makes the callers of [`Self::wait`] check their conditions again.
    pub(crate) fn wake(&self) {
        self.freed.notify_waiters();
    }

    /// Waits until `ready` returns true. It is called again whenever memory is freed.
    pub(crate) async fn wait(
        &self,
        at_most: Duration,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let wait = async {
            loop {
                let mut freed = pin!(self.freed.notified());
                freed.as_mut().enable();
                if ready() {
                    return;
                }
                freed.await;
            }
        };
        tokio::time::timeout(at_most, wait).await.map_err(|_| Error::busy())
    }

    /// Waits until a request's body fits in the budget. A request of any size is admitted when no
    /// other is in progress.
    pub async fn admit(self: &Arc<Self>, bytes: u64, at_most: Duration) -> Result<Reservation> {
        let mut reservation = self.reservation(MemoryUse::Requests);
        let fits = |used: &Used| {
            let others = used.of(&[MemoryUse::Requests]);
            others == 0 || others + bytes <= self.limit / 8
        };
        self.wait(at_most, || reservation.resize_if(bytes, fits)).await?;
        Ok(reservation)
    }
}

/// A share of the budget, given back when dropped.
#[derive(Debug)]
pub struct Reservation {
    memory: Arc<Memory>,
    used: MemoryUse,
    bytes: u64,
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Records memory that is already in use, even if that exceeds the budget.
    pub fn resize(&mut self, bytes: u64) {
        self.resize_if(bytes, |_| true);
    }

    /// The most that this reservation should grow to.
    pub fn available(&self) -> u64 {
        let others = self.memory.used.lock().bytes.iter().sum::<u64>() - self.bytes;
        self.memory.limit.saturating_sub(others).max(self.memory.limit / 10)
    }

    fn resize_if(&mut self, bytes: u64, allowed: impl FnOnce(&Used) -> bool) -> bool {
        let (mut used, index) = (self.memory.used.lock(), self.used as usize);
        if !allowed(&used) {
            return false;
        }
        used.bytes[index] = used.bytes[index] - self.bytes + bytes;
        used.reservations[index] =
            used.reservations[index] + u64::from(bytes > 0) - u64::from(self.bytes > 0);
        drop(used);
        if bytes < std::mem::replace(&mut self.bytes, bytes) && self.used != MemoryUse::Queries {
            self.memory.freed.notify_waiters();
        }
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// One shard's key index in the budget, with the number of keys that the shard has.
pub(crate) struct IndexReservation {
    memory: Reservation,
    keys: u64,
}

impl IndexReservation {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self { memory: memory.reservation(MemoryUse::Index), keys: 0 }
    }

    pub fn resize(&mut self, bytes: u64, keys: u64) {
        let (memory, has_changed) = (self.memory.memory.clone(), bytes != self.memory.bytes);
        let mut used = memory.used.lock();
        used.keys = used.keys + keys - std::mem::replace(&mut self.keys, keys);
        drop(used);
        self.memory.resize(bytes);
        if has_changed && memory.wants_index_shed(memory.limit) {
            memory.index_is_over.notify_waiters();
        }
    }
}

impl Drop for IndexReservation {
    fn drop(&mut self) {
        self.resize(0, 0);
    }
}
