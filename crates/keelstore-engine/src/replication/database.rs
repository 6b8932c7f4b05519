//! The backup of a database: each table's backup in a subfolder, all at one cut, and a manifest that names them.
//!
//! Only that manifest makes the tables' backups count, and it alone decides how long they are kept.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{Definitions, FormatVersion, ObjectKind, TableIdentity};
use keelstore_core::{Micros, MirroredState, Result, TableId};

use super::backup::{BackupSummary, add_backup, last_of, warn_if_left};
use super::folder::Backup;
use super::manifest::{BackedUpTable, DatabaseBackup, Kept, Manifest, subfolder};
use crate::read::cut_with_sources;
use crate::runtime::{NodeContext, World};
use crate::table::Table;

async fn definitions_to_keep(world: &World, all: &Definitions) -> Result<DatabaseBackup> {
    let objects = [ObjectKind::Schema, ObjectKind::Enum, ObjectKind::Sequence]
        .into_iter()
        .flat_map(|kind| all.objects.all(kind));
    let (objects, mut mirrors) =
        (objects.map(|(name, it)| (name.clone(), it.clone())).collect(), Vec::new());
    for mut mirror in all.mirrors.clone() {
        let tables = world.catalog.mirror_progress(mirror.id).await?.tables;
        mirror.definition.password = None;
        mirrors.push((mirror, tables.into_iter().collect()));
    }
    let mut sinks =
        BTreeMap::from_iter(all.objects.sinks().map(|(name, it)| (name.clone(), it.clone())));
    sinks.values_mut().for_each(|sink| sink.target.forget_passwords());
    let mut users = all.users.clone();
    users.values_mut().for_each(|user| user.tokens.clear());
    Ok(DatabaseBackup {
        tables: Vec::new(),
        views: all.views.clone(),
        objects,
        mirrors,
        sinks,
        users,
        privileges: all.objects.all_privileges().map(|(it, own)| (it.key(), own.clone())).collect(),
    })
}

/// `tables` are those of `all` that have their rows. Returns the backup's time, and what each table has uploaded.
pub(crate) async fn back_up_database(
    node: &NodeContext,
    (all, tables): (&Definitions, &[Arc<Table>]),
    url: &str,
    keep: Option<Duration>,
) -> Result<(Micros, Vec<(String, BackupSummary)>)> {
    let (world, version) = (&node.world, node.write_version());
    version.require(FormatVersion::V2, "BACKUP DATABASE")?;
    let (backup, identity) = (
        Backup::open(world, url)?,
        TableIdentity { catalog: world.catalog.identity(), table: TableId(0) },
    );
    let (last, _) = last_of(&backup, identity).await?;
    let kept = backup.next_kept(last.as_ref(), world.clock.now(), keep).await?;
    let (mut database, handles) = (
        definitions_to_keep(world, all).await?,
        Vec::from_iter(tables.iter().map(|it| it.handle.clone())),
    );
    let cut = if handles.is_empty() { Vec::new() } else { cut_with_sources(&handles).await? };
    let (mut done, mut manifests) = (Vec::new(), Vec::new());
    for (table, pinned) in tables.iter().zip(cut) {
        let mirrored = table.schema.mirrored.as_ref();
        let is_following = mirrored.is_some_and(|it| it.state == MirroredState::Following)
            && pinned.pinned.revision == table.schema.revision;
        let folder = Backup::open(world, &subfolder(url, table.id()))?;
        let added = async {
            add_backup(
                &table.handle,
                &folder,
                last_of(&folder, table.handle.identity()).await?,
                pinned,
                Some(Kept { oldest: 1, ..kept }),
            )
            .await
        };
        let (manifest, summary) =
            added.await.map_err(|error| error.at(format_args!("table {:?}", table.name)))?;
        let is_read_only = table.schema.read_only && table.replicated_by.is_none();
        database.tables.push(BackedUpTable {
            name: table.name.clone(),
            id: table.id(),
            number: manifest.number,
            is_read_only,
            mirror: mirrored.map(|it| it.mirror.clone()),
            is_following,
        });
        done.push((table.name.clone(), summary));
        manifests.push(manifest);
    }
    let (number, (deltas, sources, files)) =
        (last.map_or(1, |last| last.number + 1), Default::default());
    let manifest = Manifest {
        number,
        identity,
        deltas,
        sources,
        files,
        kept: Some(kept),
        database: Some(database),
    };
    backup.publish(&manifest, version).await?;
    warn_if_left(prune(world, &backup, &manifest, &manifests).await);
    Ok((kept.at, done))
}

/// For each table of a backup, the number of its own manifest.
async fn numbers_in(backup: &Backup, number: u64) -> Result<BTreeMap<TableId, u64>> {
    let tables = match backup.numbered(number).await {
        Err(error) if error.is_retryable() => return Err(error),
        found => found.ok().flatten().and_then(|it| it.database).unwrap_or_default().tables,
    };
    Ok(tables.into_iter().map(|it| (it.id, it.number)).collect())
}

/// The expired manifests go last, because they are the only trace of a dropped table's subfolder.
async fn prune(
    world: &World,
    backup: &Backup,
    latest: &Manifest,
    tables: &[Manifest],
) -> Result<()> {
    let oldest = numbers_in(backup, latest.oldest()).await?;
    for table in tables {
        let id = table.identity.table;
        Backup::open(world, &subfolder(&backup.url, id))?
            .prune(table, oldest.get(&id).copied().unwrap_or(0))
            .await?;
    }
    let mut gone = BTreeMap::new();
    for number in backup.expired(latest).await? {
        gone.extend(numbers_in(backup, number).await?);
    }
    gone.retain(|id, _| {
        !oldest.contains_key(id) && tables.iter().all(|it| it.identity.table != *id)
    });
    // A table that was undropped may be in some of the kept backups, and not in the first or the last.
    for number in
        (latest.oldest() + 1..latest.number).filter(|_| !gone.is_empty()).collect::<Vec<_>>()
    {
        numbers_in(backup, number).await?.keys().for_each(|id| _ = gone.remove(id));
    }
    for id in gone.into_keys() {
        Backup::open(world, &subfolder(&backup.url, id))?.delete_where(|_, _| true).await?;
    }
    backup.prune(latest, latest.oldest()).await
}
