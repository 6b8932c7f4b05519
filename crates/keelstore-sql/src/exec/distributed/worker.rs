//! Runs the tasks that distributed queries assign to this node. They use the same SQL dialect and
//! memory budget as the node's own queries.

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
use super::panic_guard::PanicGuardExec;
use crate::exec::managed::manage;
use crate::exec::portable_function;
use crate::exec::scan::{AggregateInScans, DistributedScanExec};

/// Builds the session for tasks. A plan refers to functions by name, so the session also registers
/// `$call`, which stands for all of the registry's scalar functions.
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
        let batch_rows = config.batch_size().min(session.config().batch_size());
        config.options_mut().execution = session.config_options().execution.clone();
        config = config.with_batch_size(batch_rows);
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
    let go_home = |step: Arc<dyn ExecutionPlan>| match step.downcast_ref::<DistributedScanExec>() {
        Some(scan) if scan.is_a_part() => scan.at_home(engine).map(Transformed::yes),
        _ => Ok(Transformed::no(step)),
    };
    let plan = task.plan.transform_up(go_home).data()?;
    // Keep the plan's shape, because EXPLAIN ANALYZE matches metrics to operators by their position
    // in the plan.
    if DistributedConfig::from_session_config(task.session_config)?.collect_metrics {
        return manage(plan, None);
    }
    let plan = manage(AggregateInScans.optimize(plan, task.session_config.options())?, None)?;
    // The library replaces these two operators when the task starts, so they must stay at the root,
    // above the panic guard.
    if plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>() {
        return plan
            .map_children(|input| Ok(Transformed::yes(Arc::new(PanicGuardExec(input)))))
            .data();
    }
    Ok(Arc::new(PanicGuardExec(plan)))
}
