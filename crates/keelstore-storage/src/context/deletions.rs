//! The files that wait to be deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keelstore_catalog::FileName;
use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Default)]
pub struct DeletionQueue {
    /// Files to delete from the store, each with the earliest time to delete it.
    stored: Mutex<BTreeMap<FileName, Instant>>,
    /// Segments to delete only from this node's cache.
    cached: Mutex<BTreeSet<FileName>>,
}

impl DeletionQueue {
    pub(crate) fn add(&self, files: impl IntoIterator<Item = FileName>, grace: Duration) {
        let (mut stored, due) = (self.stored.lock(), Instant::now() + grace);
        for file in files {
            stored.entry(file).or_insert(due);
        }
    }

    pub fn add_cached(&self, files: impl IntoIterator<Item = FileName>) {
        self.cached.lock().extend(files.into_iter().filter(|file| file.kind.is_cached()));
    }

    /// Takes the files that are due and not in use off the queue. Returns the store's, then the cache's.
    pub(crate) fn take_due(
        &self,
        is_in_use: impl Fn(FileName) -> bool,
    ) -> (Vec<FileName>, Vec<FileName>) {
        let (mut stored, mut cached, now) =
            (self.stored.lock(), self.cached.lock(), Instant::now());
        let due = stored.extract_if(.., |file, due| *due <= now && !is_in_use(*file));
        (
            due.map(|(file, _)| file).collect(),
            cached.extract_if(.., |file| !is_in_use(*file)).collect(),
        )
    }
}
