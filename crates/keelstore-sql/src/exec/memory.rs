//! Charges DataFusion's memory to the engine's single memory budget.

mod windows;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use keelstore_engine::{Engine, MemoryUse, Reservation};
use parking_lot::Mutex;

pub(crate) use windows::ChargeWindows;

#[derive(Debug)]
pub(crate) struct QueryMemory {
    reservation: Mutex<Reservation>,
    limit: u64,
    /// The number of registered operators that can spill to disk.
    spillers: AtomicU64,
}

impl QueryMemory {
    pub fn new(engine: &Engine) -> Self {
        let memory = engine.memory();
        Self {
            reservation: Mutex::new(memory.reservation(MemoryUse::Queries)),
            limit: memory.limit(),
            spillers: AtomicU64::new(0),
        }
    }

    fn change(&self, change: impl FnOnce(u64) -> u64) {
        let mut reservation = self.reservation.lock();
        let bytes = change(reservation.bytes());
        reservation.resize(bytes);
    }
}

/// Whether the reservation is exempt from the budget, as that of a sort-preserving merge is. A
/// merge buffers a batch or two of each input. It would be charged for all the text that those
/// batches share with the sort below it, which has already been charged for that text.
fn is_free(reservation: &MemoryReservation) -> bool {
    reservation.consumer().name().starts_with("SortPreservingMergeExec")
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "keelstore"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.spillers.fetch_add(consumer.can_spill().into(), Ordering::Relaxed);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.spillers.fetch_sub(consumer.can_spill().into(), Ordering::Relaxed);
    }

    fn grow(&self, of: &MemoryReservation, more: usize) {
        if !is_free(of) {
            self.change(|bytes| bytes + more as u64);
        }
    }

    fn shrink(&self, of: &MemoryReservation, less: usize) {
        if !is_free(of) {
            self.change(|bytes| bytes - less as u64);
        }
    }

    fn try_grow(&self, of: &MemoryReservation, more: usize) -> Result<()> {
        if is_free(of) {
            return Ok(());
        }
        let mut reservation = self.reservation.lock();
        let (available, wanted) =
            (reservation.available(), reservation.bytes().saturating_add(more as u64));
        // An operator that can spill must do so when it reaches its share. Otherwise it would leave
        // the other operators no memory to start with.
        let (eighths, can_spill) = match of.consumer().name() {
            // A sort's merge reads fewer spill files at once when its share is full.
            name if name.starts_with("ExternalSorterMerge") => (4, true),
            // While a sort spills, its rows are charged both to the sort and to its merge, which
            // cannot continue if it is refused memory. So twice the sort's share must still leave
            // some memory free.
            name if name.starts_with("ExternalSorter") => (3, true),
            _ => (6, of.consumer().can_spill()),
        };
        let share = available / 8 * eighths / self.spillers.load(Ordering::Relaxed).max(1);
        let should_spill = can_spill && of.size() > 0 && (of.size() + more) as u64 > share;
        if more == 0 || wanted <= available && !should_spill {
            reservation.resize(wanted);
            return Ok(());
        }
        resources_err!(
            "{} holds {} bytes and asked for {more} more",
            of.consumer().name(),
            of.size()
        )
    }

    fn reserved(&self) -> usize {
        self.reservation.lock().bytes() as usize
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit as usize)
    }
}
