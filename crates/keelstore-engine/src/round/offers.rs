//! The rows that a node keeps for the copies that are reading them. They outlast the read that
//! found them, and go when they are withdrawn, replaced, or not asked for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use keelstore_core::{Error, ErrorKind, Position, Result, Schema, Split, TableId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::batches::{ROWS, encode_chunks, seal_batches};
use crate::body::Body;

const READERS_MAX: usize = 256;
const SPLIT_BYTES_MIN: u64 = 4 << 10;

/// By reader.
#[derive(Default)]
pub(crate) struct Offers(Mutex<BTreeMap<u64, Offer>>);

struct Offer {
    table: TableId,
    pin: u64,
    position: Position,
    schema: Arc<Schema>,
    splits: Vec<Split>,
    used_at: Instant,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offered {
    pub(crate) schema: Arc<Schema>,
    pub(crate) keys: u64,
    /// The rows and the bytes of each.
    pub(crate) splits: Vec<(u64, u64)>,
}

impl Offers {
    pub async fn make(
        &self,
        table: &Body,
        pin: u64,
        reader: u64,
        after: Position,
        split_bytes: u64,
    ) -> Result<Offered> {
        let (reading, settings) = (table.node.pins.get(pin)?, &table.node.settings);
        let (schema, position) = (reading.schema.clone(), reading.position);
        let keys = reading.parts().map(|part| part.live_rows as u64).sum();
        let rows_max = settings.entry_events_max as u64;
        let bytes_max = split_bytes.min(settings.entry_bytes_max()).max(SPLIT_BYTES_MIN);
        let cut = move || {
            let changed = reading.parts().filter_map(|part| part.changed_after(after));
            Ok(Split::cut(&reading.schema, changed, rows_max, bytes_max))
        };
        let splits = table.node.world.pool.run(cut).await?;
        let sizes = splits.iter().map(|split| (split.rows, split.bytes)).collect();
        let offered = Offered { schema: schema.clone(), keys, splits: sizes };

        let mut offers = self.0.lock();
        offers.remove(&reader);
        if splits.is_empty() {
            return Ok(offered);
        } else if offers.len() >= READERS_MAX {
            let cause = format!("{READERS_MAX} copies are being read already; try again");
            return Err(Error::new(ErrorKind::Busy, cause));
        }
        let (table, used_at) = (table.id, Instant::now());
        offers.insert(reader, Offer { table, pin, position, schema, splits, used_at });
        Ok(offered)
    }

    pub async fn split(
        &self,
        table: &Body,
        pin: u64,
        reader: u64,
        index: u32,
    ) -> Result<Option<Bytes>> {
        let find = || {
            let mut offers = self.0.lock();
            let offer =
                offers.get_mut(&reader).filter(|it| (it.table, it.pin) == (table.id, pin))?;
            offer.used_at = Instant::now();
            Some((offer.schema.clone(), offer.splits.get(index as usize)?.clone()))
        };
        let Some((schema, split)) = find() else { return Ok(None) };
        let node = &table.node;
        let _memory = node.memory.admit(2 * split.bytes, node.settings.write_wait_max).await?;
        let seal = move || {
            let chunks = split.packed(&schema)?;
            let sealed = seal_batches(ROWS, encode_chunks(&schema, &chunks)?, true)?;
            Ok(Some(sealed.concat().into()))
        };
        node.world.pool.run(seal).await
    }

    pub fn withdraw(&self, pin: u64, reader: u64) {
        self.0.lock().retain(|of, offer| (*of, offer.pin) != (reader, pin));
    }

    pub fn withdraw_older(&self, table: TableId, than: Position) {
        self.0.lock().retain(|_, offer| offer.table != table || offer.position >= than);
    }

    /// Keeps those of these tables that have been asked for within this time.
    pub fn expire(&self, tables: &[Arc<Body>], kept: Duration) {
        self.0.lock().retain(|_, offer| {
            offer.used_at.elapsed() < kept && tables.iter().any(|table| table.id == offer.table)
        });
    }

    pub fn kept(&self) -> usize {
        self.0.lock().len()
    }
}
