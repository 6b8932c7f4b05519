//! Changes the number of a table's shards, in the steps that [`Sharding`] describes.
//!
//! Nothing stops for it. The old shards serve until the new ones have caught up, and both apply the same
//! log. Each step is one catalog transaction, so after a crash any node can take the next one.

use std::sync::Arc;

use keelstore_catalog::{
    CatalogChange, Checkpoint, Reshard, ShardSet, Sharding, ShardingStage, TableState,
};
use keelstore_core::{ErrorKind, Result};
use keelstore_storage::checkpoint;

use crate::apply::advance_frozen;
use crate::read::{self, TableHandle};

/// Takes the next step, unless the table's new shards are still loading.
pub(crate) async fn step(table: &Arc<TableHandle>) -> Result<()> {
    let was = table.sharding();
    let step = async {
        match was.stage {
            ShardingStage::Steady => freeze(table, was).await,
            ShardingStage::Frozen(frozen) if was.wanted == was.serving.count => {
                replace(table, was, Sharding { stage: ShardingStage::Steady, ..was }, frozen).await
            }
            ShardingStage::Frozen(frozen) => derive(table, was, frozen).await,
            ShardingStage::Loading(next) if is_served(table, next) => {
                let steady = Sharding { serving: next, stage: ShardingStage::Steady, ..was };
                replace(table, was, steady, was.serving).await?;
                tracing::info!(table = table.name(), shards = next.count, "the new shards serve");
                Ok(())
            }
            ShardingStage::Loading(_) => Ok(()),
        }
    };
    // If another node takes the step first, this one could never finish it.
    tokio::select! {
        biased;
        result = step => result,
        () = table.sharding_leaves(was) => Ok(()),
    }
}

fn change(table: &TableHandle, was: Sharding, next: Sharding) -> Reshard {
    let (unchanged, checkpoints, new_files) = Default::default();
    Reshard { table: table.id, was, next, unchanged, checkpoints, new_files }
}

async fn commit(table: &TableHandle, step: Reshard) -> Result<()> {
    table.node.change(CatalogChange::Reshard(Arc::new(step))).await
}

/// Records how many shards the table should have.
pub(crate) async fn want(table: &TableHandle, was: Sharding, wanted: u32) -> Result<()> {
    commit(table, change(table, was, Sharding { wanted, ..was })).await
}

async fn state(table: &TableHandle) -> Result<TableState> {
    table.node.world.catalog.table_state(table.id).await
}

fn checkpoints(state: &TableState, shards: ShardSet) -> Vec<Checkpoint> {
    shards.ids().map(|shard| state.checkpoint(shard)).collect()
}

async fn freeze(table: &Arc<TableHandle>, was: Sharding) -> Result<()> {
    // The nearer the checkpoints are to each other, the less log the next step has to replay.
    read::checkpoint(table, false).await?;
    let frozen = ShardSet { first: was.next_id, count: was.serving.count };
    let next = Sharding {
        stage: ShardingStage::Frozen(frozen),
        next_id: frozen.first + frozen.count,
        ..was
    };
    loop {
        let (state, mut step) = (state(table).await?, change(table, was, next));
        for (parent, shard) in checkpoints(&state, was.serving).into_iter().zip(frozen.ids()) {
            step.unchanged.push((parent.shard, parent.sequence));
            step.checkpoints.push(Checkpoint { shard, sequence: 1, ..parent });
        }
        match commit(table, step).await {
            Err(error) if error.kind == ErrorKind::Conflict && state.sharding == was => {}
            committed => return committed,
        }
    }
}

async fn derive(table: &Arc<TableHandle>, was: Sharding, frozen: ShardSet) -> Result<()> {
    let state = state(table).await?;
    let mut parents = checkpoints(&state, frozen);
    let position = parents.iter().map(|it| it.end.position).max().expect("there is one");
    if state.sharding != was {
        return Ok(());
    }
    for parent in parents.iter_mut().filter(|parent| parent.end.position < position) {
        tracing::debug!(table = table.name(), "a frozen shard catches up with the others");
        *parent = advance_frozen(&table.applier, &state, parent.shard, position).await?;
    }
    let shards = ShardSet { first: was.next_id, count: was.wanted };
    let (children, mut files) =
        match checkpoint::reshard(&table.storage, &parents, frozen, shards).await {
            Err(error) if error.kind == ErrorKind::Exhausted => {
                return want(table, was, was.serving.count).await.and(Err(error));
            }
            derived => derived?,
        };
    let next = Sharding {
        stage: ShardingStage::Loading(shards),
        next_id: shards.first + shards.count,
        ..was
    };
    let step = Reshard {
        unchanged: parents.iter().map(|parent| (parent.shard, parent.sequence)).collect(),
        checkpoints: children,
        new_files: files.release(),
        ..change(table, was, next)
    };
    commit(table, step).await?;
    table.node.storage.discard(parents.iter().flat_map(Checkpoint::files));
    Ok(())
}

/// Commits a sharding that no longer has the `removed` shards.
async fn replace(
    table: &TableHandle,
    was: Sharding,
    next: Sharding,
    removed: ShardSet,
) -> Result<()> {
    let removed = checkpoints(&state(table).await?, removed);
    commit(table, change(table, was, next)).await?;
    table.node.storage.discard(removed.iter().flat_map(Checkpoint::files));
    Ok(())
}

/// Whether all the replicas that these shards should have on live nodes are serving.
fn is_served(table: &TableHandle, shards: ShardSet) -> bool {
    let Some(view) = table.node.view() else {
        let progress = table.progress.lock();
        return shards.ids().all(|shard| progress.serving.contains(&shard));
    };
    shards.ids().all(|shard| {
        let assignments = view.placement.assignments(table.id, shard).iter();
        let mut live =
            assignments.filter(|it| !it.is_leaving && view.live(&it.node).is_some()).peekable();
        live.peek().is_some() && live.all(|it| view.serves(&it.node, table.id, shard))
    })
}
