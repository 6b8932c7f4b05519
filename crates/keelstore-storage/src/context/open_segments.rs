//! Keeps track of the segments that this node has open, so that all readers share each, and no file is
//! deleted under one.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arrow::datatypes::SchemaRef;
use keelstore_catalog::FileName;
use keelstore_core::{Segment, Summary};
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};

use crate::cache::CachedFile;

/// Loads take turns by a hash of their chunk. With this many locks, two chunks seldom share one.
const TURNS: usize = 1024;

#[derive(Default)]
struct Entry {
    uses: usize,
    /// The segment and its file, with the first revision of the schema that it can be read under.
    latest: Option<(Weak<dyn Segment>, Weak<CachedFile>, u64)>,
}

type Entries = Arc<Mutex<BTreeMap<FileName, Entry>>>;

pub struct OpenSegments {
    entries: Entries,
    turns: Vec<AsyncMutex<()>>,
}

/// A segment counts as in use until this is dropped.
pub(crate) struct SegmentUse(Entries, FileName);

impl Drop for SegmentUse {
    fn drop(&mut self) {
        let mut entries = self.0.lock();
        let entry = entries.get_mut(&self.1).expect("it is in use");
        entry.uses -= 1;
        if entry.uses == 0 {
            entries.remove(&self.1);
        }
    }
}

impl Default for OpenSegments {
    fn default() -> Self {
        Self {
            entries: Entries::default(),
            turns: (0..TURNS).map(|_| AsyncMutex::new(())).collect(),
        }
    }
}

impl OpenSegments {
    pub fn is_in_use(&self, file: FileName) -> bool {
        self.entries.lock().contains_key(&file)
    }

    pub(crate) fn all(&self) -> Vec<FileName> {
        self.entries.lock().keys().copied().collect()
    }

    pub(crate) fn begin_use(&self, file: FileName) -> SegmentUse {
        self.entries.lock().entry(file).or_default().uses += 1;
        SegmentUse(self.entries.clone(), file)
    }

    pub(crate) async fn turn(&self, file: FileName, chunk: usize) -> MutexGuard<'_, ()> {
        self.turns[(file.unique as usize).wrapping_add(chunk) % TURNS].lock().await
    }

    fn latest(&self, file: FileName) -> Option<(Arc<dyn Segment>, Arc<CachedFile>, u64)> {
        let (segment, cached, since_revision) = self.entries.lock().get(&file)?.latest.clone()?;
        Some((segment.upgrade()?, cached.upgrade()?, since_revision))
    }

    pub(crate) fn find(&self, file: FileName, revision: u64) -> Option<Arc<dyn Segment>> {
        let (segment, cached, since_revision) = self.latest(file)?;
        (!cached.is_spent() && since_revision <= revision).then_some(segment)
    }

    /// Whether the segment is open with a file in the cache that cannot be used again.
    pub(crate) fn has_spent(&self, file: FileName) -> bool {
        self.latest(file).is_some()
    }

    pub(crate) fn insert(
        &self,
        segment: &Arc<dyn Segment>,
        file: &Arc<CachedFile>,
        since_revision: u64,
    ) {
        let latest = Some((Arc::downgrade(segment), Arc::downgrade(file), since_revision));
        self.entries.lock().get_mut(&file.name).expect("it is in use").latest = latest;
    }
}

/// The fields of a table's last segment. Most segments have the same, and share them.
#[derive(Clone, Default)]
pub(crate) struct LastFields(Arc<Mutex<Option<SchemaRef>>>);

impl LastFields {
    pub fn share(&self, summary: &mut Summary) {
        let mut last = self.0.lock();
        last.iter().for_each(|last| summary.share_fields(last));
        *last = Some(summary.fields().clone());
    }
}
