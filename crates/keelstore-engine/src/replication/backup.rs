//! A backup: the deltas that a replication would have received, kept as files.
//!
//! - Its `manifest` is written last, under the next number, and only if that number is still free.
//!   So a backup that is interrupted, or loses a race, leaves the previous backup intact.
//! - A file's name starts with the number of the manifest that it was written for. Once a manifest
//!   exists, a file of that number or lower that it does not list can never be listed.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{DeltaSplit, FormatVersion, SnapshotDelta, SplitLocation, TableIdentity};
use keelstore_core::{Error, Micros, Position, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::export::export_delta;
use super::folder::Backup;
use super::manifest::{Files, Kept, Manifest, name_of_rows};
use super::protocol::KnownFiles;
use crate::read::{PinnedExport, TableHandle, cut_with_sources, fetch_split, withdraw_leases};

/// The size of a split. It is small, so that a server with little memory can restore the backup.
const SPLIT_BYTES: u64 = 8 << 20;
/// The most deltas in a backup. Each adds its schema to the manifest, and a commit to a restore.
const DELTAS_MAX: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct BackupSummary {
    pub at: Micros,
    pub position: Position,
    /// The rows and bytes that this run of the backup had to upload.
    pub rows: u64,
    pub bytes: u64,
}

/// Returns the folder's latest manifest, with its files. It must be of the same table or database.
pub(super) async fn last_of(
    backup: &Backup,
    identity: TableIdentity,
) -> Result<(Option<Manifest>, Files)> {
    let (last, files) = backup.latest().await?;
    match last.as_ref().filter(|last| last.identity != identity).map(|last| last.database.is_some())
    {
        None => Ok((last, files)),
        Some(is_database) => {
            let what = match is_database {
                true if identity.table.0 == 0 => "another database",
                true => "a database",
                false => "another table, or of an earlier one of this name",
            };
            Err(Error::invalid(format!(
                "{:?} holds the backup of {what}; give this one a place of its own",
                backup.url
            )))
        }
    }
}

pub(super) fn warn_if_left(pruned: Result<()>) {
    if let Err(error) = pruned {
        tracing::warn!(error = error.message, "an earlier backup's files are left for the next");
    }
}

pub(crate) async fn back_up(
    table: &Arc<TableHandle>,
    url: &str,
    keep: Option<Duration>,
) -> Result<BackupSummary> {
    let (backup, version) = (Backup::open(&table.node.world, url)?, table.node.write_version());
    if keep.is_some_and(|it| !it.is_zero()) {
        version.require(FormatVersion::V2, "keeping earlier backups")?;
    }
    let last = last_of(&backup, table.identity()).await?;
    let pinned = cut_with_sources(std::slice::from_ref(table)).await?.remove(0);
    let kept = match version {
        FormatVersion::V1 => None,
        _ => Some(backup.next_kept(last.0.as_ref(), pinned.asked_at, keep).await?),
    };
    let (manifest, done) = add_backup(table, &backup, last, pinned, kept).await?;
    warn_if_left(backup.prune(&manifest, manifest.oldest()).await);
    Ok(done)
}

/// Uploads what the last backup lacks, and publishes the next manifest.
pub(super) async fn add_backup(
    table: &TableHandle,
    backup: &Backup,
    (last, files): (Option<Manifest>, Files),
    pinned: PinnedExport,
    kept: Option<Kept>,
) -> Result<(Manifest, BackupSummary)> {
    let (identity, reader) = (table.identity(), table.node.world.random.next());
    let number = last.as_ref().map_or(1, |last| last.number + 1);
    let last_mark = last.as_ref().and_then(|last| last.deltas.last()?.mark);
    let is_sound = |last: &Manifest| last.deltas.len() < DELTAS_MAX && last.lacks(&files).is_none();
    let mut deltas = last.filter(is_sound).map(|last| last.deltas).unwrap_or_default();

    let after = deltas.last().map_or(Position(0), |last| last.position);
    let none = KnownFiles::new();
    let export =
        |after| export_delta(table, &pinned, reader, (after, last_mark), &none, SPLIT_BYTES);
    let mut delta = export(after).await?;
    // Start again with a full backup once the deltas have twice as many rows as the table. This
    // bounds what is stored, and what a restore reads, by the table's size.
    if !delta.is_whole()
        && deltas.iter().chain([&delta]).map(SnapshotDelta::rows).sum::<u64>() > 2 * delta.keys
    {
        withdraw_leases(table, reader, &delta.leases()).await;
        delta = export(Position(0)).await?;
    }
    drop(pinned);
    let leases = delta.leases();
    let uploaded = upload(table, backup, number, reader, &mut delta).await;
    withdraw_leases(table, reader, &leases).await;
    let done = BackupSummary {
        at: delta.asked_at,
        position: delta.position,
        rows: delta.rows(),
        bytes: uploaded?,
    };

    let (sources, files) = (take(&mut delta.sources), take(&mut delta.files));
    if delta.is_whole() {
        deltas = vec![delta];
    } else if delta.position > after {
        deltas.push(delta);
    }
    let manifest = Manifest { number, identity, deltas, sources, files, kept, database: None };
    backup.publish(&manifest, table.node.write_version()).await.map(|()| (manifest, done))
}

/// Uploads each split as a file, and points the delta at those files. Returns their total size.
async fn upload(
    table: &TableHandle,
    backup: &Backup,
    number: u64,
    reader: u64,
    delta: &mut SnapshotDelta,
) -> Result<u64> {
    let upload = async |DeltaSplit { rows, bytes, place }| {
        let envelope = fetch_split(table, reader, &place, table.node.write_version())
            .await?
            .ok_or_else(|| {
                Error::unavailable(
                    "the rows were let go, by a VACUUM or a node that stopped; try again",
                )
            })?;
        let name = name_of_rows(number, table.node.world.random.next());
        let (size, checksum) = (envelope.len() as u64, xxh3_64(&envelope));
        backup.create(&name, envelope).await?;
        Ok::<_, Error>((
            DeltaSplit { rows, bytes, place: SplitLocation::File { name, size, checksum } },
            size,
        ))
    };
    let uploads: Vec<_> = delta.splits.drain(..).map(upload).collect();
    let uploads = stream::iter(uploads).buffered(table.node.settings.splits_at_once());
    let sizes: Vec<_>;
    (delta.splits, sizes) = uploads.try_collect().await?;
    Ok(sizes.into_iter().sum())
}
