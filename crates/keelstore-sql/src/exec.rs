//! Runs the binder's plans on DataFusion.
//!
//! An uncorrelated subquery is an `init_plan`: it runs first, and its value becomes a constant. Its
//! aggregations then read the `rollup`s of live `views`, where they can. The plan then goes through `optimize`, which has `joins` choose their order. A correlated subquery that the binder could not rewrite as a
//! join runs in `apply`. `call` and `fold` wrap the registry's scalar functions and aggregates so
//! that plans can contain them. `managed` keeps the operators within the memory budget. A small query
//! that comes again runs in `direct`, without DataFusion's operators.

mod any_value;
mod apply;
mod attempt;
mod bounded;
mod call;
mod config;
mod dependent;
pub(crate) mod direct;
mod distinct;
pub(crate) mod distributed;
mod evaluate;
mod fold;
mod hll_merge;
mod init_plan;
mod joins;
mod managed;
pub(crate) mod memory;
mod optimize;
pub(crate) mod peers;
pub(crate) mod plan;
mod pushed;
mod quoting;
pub(crate) mod rollup;
mod rules;

pub(crate) mod scan;
pub(crate) mod setup;
mod shared;
mod short_circuit;
mod spill_files;
pub(crate) mod statement;
mod sum;
mod variance;
pub(crate) mod views;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::LogicalPlan;
use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use keelstore_core::Result;

pub(crate) use any_value::ANY_VALUE;
pub(crate) use call::{call_expr, call_of, can_fail, portable_function};
pub(crate) use dependent::{inner_join_lateral, pull_up};
pub(crate) use evaluate::{evaluate_constant, for_one_batch};
pub(crate) use fold::fold_call;
pub(crate) use init_plan::InitPlan;
pub(crate) use quoting::can_fail_on_a_row;
pub(crate) use rules::physical_rules;

pub(crate) use shared::{shared_rows, with_schema};
pub(crate) use sum::{PARTIAL_SUM, SUM, total};
pub(crate) use variance::{POPULATION_VARIANCE, SAMPLE_VARIANCE};

use statement::StatementContext;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Registers Keelstore's functions in the session. A node that receives a plan looks up the plan's
/// functions by name.
pub(crate) fn register(state: &mut SessionState) -> datafusion::common::Result<()> {
    datafusion_functions_json::register_all(state)?;
    bounded::register(state)?;
    for aggregate in
        [&SUM, &ANY_VALUE, &fold::FOLD, &SAMPLE_VARIANCE, &POPULATION_VARIANCE, &rollup::TALLY]
    {
        state.register_udaf(Arc::clone(aggregate))?;
    }
    state.register_udaf(hll_merge::function())?;
    Ok(())
}

/// Optimizes and executes `plan`. The batches have the plan's column types, but not always its
/// column names.
pub(crate) fn run(
    statement: &Arc<StatementContext>,
    plan: LogicalPlan,
) -> BoxFuture<'_, Result<Batches>> {
    async move { attempt::execute(statement, init_plan::resolve(statement, plan).await?).await }
        .boxed()
}
