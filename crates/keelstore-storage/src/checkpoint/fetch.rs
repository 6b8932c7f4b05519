//! Checkpoints that another replica wrote.

use keelstore_catalog::Checkpoint;
use keelstore_core::{Part, Result};

use super::live::LiveBitmaps;
use super::write::{PublishedCheckpoint, by_segment};
use crate::cache::open_segment;
use crate::context::TableStorage;

/// Prepares another replica's checkpoint for adoption, as if it had been written here. `published`
/// contains the chunks of `previous`, which may be several checkpoints older.
pub async fn fetch(
    table: &TableStorage,
    previous: &Checkpoint,
    published: &[Part],
    checkpoint: Checkpoint,
) -> Result<PublishedCheckpoint> {
    let (mut bitmaps, mut mapped) =
        (LiveBitmaps::read(table, &checkpoint).await?, by_segment(published));
    let (mut kept, mut added) = (Vec::new(), Vec::new());
    for record in &checkpoint.segments {
        let known = mapped.remove(&record.id());
        let parts = if known.is_some() { &mut kept } else { &mut added };
        let chunks = match known.filter(|_| previous.schema == checkpoint.schema) {
            Some(known) => known.into_iter().map(|part| part.chunk).collect(),
            None => open_segment(table, &checkpoint.schema, record).await?,
        };
        parts.extend(bitmaps.apply(record, chunks)?);
    }
    tracing::debug!(table = table.name(), "adopting another replica's checkpoint");
    table.storage.deletions.add_cached(previous.files_not_in(&checkpoint));
    Ok(PublishedCheckpoint { checkpoint, kept, added })
}
