//! Opens a checkpoint. It reads the bitmaps and the segments' summaries, and no rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use keelstore_catalog::Checkpoint;
use keelstore_core::{ChunkRef, Digest, Part, Result, Schema, SegmentId};

use super::live::LiveBitmaps;
use crate::context::TableStorage;
use crate::open::open_segment;

const OPENED_AT_ONCE: usize = 16;

/// Returns the chunks of the checkpoint's segments in their order, each with its bitmap.
pub async fn load(table: &TableStorage, checkpoint: &Checkpoint) -> Result<Vec<Part>> {
    let (schema, records) = (&checkpoint.schema, &checkpoint.segments);
    let opens: Vec<_> = records.iter().map(|record| open_segment(table, schema, record)).collect();
    let segments = stream::iter(opens).buffered(OPENED_AT_ONCE).try_collect::<Vec<_>>().boxed();
    let (mut bitmaps, segments) = try_join(LiveBitmaps::read(table, checkpoint), segments).await?;
    let mut parts = Vec::new();
    for (record, segment) in records.iter().zip(&segments) {
        parts.extend(bitmaps.apply(record, ChunkRef::all_of(segment, schema))?);
    }
    Ok(parts)
}

/// The parts of each segment, in the segment's order.
pub(super) fn by_segment(parts: &[Part]) -> BTreeMap<SegmentId, Vec<Part>> {
    let mut ordered = BTreeMap::<_, BTreeMap<_, _>>::new();
    for part in parts {
        if let Some(stored) = part.chunk.stored() {
            ordered.entry(stored.segment.id()).or_default().insert(stored.index, part.clone());
        }
    }
    ordered.into_iter().map(|(id, parts)| (id, parts.into_values().collect())).collect()
}

pub(super) async fn digest(
    table: &TableStorage,
    schema: &Arc<Schema>,
    parts: Vec<Part>,
) -> Result<Digest> {
    let schema = schema.clone();
    table.storage.backends.pool.drive(async move { Digest::of_parts(&schema, parts).await }).await
}
