//! `system.query_log` and `system.audit_log`. A query reads only the files that its range of time can be in.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int64Type, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{
    BinaryExpr, Expr, Operator, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::Micros;

use crate::common::error::to_datafusion;
use crate::common::rows;
use crate::exec::with_schema;
use crate::logs::{Entry, Journal};

const TIME: usize = 0;

pub(super) struct LogTable<E> {
    journals: Vec<Arc<Journal<E>>>,
    /// The user whose entries are shown, by the last column. Without one, all are.
    user: Option<u64>,
    since: Micros,
    projection: Vec<usize>,
    schema: SchemaRef,
}

impl<E: Entry> LogTable<E> {
    pub fn open(journals: &[Arc<Journal<E>>], user: Option<u64>) -> Arc<dyn TableProvider> {
        let (since, schema) = (journals[0].oldest_kept(), rows::schema(E::COLUMNS));
        let projection = (0..E::COLUMNS.len()).collect();
        Arc::new(Self { journals: journals.to_vec(), user, since, projection, schema })
    }

    fn lower_bound(filter: &Expr) -> Option<Micros> {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Gt | Operator::GtEq, right }) =
            filter
        else {
            return None;
        };
        let is_time = left.try_as_col()?.name == E::COLUMNS[TIME].0;
        match right.as_literal().filter(|_| is_time)? {
            ScalarValue::TimestampMicrosecond(micros, _) => micros.map(Micros),
            _ => None,
        }
    }
}

impl<E: Entry> fmt::Debug for LogTable<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(E::LOG)
    }
}

#[async_trait]
impl<E: Entry> TableProvider for LogTable<E> {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Inexact, Unsupported};
        Ok(filters
            .iter()
            .map(|it| Self::lower_bound(it).map_or(Unsupported, |_| Inexact))
            .collect())
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let projection = projection.unwrap_or(&self.projection).clone();
        let schema = Arc::new(self.schema.project(&projection)?);
        let since = filters.iter().filter_map(Self::lower_bound).fold(self.since, Ord::max);
        let (journals, user) = (self.journals.clone(), self.user);
        let scan = Arc::new(Self { journals, user, since, projection, schema: schema.clone() });
        Ok(Arc::new(StreamingTableExec::try_new(schema, vec![scan], None, [], false, None)?))
    }
}

impl<E: Entry> PartitionStream for LogTable<E> {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let read = BTreeSet::from_iter(
            self.projection
                .iter()
                .copied()
                .chain([TIME])
                .chain(self.user.map(|_| E::COLUMNS.len() - 1)),
        );
        let places = Vec::from_iter(self.projection.iter().map(|it| read.range(..it).count()));
        let (since, user, schema) = (self.since, self.user, self.schema.clone());
        let visible = move |batch: RecordBatch| {
            let times = batch.column(TIME).as_primitive::<TimestampMicrosecondType>().values();
            let ids =
                user.map(|_| batch.column(batch.num_columns() - 1).as_primitive::<Int64Type>());
            let is_own =
                |row| ids.is_none_or(|it| it.is_valid(row) && Some(it.value(row) as u64) == user);
            let is_shown =
                times.iter().enumerate().map(|(row, at)| Some(*at >= since.0 && is_own(row)));
            let shown = filter_record_batch(&batch, &BooleanArray::from_iter(is_shown))?;
            with_schema(&shown.project(&places)?, &schema)
        };
        let batches = stream::iter(self.journals.clone())
            .then(move |it| it.read(since, read.iter().copied().collect()));
        let batches = batches.try_flatten().map(move |batch| visible(batch?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.map_err(to_datafusion)))
    }
}
