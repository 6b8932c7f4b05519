//! A backup's folder: its files of rows, and the manifest that lists which of them are in use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use keelstore_catalog::records::{decode_record, encode_record};
use keelstore_catalog::{
    ExportedFiles, ExportedSource, FormatVersion, SnapshotDelta, SplitLocation, TableIdentity,
    record_structs,
};
use keelstore_core::{Error, Position, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::runtime::{Archive, World};

/// The most attempts to read the latest manifest. An attempt fails if a newer manifest replaces the
/// one that was just listed.
const LOOKS_MAX: usize = 4;

#[derive(Debug)]
pub(crate) struct Manifest {
    pub number: u64,
    pub identity: TableIdentity,
    /// The whole table, and then the changes from each position to the next.
    pub deltas: Vec<SnapshotDelta>,
    /// The table's sources and their lists of files, as of the last delta.
    pub sources: Vec<ExportedSource>,
    pub files: Vec<ExportedFiles>,
}

record_structs! {
    Manifest {
        number: u64 = "number",
        identity: TableIdentity = "lineage",
        deltas: Vec<SnapshotDelta> = "rounds",
        sources: Vec<ExportedSource> = "sources",
        files: Vec<ExportedFiles> = "files",
    }
}

/// The sizes of the files in a backup's folder, by name.
type Files = BTreeMap<String, u64>;

pub(crate) struct Backup {
    url: String,
    pub(super) archive: Arc<dyn Archive>,
}

fn name_of_manifest(number: u64) -> String {
    format!("keelstore-{number:08}.manifest")
}

pub(super) fn name_of_rows(number: u64, unique: u64) -> String {
    format!("keelstore-{number:08}.rows-{unique:016x}")
}

/// Returns the manifest number in a file's name, or `None` if a backup did not write the file.
fn number_in(name: &str) -> Option<u64> {
    let (number, rest) = name.strip_prefix("keelstore-")?.split_once('.')?;
    let is_ours = rest == "manifest"
        || rest.strip_prefix("rows-").is_some_and(|hex| u64::from_str_radix(hex, 16).is_ok())
        || rest.ends_with(".unfinished");
    number.parse::<u32>().ok().filter(|_| is_ours).map(u64::from)
}

fn latest_in(files: &Files) -> Option<u64> {
    files.keys().filter_map(|name| number_in(name).filter(|&n| *name == name_of_manifest(n))).max()
}

impl Manifest {
    fn splits(&self) -> impl Iterator<Item = (&String, u64)> {
        self.deltas.iter().flat_map(|delta| &delta.splits).filter_map(|split| match &split.place {
            SplitLocation::File { name, size, .. } => Some((name, *size)),
            SplitLocation::Lease { .. } => None,
        })
    }

    /// Returns the name of a file that the manifest lists, but that is missing or has another size.
    pub fn lacks(&self, files: &Files) -> Option<&String> {
        self.splits().find(|(name, size)| files.get(*name) != Some(size)).map(|(name, _)| name)
    }

    fn is_consistent(&self, number: u64) -> bool {
        let follows = |[a, b]: &[SnapshotDelta; 2]| a.position == b.after && b.after < b.position;
        let is_ours = |name: &str| number_in(name).is_some() && !name.contains('/');
        self.number == number
            && self.deltas.first().is_some_and(SnapshotDelta::is_whole)
            && self.deltas.array_windows().all(follows)
            && self.splits().all(|(name, _)| is_ours(name))
    }

    /// Returns the delta that a table at position `after` needs next.
    pub fn delta(&self, after: Position) -> SnapshotDelta {
        let nth = self.deltas.iter().rposition(|delta| delta.after == after).unwrap_or(0);
        let is_last = nth + 1 == self.deltas.len();
        let (sources, files) =
            if is_last { (self.sources.clone(), self.files.clone()) } else { Default::default() };
        SnapshotDelta { is_last, sources, files, cause: None, ..self.deltas[nth].clone() }
    }
}

impl Backup {
    pub fn open(world: &World, url: &str) -> Result<Self> {
        Ok(Self { url: url.to_owned(), archive: world.locations.archive(url)? })
    }

    /// The error for a damaged backup. It is invalid input, because a backup is a user's file and
    /// no retry fixes it.
    pub fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{name} of the backup at {:?}: {cause}", self.url))
    }

    pub async fn latest(&self) -> Result<(Option<Manifest>, Files)> {
        for _ in 0..LOOKS_MAX {
            let files = self.archive.list().await?;
            let Some(number) = latest_in(&files) else { return Ok((None, files)) };
            let name = name_of_manifest(number);
            if let Some(envelope) = self.archive.get(&name).await? {
                let manifest: Manifest =
                    decode_record(&envelope).map_err(|error| self.damaged(&name, error))?;
                if !manifest.is_consistent(number) {
                    return Err(self.damaged(&name, "it contradicts itself"));
                }
                return Ok((Some(manifest), files));
            }
        }
        Err(Error::unavailable(format!("the backup at {:?} keeps changing", self.url)))
    }

    /// Returns the latest manifest. Fails unless all its files are present.
    pub async fn whole(&self) -> Result<Manifest> {
        let (manifest, files) = self.latest().await?;
        let none = || Error::invalid(format!("there is no finished backup at {:?}", self.url));
        let manifest = manifest.ok_or_else(none)?;
        if manifest.lacks(&files).is_none() {
            return Ok(manifest);
        }
        // A listing is not atomic, so list again before reporting a missing file.
        let files = self.archive.list().await?;
        match manifest.lacks(&files) {
            None => Ok(manifest),
            Some(name) if latest_in(&files) == Some(manifest.number) => {
                Err(self.damaged(name, "it is missing or cut short"))
            }
            Some(_) => Err(Error::unavailable(format!("the backup at {:?} has changed", self.url))),
        }
    }

    /// Reads a split's file and verifies its checksum. Returns `None` if the file is gone.
    pub async fn rows(&self, place: &SplitLocation) -> Result<Option<Bytes>> {
        let SplitLocation::File { name, checksum, .. } = place else {
            return Err(self.damaged("the manifest", "a split has no file"));
        };
        match self.archive.get(name).await? {
            Some(envelope) if xxh3_64(&envelope) != *checksum => {
                Err(self.damaged(name, "it is damaged: its checksum does not match"))
            }
            envelope => Ok(envelope),
        }
    }

    /// Writes a new file. Returns `false` if another of that name exists.
    pub(super) async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        for _ in 0..LOOKS_MAX {
            if self.archive.create(name, bytes.clone()).await? {
                return Ok(true);
            }
            // The file may be from an earlier attempt of this call. S3 also gives this refusal
            // while another request is under way, and then means "try again".
            if let Some(found) = self.archive.get(name).await? {
                return Ok(found == bytes);
            }
        }
        Err(Error::unavailable(format!("{:?} keeps refusing {name}; try again", self.url)))
    }

    /// Checks that all of a new manifest's files are there. If it replaces the files of an earlier
    /// backup, they are also read back.
    async fn check_whole(&self, manifest: &Manifest) -> Result<()> {
        let (last, files) = self.latest().await?;
        let mut missing = manifest.lacks(&files);
        let (first, number) = (manifest.splits().next(), Some(manifest.number));
        if last.is_some() && first.is_some_and(|(name, _)| number_in(name) == number) {
            for split in manifest.deltas.iter().flat_map(|delta| &delta.splits) {
                if let (SplitLocation::File { name, .. }, None) =
                    (&split.place, self.rows(&split.place).await?)
                {
                    missing = Some(name);
                }
            }
        }
        missing.map_or(Ok(()), |name| {
            let cause =
                format!("{name} is missing from {:?}, so the earlier backup stays", self.url);
            Err(Error::unavailable(format!("{cause}; try again")))
        })
    }

    /// Writes `manifest` as the latest one, and then deletes the files that it does not need.
    pub(super) async fn publish(&self, manifest: &Manifest, version: FormatVersion) -> Result<()> {
        self.check_whole(manifest).await?;
        let name = name_of_manifest(manifest.number);
        let is_own = self.create(&name, encode_record(manifest, version)?.into()).await?;
        // The number may have been free only because a later backup had deleted its manifest.
        let files = self.archive.list().await?;
        if !is_own || latest_in(&files) != Some(manifest.number) {
            return Err(Error::conflict(format!("another backup to {:?} came first", self.url)));
        }
        let needed: BTreeSet<_> = manifest.splits().map(|(name, _)| name).chain([&name]).collect();
        let is_past = |name: &str| number_in(name).is_some_and(|number| number <= manifest.number);
        for name in files.keys().filter(|name| is_past(name) && !needed.contains(name)) {
            if let Err(error) = self.archive.delete(name).await {
                tracing::warn!(
                    error = error.message,
                    "an earlier backup's files are left for the next"
                );
                break;
            }
        }
        Ok(())
    }
}
