//! A live view's rollup as DataFusion sees it: a table of [entries](RollupRead), at the position of the view's table.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{Column, Result, Statistics};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use keelstore_core::{ColumnBuilder, ColumnType, Value};

use super::{Access, Scan, Subject, TableAtOnePosition, Wanted};
use crate::common::error::to_datafusion;
use crate::exec::rollup::{RollupRead, RollupSpec, key_converter};

const RANGES_MAX: usize = 1024;

/// A live view whose rollup a query of its table may read.
#[derive(Clone)]
pub(crate) struct UsableView {
    pub name: String,
    pub spec: Arc<RollupSpec>,
    /// Whether the query is the view's own.
    pub is_named: bool,
}

#[derive(Clone)]
pub(crate) struct RollupAtOnePosition {
    pub table: TableAtOnePosition,
    pub read: RollupRead,
    pub schema: SchemaRef,
    /// An estimate of how many are read.
    pub entries: usize,
}

/// Returns values in the form that they have in a key, if they are of the key's type.
fn encoded(values: Vec<Value>, ty: &DataType) -> Option<Vec<Vec<u8>>> {
    let own = ColumnType::of_arrow(ty).filter(|own| own.arrow() == *ty)?;
    let fits = |value: &Value| match (value, &own) {
        (Value::Integer(it), ColumnType::SmallInt) => i16::try_from(*it).is_ok(),
        (Value::Integer(it), ColumnType::Int | ColumnType::Date) => i32::try_from(*it).is_ok(),
        // The two zeros are equal, and have different keys.
        _ => !matches!(value, Value::Float(_)),
    };
    let array: ArrayRef = values.iter().all(fits).then(|| ColumnBuilder::collect(&own, values))?;
    let rows = key_converter([ty]).ok()?.convert_columns(&[array]).ok()?;
    Some(rows.iter().map(|row| row.data().to_vec()).collect())
}

impl RollupAtOnePosition {
    pub fn of(scan: &TableScan) -> Option<Self> {
        source_as_provider(&scan.source).ok()?.downcast_ref::<Self>().cloned()
    }

    /// Reads only the groups that may pass `terms`, as far as those fix the first keys and bound the next.
    pub fn read_for(&self, terms: &[Expr]) -> RollupRead {
        let mut ranges = vec![(Vec::new(), Vec::new())];
        for field in &self.schema.fields()[..self.read.keys] {
            let key = Subject {
                expr: Expr::Column(Column::from_name(field.name())),
                ty: field.data_type().clone(),
            };
            let (mut values, mut from, mut to) = (None, None, None);
            for wanted in terms.iter().filter_map(|term| key.wanted_by(term)) {
                match wanted {
                    Wanted::Values(all) => values = values.or_else(|| encoded(all, &key.ty)),
                    Wanted::From(least) => from = from.max(encoded(vec![least], &key.ty)),
                    Wanted::To(greatest) => {
                        to = to.into_iter().chain(encoded(vec![greatest], &key.ty)).min()
                    }
                    Wanted::StartingWith(_) => {}
                }
            }
            let Some(mut values) = values.filter(|all| all.len() * ranges.len() <= RANGES_MAX)
            else {
                for (low, high) in &mut ranges {
                    low.extend(from.iter().flatten().flatten());
                    high.extend(to.iter().flatten().flatten());
                }
                break;
            };
            values.sort_unstable();
            values.dedup();
            let longer = |(start, _): &(Vec<u8>, _)| {
                Vec::from_iter(values.iter().map(|value| [&start[..], value].concat()))
            };
            ranges = ranges.iter().flat_map(longer).map(|start| (start.clone(), start)).collect();
        }
        RollupRead { ranges, ..self.read.clone() }
    }

    /// Brings the rollup up to the statement's snapshot. Returns about how many entries `read` takes, and how many rows
    /// the table has, unless the rollup is not ready.
    pub async fn catch_up(
        &self,
        read: &RollupRead,
        state: &dyn Session,
    ) -> Result<Option<(u64, u64)>> {
        let (pinned, _) = self.table.read(None, state).await?;
        let entries = pinned
            .catch_up(read.fingerprint, read.ranges_to_count())
            .await
            .map_err(to_datafusion)?;
        let rows = pinned
            .nodes
            .iter()
            .map(|node| node.rows.unwrap_or_else(|| self.table.table.stored_rows()));
        Ok(entries.ok().map(|entries| (entries, rows.sum())))
    }
}

impl fmt::Debug for RollupAtOnePosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.read.view)
    }
}

#[async_trait]
impl TableProvider for RollupAtOnePosition {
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
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    fn statistics(&self) -> Option<Statistics> {
        Some(Statistics::new_unknown(&self.schema).with_num_rows(Precision::Inexact(self.entries)))
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let ((pinned, _), table) = (self.table.read(None, state).await?, &self.table.table);
        let scan = Scan::new(table.name(), &pinned, &self.schema, projection, Access::Rows);
        let scan = Scan { rollup: Some(Arc::new(self.read_for(filters))), ..scan };
        scan.plan(&pinned, state, &table.index_expressions()).await
    }
}
