//! A reader's side of export leases: it asks for them, and fetches their splits.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use keelstore_catalog::{DeltaSplit, FormatVersion, SplitLocation};
use keelstore_core::{Chunk, Error, Position, Result, Schema, check_rows};
use keelstore_formats::catching;
use keelstore_storage::{Author, ROW_ENVELOPES, decode_chunk, open_batches};

use super::{PeerResponse, PinnedRead, TableHandle, TableRequest, ask};

pub(crate) struct Leased {
    pub schema: Arc<Schema>,
    /// How many rows the whole table has, tombstones included.
    pub keys: u64,
    pub splits: Vec<DeltaSplit>,
}

/// Has the nodes of a read keep its rows that changed after a position, for `reader`.
pub(crate) async fn lease(
    table: &TableHandle,
    pinned: &PinnedRead,
    reader: u64,
    after: Position,
    split_bytes: u64,
) -> Result<Leased> {
    let leased =
        lease_on(table, pinned, None, TableRequest::Lease { reader, after, split_bytes }).await?;
    leased.ok_or_else(|| Error::bug("a node has refused a lease"))
}

/// Asks one node of a read for a lease, or else all. Returns `None` if the selection is too large for any.
pub(super) async fn lease_on(
    table: &TableHandle,
    pinned: &PinnedRead,
    only: Option<&str>,
    request: TableRequest,
) -> Result<Option<Leased>> {
    let (pin, nodes) = (
        pinned.pin,
        Vec::from_iter(pinned.nodes.iter().filter(|it| only.is_none_or(|only| it.node == only))),
    );
    let asked = Vec::from_iter(nodes.iter().map(|it| ask(table, &it.node, pin, request.clone())));
    let answers = try_join_all(asked).await?.into_iter().map(PeerResponse::leased);
    let Some(leased) = answers.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
    let mut splits = Vec::new();
    for (node_pin, leased) in nodes.iter().zip(&leased) {
        for (index, &(rows, bytes)) in (0..).zip(&leased.splits) {
            let place = SplitLocation::Lease { node: node_pin.node.clone(), pin, index };
            splits.push((index, DeltaSplit { rows, bytes, place }));
        }
    }
    // Interleave the nodes' splits, so that all nodes stay busy and no export lease expires unused.
    splits.sort_by_key(|(index, _)| *index);
    Ok(Some(Leased {
        schema: leased[0].schema.clone(),
        keys: leased.iter().map(|leased| leased.keys).sum(),
        splits: splits.into_iter().map(|(_, split)| split).collect(),
    }))
}

/// Returns a split's rows in their envelope, or `None` if they are no longer leased.
pub(crate) async fn fetch_split(
    table: &TableHandle,
    reader: u64,
    place: &SplitLocation,
    version: FormatVersion,
) -> Result<Option<Bytes>> {
    let &SplitLocation::Lease { ref node, pin, index } = place else { return Ok(None) };
    if table.node.view().is_some_and(|view| view.live(node).is_none()) {
        return Ok(None);
    }
    match ask(table, node, pin, TableRequest::Split { reader, index, version }).await? {
        PeerResponse::Rows(rows) => Ok(Some(rows)),
        _ => Ok(None),
    }
}

/// Withdraws export leases. Errors are ignored, because unused leases expire.
pub(crate) async fn withdraw_leases(table: &TableHandle, reader: u64, leases: &[SplitLocation]) {
    let withdraw = async |place: &SplitLocation| {
        if let SplitLocation::Lease { node, pin, .. } = place {
            let _ = ask(table, node, *pin, TableRequest::Withdraw { reader }).await;
        }
    };
    join_all(leases.iter().map(withdraw)).await;
}

/// Decodes a split's envelope, and validates everything in it, because it was written elsewhere.
pub(crate) fn decode_split(schema: &Schema, envelope: &Bytes, rows: u64) -> Result<Vec<Chunk>> {
    let read = || {
        let batches = open_batches(ROW_ENVELOPES, envelope, Author::Foreign)?.into_iter();
        let chunks =
            batches.map(|batch| decode_chunk(schema, batch)).collect::<Result<Vec<_>>>()?;
        if chunks.iter().map(|chunk| chunk.rows() as u64).sum::<u64>() != rows {
            return Err(Error::corrupt("it has another number of rows than it should"));
        }
        check_rows(schema, &chunks).map(|()| chunks)
    };
    catching(read).map_err(Error::corrupt)?
}
