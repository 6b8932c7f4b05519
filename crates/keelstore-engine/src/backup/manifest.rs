//! A backup's folder: its files of rows, and the manifest that says which of them count.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use keelstore_core::{Error, Position, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::round::{CarriedFiles, CarriedSource, Lineage, Place, Round};
use crate::seal::{seal_record, unseal_record};
use crate::world::{Archive, World};

/// Each time, a newer one has replaced the manifest that was listed.
const LOOKS_MAX: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub number: u64,
    pub lineage: Lineage,
    /// The whole table, and then the changes from each position to the next.
    pub rounds: Vec<Round>,
    /// These two are as of the last.
    pub sources: Vec<CarriedSource>,
    pub files: Vec<CarriedFiles>,
}

/// Their sizes, by name.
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

/// `None` for a file that is not ours.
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
        self.rounds.iter().flat_map(|round| &round.splits).filter_map(|split| match &split.place {
            Place::File { name, size, .. } => Some((name, *size)),
            Place::Offer { .. } => None,
        })
    }

    /// One of its files that is missing, or has another size.
    pub fn lacks(&self, files: &Files) -> Option<&String> {
        self.splits().find(|(name, size)| files.get(*name) != Some(size)).map(|(name, _)| name)
    }

    fn is_consistent(&self, number: u64) -> bool {
        let follows = |[a, b]: &[Round; 2]| a.position == b.after && b.after < b.position;
        let is_ours = |name: &str| number_in(name).is_some() && !name.contains('/');
        self.number == number
            && self.rounds.first().is_some_and(Round::is_whole)
            && self.rounds.array_windows().all(follows)
            && self.splits().all(|(name, _)| is_ours(name))
    }

    /// The one that a copy at this position needs next.
    pub fn round(&self, after: Position) -> Round {
        let nth = self.rounds.iter().rposition(|round| round.after == after).unwrap_or(0);
        let is_last = nth + 1 == self.rounds.len();
        let (sources, files) =
            if is_last { (self.sources.clone(), self.files.clone()) } else { Default::default() };
        Round { is_last, sources, files, cause: None, ..self.rounds[nth].clone() }
    }
}

impl Backup {
    pub fn open(world: &World, url: &str) -> Result<Self> {
        Ok(Self { url: url.to_owned(), archive: world.locations.archive(url)? })
    }

    /// A backup is a user's file, and no retry mends it.
    pub fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{name} of the backup at {:?}: {cause}", self.url))
    }

    pub async fn latest(&self) -> Result<(Option<Manifest>, Files)> {
        for _ in 0..LOOKS_MAX {
            let files = self.archive.list().await?;
            let Some(number) = latest_in(&files) else { return Ok((None, files)) };
            let name = name_of_manifest(number);
            if let Some(sealed) = self.archive.get(&name).await? {
                let manifest: Manifest =
                    unseal_record(&sealed).map_err(|error| self.damaged(&name, error))?;
                if !manifest.is_consistent(number) {
                    return Err(self.damaged(&name, "it contradicts itself"));
                }
                return Ok((Some(manifest), files));
            }
        }
        Err(Error::unavailable(format!("the backup at {:?} keeps changing", self.url)))
    }

    /// The latest, which must have all its files.
    pub async fn whole(&self) -> Result<Manifest> {
        let (manifest, files) = self.latest().await?;
        let none = || Error::invalid(format!("there is no finished backup at {:?}", self.url));
        let manifest = manifest.ok_or_else(none)?;
        if manifest.lacks(&files).is_none() {
            return Ok(manifest);
        }
        // A listing is not of one moment.
        let files = self.archive.list().await?;
        match manifest.lacks(&files) {
            None => Ok(manifest),
            Some(name) if latest_in(&files) == Some(manifest.number) => {
                Err(self.damaged(name, "it is missing or cut short"))
            }
            Some(_) => Err(Error::unavailable(format!("the backup at {:?} has changed", self.url))),
        }
    }

    /// `None` if it is gone.
    pub async fn rows(&self, place: &Place) -> Result<Option<Bytes>> {
        let Place::File { name, checksum, .. } = place else {
            return Err(self.damaged("the manifest", "a split has no file"));
        };
        match self.archive.get(name).await? {
            Some(sealed) if xxh3_64(&sealed) != *checksum => {
                Err(self.damaged(name, "it is damaged: its checksum does not match"))
            }
            sealed => Ok(sealed),
        }
    }

    /// Makes it the latest, and then deletes what it does not need.
    pub(super) async fn publish(&self, manifest: &Manifest) -> Result<()> {
        let (name, sealed) =
            (name_of_manifest(manifest.number), Bytes::from(seal_record(manifest)?));
        let is_own = self.archive.create(&name, sealed.clone()).await?
            || self.archive.get(&name).await? == Some(sealed);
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
