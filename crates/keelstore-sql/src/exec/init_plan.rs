//! An uncorrelated scalar subquery. It runs once, before the enclosing plan is optimized, so its
//! value can prune chunks and drive key look-ups like any other constant.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::new_empty_array;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use futures::TryStreamExt;
use keelstore_core::{Error, ErrorKind, Result};
use tokio::sync::OnceCell;

use super::evaluate::fold_constants;
use super::plan;
use super::statement::StatementContext;
use crate::common::error::{from_datafusion, to_datafusion};

#[derive(Debug)]
pub(crate) struct InitPlan {
    name: String,
    /// The subquery's plan, which returns one row with one column.
    pub plan: LogicalPlan,
    /// The cached result. An error caused by the user is cached too, and fails the statement only
    /// if a row needs the value.
    value: OnceCell<Result<ScalarValue>>,
    signature: Signature,
}

impl InitPlan {
    /// Returns an expression for the subquery's value. `name` must be unique in the statement.
    pub fn expr(name: String, plan: LogicalPlan) -> Expr {
        let signature = Signature::nullary(Volatility::Stable);
        ScalarUDF::from(Self { name, plan, value: OnceCell::new(), signature }).call(Vec::new())
    }

    pub fn of(expr: &Expr) -> Option<&Self> {
        if let Expr::ScalarFunction(call) = expr { call.func.inner().downcast_ref() } else { None }
    }

    /// Returns the init plans referenced by the plan's own expressions, in the operators that
    /// `is_wanted` accepts.
    pub fn all_in(plan: &LogicalPlan, is_wanted: impl Fn(&LogicalPlan) -> bool) -> Vec<Expr> {
        let mut found = Vec::new();
        plan::visit_steps(plan, &mut |step| {
            let _ = step.apply_expressions(|expr| {
                expr.apply(|node| {
                    found.extend(Self::of(node).filter(|_| is_wanted(step)).map(|_| node.clone()));
                    Ok(TreeNodeRecursion::Continue)
                })
            });
        });
        found
    }

    async fn run(&self, statement: &Arc<StatementContext>) -> Result<ScalarValue> {
        let mut batches = super::run(statement, self.plan.clone()).await?;
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() > 0 {
                return ScalarValue::try_from_array(batch.column(0), 0).map_err(from_datafusion);
            }
        }
        Err(Error::bug("a subquery has given no row"))
    }
}

/// Runs the plan's init plans and replaces each with its value. EXPLAIN runs only those in LIMIT
/// and OFFSET.
pub(super) async fn resolve(
    statement: &Arc<StatementContext>,
    plan: LogicalPlan,
) -> Result<LogicalPlan> {
    let is_explained = matches!(plan, LogicalPlan::Explain(_));
    let all =
        InitPlan::all_in(&plan, |step| !is_explained || matches!(step, LogicalPlan::Limit(_)));
    if all.is_empty() {
        return Ok(plan);
    }
    for init in all.iter().filter_map(InitPlan::of) {
        let run = async || match init.run(statement).await {
            Err(error) if error.kind != ErrorKind::Invalid => Err(error),
            value => Ok(value),
        };
        init.value.get_or_try_init(run).await?;
    }
    let value = |node: &Expr| InitPlan::of(node)?.value.get()?.clone().ok().map(lit);
    plan::map_exprs(plan, &|expr| fold_constants(plan::replace(expr, value)))
}

impl PartialEq for InitPlan {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for InitPlan {}

impl Hash for InitPlan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for InitPlan {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::common::Result<DataType> {
        Ok(self.plan.schema().field(0).data_type().clone())
    }

    fn invoke_with_args(
        &self,
        call: ScalarFunctionArgs,
    ) -> datafusion::common::Result<ColumnarValue> {
        if call.number_rows == 0 {
            return Ok(ColumnarValue::Array(new_empty_array(call.return_type())));
        }
        let value =
            self.value.get().cloned().unwrap_or_else(|| Err(Error::bug("a subquery has not run")));
        value.map(ColumnarValue::Scalar).map_err(to_datafusion)
    }
}
