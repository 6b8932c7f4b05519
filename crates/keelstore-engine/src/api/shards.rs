//! Changes the number of a table's shards. The statement records the wish, and the leader carries it out.

use std::sync::Arc;

use keelstore_catalog::FormatVersion;
use keelstore_core::{Error, ErrorKind, Result, Schema, TableDefinition};
use tokio::time::sleep;

use super::{Engine, EngineState};
use crate::maintenance::reshard;
use crate::table::Table;

impl Engine {
    /// Returns once the table has `count` shards. The work goes on if the caller stops waiting.
    pub async fn set_shards(&self, table: &Table, count: u32) -> Result<()> {
        let (handle, node) = (&table.handle, &self.inner.node);
        Schema::new(TableDefinition { shards: count, ..table.schema.definition().clone() })?;
        node.write_version().require(FormatVersion::V2, "changing the number of shards")?;
        // Until compaction parts them, all heirs of a shard have bitmaps of all its rows.
        let heirs = u64::from(count.div_ceil(handle.sharding().serving.count)) + 1;
        if table.schema.is_keyed()
            && handle.row_sizes().rows * heirs * 3 / 8 > node.memory.limit() / 4
        {
            let cause = "so many new shards need more memory than the budget has; raise the number in steps";
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        loop {
            let was = handle.sharding();
            let result =
                if was.wanted == count { Ok(()) } else { reshard::want(handle, was, count).await };
            match self.inner.follow(result).await {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                Ok(()) if was.wanted == count && handle.sharding().wanted != count => {}
                recorded => break recorded.map_err(|error| handle.explain(error))?,
            }
        }
        loop {
            let now = handle.sharding();
            if now.wanted != count {
                let (name, wanted) = (table.name(), now.wanted);
                return Err(Error::new(
                    ErrorKind::Cancelled,
                    format!(
                        "table {name:?} is getting {wanted} shards instead, by another statement or for a reason \
                     that the server's log gives"
                    ),
                ));
            } else if now.is_settled() {
                return Ok(());
            } else if !self.inner.running.lock().tables.contains_key(&handle.id) {
                return Err(handle.closed());
            }
            sleep(node.settings.tick / 50).await;
        }
    }
}

impl EngineState {
    pub(super) async fn keep_resharding(self: Arc<Self>) {
        let mut last_error = None;
        loop {
            let tables: Vec<_> = {
                let running = self.running.lock();
                running.resharding.iter().map(|id| running.tables[id].0.clone()).collect()
            };
            if tables.is_empty() {
                self.resharding_is_due.notified().await;
                continue;
            }
            let mut pause = self.node.settings.tick / 20;
            for table in tables.iter().filter(|_| self.node.is_leader()) {
                let was = table.sharding();
                let stepped = reshard::step(table).await;
                let followed = self.reconcile().await;
                if self.node.cluster.is_some() && table.sharding() != was {
                    // If it fails, the leader soon tries again.
                    let _ = self.place(super::member::PlacementOrder::default()).await;
                }
                let is_race =
                    |error: &Error| matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound);
                if let Some(error) = stepped.and(followed).err().filter(|error| !is_race(error)) {
                    if last_error.replace(error.message.clone()).as_ref() != Some(&error.message) {
                        tracing::warn!(
                            table = table.name(),
                            error = error.message,
                            "cannot change the shards"
                        );
                    }
                    pause = self.node.settings.tick;
                }
            }
            sleep(pause).await;
        }
    }
}
