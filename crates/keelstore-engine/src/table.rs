//! A table under one name and one schema, as its writers and readers see it.
//!
//! Once the name or the schema has changed, a write fails as outdated. A read also fails as
//! outdated if the schema has changed. The caller then looks the table up again.

use std::sync::Arc;

use keelstore_catalog::{
    AppendOutcome, CounterStep, FormatVersion, LogAction, Receipt, WriterCursor,
};
use keelstore_core::{
    Column, ColumnId, Error, ErrorKind, IndexExpressions, MirroredState, Position, Result, Schema,
    SqlState, TableDefinition, TableId,
};

use crate::apply::{LocalRows, Rollup};
use crate::history::{self, HistoryReach, Moment};
use crate::read::{
    self, KeyColumns, PinnedRead, ReadView, ReplicaCheck, ReplicaPreference, TableHandle,
};
use crate::runtime::TableMetrics;
use crate::wal::Write;

#[derive(Clone)]
pub struct Table {
    pub(crate) handle: Arc<TableHandle>,
    pub(crate) name: String,
    pub(crate) schema: Arc<Schema>,
    /// The name of the replication that fills this table, or that will replace it.
    pub(crate) replicated_by: Option<String>,
    /// Lets a refresh write to a refreshed view.
    pub(crate) is_being_refreshed: bool,
    /// For a table of the past, the position at which it is read. `schema` is then the one that it had there.
    pub(crate) past: Option<Position>,
}

impl Table {
    pub fn metrics(&self) -> TableMetrics {
        self.handle.metrics()
    }

    pub fn id(&self) -> TableId {
        self.handle.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    /// The number of shards that the table has, or is getting. The schema has the number that it began with.
    pub fn shards(&self) -> u32 {
        self.handle.sharding().wanted
    }

    /// The uncompressed size of the rows on one node, dead ones included.
    pub fn row_bytes(&self) -> u64 {
        self.handle.row_sizes().bytes
    }

    /// The number of those rows.
    pub fn stored_rows(&self) -> u64 {
        self.handle.row_sizes().rows
    }

    pub fn serving_shards(&self) -> u32 {
        self.handle.shards().count
    }

    /// Begins a write, once admission control allows it.
    pub async fn begin(&self) -> Result<Write> {
        self.check_writable()?;
        self.wait_for_admission().await?;
        Ok(self.write())
    }

    /// Fails if the table is read-only. A write that began before the table became read-only passes
    /// this check, but its commit fails as outdated.
    pub(crate) fn check_writable(&self) -> Result<()> {
        let name = &self.name;
        if let Some(mirrored) = &self.schema.mirrored {
            return Err(SqlState::ReadOnlyTransaction.error(format!("table {name:?} is read-only, because it belongs to mirror {:?}; change it in the source", mirrored.mirror)));
        }
        match &self.replicated_by {
            None if self.schema.materializes.is_some() && !self.is_being_refreshed => {
                Err(SqlState::WrongObjectType
                    .error(format!("{name:?} is a materialized view, and only REFRESH changes it")))
            }
            None if !self.schema.read_only => Ok(()),
            Some(replication) => Err(SqlState::ReadOnlyTransaction.error(format!(
                "table {name:?} is read-only until replication {replication:?} is promoted"
            ))),
            None => Err(SqlState::ReadOnlyTransaction.error(format!(
                "table {name:?} is read-only; ALTER TABLE … SET (read_only = false) ends that"
            ))),
        }
    }

    /// Returns the table as it was at a moment, for reading with a [`ReadView`]. No commit after `head` counts.
    pub async fn as_of(&self, moment: Moment, head: Position) -> Result<Arc<Self>> {
        let (position, schema) =
            history::find(&self.handle, &self.handle.history, (&self.schema, head), moment).await?;
        Ok(Arc::new(Self { schema, past: Some(position), ..self.clone() }))
    }

    pub fn past_position(&self) -> Option<Position> {
        self.past
    }

    pub async fn history_reach(&self) -> Result<HistoryReach> {
        history::reach(&self.handle, &self.handle.history, &self.schema).await
    }

    /// Returns a refreshed view as a table that can be written to.
    pub fn for_refresh(&self) -> Arc<Self> {
        Arc::new(Self { is_being_refreshed: true, ..self.clone() })
    }

    /// Whether neither an option nor a replication keeps the table from being altered.
    pub fn can_be_altered(&self) -> bool {
        !self.schema.read_only && self.replicated_by.is_none()
    }

    /// Fails if this is a replica table that has not received its first delta. It is still empty,
    /// and must not replace the rows of another replica table or of a backup.
    pub(crate) async fn check_filled(&self) -> Result<()> {
        self.check_complete()?;
        match &self.replicated_by {
            Some(replication) if self.handle.head().await?.0 == 0 => {
                Err(Error::unavailable(format!(
                    "table {:?} still waits for the first delta of replication {replication:?}",
                    self.name
                )))
            }
            _ => Ok(()),
        }
    }

    /// Fails if this is a mirrored table whose first copy has not finished.
    pub(crate) fn check_complete(&self) -> Result<()> {
        let Some(mirrored) = self.schema.mirrored.as_ref().filter(|it| !it.is_complete) else {
            return Ok(());
        };
        let how = if mirrored.state == MirroredState::Stopped {
            "has stopped copying"
        } else {
            "is still copying"
        };
        Err(SqlState::ObjectNotInPrerequisiteState.error(format!(
            "table {:?} is incomplete: mirror {:?} {how} it; see system.mirror_tables",
            self.name, mirrored.mirror
        )))
    }

    fn write(&self) -> Write {
        Write::new(self.handle.wal(), self.schema.clone(), Some(self.name.clone()))
    }

    /// Changes a serial column's counter, and returns its new value. No ROLLBACK undoes that.
    pub async fn step_counter(&self, column: ColumnId, step: CounterStep) -> Result<i64> {
        let stepped = self.handle.node.world.catalog.step_counter(self.id(), column, step).await;
        stepped.map_err(|error| match error.kind {
            // At worst, some values are never used.
            ErrorKind::OutcomeUnknown => Error::unavailable(error.message),
            _ => self.handle.explain(error),
        })
    }

    pub async fn wait_for_admission(&self) -> Result<()> {
        self.handle.wait_for_admission().await
    }

    /// Returns the result of the first write with this idempotency key, if there was one. A commit
    /// checks the key itself, so this is for a retry that fails before it reaches the commit. Without
    /// `request`, the key may have been used for any request.
    pub async fn first_answer(
        &self,
        key: &str,
        request: Option<u128>,
    ) -> Result<Option<Result<Receipt>>> {
        let catalog = &self.handle.node.world.catalog;
        Ok(catalog
            .idempotent_outcome(self.id(), key.to_owned(), request)
            .await?
            .map(AppendOutcome::answer))
    }

    /// Returns the schema that follows this table's, with the given definition.
    pub(crate) fn altered(&self, definition: TableDefinition) -> Result<Arc<Schema>> {
        assert_eq!(definition.revision, self.schema.revision);
        let is_widened =
            |new: &Column| self.schema.columns.iter().any(|it| it.id == new.id && it.ty != new.ty);
        if definition.columns.iter().any(is_widened) {
            self.handle
                .node
                .write_version()
                .require(FormatVersion::V2, "changing a column's type")?;
        }
        Schema::new(self.schema.followed_by(definition)).map(Arc::new)
    }

    pub(crate) async fn log(&self, actions: Vec<LogAction>) -> Result<()> {
        let write = actions.into_iter().fold(self.write(), Write::starting_with);
        write.commit(WriterCursor::None, Vec::new()).await.map(drop)
    }

    /// Pins all shards at one position, which includes every write acknowledged before this call.
    /// With `keys`, also looks up the rows of those keys at that position.
    pub async fn read(&self, keys: Option<KeyColumns>) -> Result<PinnedRead> {
        let pinned = read::pin(&self.handle, ReplicaPreference::Near, keys).await?;
        if pinned.revision != self.schema.revision { Err(Error::outdated()) } else { Ok(pinned) }
    }

    /// Like [`Self::read`], for a query that ends at once. It returns `None` if all rows need another node, or
    /// if the keys need several nodes or a segment's blocks. Its cost does not depend on the size of the table.
    pub async fn local_rows(&self, keys: Option<KeyColumns>) -> Result<Option<Arc<LocalRows>>> {
        self.check_complete()?;
        let rows = match keys {
            _ if self.past.is_some() => None,
            Some(keys) => read::look_up(&self.handle, &self.schema, keys).await?,
            None => self.handle.applier.local_rows(self.handle.head().await?, None).await?,
        };
        Ok(rows.filter(|rows| rows.schema == self.schema))
    }

    /// Returns a view's rollup of each shard of some [local rows](Self::local_rows), if all are ready.
    pub async fn local_rollups(&self, rows: &LocalRows, fingerprint: u64) -> Option<Vec<Rollup>> {
        let mut all = Vec::with_capacity(rows.shards.len());
        for shard in &rows.shards {
            all.push(shard.catch_up(&self.handle.node, fingerprint).await.ok()?.ok()?);
        }
        Some(all).filter(|all| !all.is_empty())
    }

    pub fn index_expressions(&self) -> Arc<dyn IndexExpressions> {
        self.handle.node.world.transforms.clone()
    }

    /// Returns once every segment has the table's indexes and is in its rollups, or the disk has no room to rewrite any more.
    pub async fn build_indexes_and_views(&self) -> Result<()> {
        let mut before = usize::MAX;
        loop {
            let shards = self.inspect().await?.describe().await?;
            let lacking = shards.iter().flat_map(|it| &it.segments).filter(|it| it.lacks_an_index);
            let steps = shards.iter().flat_map(|it| &it.rollups).map(|it| it.steps_left as usize);
            let left = lacking.count() + steps.sum::<usize>();
            if left == 0 || left >= std::mem::replace(&mut before, left) {
                return Ok(());
            }
            // Each checkpoint rewrites only a few segments, so that the writers' rows keep being flushed.
            self.flush().await?;
        }
    }

    /// Like [`Self::read`], but accepts any schema, and uses the replicas that have the newest
    /// checkpoints.
    pub async fn inspect(&self) -> Result<PinnedRead> {
        read::pin(&self.handle, ReplicaPreference::Writer, None).await
    }

    /// Returns once every write acknowledged before this call is in a checkpoint.
    pub async fn flush(&self) -> Result<()> {
        read::checkpoint(&self.handle, false).await
    }

    /// Flushes, and also rewrites the segments that have dead rows or are small.
    pub async fn compact(&self) -> Result<()> {
        read::checkpoint(&self.handle, true).await
    }

    /// Computes each replica's digest from its rows, and checks its index and its stored files.
    pub async fn check(&self) -> Result<Vec<ReplicaCheck>> {
        read::check(&self.handle).await
    }
}

/// Fails unless the mirrored ones among a statement's tables show a state that their source once had.
pub(crate) fn check_mirrored(tables: &[Arc<Table>]) -> Result<()> {
    tables.iter().try_for_each(|table| table.check_complete())?;
    let mirrored =
        || tables.iter().filter_map(|table| Some((table, table.schema.mirrored.as_ref()?)));
    for (table, own) in mirrored().filter(|(_, it)| it.state != MirroredState::Following) {
        if let Some((other, _)) =
            mirrored().find(|(other, it)| it.mirror == own.mirror && other.id() != table.id())
        {
            let how = if own.state == MirroredState::Stopped {
                "has stopped"
            } else {
                "is being copied again"
            };
            return Err(SqlState::ObjectNotInPrerequisiteState.error(format!("table {:?} {how}, so a query cannot combine it with {:?} of the same mirror; see system.mirror_tables", table.name, other.name)));
        }
    }
    Ok(())
}

impl ReadView {
    /// Reads a table. With `keys` it tries to look up only those, and returns whether it has.
    pub async fn table(
        &self,
        table: &Table,
        keys: Option<KeyColumns>,
    ) -> Result<(Arc<PinnedRead>, bool)> {
        match table.past {
            Some(position) => Ok((Arc::new(read::pin_past(&table.handle, position).await?), false)),
            None => self.read(&table.handle, &table.schema, keys).await,
        }
    }

    pub fn has_own_writes(&self, table: &Table) -> bool {
        table.past.is_none() && self.own.contains_key(&table.id())
    }
}
