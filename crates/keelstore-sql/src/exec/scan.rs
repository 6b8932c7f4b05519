//! A table as DataFusion sees it, for one statement.
//!
//! Every scan of a statement reads in that statement's view, and so at one cut across all
//! its tables. If a scan's filter fixes the whole key, the scan looks up
//! those keys. Otherwise it reads the chunks that their zone maps cannot rule out. A scan whose
//! rows are not all on this node is `distributed`.

mod aggregates;

mod changes;
mod chunks;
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

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use keelstore_core::{ColumnType, Part, Position, ROW_ID};
use keelstore_engine::{KeyColumns, PinnedRead, ReadView, Table, TableSnapshot};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub(crate) use aggregates::AggregateInScans;
pub(crate) use changes::Changes;
pub(crate) use distributed::DistributedScanExec;
pub(crate) use wire::ScanCodec;

use super::peers::Cluster;

use crate::common::error::to_datafusion;
use exec::ScanExec;
use filter::Filter;
use truncated::implied_range;

#[derive(Clone)]
pub(crate) struct TableAtOnePosition {
    pub table: Arc<Table>,
    schema: SchemaRef,
    /// Whether a scan that specifies whole keys also returns their tombstones as rows.
    has_tombstones: bool,
    view: ReadView,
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
    pub fn new(table: Arc<Table>, view: ReadView) -> Self {
        let fields: Vec<_> = table.schema().columns.iter().map(|c| c.ty.field(&c.name)).collect();
        Self {
            schema: Arc::new(Schema::new(fields)),
            table,
            has_tombstones: false,
            view,
            pinned: Arc::default(),
            look_ups: Arc::default(),
        }
    }

    /// Returns this table as the target of an UPDATE, DELETE or PURGE, pinned at the same position.
    /// Without a key, its rows have their ids in a last column.
    pub fn to_change(&self, is_purge: bool) -> Self {
        let fields = self.schema.fields().iter().cloned().chain(self.row_id_field());
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Self { schema, has_tombstones: is_purge && self.table.schema().is_keyed(), ..self.clone() }
    }

    fn row_id_field(&self) -> Option<FieldRef> {
        (!self.table.schema().is_keyed()).then(|| ColumnType::Uuid.field(ROW_ID).into())
    }

    /// Reads the table in the statement's view. With `keys`, it returns whether it has looked them up.
    async fn read(
        &self,
        keys: Option<KeyColumns>,
        state: &dyn Session,
    ) -> Result<(Arc<PinnedRead>, Access)> {
        let read = async |keys| self.view.table(&self.table, keys).await.map_err(to_datafusion);
        if keys.is_some()
            && let (found, true) = read(keys).await?
        {
            if state.config().get_extension::<Cluster>().is_some() {
                self.look_ups.lock().push(found.clone());
            }
            return Ok((found, Access::LookUp));
        }
        let all =
            self.pinned.get_or_try_init(async || read(None).await.map(|(all, _)| all)).await?;
        Ok((all.clone(), Access::Rows))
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
        let keys = filter.as_ref().and_then(|filter| filter.keys(self.table.schema()));
        let (pinned, access) = self.read(keys, state).await?;
        let pinned = &pinned;
        let scan = Scan::new(self.table.name(), pinned, &self.schema, projection, access);
        Scan { filter: filter.map(Arc::new), ..scan }.plan(pinned, state)
    }
}
