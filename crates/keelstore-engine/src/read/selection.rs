//! The rows that an export lease selects of a pinned table, and the segments that they are in.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::try_join_all;
use keelstore_core::{ChangedRows, Part, Position, Result, Schema, ShardId, Split};
use keelstore_formats::iceberg::{Origin, RowSet};

use super::leases::Limits;
use super::protocol::{PeerResponse, PinnedSegments, Selection, TableRequest};
use super::{NodePin, PinnedRead, TableHandle, ask};
use crate::apply::TableSnapshot;

/// The visible rows of a shard in one segment, or in memory.
pub(crate) struct VisibleRows {
    pub node: String,
    pub count: u64,
    /// Empty for the rows in memory.
    pub rows: RowSet,
}

fn segment_of(part: &Part) -> Option<u64> {
    part.chunk.segment_id().map(|id| id.0)
}

impl PinnedRead {
    pub(crate) async fn visible_by_origin(&self) -> Result<BTreeMap<Origin, VisibleRows>> {
        let on_node = async |NodePin { node, .. }: &NodePin| {
            ask(&self.table, node, self.pin, TableRequest::Segments).await?.segments()
        };
        let mut all = BTreeMap::new();
        for (own, NodePin { node, .. }) in
            try_join_all(self.nodes.iter().map(on_node)).await?.into_iter().zip(&self.nodes)
        {
            for PinnedSegments { shard, segment, count, visible } in own {
                let rows =
                    VisibleRows { node: node.clone(), count, rows: RowSet::from_bytes(&visible)? };
                all.insert(Origin { shard: shard.0, segment }, rows);
            }
        }
        Ok(all)
    }
}

pub(super) async fn describe_segments(table: &TableHandle, pin: u64) -> Result<PeerResponse> {
    let snapshot = table.pins.get(pin)?;
    let describe = move || {
        let mut groups = BTreeMap::<(ShardId, _), Vec<_>>::new();
        for shard in &snapshot.shards {
            for part in shard.snapshot.parts.iter().filter(|part| part.live_rows > 0) {
                groups.entry((shard.checkpoint.shard, segment_of(part))).or_default().push(part);
            }
        }
        let described = groups.into_iter().map(|((shard, segment), parts): (_, Vec<&Part>)| {
            let count = parts.iter().map(|part| part.visible_rows() as u64).sum();
            let visible = Bytes::from(
                RowSet::visible(parts.into_iter().filter(|_| segment.is_some())).to_bytes(),
            );
            PinnedSegments { shard, segment, count, visible }
        });
        Ok(PeerResponse::Segments(described.filter(|it| it.count > 0).collect()))
    };
    table.node.world.pool.run(describe).await
}

pub(super) async fn changed_after(
    snapshot: Arc<TableSnapshot>,
    after: Position,
    (split, _): Limits,
) -> Result<Option<Vec<Split>>> {
    let changed = Part::all_changed_after(snapshot.parts().cloned().collect(), after).await?;
    Ok(Some(Split::cut(&snapshot.schema, changed, split.rows, split.bytes)))
}

/// `before` is the snapshot of the selection's base. Returns `None` if there are too many changes.
pub(super) async fn select(
    snapshot: Arc<TableSnapshot>,
    before: Option<Arc<TableSnapshot>>,
    selection: Selection,
    limits: Limits,
) -> Result<Option<Vec<Split>>> {
    let schema: &Arc<Schema> = &snapshot.schema;
    let within = |snapshot: &TableSnapshot, ChangedRows { hashes, .. }| {
        let shards = snapshot
            .shards
            .iter()
            .filter(|it| !schema.is_keyed() || it.snapshot.hashes.overlaps(hashes));
        let parts = shards.flat_map(|it| it.snapshot.parts.iter()).filter(|it| it.live_rows > 0);
        Vec::from_iter(parts.map(|part| part.clone().altered(&snapshot.schema, schema)))
    };
    match selection {
        Selection::Origin { shard, segment } => {
            let shards = snapshot.shards.iter().filter(|it| it.checkpoint.shard == shard);
            let parts = shards
                .flat_map(|it| it.snapshot.parts.iter())
                .filter(|it| segment_of(it) == segment);
            let mut parts = Vec::from_iter(parts.map(|part| part.only(&part.visible())));
            parts.sort_by_key(|part| part.chunk.stored().map(|it| it.index));
            Ok(Some(Split::cut(schema, parts, limits.0.rows, limits.0.bytes)))
        }
        Selection::Changes { rows, .. } => {
            let parts = (before.map(|it| within(&it, rows)), within(&snapshot, rows));
            rows.select(schema, parts, limits).await
        }
        Selection::AllDeleted { rows } => {
            rows.select(schema, (Some(within(&snapshot, rows)), Vec::new()), limits).await
        }
    }
}
