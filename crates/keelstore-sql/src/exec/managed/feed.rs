//! Gives streams to a DataFusion operator as its inputs.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{
    Boundedness, EmissionType, replace_children_if_necessary,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{Batches, Plan};

pub(super) fn batches(
    schema: SchemaRef,
    stream: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> Batches {
    Box::pin(RecordBatchStreamAdapter::new(schema, stream))
}

pub(super) fn listed(schema: SchemaRef, list: Vec<RecordBatch>) -> Batches {
    batches(schema, stream::iter(list).map(Ok))
}

pub(super) fn once_started(
    schema: SchemaRef,
    start: impl Future<Output = Result<Batches>> + Send + 'static,
) -> Batches {
    batches(schema, stream::once(start).try_flatten())
}

/// Keeps `guard` until the stream ends or is dropped.
pub(super) fn holding(input: Batches, guard: impl Send + 'static) -> Batches {
    let schema = input.schema();
    let next = async |(mut input, guard): (Batches, _)| Some((input.next().await?, (input, guard)));
    batches(schema, stream::unfold((input, guard), next).fuse())
}

/// Returns a copy of `operator` that has not run, with these inputs.
pub(super) fn fed(operator: &Plan, inputs: Vec<Plan>) -> Result<Plan> {
    replace_children_if_necessary(operator.clone(), inputs)?.reset_state()
}

pub(super) struct Feed {
    properties: Arc<PlanProperties>,
    open: Box<dyn Fn(usize) -> Result<Batches> + Send + Sync>,
}

impl Feed {
    /// An input that claims the partitions and the order of `original`.
    pub fn like(
        original: &Plan,
        open: impl Fn(usize) -> Result<Batches> + Send + Sync + 'static,
    ) -> Plan {
        Arc::new(Self { properties: original.properties().clone(), open: Box::new(open) })
    }

    /// The same, for an operator of which only one partition will run.
    pub fn one_of(original: &Plan, partition: Batches) -> Plan {
        let take = taken_once(vec![partition]);
        Self::like(original, move |_| take(0))
    }

    /// An input with a partition for each stream, and no known order.
    pub fn of(partitions: Vec<Batches>) -> Plan {
        let order = EquivalenceProperties::new(partitions[0].schema());
        Self::ordered(partitions, order)
    }

    pub fn ordered(partitions: Vec<Batches>, order: EquivalenceProperties) -> Plan {
        let properties = PlanProperties::new(
            order,
            Partitioning::UnknownPartitioning(partitions.len()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { properties: Arc::new(properties), open: Box::new(taken_once(partitions)) })
    }
}

fn taken_once(streams: Vec<Batches>) -> impl Fn(usize) -> Result<Batches> + Send + Sync {
    let streams = Mutex::new(streams.into_iter().map(Some).collect::<Vec<_>>());
    move |nth| {
        streams.lock()[nth].take().ok_or_else(|| internal_datafusion_err!("an input is read twice"))
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for Feed {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Feed {
    fn name(&self) -> &str {
        "Feed"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<Batches> {
        (self.open)(partition)
    }
}
