//! A table as DataFusion sees it, for one statement.
//!
//! Every scan of a statement reads in that statement's view, and so at one cut across all
//! its tables. If a scan's filter fixes the whole key, the scan looks up
//! those keys. Otherwise it reads the chunks that their zone maps cannot rule out, or only those of their
//! rows that its `indexes` lead to. A scan whose
//! rows are not all on this node is `distributed`.

mod aggregates;

mod changes;
mod chunks;
mod distributed;
mod exec;
mod filter;
mod first_rows;
mod group_by;
mod group_codes;
mod index_plan;
mod indexes;
mod join_keys;
mod narrowing;
mod rollup_exec;
mod rollups;
mod sample;
mod select;
mod term;
mod total;
mod totals;
mod truncated;
mod wanted;
mod wire;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use keelstore_core::{ColumnType, IndexExpressions, Part, Position, ROW_ID, TableDefinition};
use keelstore_engine::{KeyColumns, PinnedRead, ReadView, Table, TableSnapshot};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub(crate) use aggregates::AggregateInScans;
pub(crate) use changes::Changes;
pub(crate) use distributed::DistributedScanExec;
pub(crate) use exec::with_join_keys;
pub(crate) use first_rows::{first_rows, tell_scans};
pub(crate) use index_plan::Terms;
pub(crate) use indexes::{FirstRows, Index, Indexes};
pub(crate) use join_keys::{JoinKeys, JoinKeysSlot};
pub(crate) use rollups::{RollupAtOnePosition, UsableView};
pub(crate) use sample::{Distinct, Sample};
pub(crate) use wanted::{Subject, Wanted};
pub(crate) use wire::ScanCodec;

use super::peers::Cluster;
use super::rollup::RollupRead;

use crate::common::error::to_datafusion;
use exec::ScanExec;
use filter::Filter;
use index_plan::IndexPlan;
use narrowing::Narrowing;
use rollup_exec::RollupScanExec;
use truncated::implied_range;

/// Binds the expressions of a table's indexes, which is the planner's work.
pub(crate) type IndexBinder = fn(&SessionState, &TableDefinition) -> Indexes;

#[derive(Clone)]
pub(crate) struct TableAtOnePosition {
    pub table: Arc<Table>,
    schema: SchemaRef,
    /// Whether a scan that specifies whole keys also returns their tombstones as rows.
    has_tombstones: bool,
    indexes: Arc<Indexes>,
    /// If this is set, a scan reads only the rows of these keys.
    keys: Option<KeyColumns>,
    first: Option<FirstRows>,
    pub views: Arc<[UsableView]>,
    view: ReadView,
    pinned: Arc<OnceCell<Arc<PinnedRead>>>,
    /// The pins of key look-ups. Other nodes keep the rows they found only while these pins exist.
    look_ups: Arc<Mutex<Vec<Arc<PinnedRead>>>>,
}

/// In a session's configuration, it keeps a scan's plan from depending on which rows pass its terms. EXPLAIN would
/// otherwise tell whether a hidden row has a value: by the use of an index, or by the number of partitions.
pub(crate) struct PlanBlindly;

fn plans_blindly(state: &dyn Session) -> bool {
    state.config().get_extension::<PlanBlindly>().is_some()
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
    /// What the indexes are asked, and its text for EXPLAIN.
    index: Option<(IndexPlan, String)>,
    /// If this is set, the scan reads a rollup, and `schema` is that of its entries.
    rollup: Option<Arc<RollupRead>>,
    /// See [`PlanBlindly`].
    is_blind: bool,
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
        Self {
            table,
            position,
            schema,
            projection,
            filter: None,
            access,
            index: None,
            rollup: None,
            is_blind: false,
        }
    }

    async fn plan(
        mut self,
        pinned: &PinnedRead,
        state: &dyn Session,
        expressions: &Arc<dyn IndexExpressions>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (own, partitions) = (pinned.own(), 1..=state.config().target_partitions());
        self.is_blind = plans_blindly(state);
        let is_here = DistributedScanExec::new(&self, pinned, state.config())?.is_none();
        // The rows on this node decide whether the indexes are worth reading.
        if let Some(own) = own.as_deref().filter(|_| self.index.is_some() && !self.is_blind) {
            let (parts, all) = self.parts(Some(own))?;
            let found = Narrowing::new(&self, own, expressions).find(parts).await?;
            let plan = self
                .index
                .take()
                .zip(found.as_ref())
                .map(|((plan, _), found)| plan.into_found(&found.0));
            let index = plan.map(|plan| (plan.describe(&own.schema), plan));
            if is_here && let (Some((text, _)), Some((_, parts))) = (&index, found) {
                let label = self.label(&format!("{text}, {} of {all} chunks", parts.len()));
                let narrowing = Narrowing::new(&self, own, expressions);
                return Ok(Arc::new(ScanExec::new(
                    label,
                    &self,
                    parts,
                    Some(narrowing),
                    partitions,
                )?));
            }
            self.index = index.map(|(text, plan)| (plan, text));
        }
        match DistributedScanExec::new(&self, pinned, state.config())? {
            Some(distributed) => Ok(Arc::new(distributed)),
            None => self.over(own.as_deref(), partitions, expressions),
        }
    }

    fn label(&self, access: &str) -> String {
        format!("table={}, position={}, {access}", self.table, self.position)
    }

    /// The parts that their zone maps do not rule out, and the number of all.
    fn parts(&self, snapshot: Option<&TableSnapshot>) -> Result<(Vec<Part>, usize)> {
        let all = snapshot.into_iter().flat_map(TableSnapshot::parts);
        let all: Vec<Part> = all.filter(|part| part.live_rows > 0).cloned().collect();
        let count = all.len();
        let filter = self.filter.as_ref().filter(|_| !self.is_blind);
        Ok((if let Some(filter) = filter { filter.prune(all)? } else { all }, count))
    }

    fn over(
        &self,
        snapshot: Option<&TableSnapshot>,
        partitions: RangeInclusive<usize>,
        expressions: &Arc<dyn IndexExpressions>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let Some(read) = &self.rollup {
            return Ok(Arc::new(RollupScanExec::new(self, read, snapshot, partitions)?));
        }
        let (parts, access) = match self.access {
            Access::Changes(after) => return changes::over(self, after, snapshot, partitions),
            Access::LookUp => {
                (snapshot.map(|it| it.found.clone()).unwrap_or_default(), "key look-up".to_owned())
            }
            Access::Rows => {
                let (parts, all) = self.parts(snapshot)?;
                let index =
                    self.index.as_ref().map(|(_, text)| format!("{text}, ")).unwrap_or_default();
                let access = format!("{index}{} of {all} chunks", parts.len());
                (parts, access)
            }
        };
        let narrowing = snapshot.map(|snapshot| Narrowing::new(self, snapshot, expressions));
        Ok(Arc::new(ScanExec::new(self.label(&access), self, parts, narrowing, partitions)?))
    }
}

impl TableAtOnePosition {
    pub fn new(table: Arc<Table>, view: ReadView, indexes: Indexes) -> Self {
        let fields: Vec<_> = table.schema().columns.iter().map(|c| c.ty.field(&c.name)).collect();
        Self {
            schema: Arc::new(Schema::new(fields)),
            table,
            has_tombstones: false,
            indexes: Arc::new(indexes),
            keys: None,
            first: None,
            views: Arc::default(),
            view,
            pinned: Arc::default(),
            look_ups: Arc::default(),
        }
    }

    pub fn of(scan: &TableScan) -> Option<Self> {
        source_as_provider(&scan.source).ok()?.downcast_ref::<Self>().cloned()
    }

    pub fn indexes(&self) -> &Arc<Indexes> {
        &self.indexes
    }

    pub fn with_views(&self, views: Vec<UsableView>) -> Self {
        Self { views: views.into(), ..self.clone() }
    }

    pub fn with_keys(&self, keys: KeyColumns) -> Self {
        Self { keys: Some(keys), ..self.clone() }
    }

    /// Whether the key or an index leads to the rows that pass these terms.
    pub fn can_seek(&self, terms: &[Expr]) -> bool {
        let (schema, terms) = (self.table.schema(), Vec::from_iter(terms));
        let is_listed = |&place: &usize| {
            let column = Subject::column(&schema.columns[place]);
            terms.iter().any(|term| matches!(column.wanted_by(term), Some(Wanted::Values(_))))
        };
        schema.is_keyed() && schema.key_columns().iter().all(is_listed)
            || self.indexes.plan(&terms, None).is_some()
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
        if keys.is_some() && plans_blindly(state) {
            return Ok((read(None).await?.0, Access::LookUp));
        } else if keys.is_some()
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
            false if self.indexes.have_calls() && !expr.is_volatile() => Inexact,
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
        let (terms, filters) = (filters, Vec::from_iter(filters.iter().filter_map(own)));
        let mut filter = Filter::new(state, &self.schema, &filters)?;
        if let Some(filter) = filter.as_mut().filter(|_| self.has_tombstones) {
            filter.takes_tombstones = filter.key_lists(self.table.schema()).is_some();
        }
        let keys = filter.as_ref().and_then(|filter| filter.keys(self.table.schema()));
        let (pinned, access) = self.read(self.keys.clone().or(keys), state).await?;
        if self.keys.is_some() && access != Access::LookUp {
            return Err(to_datafusion(keelstore_core::Error::unavailable(
                "a node cannot look keys up",
            )));
        }
        let may_index =
            access == Access::Rows && !self.has_tombstones && !self.indexes.0.is_empty();
        let terms: Vec<_> = terms.iter().chain(&filters).collect();
        let index = may_index.then(|| self.indexes.plan(&terms, self.first.as_ref())).flatten();
        let index = index.map(|plan| {
            let text = plan.describe(self.table.schema());
            (plan, text)
        });
        let scan = Scan::new(self.table.name(), &pinned, &self.schema, projection, access);
        Scan { filter: filter.map(Arc::new), index, ..scan }
            .plan(&pinned, state, &self.table.index_expressions())
            .await
    }
}
