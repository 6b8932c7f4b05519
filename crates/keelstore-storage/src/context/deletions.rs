//! The files that wait to be deleted.

use std::time::Duration;

use keelstore_catalog::FileName;
use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Default)]
pub struct DeletionQueue {
    /// Files to delete from the store, each with the earliest time to delete it.
    stored: Mutex<Vec<(Instant, FileName)>>,
    /// Segments to delete only from this node's cache.
    cached: Mutex<Vec<FileName>>,
}

impl DeletionQueue {
    pub(crate) fn add(&self, files: impl IntoIterator<Item = FileName>, grace: Duration) {
        self.stored.lock().extend(files.into_iter().map(|file| (Instant::now() + grace, file)));
    }

    pub fn add_cached(&self, files: impl IntoIterator<Item = FileName>) {
        self.cached.lock().extend(files);
    }

    /// Takes the files that are due off the queue. Returns the store's files, then the cache's.
    pub(crate) fn take_due(&self) -> (Vec<FileName>, Vec<FileName>) {
        let mut stored = self.stored.lock();
        let due = stored.extract_if(.., |(due, _)| *due <= Instant::now()).map(|(_, file)| file);
        (due.collect(), std::mem::take(&mut *self.cached.lock()))
    }
}
