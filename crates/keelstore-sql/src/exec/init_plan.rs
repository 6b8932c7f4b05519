//! A subquery that gives one value and names no outer column. It runs once, before the plan that has
//! it is optimized, so its value prunes chunks and finds keys as any constant does.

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
use crate::error::{from_datafusion, to_datafusion};
use crate::names::Names;
use crate::plan;

#[derive(Debug)]
pub(crate) struct InitPlan {
    name: String,
    /// It has one row and one column.
    pub plan: LogicalPlan,
    /// A user's mistake is kept, and fails the statement only if a row needs the value.
    value: OnceCell<Result<ScalarValue>>,
    signature: Signature,
}

impl InitPlan {
    /// `name` is unique in the statement.
    pub fn expr(name: String, plan: LogicalPlan) -> Expr {
        let signature = Signature::nullary(Volatility::Stable);
        ScalarUDF::from(Self { name, plan, value: OnceCell::new(), signature }).call(Vec::new())
    }

    pub fn of(expr: &Expr) -> Option<&Self> {
        if let Expr::ScalarFunction(call) = expr { call.func.inner().downcast_ref() } else { None }
    }

    /// Those that the plan's own expressions name.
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

    async fn run(&self, names: &Arc<Names>) -> Result<ScalarValue> {
        let mut batches = super::run(names, self.plan.clone()).await?;
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() > 0 {
                return ScalarValue::try_from_array(batch.column(0), 0).map_err(from_datafusion);
            }
        }
        Err(Error::bug("a subquery has given no row"))
    }
}

/// Puts the values in the place of the subqueries. EXPLAIN runs only those that count rows.
pub(super) async fn resolve(names: &Arc<Names>, plan: LogicalPlan) -> Result<LogicalPlan> {
    let is_explained = matches!(plan, LogicalPlan::Explain(_));
    let all =
        InitPlan::all_in(&plan, |step| !is_explained || matches!(step, LogicalPlan::Limit(_)));
    if all.is_empty() {
        return Ok(plan);
    }
    for init in all.iter().filter_map(InitPlan::of) {
        let run = async || match init.run(names).await {
            Err(error)
                if error.kind != ErrorKind::Invalid || crate::scan::is_refused_as_held(&error) =>
            {
                Err(error)
            }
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
