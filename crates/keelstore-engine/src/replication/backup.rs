//! A backup: the deltas that a replication would have received, kept as files.
//!
//! - Its `manifest` is written last, under the next number, and only if that number is still free.
//!   So a backup that is interrupted, or loses a race, leaves the previous backup intact.
//! - A file's name starts with the number of the manifest that it was written for. Once a manifest
//!   exists, a file of that number or lower that it does not list can never be listed.

use std::mem::take;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{DeltaSplit, SnapshotDelta, SplitLocation};
use keelstore_core::{Error, Position, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::export::{export_delta, fetch_split, withdraw_leases};
use super::manifest::{Backup, Manifest, name_of_rows};
use super::protocol::KnownFiles;
use crate::read::TableHandle;

/// The size of a split. It is small, so that a server with little memory can restore the backup.
const SPLIT_BYTES: u64 = 8 << 20;
/// The most deltas in a backup. Each adds its schema to the manifest, and a commit to a restore.
const DELTAS_MAX: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct BackupSummary {
    pub position: Position,
    /// The rows and bytes that this run of the backup had to upload.
    pub rows: u64,
    pub bytes: u64,
}

pub(crate) async fn back_up(table: &Arc<TableHandle>, url: &str) -> Result<BackupSummary> {
    let (world, identity) = (&table.node.world, table.identity());
    let (backup, reader) = (Backup::open(world, url)?, world.random.next());
    let (last, files) = backup.latest().await?;
    if last.as_ref().is_some_and(|last| last.identity != identity) {
        return Err(Error::invalid(format!(
            "{url:?} holds the backup of another table, or of an earlier one of this name; \
             give this one a place of its own"
        )));
    }
    let number = last.as_ref().map_or(1, |last| last.number + 1);
    let last_mark = last.as_ref().and_then(|last| last.deltas.last()?.mark);
    let is_sound = |last: &Manifest| last.deltas.len() < DELTAS_MAX && last.lacks(&files).is_none();
    let mut deltas = last.filter(is_sound).map(|last| last.deltas).unwrap_or_default();

    let after = deltas.last().map_or(Position(0), |last| last.position);
    let none = KnownFiles::new();
    let export = |after| export_delta(table, reader, (after, last_mark), &none, SPLIT_BYTES);
    let mut delta = export(after).await?;
    // Start again with a full backup once the deltas have twice as many rows as the table. This
    // bounds what is stored, and what a restore reads, by the table's size.
    if !delta.is_whole()
        && deltas.iter().chain([&delta]).map(SnapshotDelta::rows).sum::<u64>() > 2 * delta.keys
    {
        withdraw_leases(table, reader, &delta.leases()).await;
        delta = export(Position(0)).await?;
    }
    let leases = delta.leases();
    let uploaded = upload(table, &backup, number, reader, &mut delta).await;
    withdraw_leases(table, reader, &leases).await;
    let done = BackupSummary { position: delta.position, rows: delta.rows(), bytes: uploaded? };

    let (sources, files) = (take(&mut delta.sources), take(&mut delta.files));
    if delta.is_whole() {
        deltas = vec![delta];
    } else if delta.position > after {
        deltas.push(delta);
    }
    backup
        .publish(&Manifest { number, identity, deltas, sources, files }, table.node.write_version())
        .await
        .map(|()| done)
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
