//! DataFusion's rule that moves projections toward the scans, guarded against a fault.
//!
//! The rule stores a projection inside the filter below it. When it later moves another projection
//! past that filter, it overlooks the stored one, and the filter then reads the wrong columns.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::{PhysicalOptimizerRule, projection_pushdown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;

#[derive(Debug, Default)]
pub(super) struct ProjectionPushdown(projection_pushdown::ProjectionPushdown);

/// Turns the projection that a filter stores into a step of its own.
fn split_filter(step: Arc<dyn ExecutionPlan>) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let filter = step.downcast_ref::<FilterExec>();
    let Some((filter, kept)) = filter.and_then(|it| Some((it, it.projection().as_ref()?))) else {
        return Ok(Transformed::no(step));
    };
    let schema = filter.input().schema();
    let columns = kept.iter().map(|&index| {
        let name = schema.field(index).name();
        (Arc::new(Column::new(name, index)) as Arc<dyn PhysicalExpr>, name.clone())
    });
    let plain = FilterExecBuilder::from(filter).apply_projection(None)?.build()?;
    Ok(Transformed::yes(Arc::new(ProjectionExec::try_new(columns, Arc::new(plain))?)))
}

impl PhysicalOptimizerRule for ProjectionPushdown {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.optimize(plan.transform_up(split_filter).data()?, config)
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
