//! A table as DataFusion sees it, for one statement.
//!
//! The first scan that is planned pins a position, and every other scan of the table in that
//! statement reads the same one. A scan reads the rows of its keys if its filter fixes the whole
//! key, and otherwise the chunks that their ranges cannot rule out. One whose rows are not all on
//! this node is `spread`.

mod aggregates;
mod changes;
mod exec;
mod filter;
mod group_by;
mod group_codes;
mod select;
mod spread;
mod term;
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
use keelstore_engine::{KeyColumns, Pinned, Reading, Table, to_keys};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::client::HeldKeys;
use crate::cluster::Cluster;
use crate::error::to_datafusion;
pub(crate) use aggregates::AggregateInScans;
pub(crate) use changes::Changes;
use exec::ScanExec;
use filter::Filter;
pub(crate) use spread::SpreadExec;
use truncated::implied_range;
pub(crate) use wire::ScanCodec;

pub(crate) fn refuse_as_held(table: &Table) -> Error {
    let cause =
        "has writes that this transaction holds, which nothing can read yet; COMMIT them first";
    SqlState::InvalidTransactionState.error(format!("table {:?} {cause}", table.name()))
}

pub(crate) fn is_refused_as_held(error: &Error) -> bool {
    error.state() == SqlState::InvalidTransactionState
}

#[derive(Clone)]
pub(crate) struct TableAtOnePosition {
    table: Arc<Table>,
    schema: SchemaRef,
    /// Whether a scan that names whole keys gives their tombstones as rows.
    has_tombstones: bool,
    /// The keys of the client's held writes, if it has any here.
    held: Option<Arc<HeldKeys>>,
    /// The statement changes the rows that this scan finds.
    is_target: bool,
    pinned: Arc<OnceCell<Arc<Pinned>>>,
    /// Other nodes keep what they have found only while these live.
    look_ups: Arc<Mutex<Vec<Arc<Pinned>>>>,
}

/// What one scan wants of a table's shards, wherever they are.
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
    /// Those after this position.
    Changes(Position),
}

impl Scan {
    /// With no filter.
    fn new(
        table: &str,
        pinned: &Pinned,
        schema: &SchemaRef,
        projection: Option<&Vec<usize>>,
        access: Access,
    ) -> Self {
        let projection =
            projection.cloned().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let (table, position, schema) = (table.to_owned(), pinned.position, schema.clone());
        Self { table, position, schema, projection, filter: None, access }
    }

    fn plan(&self, pinned: &Pinned, state: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        match SpreadExec::new(self, pinned, state.config())? {
            Some(spread) => Ok(Arc::new(spread)),
            None => self.over(pinned.own().as_deref(), 1..=state.config().target_partitions()),
        }
    }

    fn over(
        &self,
        reading: Option<&Reading>,
        partitions: RangeInclusive<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let Access::Changes(after) = self.access {
            return changes::over(self, after, reading, partitions);
        }
        let (parts, access) = if self.access == Access::LookUp {
            (
                reading.map(|reading| reading.found.clone()).unwrap_or_default(),
                "key look-up".to_owned(),
            )
        } else {
            let all = reading.into_iter().flat_map(Reading::parts);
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
    pub fn new(table: Arc<Table>, held: Option<Arc<HeldKeys>>) -> Self {
        let fields: Vec<_> = table.schema().columns.iter().map(|c| c.ty.field(&c.name)).collect();
        Self {
            schema: Arc::new(Schema::new(fields)),
            table,
            has_tombstones: false,
            held,
            is_target: false,
            pinned: Arc::default(),
            look_ups: Arc::default(),
        }
    }

    /// For UPDATE, DELETE or PURGE, at the same position.
    pub fn to_change(&self, is_purge: bool) -> Self {
        Self { is_target: true, has_tombstones: is_purge, ..self.clone() }
    }

    /// Refuses a scan, of these keys or else of all, that would have to see a held write.
    fn check_held(&self, keys: Option<&KeyColumns>) -> Result<()> {
        let Some(held) = &self.held else { return Ok(()) };
        match keys.filter(|_| self.is_target) {
            Some(keys) if !held.may_have_any(&to_keys(keys.clone())) => Ok(()),
            _ => Err(to_datafusion(refuse_as_held(&self.table))),
        }
    }

    async fn pinned(&self) -> Result<&Arc<Pinned>> {
        let read = async || self.table.read(None).await.map(Arc::new).map_err(to_datafusion);
        self.pinned.get_or_try_init(read).await
    }

    /// The rows of these keys at the pinned position. The index knows only the present, so if the
    /// table has moved on since an earlier scan pinned it, this gives `None`.
    async fn look_up(&self, keys: KeyColumns, is_in_cluster: bool) -> Result<Option<Arc<Pinned>>> {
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
        self.check_held(keys.as_ref())?;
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
