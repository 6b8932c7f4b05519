//! Looks keys up for a small query, on whichever single node has them all. It pins nothing, and asks no other
//! shard.

use std::sync::Arc;

use keelstore_core::{Hits, IndexedParts, Part, Position, Result, Rewrite, Schema};
use keelstore_storage::{ROW_ENVELOPES, enclose_batches, encode_chunks};

use super::protocol::{KeyColumns, LookedUp, PeerResponse, TableRequest, to_keys};
use super::{ReplicaPreference, TableHandle, ask, choose};
use crate::apply::LocalRows;
use crate::wal::{ReadPoint, decode_shard_rows};

/// Larger rows are left to a scan, which streams them.
const BYTES_MAX: u64 = 1 << 20;

/// Returns `None` if the keys need several nodes or a segment's blocks, or if the table has another schema.
pub(crate) async fn look_up(
    table: &TableHandle,
    schema: &Arc<Schema>,
    keys: KeyColumns,
) -> Result<Option<Arc<LocalRows>>> {
    let head = table.head().await?;
    let mut node = None;
    if table.node.cluster.is_some() {
        let (set, hashes) = (table.shards(), to_keys(keys.clone()).hashes());
        let has_a_key = |shard| {
            set.hashes(shard).is_some_and(|own| hashes.iter().any(|&hash| own.contains(hash)))
        };
        let mut choice = choose::one_each(table, ReplicaPreference::Near)?;
        choice.retain(|_, shards| shards.iter().copied().any(has_a_key));
        if choice.len() != 1 {
            return Ok(None);
        }
        node = choice.into_keys().find(|node| node != table.node.name());
    }
    let Some(node) = node else { return table.applier.local_rows(head, Some(to_keys(keys))).await };
    table.node.require_current_peers("a look-up on another node")?;
    let request = TableRequest::LookUp { head, revision: schema.revision, keys };
    let PeerResponse::LookedUp(LookedUp { position, retained_from, rows }) =
        ask(table, &node, 0, request).await?
    else {
        return Ok(None);
    };
    let parts = decode_shard_rows(schema, &rows)?.into_iter().map(|it| Part::all_live(it.into()));
    let (point, rows) = (ReadPoint { position, retained_from }, IndexedParts::new(parts.collect()));
    let found = Some(Hits::all(&rows.parts));
    Ok(Some(Arc::new(LocalRows { point, schema: schema.clone(), rows, found, shards: Vec::new() })))
}

/// Answers another node's [`look_up`].
pub(super) async fn respond(
    table: &TableHandle,
    head: Position,
    revision: u64,
    keys: KeyColumns,
) -> Result<PeerResponse> {
    let local = table.applier.local_rows(head, Some(to_keys(keys))).await?;
    let Some(LocalRows { point, schema, rows, found: Some(found), .. }) = local.as_deref() else {
        return Ok(PeerResponse::Done);
    };
    if schema.revision != revision || found.bytes(&rows.parts) > BYTES_MAX {
        return Ok(PeerResponse::Done);
    }
    let (mut copy, mut chunks) =
        (Rewrite::new(schema.clone(), found.narrow(&rows.parts)), Vec::new());
    while let Some(chunk) = copy.next_chunk().await? {
        chunks.push(chunk);
    }
    let batches = encode_chunks(schema, &chunks)?;
    let rows = enclose_batches(ROW_ENVELOPES, table.node.write_version(), batches, false)?.concat();
    let ReadPoint { position, retained_from } = *point;
    Ok(PeerResponse::LookedUp(LookedUp { position, retained_from, rows: rows.into() }))
}
