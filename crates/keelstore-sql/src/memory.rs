//! Charges DataFusion's memory to the engine's one budget.

use std::fmt;

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use keelstore_engine::{Engine, Reservation, Use};
use parking_lot::Mutex;

#[derive(Debug)]
pub(crate) struct QueryMemory {
    reservation: Mutex<Reservation>,
    limit: u64,
}

impl QueryMemory {
    pub fn new(engine: &Engine) -> Self {
        let memory = engine.memory();
        Self { reservation: Mutex::new(memory.reservation(Use::Queries)), limit: memory.limit() }
    }

    fn change(&self, change: impl FnOnce(u64) -> u64) {
        let mut reservation = self.reservation.lock();
        let bytes = change(reservation.bytes());
        reservation.resize(bytes);
    }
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

    fn grow(&self, _: &MemoryReservation, more: usize) {
        self.change(|bytes| bytes + more as u64);
    }

    fn shrink(&self, _: &MemoryReservation, less: usize) {
        self.change(|bytes| bytes - less as u64);
    }

    fn try_grow(&self, of: &MemoryReservation, more: usize) -> Result<()> {
        if self.reservation.lock().try_grow(more as u64) {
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
