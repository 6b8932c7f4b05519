//! VACUUM: does now, and everywhere, what checkpoints and the collector do in their own time.
//!
//! 1. A compaction leaves no dead row and no dropped column in any checkpoint.
//! 2. Every replica switches to those checkpoints, and the log that they cover is removed.
//! 3. The epoch is raised past every writer that was at work by then. After that, each older file
//!    is either named, or can never be and is deleted: in the store and in every cache.
//! 4. The catalog rewrites its pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Position, Result, ShardId};
use tokio::time::{Instant, sleep};

use crate::body::Body;
use crate::catalog::NamedFiles;
use crate::collect::{delete_cached, list_cache, raise_epoch};
use crate::files::FOLDER;
use crate::fold::{Mail, Request};
use crate::log::Action;
use crate::read::{self, Question};
use crate::{FileName, Table};

/// How long it waits for a replica to switch, and for a writer to end.
const WAIT_TICKS_MAX: u32 = 600;
const DELETES_AT_ONCE: usize = 8;

pub(crate) async fn vacuum(table: &Table, removes_rejects: bool) -> Result<()> {
    let (body, schema) = (&table.body, &table.schema);
    let (world, id) = (&body.node.world, body.id);
    if schema.is_keyed() && !schema.read_only {
        let before = world.clock.now().before(schema.tombstone_ttl);
        table.log(vec![Action::Expire { before }]).await?;
    }
    let head = body.head().await?;
    read::checkpoint(body, true).await?;

    let checkpoints = world.catalog.table_state(id).await?.checkpoints;
    let sequences = checkpoints.iter().map(|it| (it.shard, it.sequence)).collect();
    ask_every_node(body, Question::Outgrow { head, sequences }).await?;
    world.catalog.trim_log(id, head).await?;

    let named = outlive_writers(body).await?;
    let paths = orphans(body, &named, world.store.list(FOLDER).await?);
    let deletes: Vec<_> = paths.iter().map(|path| world.store.delete(path)).collect();
    stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;
    ask_every_node(body, Question::EraseCache).await?;

    world.catalog.scrub(removes_rejects.then_some(id)).await
}

/// It fails without a node that may be restarting, but not without one that has been given up on.
async fn ask_every_node(table: &Arc<Body>, question: Question) -> Result<()> {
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
        try_join_all(nodes.iter().map(|node| read::ask(table, node, 0, question.clone()))).await
    };
    read::persist(table, attempt).await.map(drop)
}

async fn wait_for<T, F>(table: &Body, what: &str, mut look: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    let (started, tick) = (Instant::now(), table.node.settings.tick);
    while started.elapsed() < tick * WAIT_TICKS_MAX {
        if let Some(found) = look().await? {
            return Ok(found);
        }
        sleep((started.elapsed() / 4).clamp(tick / 500, tick)).await;
    }
    Err(Error::unavailable(format!("it has waited too long for {what}; try again")))
}

async fn outlive_writers(table: &Body) -> Result<NamedFiles> {
    let first = table.node.world.catalog.raise_epoch(table.id, 0).await?.epoch;
    let raise = || async { Ok(Some(raise_epoch(table).await?).filter(|it| it.epoch >= first + 2)) };
    wait_for(table, "a write to end", raise).await
}

fn orphans(table: &Body, named: &NamedFiles, mut paths: Vec<String>) -> Vec<String> {
    let is_orphan = |file: FileName| file.table == table.id && named.can_never_name(file);
    paths.retain(|path| FileName::parse(path).is_some_and(is_orphan));
    paths
}

/// One node's part of step 2.
pub(crate) async fn outgrow(
    table: &Body,
    head: Position,
    sequences: &BTreeMap<ShardId, u64>,
) -> Result<()> {
    table.look_for_checkpoints().await?;
    let has_switched = || async {
        let (held, serving) = (table.held(), table.progress.lock().serving.clone());
        if table.node.cluster.is_some() && !held.is_subset(&serving) {
            return Ok(None);
        }
        let shards = || held.iter().copied().collect();
        let read =
            |reply| Request::Read { shards: shards(), keys: None, check_index: false, reply };
        let reading = table.ask(read, |request| Mail::Request(head, request)).await?;
        let mut checkpoints = reading.shards.iter().map(|shard| &shard.checkpoint);
        Ok(checkpoints.all(|own| Some(&own.sequence) >= sequences.get(&own.shard)).then_some(()))
    };
    wait_for(table, "a replica to switch to the new checkpoints", has_switched).await?;
    table.node.offers.withdraw_older(table.id, head);
    Ok(())
}

/// One node's part of step 3.
pub(crate) async fn erase_cache(table: &Body) -> Result<()> {
    let world = &table.node.world;
    let named = world.catalog.raise_epoch(table.id, 0).await?;
    let paths = list_cache(world).await?;
    delete_cached(world, orphans(table, &named, paths)).await
}
