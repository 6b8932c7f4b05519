//! The files of one snapshot, with the segments that they came from.
//!
//! The header of a snapshot's manifest list has this as JSON. So it commits with the snapshot, no clean-up takes it
//! for an orphan, and a sink never has to read a manifest. The names of the fields are a stored format.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::columns::Columns;
use super::row_set::RowSet;

/// The middle of every UUID in the name of a sink's file.
const MARK: &str = "-6b65-456c-";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    pub columns: Columns,
    pub data: Vec<DataFile>,
    pub deletes: Vec<DeleteFile>,
    /// The names of the manifests, and of their list.
    pub(super) manifests: Vec<String>,
}

/// A shard's rows in one segment, or else those in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub shard: u32,
    pub segment: Option<u64>,
}

/// The snapshot that has added a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub snapshot: i64,
    pub sequence: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    pub name: String,
    pub origin: Origin,
    /// The segment's rows that the file has, in their order.
    pub written: RowSet,
    pub rows: u64,
    pub deleted_rows: u64,
    pub(super) added: Stamp,
    pub(super) bytes: u64,
    pub(super) first_row_id: Option<i64>,
    pub(super) statistics: Vec<Statistics>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Statistics {
    pub field: i64,
    pub bytes: i64,
    pub nulls: i64,
    pub nans: Option<i64>,
    /// The lower and the upper bound, in Iceberg's binary form.
    pub bounds: Option<[Vec<u8>; 2]>,
}

/// A file of position deletes, or one deletion vector in a Puffin file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteFile {
    pub name: String,
    /// The names of the first and the last data file that it refers to.
    pub targets: [String; 2],
    pub(super) added: Stamp,
    pub(super) bytes: u64,
    pub(super) rows: u64,
    /// The offset and the length of a deletion vector.
    pub(super) blob: Option<[u64; 2]>,
}

impl Contents {
    pub fn names(&self) -> BTreeSet<&str> {
        let files =
            self.data.iter().map(|it| &it.name).chain(self.deletes.iter().map(|it| &it.name));
        files.chain(&self.manifests).map(String::as_str).collect()
    }
}

/// Names the files of one attempt at a snapshot. Some catalogs accept only names of the usual form, so the snapshot's
/// sequence number is the start of a UUID.
#[derive(Clone, Debug)]
pub struct FileNames {
    /// The table's URL.
    pub location: String,
    pub stamp: Stamp,
}

impl FileNames {
    pub(super) fn uuid(&self) -> String {
        let (sequence, unique) = (self.stamp.sequence, self.stamp.snapshot as u64);
        format!(
            "{sequence:08x}{MARK}8{:03x}-{:012x}",
            unique >> 48 & 0xfff,
            unique & 0xffff_ffff_ffff
        )
    }

    pub(super) fn data_url(&self, name: &str) -> String {
        format!("{}/data/{name}", self.location)
    }

    /// The sequence number that a file was written for, or `None` if no sink wrote it.
    pub fn sequence_of(name: &str) -> Option<i64> {
        let (before, _) = name.split_once(MARK)?;
        i64::from_str_radix(before.rsplit('-').next()?, 16).ok()
    }
}
