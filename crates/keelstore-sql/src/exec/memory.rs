//! Charges DataFusion's memory to the engine's single memory budget, and to the statement that uses it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use keelstore_engine::{Engine, MemoryUse, Reservation};
use parking_lot::Mutex;

use crate::common::error::ROLE_MEMORY;
use crate::common::memory_account::MemoryAccount;
use crate::common::stop;

/// A grouping allocates text in blocks of 2 MiB, and needs a few even to read back what it has spilled.
const AGGREGATE_BYTES_MIN: u64 = 8 << 20;
const AGGREGATES_EXCESS_MAX: u64 = 4 * AGGREGATE_BYTES_MIN;

#[derive(Debug)]
pub(crate) struct QueryMemory {
    reservation: Mutex<Reservation>,
    limit: u64,
    /// By the ids of their consumers.
    accounts: Mutex<HashMap<usize, Arc<MemoryAccount>>>,
}

impl QueryMemory {
    pub fn new(engine: &Engine) -> Self {
        let memory = engine.memory();
        Self {
            reservation: Mutex::new(memory.reservation(MemoryUse::Queries)),
            limit: memory.limit(),
            accounts: Mutex::default(),
        }
    }

    fn account(&self, of: &MemoryReservation) -> Option<Arc<MemoryAccount>> {
        self.accounts.lock().get(&of.consumer().id()).cloned()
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
        if let Some(account) = stop::memory_account() {
            self.accounts.lock().insert(consumer.id(), account);
        }
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.accounts.lock().remove(&consumer.id());
    }

    fn grow(&self, of: &MemoryReservation, more: usize) {
        if !is_free(of) {
            self.change(|bytes| bytes + more as u64);
            self.account(of).inspect(|it| it.grow(more as u64));
        }
    }

    fn shrink(&self, of: &MemoryReservation, less: usize) {
        if !is_free(of) {
            self.change(|bytes| bytes - less as u64);
            self.account(of).inspect(|it| it.shrink(less as u64));
        }
    }

    fn try_grow(&self, of: &MemoryReservation, more: usize) -> Result<()> {
        if is_free(of) {
            return Ok(());
        }
        let mut reservation = self.reservation.lock();
        let (available, wanted) =
            (reservation.available(), reservation.bytes().saturating_add(more as u64));
        let own = (of.size() as u64).saturating_add(more as u64);
        // An aggregate without groups cannot spill, but copies its whole state when it ends.
        let is_aggregate = of.consumer().name().contains("AggregateStream");
        let takes_half = of.consumer().can_spill() || is_aggregate;
        let is_allowed = match own {
            // Small operators may exceed the budget a little, so that a heavy statement cannot starve them.
            _ if own <= self.limit / 64 => {
                wanted <= available + AGGREGATES_EXCESS_MAX + self.limit / 8
            }
            _ if is_aggregate && own <= AGGREGATE_BYTES_MIN => {
                wanted <= available + AGGREGATES_EXCESS_MAX
            }
            // It takes at most half of what the others leave, so that some memory is always free.
            _ if takes_half && of.size() > 0 => wanted.saturating_add(own) <= available,
            _ => wanted <= available,
        };
        let (account, leaves_room) = (self.account(of), takes_half && own > AGGREGATE_BYTES_MIN);
        let needed =
            (more as u64).saturating_add(if leaves_room && of.size() > 0 { own } else { 0 });
        if let Some(role) = account.as_ref().filter(|_| more > 0).and_then(|it| it.lacking(needed))
        {
            return resources_err!(
                "{ROLE_MEMORY} {:?} leaves it, which is {} bytes",
                role.role,
                role.limit
            );
        }
        if more == 0 || is_allowed {
            reservation.resize(wanted);
            account.inspect(|it| it.grow(more as u64));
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
        MemoryLimit::Finite(
            stop::memory_account().map_or(self.limit, |it| it.limit().min(self.limit)) as usize,
        )
    }
}
