//! Executes a plan. One that runs out of memory before its first rows starts again in a form that needs less.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::logical_expr::LogicalPlan;

use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{ErrorKind, Result};

use super::distinct::spill_distinct_counts;
use super::managed::{Restart, execute_here};
use super::peers::Cluster;
use super::scan::PlanBlindly;
use super::statement::StatementContext;
use super::{Batches, apply, optimize, views};
use crate::common::error::from_datafusion;
use crate::common::result_limit;

/// Up to this many rows, all partitions of a join share one hash table. The other side then needs no shuffle,
/// and its scans can skip rows by the table's keys. In a cluster, the rows are sent to every node.
const SHARED_BUILD_ROWS_MAX: f64 = 2e6;
const BROADCAST_ROWS_MAX: f64 = 1e5;

pub(super) async fn execute(
    statement: &Arc<StatementContext>,
    mut plan: LogicalPlan,
) -> Result<Batches> {
    plan = views::read_rollups(plan, &statement.session).await.map_err(from_datafusion)?;
    // With groups, DataFusion lets the sets of a distinct count outgrow their memory without failing.
    if let MemoryLimit::Finite(limit) = statement.session.runtime_env().memory_pool.memory_limit()
        && statement.largest_table_bytes() > limit as u64 / 4
    {
        plan = spill_distinct_counts(&plan)?.unwrap_or(plan);
    }
    let mut attempt = Attempt {
        plan,
        batch_rows: statement.session.config().batch_size(),
        statement: statement.clone(),
        restart: Arc::default(),
    };
    let mut batches = attempt.start().await?;
    let settled = async move {
        loop {
            let first = batches.next().await;
            match (attempt.restart.close(), &first) {
                (Some(batch_rows), _) => attempt.batch_rows = batch_rows,
                (None, Some(Err(error)))
                    if result_limit::is_passed(error) && attempt.batch_rows > 1 =>
                {
                    attempt.batch_rows = (attempt.batch_rows / 16).max(1);
                }
                (None, Some(Err(error)))
                    if error.kind == ErrorKind::Exhausted
                        && let Some(plan) = spill_distinct_counts(&attempt.plan)? =>
                {
                    attempt.plan = plan
                }
                (None, None) => return Result::<_>::Ok(stream::empty().boxed()),
                (None, Some(_)) => return Ok(stream::iter(first).chain(batches).boxed()),
            }
            drop((first, batches));
            attempt.restart = Arc::default();
            batches = attempt.start().await?;
        }
    };
    // The stream keeps the statement's context alive. The context owns the tables' pins, and
    // other nodes keep their snapshots only while those pins exist.
    let statement = statement.clone();
    let keep = move |_: &_| {
        let _pins = &statement;
    };
    Ok(stream::once(settled).try_flatten().inspect(keep).boxed())
}

struct Attempt {
    statement: Arc<StatementContext>,
    plan: LogicalPlan,
    batch_rows: usize,
    restart: Arc<Restart>,
}

impl Attempt {
    async fn start(&self) -> Result<Batches> {
        let session = &*self.statement.session;
        let cluster = session.config().get_extension::<Cluster>();
        let optimized = optimize::optimize(&self.plan, session, cluster.is_some()).await;
        let (plan, largest_build) = optimized.map_err(from_datafusion)?;
        let rows_max = if cluster.is_some() { BROADCAST_ROWS_MAX } else { SHARED_BUILD_ROWS_MAX };
        let mut planning = Cow::Borrowed(session);
        if largest_build.is_some_and(|rows| rows <= rows_max) {
            planning.to_mut().config_mut().options_mut().optimizer.repartition_joins = false;
        }
        if matches!(plan, LogicalPlan::Explain(_))
            && self.statement.hides_rows.load(Ordering::Relaxed)
        {
            planning.to_mut().config_mut().set_extension(Arc::new(PlanBlindly));
        }
        let planner =
            DefaultPhysicalPlanner::with_extension_planners(vec![apply::planner(&self.statement)]);
        let physical =
            planner.create_physical_plan(&plan, &*planning).await.map_err(from_datafusion)?;
        let batches = match cluster {
            None => execute_here(physical, session, self.batch_rows, Some(&self.restart)),
            Some(cluster) => cluster.execute(physical, self.batch_rows, Some(&self.restart)).await,
        };
        Ok(batches.map_err(from_datafusion)?.map_err(from_datafusion).boxed())
    }
}
