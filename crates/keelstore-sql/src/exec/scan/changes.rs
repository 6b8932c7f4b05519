//! `changes(table, position)`: the rows that last changed after a position, tombstones included. It
//! reads at the same position as every other use of the table in its statement.

use std::future::ready;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions, StringViewArray,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::nullif;
use arrow::datatypes::{Schema, SchemaRef, UInt64Type};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::TryStreamExt;
use keelstore_core::{ColumnType, Columns, Error, Part, Position, Reader, SqlState};
use keelstore_engine::TableSnapshot;

use super::select::Selection;
use super::{Access, Scan, TableAtOnePosition, chunks};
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
            return scan.plan(pinned, state, &self.table.table.index_expressions()).await;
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
    let changed = all.filter(|part| part.live_rows > 0 && part.chunk.position_range().1 > after);
    let changed: Vec<_> = changed.cloned().collect();
    let count = (changed.len() / 4).clamp(*partitions.start(), *partitions.end());
    let schema = Arc::new(scan.schema.project(&scan.projection)?);
    let partition = |nth| {
        let parts = changed.iter().skip(nth).step_by(count).cloned().collect();
        let (schema, projection) = (schema.clone(), scan.projection.clone());
        let key = snapshot.map(|it| it.schema.key_columns().to_vec()).unwrap_or_default();
        let width = snapshot.map_or(0, |it| it.schema.columns.len());
        Arc::new(Partition { schema, projection, key, width, after, parts, partitions: count }) as _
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
    /// The number of the table's columns.
    width: usize,
    after: Position,
    parts: Arc<[Part]>,
    partitions: usize,
}

impl Partition {
    /// The index of the rows' positions among a chunk's [`Columns`].
    fn positions(&self) -> usize {
        self.width + 1
    }

    fn read(&self, part: &Part, chunk: &Columns) -> Result<Option<RecordBatch>> {
        let positions = chunk.get(self.positions()).as_primitive::<UInt64Type>().values();
        let changed = part
            .only(&BooleanBuffer::collect_bool(chunk.rows, |row| positions[row] > self.after.0));
        if changed.live_rows == 0 {
            return Ok(None);
        }
        let (selection, rows) = (Selection::new(&changed.live), || changed.live.set_indices());
        let tombstones = part.chunk.tombstones();
        let op = |row| if tombstones.is_some_and(|it| it.value(row)) { "delete" } else { "upsert" };
        let deletes =
            tombstones.map(|it| BooleanArray::from_iter(rows().map(|row| Some(it.value(row)))));
        let column = |(nth, &column): (usize, &usize)| -> Result<ArrayRef> {
            match column {
                0 => Ok(Arc::new(StringViewArray::from_iter_values(rows().map(op)))),
                1 => Ok(Arc::new(Int64Array::from_iter_values(
                    rows().map(|row| positions[row] as i64),
                ))),

                _ => {
                    let (column, ty) = (column - OWN_COLUMNS, self.schema.field(nth).data_type());
                    let values = selection.of(chunk.get(column), ty)?;
                    // Set a tombstone's non-key columns to NULL. A column that was added later
                    // would otherwise show its default there.
                    match deletes
                        .as_ref()
                        .filter(|_| column < self.width && !self.key.contains(&column))
                    {
                        Some(deletes) => Ok(nullif(&values, deletes)?),
                        None => Ok(values),
                    }
                }
            }
        };
        let columns = self.projection.iter().enumerate().map(column).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(changed.live_rows));
        Ok(Some(RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?))
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let this = self.clone();
        let columns = self.projection.iter().filter_map(|column| column.checked_sub(OWN_COLUMNS));
        let columns = columns.chain([self.positions()]).collect();
        let loaded =
            chunks::load(self.parts.clone(), columns, Reader::FOREGROUND, self.partitions, &task);
        let batches = loaded.try_filter_map(move |(part, chunk)| ready(this.read(&part, &chunk)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}
