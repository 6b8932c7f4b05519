//! `changes(table, position)`: the rows that last changed after a position, tombstones included. It
//! reads at the same position as every other use of the table in its statement.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions, StringViewArray,
};
use arrow::compute::nullif;
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use keelstore_core::{ColumnType, Error, Part, Position, SqlState};
use keelstore_engine::TableSnapshot;

use super::exec::checked;
use super::select::Selection;
use super::{Access, Scan, TableAtOnePosition};
use crate::common::error::to_datafusion;

/// The number of columns, `_op` and `_position`, that come before the table's columns.
const OWN_COLUMNS: usize = 2;

#[derive(Debug)]
pub(crate) struct Changes {
    table: TableAtOnePosition,
    after: Position,
    schema: SchemaRef,
}

impl Changes {
    pub fn new(table: TableAtOnePosition, after: Position) -> Self {
        let own = [ColumnType::Text.field("_op"), ColumnType::BigInt.field("_position")];
        let fields = own
            .map(Arc::new)
            .into_iter()
            .chain(table.schema.fields().iter().cloned())
            .chain(table.row_id_field());
        Self { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), table, after }
    }
}

#[async_trait]
impl TableProvider for Changes {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (name, after) = (self.table.table.name(), self.after);
        if self.table.view.has_own_writes(&self.table.table) {
            let cause = format!(
                "this transaction's writes to table {name:?} have no position yet; COMMIT them first"
            );
            return Err(to_datafusion(SqlState::InvalidTransactionState.error(cause)));
        }
        let pinned = &self.table.read(None, state).await?.0;
        let (position, horizon) = (pinned.position, pinned.horizon());
        let problem = if after > position {
            format!("table {name:?} is only at position {position}, so it has no {after}")
        } else if after < horizon && after > Position(0) {
            format!(
                "position {after} is behind the horizon of table {name:?}, {horizon}: rows have \
                 gone without trace since. Start again from 0"
            )
        } else {
            let scan = Scan::new(name, pinned, &self.schema, projection, Access::Changes(after));
            return scan.plan(pinned, state);
        };
        Err(to_datafusion(Error::invalid(problem)))
    }
}

/// Plans one node's part of a `changes` scan.
pub(super) fn over(
    scan: &Scan,
    after: Position,
    snapshot: Option<&TableSnapshot>,
    partitions: RangeInclusive<usize>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let all = snapshot.into_iter().flat_map(TableSnapshot::parts);
    let changed: Vec<_> = all.filter_map(|part| part.changed_after(after)).collect();
    let count = (changed.len() / 4).clamp(*partitions.start(), *partitions.end());
    let schema = Arc::new(scan.schema.project(&scan.projection)?);
    let partition = |nth| {
        let parts = changed.iter().skip(nth).step_by(count).cloned().collect();
        let (schema, projection) = (schema.clone(), scan.projection.clone());
        let key = snapshot.map(|it| it.schema.key_columns().to_vec()).unwrap_or_default();
        Arc::new(Partition { schema, projection, key, parts }) as _
    };
    let partitions = (0..count).map(partition).collect();
    Ok(Arc::new(StreamingTableExec::try_new(schema, partitions, None, [], false, None)?))
}

#[derive(Clone, Debug)]
struct Partition {
    schema: SchemaRef,
    projection: Vec<usize>,
    /// The indexes of the key columns among the table's columns.
    key: Vec<usize>,
    parts: Arc<[Part]>,
}

impl Partition {
    fn read(&self, Part { chunk, live, live_rows, .. }: &Part) -> Result<RecordBatch> {
        let (selection, rows) = (Selection::new(live), || live.set_indices());
        let op = |row| if chunk.is_tombstone(row) { "delete" } else { "upsert" };
        let deletes = || BooleanArray::from_iter(rows().map(|row| Some(chunk.is_tombstone(row))));
        let deletes = chunk.has_deletes().then(deletes);
        let column = |(nth, &column): (usize, &usize)| -> Result<ArrayRef> {
            match column {
                0 => Ok(Arc::new(StringViewArray::from_iter_values(rows().map(op)))),
                1 => Ok(Arc::new(Int64Array::from_iter_values(
                    rows().map(|row| chunk.positions()[row] as i64),
                ))),
                _ if column - OWN_COLUMNS == chunk.width() => {
                    selection.of(&chunk.row_ids(), self.schema.field(nth).data_type())
                }
                _ => {
                    let (column, ty) = (column - OWN_COLUMNS, self.schema.field(nth).data_type());
                    let values = selection.of(chunk.column(column), ty)?;
                    // Set a tombstone's non-key columns to NULL. A column that was added later
                    // would otherwise show its default there.
                    match deletes.as_ref().filter(|_| !self.key.contains(&column)) {
                        Some(deletes) => Ok(nullif(&values, deletes)?),
                        None => Ok(values),
                    }
                }
            }
        };
        let columns = self.projection.iter().enumerate().map(column).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(*live_rows));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?)
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let this = self.clone();
        let batches = (0..self.parts.len()).map(move |nth| this.read(&this.parts[nth]));
        let batches = checked(self.parts.clone(), batches);
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(batches)))
    }
}
