//! Reads the stored rows of a pinned table on this node, piece by piece, wherever they are.

use std::sync::Arc;

use keelstore_catalog::{DeltaSplit, SplitLocation};
use keelstore_core::{Chunk, Error, Position, Result, Schema};

use super::leased::{decode_split, fetch_split, lease, lease_on, withdraw_leases};
use super::{PinnedRead, Selection, TableHandle, TableRequest};

pub(crate) struct StoredRows<'a> {
    table: &'a TableHandle,
    reader: u64,
    splits: std::vec::IntoIter<DeltaSplit>,
    leases: Vec<SplitLocation>,
    /// The rows are decoded under this schema, which is at first the table's own.
    pub schema: Arc<Schema>,
}

impl<'a> StoredRows<'a> {
    /// Takes the rows that changed after a position, tombstones included.
    pub async fn open(
        table: &'a TableHandle,
        pinned: &PinnedRead,
        after: Position,
    ) -> Result<Self> {
        let reader = table.node.world.random.next();
        let leased =
            lease(table, pinned, reader, after, table.node.settings.entry_bytes_max() / 2).await?;
        let leases =
            leased.splits.iter().take(pinned.nodes.len()).map(|it| it.place.clone()).collect();
        Ok(Self { table, reader, splits: leased.splits.into_iter(), leases, schema: leased.schema })
    }

    /// Takes a selection, on one node of the read or on all. It lasts until the read's next selection, or its end.
    /// Returns `None` if there are too many changes.
    pub async fn select(
        table: &'a TableHandle,
        pinned: &PinnedRead,
        node: Option<&str>,
        selection: Selection,
    ) -> Result<Option<Self>> {
        let leased = lease_on(table, pinned, node, TableRequest::Select(selection)).await?;
        Ok(leased.map(|it| Self {
            table,
            reader: pinned.pin,
            splits: it.splits.into_iter(),
            leases: Vec::new(),
            schema: it.schema,
        }))
    }

    /// Returns some rows, and about their size.
    pub async fn next(&mut self) -> Result<Option<(Vec<Chunk>, u64)>> {
        let (Some(DeltaSplit { rows, bytes, place }), node) =
            (self.splits.next(), &self.table.node)
        else {
            return Ok(None);
        };
        let let_go = || {
            Error::unavailable(
                "the rows were let go, by a VACUUM or a node that stopped; try again",
            )
        };
        if let SplitLocation::Lease { node: ref holder, pin, index } = place
            && holder == node.name()
        {
            let (own, split) = self
                .table
                .leases
                .find(self.table.id, pin, self.reader, index)
                .ok_or_else(let_go)?;
            if Arc::ptr_eq(&own, &self.schema) {
                return Ok(Some((
                    node.world.pool.drive(async move { split.packed(&own).await }).await?,
                    bytes,
                )));
            }
        }
        let envelope = fetch_split(self.table, self.reader, &place, node.write_version()).await?;
        let envelope = envelope.ok_or_else(let_go)?;
        let schema = self.schema.clone();
        Ok(Some((
            node.world.pool.run(move || decode_split(&schema, &envelope, rows)).await?,
            bytes,
        )))
    }

    /// Without this, the nodes keep the rows until their leases expire.
    pub async fn close(self) {
        withdraw_leases(self.table, self.reader, &self.leases).await;
    }
}
