//! A **draft** is a table that a transaction has created and not committed. It is a real table under
//! a name that nobody can use, so the transaction writes and reads it like any other.
//!
//! Its name contains a pin that its transaction keeps open. A draft whose pin is closed is dropped.
//! If that happens by mistake, the transaction's commit fails.
//!
//! A temporary table is dropped in the same way. Its schema's name contains its connection's pin.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{
    CatalogChange, draft_name, draft_owner, temporary_owner, temporary_schema,
};
use keelstore_core::{ErrorKind, Result, TableId};
use tokio::time::Instant;

use super::{Engine, EngineState};
use crate::read::Pins;

/// A transaction's claim on a draft.
pub(super) struct DraftClaim {
    pins: Arc<Pins>,
    pin: u64,
}

impl DraftClaim {
    pub fn new(engine: &EngineState) -> Self {
        let (pins, pin) = (engine.registries.pins.clone(), engine.node.world.random.next());
        pins.open(pin);
        Self { pins, pin }
    }

    pub fn table_name(&self) -> String {
        draft_name(self.pin)
    }
}

/// The schema of one connection's temporary tables. They are dropped soon after this is.
pub struct TemporarySchema {
    pub name: String,
    _claim: DraftClaim,
}

impl Engine {
    pub fn temporary_schema(&self) -> TemporarySchema {
        let claim = DraftClaim::new(&self.inner);
        TemporarySchema { name: temporary_schema(claim.pin), _claim: claim }
    }
}

impl Drop for DraftClaim {
    fn drop(&mut self) {
        self.pins.close(self.pin, std::iter::empty());
    }
}

/// The drafts that no transaction claims, each with the time at which that was first seen.
#[derive(Default)]
pub(super) struct AbandonedDrafts(BTreeMap<TableId, Instant>);

impl AbandonedDrafts {
    pub async fn drop_due(&mut self, engine: &EngineState) -> Result<()> {
        let (node, before) = (&engine.node, std::mem::take(&mut self.0));
        let (all, view) = (engine.running.lock().definitions.clone(), node.view());
        // A new pin takes a heartbeat to reach the leader.
        let grace = 2 * node.settings.failure_timeout() * u32::from(view.is_some());
        for table in all.tables.iter().filter(|_| node.is_leader()) {
            let Some(pin) = draft_owner(&table.name).or_else(|| temporary_owner(&table.name))
            else {
                continue;
            };
            let mut others = view.iter().flat_map(|view| view.live_nodes());
            if engine.registries.pins.opened().contains(&pin)
                || others.any(|it| it.pins.contains(&pin))
            {
                continue;
            }
            let since = before.get(&table.id).copied().unwrap_or_else(Instant::now);
            self.0.insert(table.id, since);
            if since.elapsed() >= grace {
                tracing::debug!("dropping a table that was never committed");
                let (id, name) = (table.id, table.name.clone());
                match node.change(CatalogChange::DropTable { id, name, cascade: true }).await {
                    Err(error) if error.kind != ErrorKind::Outdated => return Err(error),
                    _ => node.definitions_changed.notify_one(),
                }
            }
        }
        Ok(())
    }
}
