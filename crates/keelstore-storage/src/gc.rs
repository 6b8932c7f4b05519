//! Garbage collection: deletes the files that the catalog does not refer to.
//!
//! A file that a commit has released is queued, and is deleted within seconds. A sweep finds the
//! orphans that a crash or a failed commit left behind. Epochs make that safe: see [`FileName`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{Checkpoint, FileKind, FileName, ReferencedFiles, TABLES_FOLDER};
use keelstore_core::{Error, ErrorKind, Result, ShardId, TableId};

use crate::context::{Backends, Storage, TableStorage};

const DELETES_AT_ONCE: usize = 8;

fn cache_failed(error: std::io::Error) -> Error {
    Error::unavailable(format!("the cache failed: {error}"))
}

async fn list_cache(backends: &Backends) -> Result<Vec<String>> {
    let cache = backends.cache.clone();
    backends.pool.run(move || cache.list(TABLES_FOLDER).map_err(cache_failed)).await
}

async fn delete_cached(backends: &Backends, paths: Vec<String>) -> Result<()> {
    let cache = backends.cache.clone();
    let delete = move || paths.iter().try_for_each(|path| cache.delete(path)).map_err(cache_failed);
    backends.pool.run(delete).await
}

fn by_table(paths: &[String]) -> BTreeMap<TableId, Vec<FileName>> {
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for file in paths.iter().filter_map(|path| FileName::parse(path)) {
        by_table.entry(file.table).or_default().push(file);
    }
    by_table
}

/// Deletes the queued files that are due. A file that cannot be deleted is left to a sweep.
pub async fn delete_queued(storage: &Storage) -> Result<()> {
    let (stored, mut cached) = {
        // Any reader that pins files later will read a checkpoint that refers to none of these
        // files.
        let Ok(_unpinned) = storage.file_pins.try_write() else { return Ok(()) };
        storage.deletions.take_due()
    };
    cached.extend(&stored);
    cached.retain(|file| file.kind == FileKind::Segment);
    let mut result = Ok(());
    if !cached.is_empty() {
        let paths = cached.into_iter().map(FileName::cache_path).collect();
        result = delete_cached(&storage.backends, paths).await;
    }
    for file in stored {
        storage.backends.store.delete(&file.to_string()).await?;
    }
    result
}

/// Finds the cached copies that no checkpoint of this node's shards uses.
#[derive(Default)]
pub struct CacheSweeper {
    /// The copies that the last sweep found unused.
    unused: BTreeSet<FileName>,
}

impl CacheSweeper {
    /// Queues a copy for deletion once two sweeps in a row have found it unused. The first sweep may
    /// have seen it just before a checkpoint referred to it.
    ///
    /// `assigned` returns a table's shards on this node, or `None` if the node does not run it yet.
    pub async fn sweep(
        &mut self,
        storage: &Storage,
        assigned: impl Fn(TableId) -> Option<Arc<BTreeSet<ShardId>>>,
    ) -> Result<()> {
        let paths = list_cache(&storage.backends).await?;
        let (before, mut result) = (std::mem::take(&mut self.unused), Ok(()));
        for (id, mut files) in by_table(&paths) {
            match storage.backends.catalog.table_state(id).await {
                Ok(mut state) => {
                    if let Some(shards) = assigned(id) {
                        state.checkpoints.retain(|checkpoint| shards.contains(&checkpoint.shard));
                    }
                    let used: BTreeSet<_> =
                        state.checkpoints.iter().flat_map(Checkpoint::files).collect();
                    files.retain(|file| !used.contains(file));
                    self.unused.extend(&files);
                    files.retain(|file| before.contains(file));
                    storage.deletions.add_cached(files);
                }
                Err(error) if error.kind == ErrorKind::NotFound => {
                    storage.deletions.add_cached(files)
                }
                Err(error) => result = Err(error),
            }
        }
        result
    }
}

/// Queues the store's orphans for deletion, and all the files of the tables that were dropped.
///
/// `running` returns a table that this node runs, with the limit for [`raise_epoch`].
pub async fn sweep_store<'a>(
    storage: &Storage,
    running: impl Fn(TableId) -> Option<(&'a TableStorage, u64)>,
) -> Result<()> {
    let mut result = Ok(());
    for (id, files) in by_table(&storage.backends.store.list(TABLES_FOLDER).await?) {
        // An error in one table must not stop the other tables from being swept.
        result = result.and(sweep_table(storage, id, running(id), files).await);
    }
    result
}

async fn sweep_table(
    storage: &Storage,
    id: TableId,
    running: Option<(&TableStorage, u64)>,
    mut files: Vec<FileName>,
) -> Result<()> {
    // Raising to epoch 0 only reads, so a table with no orphans needs no catalog commit.
    let mut referenced = match storage.backends.catalog.raise_epoch(id, 0).await {
        // The table was dropped: a table is in the catalog before it has any file, and its id is
        // never reused.
        Err(error) if error.kind == ErrorKind::NotFound => {
            storage.discard(files);
            return Ok(());
        }
        referenced => referenced?,
    };
    if let Some((table, epoch_max)) = running
        && files.iter().any(|file| !referenced.files.contains(file))
    {
        referenced = raise_epoch(table, epoch_max).await?;
    }
    files.retain(|file| referenced.is_orphan(*file));
    if !files.is_empty() {
        tracing::debug!(table = id.0, files = files.len(), "collecting orphan files");
    }
    storage.discard(files);
    Ok(())
}

/// Raises a table's epoch as far as is possible without refusing a writer on this node. `epoch_max`
/// is that limit for the other nodes.
pub async fn raise_epoch(table: &TableStorage, epoch_max: u64) -> Result<ReferencedFiles> {
    let epoch = table.epochs.next().min(epoch_max);
    let referenced = table.storage.backends.catalog.raise_epoch(table.id, epoch).await?;
    table.epochs.observe(referenced.epoch);
    Ok(referenced)
}

fn orphans(table: TableId, referenced: &ReferencedFiles, mut paths: Vec<String>) -> Vec<String> {
    let is_orphan = |file: FileName| file.table == table && referenced.is_orphan(file);
    paths.retain(|path| FileName::parse(path).is_some_and(is_orphan));
    paths
}

/// Deletes a table's orphans from the store at once, without the queue's delay.
pub async fn erase_stored_orphans(
    table: &TableStorage,
    referenced: &ReferencedFiles,
) -> Result<()> {
    let store = &table.storage.backends.store;
    let paths = orphans(table.id, referenced, store.list(TABLES_FOLDER).await?);
    let deletes: Vec<_> = paths.iter().map(|path| store.delete(path)).collect();
    stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE).try_collect().await
}

/// Deletes the cached copies of a table's orphans at once.
pub async fn erase_cached_orphans(table: &TableStorage) -> Result<()> {
    let backends = &table.storage.backends;
    let referenced = backends.catalog.raise_epoch(table.id, 0).await?;
    let paths = list_cache(backends).await?;
    delete_cached(backends, orphans(table.id, &referenced, paths)).await
}
