//! Deletes the log that checkpoints have passed, and files. Those that a commit has released go at
//! once. A sweep finds the orphans that a crash or a failed commit left behind; `files` explains
//! why that is safe.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Error, ErrorKind, Position, Result, TableId};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::body::Body;
use crate::catalog::{Forget, NamedFiles};
use crate::files::{FOLDER, FileKind};
use crate::node::Node;
use crate::{Checkpoint, FileName, World};

#[derive(Default)]
pub(crate) struct Garbage {
    /// Each with the time from which it can go.
    stored: Mutex<Vec<(Instant, FileName)>>,
    /// Segments of which only this node's copy goes.
    cached: Mutex<Vec<FileName>>,
}

impl Garbage {
    pub fn add(&self, files: impl IntoIterator<Item = FileName>, grace: Duration) {
        self.stored.lock().extend(files.into_iter().map(|file| (Instant::now() + grace, file)));
    }

    pub fn add_cached(&self, files: impl IntoIterator<Item = FileName>) {
        self.cached.lock().extend(files);
    }
}

pub(crate) struct Collector {
    node: Arc<Node>,
    /// How far each table's log is known to be gone.
    trimmed: BTreeMap<TableId, Position>,
    /// The cached copies that the last sweep found no use for.
    unused: BTreeSet<FileName>,
}

fn cache_failed(error: std::io::Error) -> Error {
    Error::unavailable(format!("the cache failed: {error}"))
}

pub(crate) async fn list_cache(world: &World) -> Result<Vec<String>> {
    let cache = world.cache.clone();
    world.pool.run(move || cache.list(FOLDER).map_err(cache_failed)).await
}

pub(crate) async fn delete_cached(world: &World, paths: Vec<String>) -> Result<()> {
    let cache = world.cache.clone();
    let delete = move || paths.iter().try_for_each(|path| cache.delete(path)).map_err(cache_failed);
    world.pool.run(delete).await
}

fn by_table(paths: &[String]) -> BTreeMap<TableId, Vec<FileName>> {
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for file in paths.iter().filter_map(|path| FileName::parse(path)) {
        by_table.entry(file.table).or_default().push(file);
    }
    by_table
}

impl Collector {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, trimmed: BTreeMap::new(), unused: BTreeSet::new() }
    }

    /// Keeps what a live replica has yet to fold. Any other loads a checkpoint.
    pub async fn trim_logs(&mut self, tables: &[Arc<Body>]) -> Result<()> {
        let (node, mut result) = (&self.node, Ok(()));
        let before = std::mem::take(&mut self.trimmed);
        for table in tables.iter().filter(|_| node.is_steward()) {
            let mut through = table.published.flushed();
            if let Some(view) = node.view() {
                let needed = view.progress(table.id).filter_map(|(_, at)| at.needs_log_after());
                through = needed.fold(through, Position::min);
            }
            let trimmed = self.trimmed.entry(table.id).or_default();
            *trimmed = before.get(&table.id).copied().unwrap_or_default();
            if through > *trimmed {
                match node.world.catalog.trim_log(table.id, through).await {
                    Ok(files) => {
                        *trimmed = through;
                        node.discard(files);
                    }
                    Err(error) if error.kind == ErrorKind::NotFound => {}
                    Err(error) => result = Err(error),
                }
            }
        }
        result
    }

    /// Deletes the files that have been discarded. What fails is left to a sweep.
    pub async fn empty_garbage(&self) -> Result<()> {
        let Node { world, garbage, file_pins, .. } = &*self.node;
        if self.node.view().is_some_and(|view| view.live_nodes().any(|node| node.reads_files)) {
            return Ok(());
        }
        let (stored, mut cached) = {
            // Whoever pins files later will read a checkpoint that names none of these.
            let Ok(_unpinned) = file_pins.try_write() else { return Ok(()) };
            let mut all = garbage.stored.lock();
            let due = all.extract_if(.., |(due, _)| *due <= Instant::now()).map(|(_, file)| file);
            (due.collect::<Vec<_>>(), std::mem::take(&mut *garbage.cached.lock()))
        };
        cached.extend(&stored);
        cached.retain(|file| file.kind == FileKind::Segment);
        let mut result = Ok(());
        if !cached.is_empty() {
            let paths = cached.into_iter().map(FileName::cache_path).collect();
            result = delete_cached(world, paths).await;
        }
        for file in stored {
            world.store.delete(&file.to_string()).await?;
        }
        result
    }

    pub async fn sweep(&mut self, tables: &[Arc<Body>]) -> Result<()> {
        let node = self.node.clone();
        let (world, settings) = (&node.world, &node.settings);
        let cached = self.sweep_cache(tables).await;
        if !node.is_steward() {
            return cached;
        }
        let mut swept = Ok(());
        for (id, files) in by_table(&world.store.list(FOLDER).await?) {
            let table = tables.iter().find(|table| table.id == id);
            // One table's damage must not keep the others' orphans.
            swept = swept.and(sweep_store(&node, id, table, files).await);
        }
        let now = world.clock.now();
        let forget = Forget {
            rejects_before: now.before(settings.rejects_kept),
            keys_before: now.before(settings.idempotency_keys_kept),
            keys_writes: settings.idempotency_writes_kept,
        };
        world.catalog.forget(forget).await.and(swept).and(cached)
    }

    /// A copy goes once two sweeps have found it in no checkpoint of this node's shards. The first
    /// may have met it on its way into one.
    async fn sweep_cache(&mut self, tables: &[Arc<Body>]) -> Result<()> {
        let world = &self.node.world;
        let paths = list_cache(world).await?;
        let (before, mut result) = (std::mem::take(&mut self.unused), Ok(()));
        for (id, mut files) in by_table(&paths) {
            match world.catalog.table_state(id).await {
                Ok(mut state) => {
                    let held = tables.iter().find(|table| table.id == id).map(|table| table.held());
                    state
                        .checkpoints
                        .retain(|c| held.as_ref().is_none_or(|held| held.contains(&c.shard)));
                    let used: BTreeSet<_> =
                        state.checkpoints.iter().flat_map(Checkpoint::files).collect();
                    files.retain(|file| !used.contains(file));
                    self.unused.extend(&files);
                    files.retain(|file| before.contains(file));
                    self.node.garbage.add_cached(files);
                }
                Err(error) if error.kind == ErrorKind::NotFound => {
                    self.node.garbage.add_cached(files)
                }
                Err(error) => result = Err(error),
            }
        }
        result
    }
}

/// Raises a table's epoch and discards its orphans; all its files, if it was dropped. `table` is
/// `None` if this process does not run it.
async fn sweep_store(
    node: &Node,
    id: TableId,
    table: Option<&Arc<Body>>,
    mut files: Vec<FileName>,
) -> Result<()> {
    let catalog = &node.world.catalog;
    // Asking with epoch 0 changes nothing, which spares a table with no orphan a commit.
    let mut named = match catalog.raise_epoch(id, 0).await {
        // A table is in the catalog before it has a file, and its id is never used again.
        Err(error) if error.kind == ErrorKind::NotFound => {
            node.discard(files);
            return Ok(());
        }
        named => named?,
    };
    if let Some(table) = table.filter(|_| files.iter().any(|file| !named.files.contains(file))) {
        named = raise_epoch(table).await?;
    }
    files.retain(|file| named.can_never_name(*file));
    if !files.is_empty() {
        tracing::debug!(table = id.0, files = files.len(), "collecting orphan files");
    }
    node.discard(files);
    Ok(())
}

/// As far as refuses no writer that is known to be at work.
pub(crate) async fn raise_epoch(table: &Body) -> Result<NamedFiles> {
    let mut epoch = table.epochs.next();
    if let Some(view) = table.node.view() {
        epoch = view.progress(table.id).map(|(_, at)| at.epoch_max).fold(epoch, u64::min);
    }
    let named = table.node.world.catalog.raise_epoch(table.id, epoch).await?;
    table.epochs.observe(named.epoch);
    Ok(named)
}
