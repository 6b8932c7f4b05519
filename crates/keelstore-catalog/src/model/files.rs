//! The names of stored files.
//!
//! A file's name carries the epoch that its table had when the file was written. The catalog
//! accepts a new file only from the current epoch or the one before it, and the garbage collector
//! deletes unreferenced files only from older epochs. So a writer that stalled for long is refused,
//! and the catalog never refers to a deleted file.

use std::collections::BTreeSet;
use std::fmt;

use keelstore_core::TableId;

/// The folder of the store, and of the cache, that contains every table's files.
pub const TABLES_FOLDER: &str = "tables";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKind {
    Payload,
    Segment,
    Live,
    Rollup,
    LogArchive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileName {
    pub table: TableId,
    pub epoch: u64,
    /// A random number, so that a name depends on no other file and on no failed attempt.
    pub unique: u64,
    pub kind: FileKind,
}

/// Whether the catalog still accepts files that were written in `epoch`.
pub(crate) fn is_recent_epoch(epoch: u64, table_epoch: u64) -> bool {
    epoch + 1 >= table_epoch
}

impl FileKind {
    /// Whether nodes read such files in blocks, and cache those.
    pub fn is_cached(self) -> bool {
        matches!(self, Self::Segment | Self::Rollup)
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Payload => "log",
            Self::Segment => "parquet",
            Self::Live => "live",
            Self::Rollup => "rollup",
            Self::LogArchive => "history",
        }
    }
}

impl FileName {
    /// Whether the catalog still accepts this file, so that the collector must not delete it.
    pub fn is_recent(self, table_epoch: u64) -> bool {
        is_recent_epoch(self.epoch, table_epoch)
    }

    /// The path of a segment's copy in the cache.
    pub fn cache_path(self) -> String {
        format!("{self}.cache")
    }

    /// Parses a path in the store or the cache. Returns `None` for a file that is not ours.
    pub fn parse(path: &str) -> Option<Self> {
        let path = path.strip_suffix(".cache").unwrap_or(path);
        let (stem, extension) =
            path.strip_prefix(TABLES_FOLDER)?.strip_prefix('/')?.split_once('.')?;
        let mut numbers = stem.splitn(3, '-');
        let kinds = [
            FileKind::Payload,
            FileKind::Segment,
            FileKind::Live,
            FileKind::Rollup,
            FileKind::LogArchive,
        ];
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
        write!(f, "{TABLES_FOLDER}/{table}-{epoch}-{unique:016x}.{}", kind.extension())
    }
}

#[derive(Clone, Debug)]
pub struct ReferencedFiles {
    pub epoch: u64,
    pub files: BTreeSet<FileName>,
}

impl ReferencedFiles {
    pub fn is_orphan(&self, file: FileName) -> bool {
        !file.is_recent(self.epoch) && !self.files.contains(&file)
    }
}
