//! Evaluates expressions outside any plan: constants, and the expressions of a source's transform.

use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{BinaryExpr, Expr, lit};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion::physical_plan::ColumnarValue;
use keelstore_core::{Error, Result};

use super::call::{call_of, invoke};
use super::short_circuit::guard;
use crate::common::error::from_datafusion;

pub(super) static PROPERTIES: LazyLock<ExecutionProps> = LazyLock::new(|| {
    let mut properties = ExecutionProps::new();
    properties.mark_start_execution(super::config::config().options().clone());
    properties
});

/// Compiles an expression that is already [guarded](super::short_circuit).
pub(super) fn compile(
    expr: &Expr,
    schema: &DFSchema,
) -> datafusion::common::Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(expr, schema, &PROPERTIES, &PhysicalPlanningContext::default())
}

/// Compiles `expr` for direct evaluation on a batch, outside any plan.
pub(crate) fn for_one_batch(expr: Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
    compile(&guard(expr), schema).map_err(from_datafusion)
}

/// Evaluates an expression that references no column.
pub(crate) fn evaluate_constant(expr: &Expr) -> Result<ScalarValue> {
    let literal = |arg: &Expr| arg.as_literal().cloned().map(ColumnarValue::Scalar);
    let of_literals = call_of(expr)
        .and_then(|(call, args)| Some((call, args.iter().map(literal).collect::<Option<_>>()?)));
    let value = match (expr.as_literal(), of_literals) {
        (Some(value), _) => return Ok(value.clone()),
        (_, Some((call, args))) => invoke(call, args, 1),
        _ => {
            let (schema, options) =
                (DFSchema::empty(), RecordBatchOptions::new().with_row_count(Some(1)));
            let row =
                RecordBatch::try_new_with_options(schema.inner().clone(), Vec::new(), &options)?;
            let physical = for_one_batch(expr.clone(), &schema)?;
            keelstore_formats::catching(|| physical.evaluate(&row)).map_err(Error::invalid)?
        }
    };
    match value.map_err(from_datafusion)? {
        ColumnarValue::Scalar(value) => Ok(value),
        ColumnarValue::Array(array) => {
            ScalarValue::try_from_array(&array, 0).map_err(from_datafusion)
        }
    }
}

/// Whether all operands of a call, an operator or a cast are constants.
pub(super) fn is_foldable(node: &Expr) -> bool {
    match (node, call_of(node)) {
        (_, Some((call, args))) => {
            !call.function.is_volatile && args.iter().all(|arg| arg.as_literal().is_some())
        }
        (Expr::BinaryExpr(BinaryExpr { left, right, .. }), _) => {
            left.as_literal().and(right.as_literal()).is_some()
        }
        (Expr::Cast(cast), _) => cast.expr.as_literal().is_some(),
        _ => false,
    }
}

/// Folds the subexpressions that have become constant. One that fails is left in place, so it
/// raises its error only if a row needs it.
pub(super) fn fold_constants(expr: Expr) -> Expr {
    let fold = |node: Expr| {
        let value = is_foldable(&node).then(|| evaluate_constant(&node).ok()).flatten();
        Ok(value.map_or(Transformed::no(node), |value| Transformed::yes(lit(value))))
    };
    expr.transform_up(fold).expect("it keeps what fails").data
}
