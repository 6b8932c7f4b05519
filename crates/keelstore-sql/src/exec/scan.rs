//! A table as DataFusion sees it, for one statement.
//!
//! The first scan that is planned pins a position, and every other scan of the table in that
//! statement reads at the same position. If a scan's filter fixes the whole key, the scan looks up
//! those keys. Otherwise it reads the chunks that their zone maps cannot rule out. A scan whose
//! rows are not all on this node is `distributed`.

mod aggregates;
pub(crate) mod buffered;
mod changes;
mod distributed;
mod exec;
mod filter;
mod group_by;
mod group_codes;
mod select;
mod term;
mod total;
mod totals;
mod truncated;
mod wire;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use keelstore_core::{Error, Part, Position, SqlState};
use keelstore_engine::{KeyColumns, PinnedRead, Table, TableSnapshot, to_keys};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub(crate) use aggregates::AggregateInScans;
pub(crate) use changes::Changes;
pub(crate) use distributed::DistributedScanExec;
pub(crate) use wire::ScanCodec;

use super::peers::Cluster;
use super::scan::buffered::BufferedKeys;
use crate::common::error::to_datafusion;
use exec::ScanExec;
use filter::Filter;
use truncated::implied_range;

pub(crate) fn refuse_as_buffered(table: &Table) -> Error {
    let cause =
        "has writes that this transaction holds, which nothing can read yet; COMMIT them first";
    SqlState::InvalidTransactionState.error(format!("table {:?} {cause}", table.name()))
}

pub(crate) fn is_refused_as_buffered(error: &Error) -> bool {
    error.state() == SqlState::InvalidTransactionState
}

#[derive(Clone)]
pub(crate) struct TableAtOnePosition {
    table: Arc<Table>,
    schema: SchemaRef,
    /// Whether a scan that specifies whole keys also returns their tombstones as rows.
    has_tombstones: bool,
    /// The keys of the transaction's buffered writes to this table, if there are any.
    buffered: Option<Arc<BufferedKeys>>,
    /// Whether the statement modifies the rows that this scan finds.
    is_target: bool,
    pinned: Arc<OnceCell<Arc<PinnedRead>>>,
    /// The pins of key look-ups. Other nodes keep the rows they found only while these pins exist.
    look_ups: Arc<Mutex<Vec<Arc<PinnedRead>>>>,
}

/// Describes what one scan reads from a table's shards, on whichever nodes they are.
#[derive(Clone, Debug)]
struct Scan {
    table: String,
    position: Position,
    schema: SchemaRef,
    projection: Vec<usize>,
    filter: Option<Arc<Filter>>,
    access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Rows,
    LookUp,
    /// The changes after this position.
    Changes(Position),
}

impl Scan {
    /// Creates a scan with no filter.
    fn new(
        table: &str,
        pinned: &PinnedRead,
        schema: &SchemaRef,
        projection: Option<&Vec<usize>>,
        access: Access,
    ) -> Self {
        let projection =
            projection.cloned().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let (table, position, schema) = (table.to_owned(), pinned.position, schema.clone());
        Self { table, position, schema, projection, filter: None, access }
    }

    fn plan(&self, pinned: &PinnedRead, state: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        match DistributedScanExec::new(self, pinned, state.config())? {
            Some(distributed) => Ok(Arc::new(distributed)),
            None => self.over(pinned.own().as_deref(), 1..=state.config().target_partitions()),
        }
    }

    fn over(
        &self,
        snapshot: Option<&TableSnapshot>,
        partitions: RangeInclusive<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let Access::Changes(after) = self.access {
            return changes::over(self, after, snapshot, partitions);
        }
        let (parts, access) = if self.access == Access::LookUp {
            (
                snapshot.map(|snapshot| snapshot.found.clone()).unwrap_or_default(),
                "key look-up".to_owned(),
            )
        } else {
            let all = snapshot.into_iter().flat_map(TableSnapshot::parts);
            let all: Vec<Part> = all.filter(|part| part.live_rows > 0).cloned().collect();
            let count = all.len();
            let kept = match &self.filter {
                Some(filter) => filter.prune(all)?,
                None => all,
            };
            let access = format!("{} of {count} chunks", kept.len());
            (kept, access)
        };
        let label = format!("table={}, position={}, {access}", self.table, self.position);
        Ok(Arc::new(ScanExec::new(label, self, parts, partitions)?))
    }
}

impl TableAtOnePosition {
    pub fn new(table: Arc<Table>, buffered: Option<Arc<BufferedKeys>>) -> Self {
        let fields: Vec<_> = table.schema().columns.iter().map(|c| c.ty.field(&c.name)).collect();
        Self {
            schema: Arc::new(Schema::new(fields)),
            table,
            has_tombstones: false,
            buffered,
            is_target: false,
            pinned: Arc::default(),
            look_ups: Arc::default(),
        }
    }

    /// Returns this table as the target of an UPDATE, DELETE or PURGE, pinned at the same position.
    pub fn to_change(&self, is_purge: bool) -> Self {
        Self { is_target: true, has_tombstones: is_purge, ..self.clone() }
    }

    /// Rejects a scan that would have to see a buffered write. `keys` are the keys that the scan
    /// reads, or `None` if it reads all rows.
    fn check_buffered_writes(&self, keys: Option<&KeyColumns>) -> Result<()> {
        let Some(buffered) = &self.buffered else { return Ok(()) };
        match keys.filter(|_| self.is_target) {
            Some(keys) if !buffered.may_have_any(&to_keys(keys.clone())) => Ok(()),
            _ => Err(to_datafusion(refuse_as_buffered(&self.table))),
        }
    }

    async fn pinned(&self) -> Result<&Arc<PinnedRead>> {
        let read = async || self.table.read(None).await.map(Arc::new).map_err(to_datafusion);
        self.pinned.get_or_try_init(read).await
    }

    /// Looks up the rows of `keys` at the pinned position. The key index has only the current
    /// state, so this returns `None` if the table has advanced since an earlier scan pinned it.
    async fn look_up(
        &self,
        keys: KeyColumns,
        is_in_cluster: bool,
    ) -> Result<Option<Arc<PinnedRead>>> {
        let found = Arc::new(self.table.read(Some(keys)).await.map_err(to_datafusion)?);
        if self.pinned.get_or_init(|| async { found.clone() }).await.position != found.position {
            return Ok(None);
        }
        if is_in_cluster {
            self.look_ups.lock().push(found.clone());
        }
        Ok(Some(found))
    }
}

impl fmt::Debug for TableAtOnePosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.table.name())
    }
}

#[async_trait]
impl TableProvider for TableAtOnePosition {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Inexact, Unsupported};
        let support = |expr: &&Expr| match filter::cannot_fail(expr) {
            true => Exact,
            false => implied_range(expr, &self.schema).map_or(Unsupported, |_| Inexact),
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let own = |expr: &Expr| match filter::cannot_fail(expr) {
            true => Some(expr.clone()),
            false => implied_range(expr, &self.schema),
        };
        let filters: Vec<_> = filters.iter().filter_map(own).collect();
        let mut filter = Filter::new(state, &self.schema, &filters)?;
        if let Some(filter) = filter.as_mut().filter(|_| self.has_tombstones) {
            filter.takes_tombstones = filter.key_lists(self.table.schema()).is_some();
        }
        let mut found = None;
        let keys = filter.as_ref().and_then(|filter| filter.keys(self.table.schema()));
        self.check_buffered_writes(keys.as_ref())?;
        if let Some(keys) = keys {
            found = self.look_up(keys, state.config().get_extension::<Cluster>().is_some()).await?;
        }
        let (pinned, access) = match &found {
            Some(found) => (found, Access::LookUp),
            None => (self.pinned().await?, Access::Rows),
        };
        let scan = Scan::new(self.table.name(), pinned, &self.schema, projection, access);
        Scan { filter: filter.map(Arc::new), ..scan }.plan(pinned, state)
    }
}
