//! Garbage collection: deletes the files that the catalog does not refer to.
//!
//! A file that a commit has released is queued. It is deleted within seconds, once no node has it open
//! and no other shard's checkpoint names it. A sweep finds the
//! orphans that a crash or a failed commit left behind. Epochs make that safe: see [`FileName`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{
    Checkpoint, FileKind, FileName, HistoryFilter, ReferencedFiles, TABLES_FOLDER,
};
use keelstore_core::{Error, ErrorKind, Result, ShardId, TableId};

use crate::context::{Storage, TableStorage};

const DELETES_AT_ONCE: usize = 8;

fn cache_failed(error: std::io::Error) -> Error {
    Error::unavailable(format!("the cache failed: {error}"))
}

async fn list_cache(storage: &Storage) -> Result<Vec<FileName>> {
    let cache = storage.cache.clone();
    storage.backends.pool.run(move || cache.survey().map_err(cache_failed)).await
}

async fn delete_cached(storage: &Storage, files: Vec<FileName>) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let cache = storage.cache.clone();
    let delete =
        move || files.into_iter().try_for_each(|file| cache.delete(file)).map_err(cache_failed);
    storage.backends.pool.run(delete).await
}

async fn list_store(storage: &Storage) -> Result<Vec<FileName>> {
    let paths = storage.backends.store.list(TABLES_FOLDER).await?;
    Ok(paths.iter().filter_map(|path| FileName::parse(path)).collect())
}

async fn delete_stored(storage: &Storage, files: &[FileName]) -> Result<()> {
    let paths: Vec<_> = files.iter().map(FileName::to_string).collect();
    let deletes: Vec<_> = paths.iter().map(|path| storage.backends.store.delete(path)).collect();
    stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE).try_collect().await
}

fn by_table(files: Vec<FileName>) -> BTreeMap<TableId, Vec<FileName>> {
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        by_table.entry(file.table).or_default().push(file);
    }
    by_table
}

/// Deletes the queued files that are due. A file that cannot be deleted is left to a sweep.
///
/// `open_elsewhere` returns those of some segments that other nodes may have open. They stay in the queue.
pub async fn delete_queued<F: Future<Output = Vec<FileName>>>(
    storage: &Storage,
    open_elsewhere: impl FnOnce(Vec<FileName>) -> F,
) -> Result<()> {
    let (due, mut cached) = {
        // Any reader that pins files later will read a checkpoint that refers to none of these
        // files.
        let Ok(_unpinned) = storage.file_pins.try_write() else { return Ok(()) };
        storage.deletions.take_due(|file| storage.open.is_in_use(file))
    };
    let (mut stored, mut result) = (Vec::new(), Ok(()));
    for (table, files) in by_table(due) {
        match unnamed(storage, table, &files).await {
            Ok(unnamed) => stored.extend(unnamed),
            Err(error) => {
                storage.deletions.add(files, Duration::ZERO);
                result = Err(error);
            }
        }
    }
    let segments: Vec<_> = stored.iter().copied().filter(|it| it.kind.is_cached()).collect();
    if !segments.is_empty() {
        cached.extend(&segments);
        let open = BTreeSet::from_iter(open_elsewhere(segments).await);
        storage.deletions.add(stored.extract_if(.., |file| open.contains(file)), Duration::ZERO);
    }
    let cached = delete_cached(storage, cached).await;
    delete_stored(storage, &stored).await.and(cached).and(result)
}

/// Returns those of a table's files that no checkpoint names, present or kept in its history. While the number of shards changes, and until
/// compaction has parted the new shards, several checkpoints name the same files.
async fn unnamed(storage: &Storage, table: TableId, files: &[FileName]) -> Result<Vec<FileName>> {
    let mut named = BTreeSet::new();
    if files.iter().any(|file| !matches!(file.kind, FileKind::Payload | FileKind::LogArchive)) {
        match storage.backends.catalog.table_state(table).await {
            Err(error) if error.kind == ErrorKind::NotFound => {}
            state => named.extend(state?.checkpoints.iter().flat_map(Checkpoint::files)),
        }
        // The history keeps its files in the store only.
        storage.deletions.add_cached(files.iter().copied().filter(|file| !named.contains(file)));
        let bases = storage.backends.catalog.history(table, HistoryFilter::Bases).await?.pieces;
        named.extend(bases.iter().flat_map(|it| it.1.files()));
    }
    if files.iter().any(|file| named.contains(file)) {
        tracing::debug!("a released file is still another shard's");
    }
    Ok(files.iter().copied().filter(|file| !named.contains(file)).collect())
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
        let files = list_cache(storage).await?;
        let (before, mut result) = (std::mem::take(&mut self.unused), Ok(()));
        for (id, mut files) in by_table(files) {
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
    for (id, files) in by_table(list_store(storage).await?) {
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

fn orphans(
    table: TableId,
    referenced: &ReferencedFiles,
    mut files: Vec<FileName>,
) -> Vec<FileName> {
    files.retain(|&file| file.table == table && referenced.is_orphan(file));
    files
}

/// Deletes a table's orphans from the store at once, even those that a reader has open.
pub async fn erase_stored_orphans(
    table: &TableStorage,
    referenced: &ReferencedFiles,
) -> Result<()> {
    let storage = &table.storage;
    delete_stored(storage, &orphans(table.id, referenced, list_store(storage).await?)).await
}

/// Does the same in the cache.
pub async fn erase_cached_orphans(table: &TableStorage) -> Result<()> {
    let storage = &table.storage;
    let referenced = storage.backends.catalog.raise_epoch(table.id, 0).await?;
    // A segment that is open may be about to cache a block, though it has no file yet.
    let files = list_cache(storage).await?.into_iter().chain(storage.open.all()).collect();
    delete_cached(storage, orphans(table.id, &referenced, files)).await
}
