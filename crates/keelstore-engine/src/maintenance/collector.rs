//! Decides when the logs are trimmed and the store is swept, and how far other nodes allow that.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::{Definitions, ExpiryLimits, FileName, FormatVersion};
use keelstore_core::{ErrorKind, Position, Result, TableId};
use keelstore_storage::gc;

use crate::history;
use crate::read::{NodeRequest, PeerResponse, TableHandle};
use crate::runtime::{ClusterView, NodeContext, TableContext};

pub(crate) struct Collector {
    node: Arc<NodeContext>,
    /// For each table, the position up to which its log is known to be trimmed.
    trimmed: BTreeMap<TableId, Position>,
    cache: gc::CacheSweeper,
}

/// The highest value to which the table's epoch can be raised without refusing a writer on any
/// node, according to the heartbeats.
pub(super) fn epoch_max(table: &TableContext) -> u64 {
    let of_view =
        |view: Arc<ClusterView>| view.progress(table.id).map(|(_, at)| at.epoch_max).min();
    table.node.view().and_then(of_view).unwrap_or(u64::MAX)
}

impl Collector {
    pub fn new(node: Arc<NodeContext>) -> Self {
        Self { node, trimmed: BTreeMap::new(), cache: gc::CacheSweeper::default() }
    }

    /// Removes the log that checkpoints cover, except what a live replica has yet to apply. A
    /// replica that is not live loads a checkpoint when it comes back. A table with a history
    /// moves that log there.
    pub async fn trim_logs(
        &mut self,
        tables: &[Arc<TableHandle>],
        definitions: &Definitions,
    ) -> Result<()> {
        let (node, mut result) = (&self.node, Ok(()));
        let before = std::mem::take(&mut self.trimmed);
        for table in tables.iter().filter(|_| node.is_leader()) {
            let mut through = table.storage.latest.flushed();
            if let Some(view) = node.view() {
                let needed = view.progress(table.id).filter_map(|(_, at)| at.needs_log_after());
                through = needed.fold(through, Position::min);
            }
            let Some(record) = definitions.tables.get(table.id) else { continue };
            match history::keep(table, &table.history, &record.schema, through).await {
                Ok(unneeded) => through = unneeded,
                Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {
                    result = Err(error);
                    continue;
                }
                _ => continue,
            }
            let trimmed = self.trimmed.entry(table.id).or_default();
            *trimmed = before.get(&table.id).copied().unwrap_or_default();
            if through > *trimmed {
                match node.world.catalog.trim_log(table.id, through).await {
                    Ok(files) => {
                        *trimmed = through;
                        node.storage.discard(files);
                    }
                    Err(error) if error.kind == ErrorKind::NotFound => {}
                    Err(error) => result = Err(error),
                }
            }
        }
        if node.cluster.is_none() {
            result = result.and(
                history::give_way(tables.iter().map(|it| (&*it.applier.table, &it.history))).await,
            );
        }
        result
    }

    /// Deletes the discarded files, unless some node is reading a checkpoint's files.
    pub async fn delete_discarded(&self) -> Result<()> {
        if self.node.view().is_some_and(|view| view.live_nodes().any(|node| node.reads_files)) {
            return Ok(());
        }
        gc::delete_queued(&self.node.storage, |segments| self.open_elsewhere(segments)).await
    }

    /// Returns those of the segments that another live node has open, or all if one does not answer.
    async fn open_elsewhere(&self, segments: Vec<FileName>) -> Vec<FileName> {
        let (node, view, mut asked) = (&self.node, self.node.view(), Vec::new());
        // A node of the first release keeps all its segments in its cache.
        for other in view.iter().flat_map(|view| view.live_nodes()) {
            if other.name != node.name() && other.newest_format > FormatVersion::V1 {
                asked.push(NodeRequest::OpenAmong(segments.clone()).send(node, &other.name));
            }
        }
        let open = |answer| {
            if let Ok(PeerResponse::Open(open)) = answer { open } else { segments.clone() }
        };
        join_all(asked).await.into_iter().flat_map(open).collect()
    }

    /// Sweeps this node's cache. The leader also sweeps the store, and expires old rejects and
    /// idempotency keys. `tables` must be sorted by id.
    pub async fn sweep(&mut self, tables: &[Arc<TableHandle>]) -> Result<()> {
        let NodeContext { world, settings, storage, .. } = &*self.node;
        let table =
            |id| tables.binary_search_by_key(&id, |table| table.id).ok().map(|at| &tables[at]);
        let cached =
            self.cache.sweep(storage, |id| Some(table(id)?.applier.assigned_shards())).await;
        if !self.node.is_leader() {
            return cached;
        }
        let running = |id| table(id).map(|table| (&table.storage, epoch_max(table)));
        let stored = gc::sweep_store(storage, running).await;
        let now = world.clock.now();
        let limits = ExpiryLimits {
            rejects_before: now.before(settings.rejects_kept),
            keys_before: now.before(settings.idempotency_keys_kept),
            keys_writes: settings.idempotency_writes_kept,
        };
        world.catalog.expire(limits).await.and(stored).and(cached)
    }
}
