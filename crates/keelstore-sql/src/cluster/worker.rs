//! Runs the tasks that a query gives this node, in the dialect and the budget of its own queries.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion_distributed::{
    BroadcastExec, DistributedConfig, DistributedExt, Worker, WorkerPlanRewriteEvent,
    WorkerPlanRewriteEventResponse, WorkerQueryContext,
};
use keelstore_engine::Engine;

use super::Dialler;
use super::outlet::Outlet;
use crate::exec::portable_function;
use crate::scan::{AggregateInScans, SpreadExec};

/// A plan names its functions, so this also knows the one that stands for all of ours.
pub(super) fn session(base: &SessionState, dialler: &Dialler) -> Result<SessionState> {
    let mut session = base.clone();
    session.register_udf(portable_function())?;
    dialler.connect(session.config_mut());
    Ok(session)
}

pub(super) fn new(engine: Arc<Engine>, session: SessionState, dialler: Dialler) -> Worker {
    let runtime = session.runtime_env().clone();
    let for_task = move |mut task: WorkerQueryContext| {
        let (mut session, engine) = (session.clone(), engine.clone());
        let mut config = task.builder.config().take().unwrap_or_default();
        config.options_mut().execution = session.config_options().execution.clone();
        dialler.connect(&mut config);
        config.set_distributed_worker_plan_rewrite_handler(
            move |event: WorkerPlanRewriteEvent<'_>| {
                settle_in(&engine, event).map(WorkerPlanRewriteEventResponse::new)
            },
        );
        *session.config_mut() = config;
        std::future::ready(Ok(session))
    };
    Worker::from_session_builder(for_task).with_runtime_env(runtime)
}

fn settle_in(engine: &Engine, task: WorkerPlanRewriteEvent) -> Result<Arc<dyn ExecutionPlan>> {
    let go_home = |step: Arc<dyn ExecutionPlan>| match step.downcast_ref::<SpreadExec>() {
        Some(scan) if scan.is_a_part() => scan.at_home(engine).map(Transformed::yes),
        _ => Ok(Transformed::no(step)),
    };
    let plan = task.plan.transform_up(go_home).data()?;
    // EXPLAIN ANALYZE matches the steps' metrics by their places in the plan.
    if DistributedConfig::from_session_config(task.session_config)?.collect_metrics {
        return Ok(plan);
    }
    let plan = AggregateInScans.optimize(plan, task.session_config.options())?;
    // These two are replaced when the task starts, and so must stay on top.
    if plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>() {
        return plan.map_children(|input| Ok(Transformed::yes(Arc::new(Outlet(input))))).data();
    }
    Ok(Arc::new(Outlet(plan)))
}
