//! A backup's folder: its files of rows, and the manifests that list which of them are in use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelstore_catalog::records::{decode_record, encode_record};
use keelstore_catalog::{FormatVersion, SplitLocation};
use keelstore_core::{Error, Micros, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::manifest::{
    BackedUpTable, Files, Kept, Manifest, latest_in, manifests_in, name_of_manifest, number_in,
    subfolder,
};
use crate::runtime::{Archive, World};

/// The most attempts to read the latest manifest. An attempt fails if a newer manifest replaces the
/// one that was just listed.
const LOOKS_MAX: usize = 4;
const DEFAULT_KEEP: Duration = Duration::from_hours(7 * 24);

pub(crate) struct Backup {
    pub url: String,
    archive: Arc<dyn Archive>,
}

impl Backup {
    pub fn open(world: &World, url: &str) -> Result<Self> {
        Ok(Self { url: url.to_owned(), archive: world.locations.archive(url, true)? })
    }

    /// The error for a damaged backup. It is invalid input, because a backup is a user's file and
    /// no retry fixes it.
    pub fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{name} of the backup at {:?}: {cause}", self.url))
    }

    /// Returns `None` if that manifest is gone.
    pub async fn numbered(&self, number: u64) -> Result<Option<Manifest>> {
        let name = name_of_manifest(number);
        let Some(envelope) = self.archive.get(&name).await? else { return Ok(None) };
        let manifest: Manifest =
            decode_record(&envelope).map_err(|error| self.damaged(&name, error))?;
        if manifest.is_consistent(number) {
            Ok(Some(manifest))
        } else {
            Err(self.damaged(&name, "it contradicts itself"))
        }
    }

    pub async fn latest(&self) -> Result<(Option<Manifest>, Files)> {
        for _ in 0..LOOKS_MAX {
            let files = self.archive.list().await?;
            let Some(number) = latest_in(&files) else { return Ok((None, files)) };
            if let Some(manifest) = self.numbered(number).await? {
                return Ok((Some(manifest), files));
            }
        }
        Err(Error::unavailable(format!("the backup at {:?} keeps changing", self.url)))
    }

    fn none(&self) -> Error {
        Error::invalid(format!("there is no finished backup at {:?}", self.url))
    }

    /// Like [`Self::numbered`], but the damage of a manifest is the inner error.
    pub async fn unless_damaged(&self, number: u64) -> Result<Result<Option<Manifest>>> {
        match self.numbered(number).await {
            Err(error) if error.is_retryable() => Err(error),
            read => Ok(read),
        }
    }

    /// Returns the numbers of the backups that the folder keeps, in ascending order.
    pub async fn kept(&self) -> Result<Vec<u64>> {
        let mut numbers = Vec::from_iter(manifests_in(&self.archive.list().await?));
        numbers.sort_unstable();
        for number in numbers.clone().into_iter().rev() {
            if let Ok(Some(latest)) = self.unless_damaged(number).await? {
                numbers.retain(|number| *number >= latest.oldest());
                break;
            }
        }
        if numbers.is_empty() { Err(self.none()) } else { Ok(numbers) }
    }

    /// Returns the last backup that was taken at or before a time, or else the latest one. It fails if a damaged
    /// manifest could be that one.
    pub async fn as_of(&self, time: Option<Micros>) -> Result<Manifest> {
        let Some(time) = time else { return self.whole(None).await };
        let (mut rest, mut found, mut damaged) = (self.kept().await?, None, Vec::new());
        let mut first_later = u64::MAX;
        while let Some(&number) = rest.get(rest.len() / 2) {
            match self.unless_damaged(number).await? {
                Err(error) => damaged.push((rest.remove(rest.len() / 2), error)),
                Ok(Some(manifest)) if manifest.at() > time => {
                    first_later = number;
                    rest.truncate(rest.len() / 2);
                }
                Ok(manifest) => (found, rest) = (manifest, rest.split_off(rest.len() / 2 + 1)),
            }
        }
        let between = found.as_ref().map_or(0, |it| it.number)..first_later;
        if found.as_ref().is_none_or(|it| it.at() != time)
            && let Some((_, error)) = damaged.into_iter().find(|it| between.contains(&it.0))
        {
            return Err(Error::invalid(format!(
                "{error}. To use an earlier backup, give the exact time that SHOW BACKUPS IN lists"
            )));
        }
        found.ok_or_else(|| {
            Error::invalid(format!(
                "{:?} keeps no backup from that time or before; SHOW BACKUPS IN lists its backups",
                self.url
            ))
        })
    }

    /// Returns the folder and the manifest of a table of the database's backup that was taken at `at`.
    pub async fn of_table(
        &self,
        world: &World,
        table: &BackedUpTable,
        at: Micros,
    ) -> Result<(Self, Manifest)> {
        let folder = Self::open(world, &subfolder(&self.url, table.id))?;
        let manifest = folder.whole(Some(table.number)).await?;
        // If the subfolder was lost, a later backup has used the number again.
        match manifest.at() == at {
            true => Ok((folder, manifest)),
            false => Err(folder.damaged(
                &name_of_manifest(table.number),
                "it is missing, and a later one has its name",
            )),
        }
    }

    /// Returns a manifest, by default the latest. Fails unless all its files are present.
    pub async fn whole(&self, number: Option<u64>) -> Result<Manifest> {
        let (manifest, files) = match number {
            None => self.latest().await?,
            Some(number) => (
                Some(self.numbered(number).await?.ok_or_else(|| {
                    self.damaged(&name_of_manifest(number), "it is missing, or is no longer kept")
                })?),
                self.archive.list().await?,
            ),
        };
        let manifest = manifest.ok_or_else(|| self.none())?;
        if manifest.lacks(&files).is_none() {
            return Ok(manifest);
        }
        // A listing is not atomic, so list again before reporting a missing file.
        let files = self.archive.list().await?;
        match manifest.lacks(&files) {
            None => Ok(manifest),
            Some(name) if number.is_some() || latest_in(&files) == Some(manifest.number) => {
                Err(self.damaged(name, "it is missing or cut short"))
            }
            Some(_) => Err(Error::unavailable(format!("the backup at {:?} has changed", self.url))),
        }
    }

    /// Decides what the backup after `last` keeps. Without `keep`, the folder's last one holds.
    pub async fn next_kept(
        &self,
        last: Option<&Manifest>,
        at: Micros,
        keep: Option<Duration>,
    ) -> Result<Kept> {
        let keep = keep.or(last.and_then(|it| it.kept).map(|it| it.keep)).unwrap_or(DEFAULT_KEEP);
        let Some(last) = last else { return Ok(Kept { at, keep, oldest: 1 }) };
        // A clock can go back, and the backups must stay in order.
        let at = at.max(last.at());
        for oldest in (last.oldest()..=last.number).filter(|_| !keep.is_zero()) {
            match self.numbered(oldest).await {
                Ok(Some(manifest)) if manifest.at() > at.before(keep) => {
                    return Ok(Kept { at, keep, oldest });
                }
                Err(error) if error.is_retryable() => return Err(error),
                _ => {}
            }
        }
        Ok(Kept { at, keep, oldest: last.number + 1 })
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

    /// Writes `manifest` as the latest one.
    pub(super) async fn publish(&self, manifest: &Manifest, version: FormatVersion) -> Result<()> {
        self.check_whole(manifest).await?;
        let is_own = self
            .create(&name_of_manifest(manifest.number), encode_record(manifest, version)?.into())
            .await?;
        // The number may have been free only because a later backup had deleted its manifest.
        if !is_own || latest_in(&self.archive.list().await?) != Some(manifest.number) {
            return Err(Error::conflict(format!("another backup to {:?} came first", self.url)));
        }
        Ok(())
    }

    /// Returns the numbers of the manifests that are there but no longer count.
    pub(super) async fn expired(&self, latest: &Manifest) -> Result<Vec<u64>> {
        Ok(manifests_in(&self.archive.list().await?)
            .filter(|number| *number < latest.oldest())
            .collect())
    }

    /// Deletes what no backup from the number `oldest` on needs. A manifest lists only its own files and those of
    /// the one before, so it is enough to look at the first and the last.
    pub(super) async fn prune(&self, latest: &Manifest, oldest: u64) -> Result<()> {
        let first = if oldest < latest.number { self.numbered(oldest).await? } else { None };
        let through = if first.is_some() || oldest >= latest.number { oldest } else { 0 };
        let needed: BTreeSet<_> =
            first.iter().chain([latest]).flat_map(Manifest::splits).map(|it| it.0).collect();
        self.delete_where(|name, number| match *name == name_of_manifest(number) {
            true => number < oldest,
            false => (number <= through || number == latest.number) && !needed.contains(name),
        })
        .await
    }

    /// Deletes the manifests first, so that none lacks its files.
    pub(super) async fn delete_where(&self, is_due: impl Fn(&String, u64) -> bool) -> Result<()> {
        let mut due = Vec::from_iter(
            self.archive
                .list()
                .await?
                .into_keys()
                .filter(|name| number_in(name).is_some_and(|number| is_due(name, number))),
        );
        due.sort_by_key(|name| !name.ends_with(".manifest"));
        for name in due {
            self.archive.delete(&name).await?;
        }
        Ok(())
    }
}
