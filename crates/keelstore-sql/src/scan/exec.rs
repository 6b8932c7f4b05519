//! The scan itself: for each chunk, the live rows that pass the filter, in the columns wanted.

use std::fmt;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use keelstore_core::Part;

use super::filter::Filter;

/// A partition of fewer rows is not worth a task.
const PARTITION_ROWS_MIN: usize = 16_384;

pub(super) struct ScanExec {
    label: String,
    reader: Arc<Reader>,
    partitions: Vec<Arc<[Part]>>,
    properties: Arc<PlanProperties>,
}

struct Reader {
    schema: SchemaRef,
    projection: Vec<usize>,
    filter: Option<Filter>,
}

impl Reader {
    fn read(&self, part: &Part) -> Result<RecordBatch> {
        let mut wanted = part.visible();
        if let Some(filter) = &self.filter {
            wanted = &wanted & &filter.evaluate(&part.chunk)?;
        }
        let columns =
            self.projection.iter().map(|&column| part.chunk.column(column).clone()).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(part.chunk.rows()));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
        // It copies nothing when every row is wanted.
        Ok(filter_record_batch(&batch, &BooleanArray::new(wanted, None))?)
    }
}

impl ScanExec {
    pub fn new(
        label: String,
        table: &SchemaRef,
        projection: Vec<usize>,
        filter: Option<Filter>,
        parts: Vec<Part>,
        partitions_max: usize,
    ) -> Result<Self> {
        let schema = Arc::new(table.project(&projection)?);
        let rows: usize = parts.iter().map(|part| part.live_rows).sum();
        let mut partitions =
            vec![(0, Vec::new()); (rows / PARTITION_ROWS_MIN).clamp(1, partitions_max)];
        for part in parts {
            let (load, lightest) =
                partitions.iter_mut().min_by_key(|(load, _)| *load).expect("there is one");
            *load += part.live_rows + part.chunk.rows() / 4;
            lightest.push(part);
        }
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(schema.clone()),
            Partitioning::UnknownPartitioning(partitions.len()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        ));
        let partitions = partitions.into_iter().map(|(_, parts)| parts.into()).collect();
        Ok(Self {
            label,
            reader: Arc::new(Reader { schema, projection, filter }),
            partitions,
            properties,
        })
    }
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: Vec<_> =
            self.reader.schema.fields().iter().map(|field| field.name().as_str()).collect();
        write!(f, "ScanExec: {}, columns=[{}]", self.label, columns.join(", "))?;
        self.reader.filter.iter().try_for_each(|filter| write!(f, ", filter={}", filter.predicate))
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "ScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.reader
            .filter
            .as_ref()
            .map_or(Ok(TreeNodeRecursion::Continue), |filter| visit(&filter.predicate))
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (reader, parts) = (self.reader.clone(), self.partitions[partition].clone());
        let batches = (0..parts.len()).map(move |index| reader.read(&parts[index]));
        let batches =
            batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), futures::stream::iter(batches))))
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let partitions =
            args.partition().map_or(&self.partitions[..], |one| &self.partitions[one..=one]);
        let rows = partitions.iter().flat_map(|parts| parts.iter()).map(Part::visible_rows).sum();
        let rows = if self.reader.filter.is_some() {
            Precision::Inexact(rows)
        } else {
            Precision::Exact(rows)
        };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
