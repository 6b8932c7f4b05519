//! Runs the binder's plans on DataFusion.
//!
//! A subquery that names no outer column is an `init_plan`: it runs first, and its value becomes a
//! constant. The plan then goes through `optimize`. A correlated subquery that the binder could not
//! make a join of runs in `apply`. `call` and `fold` put the registry's functions into plans.

mod any_value;
mod apply;
mod bounded;
mod call;
mod dependent;
mod evaluate;
mod fold;
mod hll_merge;
mod init_plan;
mod optimize;
mod pushed;
mod rules;
mod shared;
mod short_circuit;
mod sum;
mod variance;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use keelstore_core::Result;

use crate::cluster::Cluster;
use crate::error::from_datafusion;
use crate::names::Names;
pub(crate) use any_value::ANY_VALUE;
pub(crate) use apply::{Apply, ApplyKind};
pub(crate) use call::{call_expr, call_of, can_fail, portable_function};
pub(crate) use dependent::{inner_join_lateral, pull_up};
pub(crate) use evaluate::{evaluate_constant, for_one_batch};
pub(crate) use fold::fold_call;
pub(crate) use init_plan::InitPlan;
pub(crate) use rules::physical_rules;
pub(crate) use shared::{shared_rows, with_schema};
pub(crate) use sum::{PARTIAL_SUM, SUM, total};
pub(crate) use variance::{POPULATION_VARIANCE, SAMPLE_VARIANCE};

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Another node finds a plan's functions by their names.
pub(crate) fn register(state: &mut SessionState) -> datafusion::common::Result<()> {
    datafusion_functions_json::register_all(state)?;
    bounded::register(state)?;
    for aggregate in [&SUM, &ANY_VALUE, &fold::FOLD, &SAMPLE_VARIANCE, &POPULATION_VARIANCE] {
        state.register_udaf(Arc::clone(aggregate))?;
    }
    state.register_udaf(hll_merge::function())?;
    Ok(())
}

/// The batches have the plan's types, but not always its names.
pub(crate) fn run(names: &Arc<Names>, plan: LogicalPlan) -> BoxFuture<'_, Result<Batches>> {
    let session = &names.session;
    async move {
        let cluster = session.config().get_extension::<Cluster>();
        let plan =
            optimize::optimize(init_plan::resolve(names, plan).await?, session, cluster.is_some())?;
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![apply::planner(names)]);
        let physical =
            planner.create_physical_plan(&plan, &**session).await.map_err(from_datafusion)?;
        let batches = match cluster {
            None => execute_stream(physical, session.task_ctx()),
            Some(cluster) => cluster.execute(physical).await,
        };
        // Other nodes keep their rows only while the names hold the tables' pins.
        let names = names.clone();
        let keep = move |_: &_| {
            let _held = &names;
        };
        Ok(batches.map_err(from_datafusion)?.map_err(from_datafusion).inspect(keep).boxed())
    }
    .boxed()
}
