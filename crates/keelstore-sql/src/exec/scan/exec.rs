//! The scan operator. For each chunk, it returns the requested columns of the live rows that pass
//! the filter.

use std::collections::BTreeSet;
use std::fmt;
use std::future::ready;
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
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Columns, Part};

use super::filter::Filter;
use super::group_codes::GroupCodes;
use super::join_keys::{JoinKeys, JoinKeysSlot};
use super::narrowing::Narrowing;
use super::select::Selection;
use super::total::Total;
use super::{Scan, chunks};
use crate::common::error::to_datafusion;
use crate::common::stop;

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
    /// It is `None` if the scan has no rows.
    narrowing: Option<Narrowing>,
    /// The joins that drop the rows whose column is not among their keys.
    joins: Vec<(usize, JoinKeysSlot)>,
    partitions: Vec<Arc<[Part]>>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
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

/// Returns the step with one more join that reads its `output`, if it is a scan of a table's rows.
pub(crate) fn with_join_keys(
    step: &Arc<dyn ExecutionPlan>,
    output: usize,
    slot: &JoinKeysSlot,
) -> Option<Arc<dyn ExecutionPlan>> {
    let mut scan = step.downcast_ref::<ScanExec>()?.clone();
    let &Output::Column(column) = scan.outputs.get(output)? else { return None };
    (column < scan.narrowing.as_ref()?.schema.columns.len()).then_some(())?;
    scan.joins.push((column, slot.clone()));
    Some(Arc::new(scan))
}

impl ScanExec {
    pub fn new(
        label: String,
        scan: &Scan,
        parts: Vec<Part>,
        narrowing: Option<Narrowing>,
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
            metrics: ExecutionPlanMetricsSet::new(),
            filter: scan.filter.clone(),
            joins: Vec::new(),
            narrowing,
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
        self.filter.is_some() || self.narrowing.as_ref().is_some_and(|it| it.plan.is_some())
    }

    pub fn with_totals(&self, totals: Vec<Total>, schema: SchemaRef) -> Self {
        Self { totals: totals.into(), ..self.with_outputs(Vec::new(), schema) }
    }

    /// The table's columns that the scan reads.
    fn columns(&self) -> Arc<[usize]> {
        let mut columns =
            BTreeSet::from_iter(self.totals.iter().filter_map(|total| total.column()));
        columns.extend(self.filter.iter().flat_map(|filter| &filter.columns));
        for output in self.outputs.iter() {
            match output {
                Output::Column(column) => columns.extend([column]),
                Output::Group(codes) => columns.extend(codes.columns()),
                Output::Unused => {}
            }
        }
        columns.into_iter().collect()
    }

    /// `chunks` has each total for each of some chunks.
    fn batch_of_totals(&self, chunks: &[Vec<Option<i128>>]) -> Result<RecordBatch> {
        let column = |(nth, total): (usize, &Total)| total.array(chunks.iter().map(|own| own[nth]));
        Ok(RecordBatch::try_new(
            self.schema(),
            self.totals.iter().enumerate().map(column).collect(),
        )?)
    }

    /// It runs at the first poll, when the joins above have their keys.
    async fn start(
        self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (mut parts, reader) =
            (self.partitions[partition].clone(), chunks::counting_reader(&self.metrics, partition));
        let joins =
            self.joins.iter().filter_map(|(column, slot)| Some((*column, slot.lock().clone()?)));
        let joins: Vec<_> = joins.collect();
        if let Some(narrowing) =
            self.narrowing.clone().filter(|it| it.plan.is_some() || !joins.is_empty())
        {
            let narrowed = Narrowing { reader: reader.clone(), ..narrowing }
                .narrow(parts.to_vec(), &joins)
                .await?;
            let counter = |name| MetricBuilder::new(&self.metrics).counter(name, partition);
            counter("candidate_rows").add(narrowed.iter().map(|part| part.live_rows).sum());
            parts = narrowed.into();
        }
        let loaded = chunks::load(parts, self.columns(), reader, self.partitions.len(), &task);
        if self.totals.is_empty() {
            return Ok(loaded
                .try_filter_map(move |(part, chunk)| ready(self.read(&part, &chunk, &joins)))
                .boxed());
        }
        let totals = self.totals.clone();
        let of_chunk =
            move |(part, chunk)| ready(totals.iter().map(|it| it.of(&part, &chunk)).collect());
        let groups = loaded.and_then(of_chunk).try_chunks(TOTALS_PER_BATCH);
        Ok(groups.map(move |group| self.batch_of_totals(&group.map_err(|error| error.1)?)).boxed())
    }

    /// Reads one chunk. Returns `None` if none of its rows is selected.
    fn read(
        &self,
        part: &Part,
        chunk: &Columns,
        joins: &[(usize, Arc<JoinKeys>)],
    ) -> Result<Option<RecordBatch>> {
        let takes_tombstones = self.filter.as_ref().is_some_and(|filter| filter.takes_tombstones);
        let mut wanted = if takes_tombstones { part.live.clone() } else { part.visible() };
        // Testing a whole column does not pay for the few rows that an index has left.
        for (column, keys) in joins.iter().filter(|_| part.live_rows > chunk.rows / 32) {
            let ty = self.narrowing.as_ref().expect("only such a scan has joins").schema.columns
                [*column]
                .ty
                .arrow();
            if let Some(passed) = keys.passing(chunk.get(*column), &ty) {
                wanted = &wanted & &passed;
            }
        }
        let selection = match &self.filter {
            Some(filter) => filter.select(chunk, wanted)?,
            None => Selection::new(&wanted),
        };
        if selection.len() == 0 {
            return Ok(None);
        }
        let schema = self.schema();
        let column = |(output, field): (&Output, &FieldRef)| match output {
            Output::Column(column) => selection.of(chunk.get(*column), field.data_type()),
            Output::Unused => Ok(Arc::new(NullArray::new(selection.len())) as _),
            Output::Group(codes) => codes.of(chunk, &selection),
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
        self.filter.iter().try_for_each(|filter| write!(f, ", filter={}", filter.predicate))?;
        let name = |column: usize| {
            self.narrowing.as_ref().map_or("", |it| &it.schema.columns[column].name)
        };
        self.joins.iter().try_for_each(|(column, _)| write!(f, ", join_keys={}", name(*column)))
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

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let scan = self.clone();
        let batches = stream::once(Box::pin(scan.start(partition, task))).try_flatten();
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(self.schema(), batches))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        // Some of DataFusion's rules ask again at every join, which takes seconds in a deep plan.
        stop::check().map_err(to_datafusion)?;
        let partitions =
            args.partition().map_or(&self.partitions[..], |one| &self.partitions[one..=one]);
        let rows = |part: &Part| if self.totals.is_empty() { part.visible_rows() } else { 1 };
        let rows = partitions.iter().flat_map(|parts| parts.iter()).map(rows).sum();
        let rows =
            if self.has_filter() { Precision::Inexact(rows) } else { Precision::Exact(rows) };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
