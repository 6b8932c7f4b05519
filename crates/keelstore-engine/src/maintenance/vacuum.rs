//! VACUUM: does at once, on every node, what checkpoints and the collector do eventually.
//!
//! 1. A compaction leaves no dead row and no dropped column in any checkpoint.
//! 2. Every replica switches to those checkpoints, and the log that they cover is removed, with the history.
//! 3. The epoch is raised past every writer that was active by then. After that, an older file that
//!    the catalog does not refer to can never be referred to. It is deleted from the store and from
//!    every cache.
//! 4. The catalog rewrites its pages.

use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_catalog::{Checkpoint, FormatVersion, LogAction, ReferencedFiles, ShardingStage};
use keelstore_core::{Error, Micros, Result};
use keelstore_storage::gc;

use super::collector::epoch_max;
use crate::history;
use crate::read::{self, TableHandle, TableRequest, wait_for};
use crate::table::Table;

/// Returns whether it has ended a history.
pub(crate) async fn vacuum(
    table: &Table,
    removes_rejects: bool,
    started_at: Micros,
) -> Result<bool> {
    let (handle, schema) = (&table.handle, &table.schema);
    let (world, id) = (&handle.node.world, handle.id);
    if !schema.read_only && (schema.is_keyed() || handle.node.write_version() > FormatVersion::V1) {
        let before = started_at.before(schema.tombstone_ttl);
        table.log(vec![LogAction::Expire { before }]).await?;
    }
    let head = handle.head().await?;
    let checkpoints = wait_for(handle, "the table's new shards", || compact(handle)).await?;
    let sequences = checkpoints.iter().map(|it| (it.shard, it.sequence)).collect();
    ask_every_node(handle, TableRequest::ReleaseOlder { head, sequences }).await?;
    let had_history = match handle.node.write_version() {
        FormatVersion::V1 => world.catalog.trim_log(id, head).await.map(|_| false)?,
        _ => history::end(handle, &handle.history, head, "VACUUM erased it").await?,
    };

    let referenced = outlive_writers(handle).await?;
    gc::erase_stored_orphans(&handle.storage, &referenced).await?;
    ask_every_node(handle, TableRequest::EraseCache).await?;

    world
        .catalog
        .scrub(removes_rejects.then_some(id))
        .await
        .map(|()| had_history || !schema.history.is_zero())
}

/// Compacts the table and returns its checkpoints, unless its shards are changing. The other set of shards
/// would keep the old files.
async fn compact(table: &Arc<TableHandle>) -> Result<Option<Vec<Checkpoint>>> {
    let sharding = table.sharding();
    if sharding.stage == ShardingStage::Steady {
        read::checkpoint(table, true).await?;
    }
    let state = table.node.world.catalog.table_state(table.id).await?;
    Ok((state.sharding == sharding && sharding.stage == ShardingStage::Steady)
        .then_some(state.checkpoints))
}

/// Sends a request to every live node. Fails if a silent node may still be restarting, but skips a
/// node that has been silent for `absence_max`.
async fn ask_every_node(table: &Arc<TableHandle>, request: TableRequest) -> Result<()> {
    let attempt = || async {
        let mut nodes = vec![table.node.name().to_owned()];
        let view = table.node.view();
        for (name, seen) in view.iter().flat_map(|view| &view.nodes) {
            if seen.is_live && *name != nodes[0] {
                nodes.push(name.clone());
            } else if !seen.is_live && seen.silence < table.node.settings.absence_max {
                return Err(Error::unavailable(format!(
                    "node {name:?} does not answer, and its cache may hold deleted rows"
                )));
            }
        }
        try_join_all(nodes.iter().map(|node| read::ask(table, node, 0, request.clone()))).await
    };
    read::with_retries(table, attempt).await.map(drop)
}

async fn outlive_writers(table: &TableHandle) -> Result<ReferencedFiles> {
    let first = table.node.world.catalog.raise_epoch(table.id, 0).await?.epoch;
    let raise = || async {
        Ok(Some(gc::raise_epoch(&table.storage, epoch_max(table)).await?)
            .filter(|it| it.epoch >= first + 2))
    };
    wait_for(table, "a write to end", raise).await
}
