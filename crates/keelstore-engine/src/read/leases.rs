//! Export leases: the rows that a node keeps for the replications and backups that are reading
//! them. A lease outlives the read that created it. It ends when it is withdrawn or replaced, or
//! has not been used for a while. A sink's lease has its read's pin as its reader, and ends with that read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelstore_catalog::FormatVersion;
use keelstore_core::{
    Chunk, Error, ErrorKind, Extent, Position, Result, Schema, Split, SqlState, TableId,
};
use keelstore_storage::{ROW_ENVELOPES, enclose_batches, encode_chunks};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::protocol::{LeasedRows, PeerResponse};
use crate::apply::TableSnapshot;
use crate::runtime::TableContext;

const READERS_MAX: usize = 256;
const SPLIT_BYTES_MIN: u64 = 4 << 10;

/// The limits of one split, and of all the changes that a sink delivers in one transaction.
pub(super) type Limits = (Extent, Extent);

/// This node's export leases, by the id of their reader.
#[derive(Default)]
pub(crate) struct ExportLeases(Mutex<BTreeMap<u64, ExportLease>>);

struct ExportLease {
    table: TableId,
    pin: u64,
    position: Position,
    schema: Arc<Schema>,
    splits: Vec<Split>,
    used_at: Instant,
}

/// Refuses to copy the tombstones of a table without a key in a format that has no row ids.
pub(crate) fn check_deletes(version: FormatVersion, schema: &Schema, rows: &[Chunk]) -> Result<()> {
    if schema.is_keyed() || !rows.iter().any(Chunk::has_deletes) {
        return Ok(());
    }
    version.require(FormatVersion::V2, "copying a delete from a table without a key")
}

impl ExportLeases {
    pub(super) async fn grant<F>(
        &self,
        table: &TableContext,
        snapshot: Arc<TableSnapshot>,
        pin: u64,
        reader: u64,
        split_bytes: u64,
        select: impl FnOnce(Arc<TableSnapshot>, Limits) -> F,
    ) -> Result<PeerResponse>
    where
        F: Future<Output = Result<Option<Vec<Split>>>> + Send + 'static,
    {
        let settings = &table.node.settings;
        let (schema, position) = (snapshot.schema.clone(), snapshot.position);
        let keys = snapshot.parts().map(|part| part.live_rows as u64).sum();
        let split = Extent {
            rows: settings.entry_events_max as u64,
            bytes: split_bytes.min(settings.entry_bytes_max()).max(SPLIT_BYTES_MIN),
        };
        let all = Extent {
            rows: 2 * settings.segment_rows_max as u64,
            bytes: 2 * settings.segment_bytes_max(),
        };
        let Some(splits) = table.node.world.pool.drive(select(snapshot, (split, all))).await?
        else {
            return Ok(PeerResponse::Done);
        };
        let sizes = splits.iter().map(|split| (split.rows, split.bytes)).collect();
        let leased =
            PeerResponse::Leased(LeasedRows { schema: schema.clone(), keys, splits: sizes });

        let mut leases = self.0.lock();
        leases.remove(&reader);
        if splits.is_empty() {
            return Ok(leased);
        } else if leases.len() >= READERS_MAX {
            let cause = format!("{READERS_MAX} exports are being read already; try again");
            return Err(Error::new(ErrorKind::Busy, cause));
        }
        let (table, used_at) = (table.id, Instant::now());
        leases.insert(reader, ExportLease { table, pin, position, schema, splits, used_at });
        Ok(leased)
    }

    pub fn find(
        &self,
        table: TableId,
        pin: u64,
        reader: u64,
        index: u32,
    ) -> Option<(Arc<Schema>, Split)> {
        let mut leases = self.0.lock();
        let lease = leases.get_mut(&reader).filter(|it| (it.table, it.pin) == (table, pin))?;
        lease.used_at = Instant::now();
        Some((lease.schema.clone(), lease.splits.get(index as usize)?.clone()))
    }

    pub async fn split(
        &self,
        table: &TableContext,
        pin: u64,
        reader: u64,
        index: u32,
        version: FormatVersion,
    ) -> Result<Option<Bytes>> {
        let Some((schema, split)) = self.find(table.id, pin, reader, index) else {
            return Ok(None);
        };
        let node = &table.node;
        let _memory = node.memory.admit(2 * split.bytes, node.settings.write_wait_max).await?;
        let enclose = async move {
            let chunks = split.packed(&schema).await?;
            check_deletes(version, &schema, &chunks)?;
            let envelope =
                enclose_batches(ROW_ENVELOPES, version, encode_chunks(&schema, &chunks)?, true)?;
            Ok(Some(envelope.concat().into()))
        };
        match node.world.pool.drive(enclose).await {
            // Each retry would renew the lease, so its reader would never start again.
            Err(error) if error.state() == SqlState::SnapshotTooOld => {
                self.withdraw(pin, reader);
                Ok(None)
            }
            enclosed => enclosed,
        }
    }

    pub fn withdraw(&self, pin: u64, reader: u64) {
        self.0.lock().retain(|of, lease| (*of, lease.pin) != (reader, pin));
    }

    pub fn withdraw_older(&self, table: TableId, than: Position) {
        self.0.lock().retain(|_, lease| lease.table != table || lease.position >= than);
    }

    /// Drops each lease whose table is not in `tables`, or that has not been used within `kept`.
    pub fn expire(&self, tables: &[TableId], kept: Duration) {
        self.0
            .lock()
            .retain(|_, lease| lease.used_at.elapsed() < kept && tables.contains(&lease.table));
    }

    pub fn kept(&self) -> usize {
        self.0.lock().len()
    }
}
