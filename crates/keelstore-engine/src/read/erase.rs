//! One node's part of VACUUM: it releases every row that the new checkpoints no longer contain.

use std::collections::BTreeMap;

use keelstore_core::{Error, Position, Result, ShardId};
use tokio::time::{Instant, sleep};

use super::handle::TableHandle;
use crate::apply::{ApplyCommand, ReplicaRequest};

/// How many ticks VACUUM waits for a replica to switch checkpoints, or for a write to end.
const WAIT_TICKS_MAX: u32 = 600;

pub(crate) async fn wait_for<T, F>(
    table: &TableHandle,
    what: &str,
    mut look: impl FnMut() -> F,
) -> Result<T>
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

/// Waits until this node's replicas have reached `head` and the checkpoints with these sequence
/// numbers. Then withdraws the export leases of earlier positions.
pub(crate) async fn release_older(
    table: &TableHandle,
    head: Position,
    sequences: &BTreeMap<ShardId, u64>,
) -> Result<()> {
    table.applier.refresh_checkpoints().await?;
    let has_switched = || async {
        let (assigned, serving) =
            (table.applier.assigned_shards(), table.progress.lock().serving.clone());
        if table.node.cluster.is_some() && !assigned.is_subset(&serving) {
            return Ok(None);
        }
        let shards = || assigned.iter().copied().collect();
        let read = |reply| ReplicaRequest::Read {
            shards: shards(),
            keys: None,
            check_index: false,
            reply,
        };
        let snapshot =
            table.applier.request(read, |request| ApplyCommand::Request(head, request)).await?;
        let mut checkpoints = snapshot.shards.iter().map(|shard| &shard.checkpoint);
        Ok(checkpoints.all(|own| Some(&own.sequence) >= sequences.get(&own.shard)).then_some(()))
    };
    wait_for(table, "a replica to switch to the new checkpoints", has_switched).await?;
    table.leases.withdraw_older(table.id, head);
    Ok(())
}
