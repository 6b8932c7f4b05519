//! Configures the distributed planner: how many tasks an operator can run as, and on which nodes.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, displayable};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedCodec, DistributedConfig,
    DistributedExt, DistributedLeafExec, RouteTasksEvent, RouteTasksEventResponse,
    ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse, SessionStateBuilderExt,
};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};

use super::merge::merge_locally_first;
use super::panic_guard::PanicGuardExec;
use crate::exec::peers::NodeAddress;
use crate::exec::scan::DistributedScanExec;

/// The query that a session is planning. Task `n` of every stage runs on the node `places[n]`.
struct Query {
    plan: Arc<dyn ExecutionPlan>,
    places: Vec<NodeAddress>,
}

impl Query {
    fn of(config: &SessionConfig) -> Arc<Self> {
        config.get_extension().expect("`cut` has set it")
    }
}

/// Turns off the optimizations that assume that all of a plan's rows are in one process.
pub(super) fn prepare(config: &mut SessionConfig) {
    let options = config.options_mut();
    // With a single partition, an aggregate is planned as one operator, which cannot be split
    // across nodes.
    options.execution.target_partitions = options.execution.target_partitions.max(2);
    let optimizer = &mut options.optimizer;
    optimizer.enable_dynamic_filter_pushdown = false;
    optimizer.enable_join_dynamic_filter_pushdown = false;
    optimizer.enable_topk_dynamic_filter_pushdown = false;
    optimizer.enable_aggregate_dynamic_filter_pushdown = false;
}

/// Builds the session that cuts plans into stages. `worker` is a task context that decodes plans as
/// another node would.
pub(super) fn session(base: &SessionState, worker: Arc<TaskContext>) -> SessionState {
    let count_tasks = move |event: DesiredTaskCountEvent<'_>| {
        if event.plan.is::<DistributedScanExec>() {
            let places = Query::of(event.session_config).places.len();
            return Some(Ok(DesiredTaskCountEventResponse::desired(places)));
        }
        let stays = event.plan.children().is_empty()
            || event.plan.is::<ScalarSubqueryExec>()
// A window's encoding loses details that its text does not show.
|| event.plan.is::<WindowAggExec>() || event.plan.is::<BoundedWindowAggExec>()
            || !can_travel(event.plan, &worker).unwrap_or(false);
        stays.then(|| Ok(DesiredTaskCountEventResponse::maximum(1)))
    };
    SessionStateBuilder::new_from_existing(base.clone())
        .with_query_planner(Arc::new(Planned))
        .with_distributed_planner()
        .with_distributed_desired_task_count_handler(count_tasks)
        .with_distributed_scale_up_leaf_node_handler(split_scan)
        .with_distributed_route_tasks_handler(route)
        .build()
}

pub(super) async fn cut(
    mut session: SessionState,
    plan: Arc<dyn ExecutionPlan>,
    places: Vec<NodeAddress>,
    is_analyzed: bool,
) -> Result<(Arc<dyn ExecutionPlan>, Arc<TaskContext>)> {
    // A recursive query runs its inputs repeatedly, but a stage can run only once.
    if plan.exists(|step| Ok(step.is::<RecursiveQueryExec>()))? {
        return Ok((plan, session.task_ctx()));
    }
    let config = session.config_mut();
    let batch_rows = config.batch_size();
    let options = DistributedConfig::from_config_options_mut(config.options_mut())?;
    options.shuffle_batch_size = batch_rows;
    options.max_tasks_per_stage = places.len();
    options.collect_metrics = is_analyzed;
    // This option would assign each branch of a union to a subset of the nodes, regardless of which
    // nodes store the branch's rows.
    options.children_isolator_unions = false;
    let mut plan = plan.transform_up(limit_once)?.data.transform_up(merge_locally_first)?.data;
    if !is_analyzed {
        if plan.output_partitioning().partition_count() > 1 {
            plan = Arc::new(CoalescePartitionsExec::new(plan));
        }
        plan = Arc::new(PanicGuardExec(plan));
    }
    config.set_extension(Arc::new(Query { plan, places }));
    let plan =
        session.query_planner().create_physical_plan(&LogicalPlan::default(), &session).await?;
    Ok((plan, session.task_ctx()))
}

/// Puts an explicit global limit above a `CoalescePartitionsExec` that has a limit. Below a join,
/// the library would otherwise apply that limit on each node, and each would keep different rows.
fn limit_once(step: Arc<dyn ExecutionPlan>) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    Ok(match step.fetch().filter(|_| step.is::<CoalescePartitionsExec>()) {
        None => Transformed::no(step),
        fetch => Transformed::yes(Arc::new(GlobalLimitExec::new(step, 0, fetch))),
    })
}

/// A planner that returns the existing physical plan. The distributed planner accepts a physical
/// plan only from another planner.
#[derive(Debug)]
struct Planned;

#[async_trait]
impl QueryPlanner for Planned {
    async fn create_physical_plan(
        &self,
        _: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Query::of(session.config()).plan.clone())
    }
}

/// Whether an operator is unchanged after being encoded and decoded. Some operators have no
/// encoding, and some encodings lose a detail.
fn can_travel(step: &Arc<dyn ExecutionPlan>, worker: &TaskContext) -> Result<bool> {
    let sent = step.clone().map_children(|input| {
        let partitions = input.output_partitioning().partition_count();
        Ok(Transformed::yes(Arc::new(EmptyExec::new(input.schema()).with_partitions(partitions))))
    })?;
    let (sent, codec) =
        (sent.data, DistributedCodec::new_combined_with_user(worker.session_config()));
    let bytes = physical_plan_to_bytes_with_extension_codec(sent.clone(), &codec)?;
    let arrived = physical_plan_from_bytes_with_extension_codec(&bytes, worker, &codec)?;
    let shown = |step: &dyn ExecutionPlan| displayable(step).one_line().to_string();
    Ok(arrived.schema() == step.schema() && shown(&*arrived) == shown(&*sent))
}

fn split_scan(event: ScaleUpLeafNodeEvent<'_>) -> Option<Result<ScaleUpLeafNodeEventResponse>> {
    let query = Query::of(event.session_config);
    let scan = event.plan.downcast_ref::<DistributedScanExec>().filter(|_| event.task_count > 1)?;
    assert_eq!(event.task_count, query.places.len(), "a stage leaves a node out");
    let parts = query.places.iter().map(|place| Arc::new(scan.part_for(&place.node)) as _);
    let split = DistributedLeafExec::try_new(event.plan.clone(), parts);
    Some(split.map(|split| ScaleUpLeafNodeEventResponse::new(Arc::new(split))))
}

fn route(event: RouteTasksEvent<'_>) -> Option<Result<RouteTasksEventResponse>> {
    let query = Query::of(event.task_ctx.session_config());
    let urls = query.places.iter().take(event.task_count).map(NodeAddress::url);
    Some(urls.collect::<Result<_>>().map(RouteTasksEventResponse::new))
}
