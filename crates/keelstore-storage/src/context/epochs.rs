//! Tracks the epochs in which this process is writing a table's files.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// A table's current epoch as this process knows it, and the epochs that its writers still use.
#[derive(Default)]
pub struct Epochs(Mutex<EpochsInUse>);

#[derive(Default)]
struct EpochsInUse {
    current: u64,
    writers: BTreeMap<u64, usize>,
}

impl Epochs {
    pub fn observe(&self, epoch: u64) {
        let mut epochs = self.0.lock();
        epochs.current = epochs.current.max(epoch);
    }

    /// Counts a new writer in the current epoch, and returns that epoch.
    pub(super) fn enter(&self) -> u64 {
        let mut epochs = self.0.lock();
        let epoch = epochs.current;
        *epochs.writers.entry(epoch).or_default() += 1;
        epoch
    }

    pub(super) fn leave(&self, epoch: u64) {
        let mut epochs = self.0.lock();
        epochs.writers.entry(epoch).and_modify(|writers| *writers -= 1);
        epochs.writers.retain(|_, writers| *writers > 0);
    }

    /// The highest epoch to which the table can be raised without refusing a writer here.
    pub fn next(&self) -> u64 {
        let epochs = self.0.lock();
        epochs.writers.keys().next().copied().unwrap_or(epochs.current) + 1
    }
}
