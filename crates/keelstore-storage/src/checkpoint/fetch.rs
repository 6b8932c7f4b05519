//! Checkpoints that another replica wrote.

use futures::TryStreamExt;
use keelstore_catalog::Checkpoint;
use keelstore_core::{Part, Result};

use super::rollups::StoredRollups;
use super::write::PublishedCheckpoint;
use crate::context::TableStorage;

/// New segments are fetched ahead of their use unless they would take more than this part of the cache.
const PREFETCHED_SHARE: u64 = 4;

/// Prepares another replica's checkpoint for adoption, as if it had been written here. `previous` is this
/// replica's own, and may be several checkpoints older.
pub async fn fetch(
    table: &TableStorage,
    previous: &Checkpoint,
    checkpoint: Checkpoint,
) -> Result<PublishedCheckpoint> {
    let new = checkpoint
        .segments
        .iter()
        .filter(|it| previous.segments.iter().all(|old| old.file != it.file));
    let (ids, bytes): (Vec<_>, Vec<_>) = new.map(|it| (it.id(), it.cache_bytes)).unzip();
    let is_added = |part: &Part| part.chunk.segment_id().is_some_and(|id| ids.contains(&id));
    let parts = super::load::load(table, &checkpoint).await?;
    let (added, kept): (Vec<_>, _) = parts.into_iter().partition(is_added);
    // This replica has had most of those rows in memory, and adopting them reads their keys.
    if bytes.iter().sum::<u64>() <= table.storage.cache.bytes_max() / PREFETCHED_SHARE {
        let (loads, pool) = (Part::load_each(added.clone()), &table.storage.backends.pool);
        pool.drive(loads.try_for_each(async |_| Ok(()))).await?;
    }
    tracing::debug!(table = table.name(), "adopting another replica's checkpoint");
    table.storage.deletions.add_cached(previous.files_not_in(&checkpoint));
    let rollups = StoredRollups::open(table, &checkpoint).await?;
    Ok(PublishedCheckpoint { checkpoint, kept, added, rollups })
}
