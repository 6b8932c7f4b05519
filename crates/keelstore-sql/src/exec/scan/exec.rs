//! The scan operator. For each chunk, it returns the requested columns of the live rows that pass
//! the filter.

use std::fmt;
use std::iter::once_with;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{NullArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use keelstore_core::{Part, check_files};

use super::Scan;
use super::filter::Filter;
use super::group_codes::GroupCodes;
use super::select::Selection;
use super::total::Total;
use crate::common::error::to_datafusion;

/// A partition with fewer rows than this is not worth a separate task.
const PARTITION_ROWS_MIN: usize = 16_384;
const TOTALS_PER_BATCH: usize = 128;

#[derive(Clone)]
pub(super) struct ScanExec {
    label: String,
    outputs: Arc<[Output]>,
    /// Partial aggregates. If there are any, the scan returns them instead of `outputs`.
    totals: Arc<[Total]>,
    filter: Option<Arc<Filter>>,
    partitions: Vec<Arc<[Part]>>,
    properties: Arc<PlanProperties>,
}

/// A column of the scan's result.
#[derive(Clone)]
pub(super) enum Output {
    Column(usize),
    /// A placeholder that nothing reads. It keeps the indexes of the other columns unchanged.
    Unused,
    Group(Arc<GroupCodes>),
}

pub(super) fn properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let properties = PlanProperties::new(
        EquivalenceProperties::new(schema),
        Partitioning::UnknownPartitioning(partitions),
        EmissionType::Incremental,
        Boundedness::Bounded,
    );
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// Fails a scan if a file behind its chunks has been written to, before or while it reads them.
pub(super) fn checked(
    parts: Arc<[Part]>,
    batches: impl Iterator<Item = Result<RecordBatch>>,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let check = move || check_files(parts.iter()).err().map(|error| Err(to_datafusion(error)));
    once_with(check.clone()).flatten().chain(batches).chain(once_with(check).flatten())
}

impl ScanExec {
    pub fn new(
        label: String,
        scan: &Scan,
        parts: Vec<Part>,
        partitions: RangeInclusive<usize>,
    ) -> Result<Self> {
        let schema = Arc::new(scan.schema.project(&scan.projection)?);
        let rows: usize = parts.iter().map(|part| part.live_rows).sum();
        let count = (rows / PARTITION_ROWS_MIN).clamp(*partitions.start(), *partitions.end());
        let mut partitions = vec![(0, Vec::new()); count];
        for part in parts {
            let (load, lightest) =
                partitions.iter_mut().min_by_key(|(load, _)| *load).expect("there is one");
            *load += part.live_rows + part.chunk.rows() / 4;
            lightest.push(part);
        }
        Ok(Self {
            label,
            outputs: scan.projection.iter().copied().map(Output::Column).collect(),
            totals: Arc::default(),
            filter: scan.filter.clone(),
            properties: properties(schema, partitions.len()),
            partitions: partitions.into_iter().map(|(_, parts)| parts.into()).collect(),
        })
    }

    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> + Clone {
        self.partitions.iter().flat_map(|parts| parts.iter())
    }

    pub fn with_outputs(&self, outputs: Vec<Output>, schema: SchemaRef) -> Self {
        let properties = properties(schema, self.partitions.len());
        Self { outputs: outputs.into(), properties, ..self.clone() }
    }

    pub fn has_filter(&self) -> bool {
        self.filter.is_some()
    }

    pub fn with_totals(&self, totals: Vec<Total>, schema: SchemaRef) -> Self {
        Self { totals: totals.into(), ..self.with_outputs(Vec::new(), schema) }
    }

    fn read_totals(&self, parts: &[Part]) -> Result<RecordBatch> {
        let columns = self.totals.iter().map(|total| total.of_each(parts));
        Ok(RecordBatch::try_new(self.schema(), columns.collect::<Result<_>>()?)?)
    }

    /// Reads one chunk. Returns `None` if none of its rows is selected.
    fn read(&self, part: &Part) -> Result<Option<RecordBatch>> {
        let selection = match &self.filter {
            Some(filter) if filter.takes_tombstones => {
                filter.select(&part.chunk, part.live.clone())?
            }
            Some(filter) => filter.select(&part.chunk, part.visible())?,
            None => Selection::new(&part.visible()),
        };
        if selection.len() == 0 {
            return Ok(None);
        }
        let schema = self.schema();
        let column = |(output, field): (&Output, &FieldRef)| match output {
            Output::Column(column) if *column == part.chunk.width() => {
                selection.of(&part.chunk.row_ids(), field.data_type())
            }
            Output::Column(column) => selection.of(part.chunk.column(*column), field.data_type()),
            Output::Unused => Ok(Arc::new(NullArray::new(selection.len())) as _),
            Output::Group(codes) => codes.of(&part.chunk, &selection),
        };
        let columns =
            self.outputs.iter().zip(schema.fields()).map(column).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(selection.len()));
        Ok(Some(RecordBatch::try_new_with_options(schema, columns, &options)?))
    }
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schema = self.schema();
        let used = schema.fields().iter().filter(|field| !field.data_type().is_null());
        let columns: Vec<_> = used.map(|field| field.name().as_str()).collect();
        write!(f, "ScanExec: {}, columns=[{}]", self.label, columns.join(", "))?;
        self.filter.iter().try_for_each(|filter| write!(f, ", filter={}", filter.predicate))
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
        self.filter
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
        let (scan, parts) = (self.clone(), self.partitions[partition].clone());
        let step = if self.totals.is_empty() { 1 } else { TOTALS_PER_BATCH };
        let all = parts.clone();
        let batches = (0..parts.len()).step_by(step).filter_map(move |at| match step {
            1 => scan.read(&parts[at]).transpose(),
            _ => Some(scan.read_totals(&parts[at..parts.len().min(at + step)])),
        });
        let batches = RecordBatchStreamAdapter::new(
            self.schema(),
            futures::stream::iter(checked(all, batches)),
        );
        Ok(Box::pin(cooperative(batches)))
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let partitions =
            args.partition().map_or(&self.partitions[..], |one| &self.partitions[one..=one]);
        let rows = |part: &Part| if self.totals.is_empty() { part.visible_rows() } else { 1 };
        let rows = partitions.iter().flat_map(|parts| parts.iter()).map(rows).sum();
        let rows =
            if self.filter.is_some() { Precision::Inexact(rows) } else { Precision::Exact(rows) };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
