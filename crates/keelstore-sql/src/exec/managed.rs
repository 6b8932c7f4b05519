//! Keeps DataFusion's operators within the memory budget, and makes them share the cores.
//!
//! [`manage`] wraps the operators of a finished plan. A wrapper looks like its operator in EXPLAIN, and
//! keeps the plan's shape. A sort, join or window first reads its input into memory. If that fits,
//! DataFusion's operator runs on it. If not, the input is spilled, and the operator runs on parts that do.

mod collecting;
mod feed;
mod join;
mod pace;
mod pushed_keys;
mod sort;
mod streaming_window;
#[cfg(test)]
mod tests;
mod window;
mod workspace;

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::work_table::WorkTableExec;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
    execute_stream,
};
use datafusion_distributed::NetworkBoundaryExt;
use futures::FutureExt;

pub(crate) use pace::Restart;
use pushed_keys::PushedKeys;
use workspace::Workspace;
pub(crate) use workspace::{Spool, spill};

type Plan = Arc<dyn ExecutionPlan>;
type Batches = SendableRecordBatchStream;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Sort,
    Join,
    /// A window function that needs a whole partition.
    Window,
    /// A window function that needs only the rows near the current one.
    StreamingWindow,
    /// An operator that reads or computes values, which may be of any size.
    Source,
    /// Another operator that can emit many batches without reading any.
    Emitter,
}

impl Kind {
    fn of(step: &Plan) -> Option<Self> {
        if let Some(projection) = step.downcast_ref::<ProjectionExec>() {
            let mut outputs = projection.expr().iter().zip(projection.schema().fields().to_vec());
            let makes_values = outputs
                .any(|(it, field)| !it.expr.is::<Column>() && !field.data_type().is_primitive());
            return makes_values.then_some(Self::Source);
        }
        Some(match step {
            _ if step.is::<HashJoinExec>() || step.is::<NestedLoopJoinExec>() => Self::Join,
            _ if step.is::<SortExec>() => Self::Sort,
            _ if step.is::<CrossJoinExec>() => Self::Join,
            _ if step.is::<WindowAggExec>() => Self::Window,
            _ if step.is::<BoundedWindowAggExec>() => Self::StreamingWindow,
            _ if step.is::<AggregateExec>() || step.is::<UnnestExec>() => Self::Emitter,
            _ if step.children().is_empty() && !step.is::<WorkTableExec>() => Self::Source,
            _ => return None,
        })
    }
}

/// Wraps the operators that run in this task. The node that runs another stage wraps its operators.
/// With `restart`, rows that are too wide for the batch size end the run.
pub(crate) fn manage(plan: Plan, restart: Option<&Arc<Restart>>) -> Result<Plan> {
    if plan.is_network_boundary() {
        return Ok(plan);
    }
    let (plan, keys) = PushedKeys::link(plan)?;
    let plan = plan.map_children(|input| manage(input, restart).map(Transformed::yes))?.data;
    Ok(match Kind::of(&plan) {
        Some(kind) => ManagedExec::wrap(plan, kind, restart.cloned(), keys),
        None => plan,
    })
}

/// Runs a plan that needs no other node.
pub(crate) fn execute_here(
    plan: Plan,
    session: &SessionState,
    batch_rows: usize,
    restart: Option<&Arc<Restart>>,
) -> Result<Batches> {
    let mut task = TaskContext::from(session);
    if batch_rows != session.config().batch_size() {
        task = task.with_session_config(session.config().clone().with_batch_size(batch_rows));
    }
    execute_stream(manage(plan, restart)?, Arc::new(task))
}

struct ManagedExec {
    inner: Plan,
    kind: Kind,
    restart: Option<Arc<Restart>>,
    keys: PushedKeys,
    build: join::SharedBuild,
    metrics: ExecutionPlanMetricsSet,
}

impl ManagedExec {
    fn wrap(inner: Plan, kind: Kind, restart: Option<Arc<Restart>>, keys: PushedKeys) -> Plan {
        Arc::new(Self {
            inner,
            kind,
            restart,
            keys,
            build: Default::default(),
            metrics: Default::default(),
        })
    }
}

impl fmt::Debug for ManagedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl DisplayAs for ManagedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for ManagedExec {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.inner.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.inner.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.inner.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let inner = replace_children_if_necessary(self.inner.clone(), children)?;
        Ok(Self::wrap(inner, self.kind, self.restart.clone(), self.keys.clone()))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        Ok(Self::wrap(
            self.inner.clone().reset_state()?,
            self.kind,
            self.restart.clone(),
            self.keys.clone(),
        ))
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<Batches> {
        let (inner, space) = (self.inner.clone(), Workspace::new(&task, &self.metrics, partition));
        let input = || self.children()[0].execute(partition, task.clone());
        let started = match self.kind {
            Kind::Source | Kind::Emitter => {
                let mut batches = inner.execute(partition, task.clone())?;
                if let (Kind::Source, Some(restart)) = (self.kind, &self.restart) {
                    batches = restart.watch(batches, &space);
                }
                return Ok(pace::yielding(batches, &space));
            }
            Kind::Sort => {
                let sort = inner.downcast_ref::<SortExec>().expect("its kind says so");
                // A top-k heap cannot spill, so it gets no more rows than a batch has.
                if sort.fetch().is_some_and(|rows| rows <= space.batch_rows()) {
                    futures::future::ready(inner.execute(partition, task.clone())).boxed()
                } else {
                    sort::sort(space.clone(), input()?, sort.expr().clone(), sort.fetch()).boxed()
                }
            }
            Kind::Join => {
                join::join(space.clone(), inner, self.build.clone(), self.keys.clone()).boxed()
            }
            Kind::Window => window::by_partitions(space.clone(), inner, input()?).boxed(),
            Kind::StreamingWindow => streaming_window::run(space.clone(), inner, input()?).boxed(),
        };
        Ok(pace::yielding(space.counted(feed::once_started(self.schema(), started)), &space))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        match self.kind {
            Kind::Source | Kind::Emitter => self.inner.metrics(),
            _ => Some(self.metrics.clone_inner()),
        }
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.inner.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.inner.statistics_from_inputs(inputs, args)
    }
}
