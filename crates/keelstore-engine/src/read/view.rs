//! What one statement sees: its tables at one cut, with its transaction's own writes on top.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::LogAction;
use keelstore_core::{Error, Position, Result, Schema, TableId};
use tokio::sync::Mutex;

use super::cut::cut;
use super::handle::TableHandle;
use super::protocol::{KeyColumns, to_keys};
use super::{PinnedRead, ReplicaPreference, pin};
use crate::wal::{OwnWrites, ReadPoint};

/// The committed state that one statement reads, or a whole transaction under REPEATABLE READ.
#[derive(Default)]
pub(crate) struct PinnedTables {
    pinned: BTreeMap<TableId, Arc<PinnedRead>>,
    /// The heads at the cut. `None` until a cut is taken, or a single table is pinned.
    heads: Option<BTreeMap<TableId, Position>>,
    /// The tables' names at the cut, if it outlasts a statement.
    names: BTreeMap<TableId, String>,
}

impl PinnedTables {
    pub fn is_taken(&self) -> bool {
        self.heads.is_some()
    }

    /// Takes the cut of a REPEATABLE READ transaction. `kept` are the tables that it may name
    /// later, and that are likely to have changed by then.
    pub async fn take_for_transaction(
        &mut self,
        needed: &[Arc<TableHandle>],
        kept: &[Arc<TableHandle>],
        all: &[Arc<TableHandle>],
    ) -> Result<()> {
        self.names = all.iter().map(|table| (table.id, table.name())).collect();
        if needed.is_empty() && kept.is_empty() {
            self.heads = Some(BTreeMap::new());
            return Ok(());
        }
        self.take(needed, kept).await
    }

    async fn take(
        &mut self,
        needed: &[Arc<TableHandle>],
        spare: &[Arc<TableHandle>],
    ) -> Result<()> {
        let cut = cut(needed, spare).await?;
        self.pinned = cut.pinned.into_iter().map(|read| (read.table.id, Arc::new(read))).collect();
        self.heads = Some(cut.heads);
        Ok(())
    }

    /// Returns a table at the cut. If this pins it, also looks up `keys`, and says so.
    async fn get(
        &mut self,
        table: &Arc<TableHandle>,
        keys: Option<&KeyColumns>,
    ) -> Result<(Arc<PinnedRead>, bool)> {
        let changed = |how: &str| {
            let name = table.name();
            Err(Error::conflict(format!(
                "table {name:?} {how} since this transaction's snapshot; try again"
            )))
        };
        if self.names.get(&table.id).is_some_and(|name| *name != table.name()) {
            return changed("has been renamed");
        } else if let Some(pinned) = self.pinned.get(&table.id) {
            return Ok((pinned.clone(), false));
        }
        let pinned = Arc::new(pin(table, ReplicaPreference::Near, keys.cloned()).await?);
        let heads = self.heads.get_or_insert_with(|| [(table.id, pinned.position)].into());
        // A table that was created after the cut had no rows then.
        if heads.get(&table.id).copied().unwrap_or_default() != pinned.position {
            return changed("has been written to");
        }
        self.pinned.insert(table.id, pinned.clone());
        Ok((pinned, true))
    }
}

/// Where a transaction has first read the stored rows of each table.
pub(crate) type FirstReads = Arc<parking_lot::Mutex<BTreeMap<TableId, ReadPoint>>>;

pub(crate) fn point_of(read: &PinnedRead) -> ReadPoint {
    ReadPoint { position: read.position, retained_from: read.state.cut_offs.retained_from }
}

/// See the [module](self). The default view has no transaction.
#[derive(Clone, Default)]
pub struct ReadView {
    pub(crate) committed: Arc<Mutex<PinnedTables>>,
    pub(crate) own: BTreeMap<TableId, OwnWrites>,
    /// Whether `committed` outlasts the statement.
    pub(crate) is_repeatable: bool,
    pub(crate) first_reads: FirstReads,
}

impl ReadView {
    /// Where the tables that have been read so far were read, without those of the past.
    pub fn positions(&self) -> BTreeMap<TableId, Position> {
        self.first_reads.lock().iter().map(|(table, point)| (*table, point.position)).collect()
    }

    pub(crate) async fn cut_of(&self, tables: &[Arc<TableHandle>]) -> Result<()> {
        let mut committed = self.committed.lock().await;
        // A single table is pinned by its first read, which can look keys up in the same step.
        if tables.len() > 1 && !committed.is_taken() {
            committed.take(tables, &[]).await
        } else {
            Ok(())
        }
    }

    /// Reads a table, which must have `schema` once the own writes are applied. With `keys`, only
    /// the rows of those keys are read, if this returns `true`.
    pub(crate) async fn read(
        &self,
        table: &Arc<TableHandle>,
        schema: &Schema,
        keys: Option<KeyColumns>,
    ) -> Result<(Arc<PinnedRead>, bool)> {
        let (own, mut entries) = (self.own.get(&table.id), Vec::new());
        let hashes = own.and(keys.as_ref()).map(|keys| to_keys(keys.clone()).hashes());
        if let Some(own) = own {
            entries = own.entries(table, hashes.as_deref()).await?;
        }
        let direct = keys.as_ref().filter(|_| entries.is_empty());
        let (base, is_new) = self.committed.lock().await.get(table, direct).await?;
        if !own.map_or(schema.describes(base.revision), |own| own.revision == base.revision) {
            return Err(Error::outdated());
        }
        if !entries.iter().any(|entry| matches!(entry.action, LogAction::Truncate)) {
            self.first_reads.lock().entry(table.id).or_insert(point_of(&base));
        }
        let can_derive = table.node.require_current_peers("reading a transaction's own writes");
        if entries.is_empty() && (keys.is_none() || is_new || can_derive.is_err()) {
            return Ok((base, is_new && keys.is_some()));
        }
        can_derive?;
        if let Some(guarded) = own.and_then(|own| own.guarded.as_ref()) {
            base.require_unchanged(guarded, hashes.as_deref()).await?;
        }
        let is_look_up = keys.is_some();
        Ok((Arc::new(base.with_entries(entries, keys).await?), is_look_up))
    }

    pub(crate) async fn read_point(&self, table: &Arc<TableHandle>) -> Result<ReadPoint> {
        let (base, _) = self.committed.lock().await.get(table, None).await?;
        Ok(point_of(&base))
    }
}
