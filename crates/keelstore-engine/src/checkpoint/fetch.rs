//! Checkpoints that another replica wrote.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_core::{Part, Position, Result, ShardId};
use parking_lot::Mutex;

use super::live::Bitmaps;
use super::write::by_segment;
use super::{Checkpoint, Written};
use crate::body::Body;
use crate::segment;

/// The newest that this node has heard of.
#[derive(Default)]
pub(crate) struct Published {
    checkpoints: Mutex<BTreeMap<ShardId, Arc<Checkpoint>>>,
    flushed: Mutex<Position>,
}

impl Published {
    pub fn observe(&self, checkpoints: Vec<Checkpoint>, held: &BTreeSet<ShardId>) {
        let mut known = self.checkpoints.lock();
        for checkpoint in checkpoints {
            if known.get(&checkpoint.shard).is_none_or(|last| last.sequence < checkpoint.sequence) {
                known.insert(checkpoint.shard, Arc::new(checkpoint));
            }
        }
        known.retain(|shard, _| held.contains(shard));
    }

    pub fn after(&self, own: &Checkpoint) -> Option<Arc<Checkpoint>> {
        self.checkpoints.lock().get(&own.shard).filter(|it| it.sequence > own.sequence).cloned()
    }

    /// What every shard's checkpoint has reached.
    pub fn flushed(&self) -> Position {
        *self.flushed.lock()
    }

    pub fn observe_flushed(&self, position: Position) {
        let mut flushed = self.flushed.lock();
        *flushed = position.max(*flushed);
    }
}

/// Gets a checkpoint ready to be adopted, as if it had been written here. `published` holds the
/// chunks of `previous`, which may be several checkpoints before it.
pub(crate) async fn fetch(
    table: &Body,
    previous: &Checkpoint,
    published: &[Part],
    checkpoint: Checkpoint,
) -> Result<Written> {
    let (mut bitmaps, mut mapped) =
        (Bitmaps::read(table, &checkpoint).await?, by_segment(published));
    let (mut kept, mut added) = (Vec::new(), Vec::new());
    for record in &checkpoint.segments {
        let known = mapped.remove(&record.id());
        let parts = if known.is_some() { &mut kept } else { &mut added };
        let chunks = match known.filter(|_| previous.schema == checkpoint.schema) {
            Some(known) => known.into_iter().map(|part| part.chunk).collect(),
            None => segment::open(table, &checkpoint.schema, record).await?,
        };
        parts.extend(bitmaps.apply(record, chunks)?);
    }
    tracing::debug!(table = table.name(), "adopting another replica's checkpoint");
    table.node.garbage.add_cached(previous.files_not_in(&checkpoint));
    Ok(Written { checkpoint, kept, added })
}
