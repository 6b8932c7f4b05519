//! Lists a folder's backups, and verifies one without restoring it.

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{DeltaSplit, SnapshotDelta};
use keelstore_core::{Micros, Position, Result};

use super::folder::Backup;
use super::manifest::Manifest;
use crate::read::decode_split;
use crate::runtime::{NodeContext, World};

#[derive(Clone, Copy, Debug)]
pub struct KeptBackup {
    pub at: Micros,
    pub tables: u64,
    /// `None` for a database, whose tables each have their own.
    pub position: Option<Position>,
}

#[derive(Clone, Debug)]
pub struct CheckedBackup {
    /// `None` in the backup of one table, which has no name there.
    pub table: Option<String>,
    pub position: Position,
    pub files: u64,
    pub bytes: u64,
}

/// Returns each backup by its number, or the damage of its manifest.
pub(crate) async fn list_backups(
    world: &World,
    url: &str,
) -> Result<Vec<(u64, Result<KeptBackup>)>> {
    let (backup, mut all) = (Backup::open(world, url)?, Vec::new());
    for number in backup.kept().await? {
        let Some(manifest) = backup.unless_damaged(number).await?.transpose() else { continue };
        all.push((
            number,
            manifest.map(|it| KeptBackup {
                at: it.at(),
                tables: it.database.as_ref().map_or(1, |it| it.tables.len() as u64),
                position: it.deltas.last().map(|it| it.position),
            }),
        ));
    }
    Ok(all)
}

/// Reads and decodes every row, as a restore would.
async fn check_table(
    node: &NodeContext,
    backup: &Backup,
    Manifest { deltas, .. }: Manifest,
    table: Option<String>,
) -> Result<CheckedBackup> {
    let check = async |delta: &SnapshotDelta, &DeltaSplit { rows, ref place, .. }: &DeltaSplit| {
        let envelope = backup
            .rows(place)
            .await?
            .ok_or_else(|| backup.damaged("a file", "it is no longer there"))?;
        let (schema, bytes) = (delta.schema.clone(), envelope.len() as u64);
        let decoded = node
            .world
            .pool
            .run(move || Ok(decode_split(&schema, &envelope, rows).map(drop)))
            .await?;
        decoded.map_err(|error| backup.damaged("a file", error)).map(|()| bytes)
    };
    let mut checks = Vec::new();
    for delta in &deltas {
        for split in &delta.splits {
            checks.push(check(delta, split));
        }
    }
    let sizes: Vec<u64> =
        stream::iter(checks).buffered(node.settings.splits_at_once()).try_collect().await?;
    let position = deltas.last().map(|it| it.position).unwrap_or_default();
    Ok(CheckedBackup { table, position, files: sizes.len() as u64, bytes: sizes.into_iter().sum() })
}

pub(crate) async fn check_backup(
    node: &NodeContext,
    url: &str,
    time: Option<Micros>,
) -> Result<Vec<CheckedBackup>> {
    let (backup, mut checked) = (Backup::open(&node.world, url)?, Vec::new());
    let manifest = backup.as_of(time).await?;
    let (at, Manifest { number, database, .. }) = (manifest.at(), manifest);
    let Some(database) = database else {
        return Ok(vec![
            check_table(node, &backup, backup.whole(Some(number)).await?, None).await?,
        ]);
    };
    for table in database.tables {
        let (folder, manifest) = backup.of_table(&node.world, &table, at).await?;
        checked.push(check_table(node, &folder, manifest, Some(table.name)).await?);
    }
    Ok(checked)
}
