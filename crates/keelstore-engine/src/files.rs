//! The names of stored files, and the epochs that make it safe to delete an unnamed one.
//!
//! A file's name carries its table's epoch at the time. The catalog takes a new file only if that
//! is the current epoch or the one before, and the collector deletes unnamed files only of older
//! ones. So a writer that stalled for long is refused, and never names a deleted file.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use keelstore_core::TableId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::node::Node;

/// The folder of the store, and of the cache, that holds every table's files.
pub(crate) const FOLDER: &str = "tables";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileKind {
    Payload,
    Segment,
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileName {
    pub(crate) table: TableId,
    pub(crate) epoch: u64,
    /// Random, so that a name depends on no other file and on no failed attempt.
    pub(crate) unique: u64,
    pub(crate) kind: FileKind,
}

impl FileKind {
    fn extension(self) -> &'static str {
        match self {
            Self::Payload => "log",
            Self::Segment => "parquet",
            Self::Live => "live",
        }
    }
}

impl FileName {
    /// Whether the catalog still takes this file, and the collector must leave it.
    pub(crate) fn is_recent(self, table_epoch: u64) -> bool {
        self.epoch + 1 >= table_epoch
    }

    /// The path of a segment's copy in the cache.
    pub(crate) fn cache_path(self) -> String {
        format!("{self}.cache")
    }

    /// Reads a path of the store or the cache. Files that are not ours give `None`.
    pub(crate) fn parse(path: &str) -> Option<Self> {
        let path = path.strip_suffix(".cache").unwrap_or(path);
        let (stem, extension) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('.')?;
        let mut numbers = stem.splitn(3, '-');
        let kinds = [FileKind::Payload, FileKind::Segment, FileKind::Live];
        Some(Self {
            table: TableId(numbers.next()?.parse().ok()?),
            epoch: numbers.next()?.parse().ok()?,
            unique: u64::from_str_radix(numbers.next()?, 16).ok()?,
            kind: kinds.into_iter().find(|kind| kind.extension() == extension)?,
        })
    }
}

/// The file's path in the store.
impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { table, epoch, unique, kind } = self;
        write!(f, "{FOLDER}/{table}-{epoch}-{unique:016x}.{}", kind.extension())
    }
}

/// A table's epoch as this process knows it, and those that its writers are still using.
#[derive(Default)]
pub(crate) struct Epochs(Mutex<EpochsInUse>);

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

    /// The highest epoch to which the table can be raised without refusing a writer here.
    pub fn next(&self) -> u64 {
        let epochs = self.0.lock();
        epochs.writers.keys().next().copied().unwrap_or(epochs.current) + 1
    }
}

/// The files of one write or checkpoint. They are deleted unless it reaches the catalog.
pub(crate) struct NewFiles {
    node: Arc<Node>,
    table: TableId,
    epochs: Arc<Epochs>,
    epoch: u64,
    names: Vec<FileName>,
}

impl NewFiles {
    pub fn new(node: Arc<Node>, table: TableId, epochs: Arc<Epochs>) -> Self {
        let mut in_use = epochs.0.lock();
        let epoch = in_use.current;
        *in_use.writers.entry(epoch).or_default() += 1;
        drop(in_use);
        Self { node, table, epochs, epoch, names: Vec::new() }
    }

    pub fn name(&mut self, kind: FileKind) -> FileName {
        let unique = self.node.world.random.next();
        let name = FileName { table: self.table, epoch: self.epoch, unique, kind };
        self.names.push(name);
        name
    }

    /// Call this before the catalog hears of the files: from then on it may name them, even if
    /// this task dies. They are the caller's to discard if the catalog refuses.
    pub fn release(&mut self) -> Vec<FileName> {
        std::mem::take(&mut self.names)
    }
}

impl Drop for NewFiles {
    fn drop(&mut self) {
        self.node.discard(self.names.drain(..));
        let mut in_use = self.epochs.0.lock();
        in_use.writers.entry(self.epoch).and_modify(|writers| *writers -= 1);
        in_use.writers.retain(|_, writers| *writers > 0);
    }
}
