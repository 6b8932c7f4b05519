//! The expressions of a direct plan, which may depend on its parameters and on the time.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::{Expr, lit};
use datafusion::physical_expr::PhysicalExpr;

use crate::common::error::to_datafusion;
use crate::exec::evaluate::{compile, evaluate_constant, is_foldable};
use crate::exec::{call_expr, call_of, plan};
use crate::parser::param_number;
use crate::postgres_semantics::functions::{Call, Context};
use crate::postgres_semantics::types::{Category, Type};

/// What one run has and another may not.
pub(crate) struct Values<'a> {
    /// The text of each parameter comes first in its pair.
    pub params: &'a [(Cow<'a, str>, u32)],
    pub now: i64,
    /// Gives the value of a setting, if it has one.
    pub setting: &'a (dyn Fn(&str) -> Option<String> + Sync),
}

/// Stands for the text of a parameter such as `$1`.
pub(crate) fn parameter(name: &str) -> Expr {
    Expr::ScalarVariable(Field::new(name, DataType::Utf8View, true).into(), vec![name.to_owned()])
}

const SETTING: &str = "setting ";

/// Stands for the value of `current_setting(name)`.
pub(crate) fn setting(name: &str) -> Expr {
    parameter(&format!("{SETTING}{name}"))
}

/// A text such as `today` also reads the clock when it is cast.
fn reads_clock(call: &Call) -> bool {
    let is_text = |ty: &Type| matches!(ty.innermost(), Type::Unknown | Type::Text | Type::Char);
    call.function.reads_clock
        || call.function.name.ends_with("cast")
            && call.args.iter().any(is_text)
            && call.result.innermost().category() == Category::Time
}

impl Values<'_> {
    /// Puts the values in an expression, and folds what becomes constant.
    pub(super) fn put_in(&self, expr: &Expr) -> Result<Expr> {
        let put = |mut node: Expr| {
            if let Expr::ScalarVariable(field, _) = &node
                && let Some(name) = field.name().strip_prefix(SETTING)
            {
                let value = (self.setting)(name)
                    .ok_or_else(|| exec_datafusion_err!("{name} is not set"))?;
                return Ok(Transformed::yes(lit(ScalarValue::Utf8View(Some(value)))));
            } else if let Expr::ScalarVariable(field, _) = &node {
                let (text, _) =
                    &self.params[param_number(field.name()).expect("the template named it")];
                return Ok(Transformed::yes(lit(ScalarValue::Utf8View(Some(text.to_string())))));
            } else if let Some((call, args)) = call_of(&node).filter(|(call, _)| reads_clock(call))
            {
                let context = Context { now: self.now, ..call.context.clone() };
                let call =
                    Call::new(call.function, call.args.clone(), call.result.clone(), context);
                node = call_expr(call, args.to_vec());
            }
            if is_foldable(&node) {
                node = lit(evaluate_constant(&node).map_err(to_datafusion)?);
            }
            Ok(Transformed::yes(node))
        };
        Ok(expr.clone().transform_up(put)?.data)
    }
}

pub(super) enum Computed {
    Fixed(Arc<dyn PhysicalExpr>),
    /// It is compiled for each run.
    Varying(Box<Expr>, DFSchemaRef),
}

impl Computed {
    /// `expr` must already be [guarded](crate::exec::short_circuit).
    pub fn new(expr: Expr, input: &DFSchemaRef) -> Option<Self> {
        let varies = |node: &Expr| {
            matches!(node, Expr::ScalarVariable(..))
                || call_of(node).is_some_and(|it| reads_clock(it.0))
        };
        Some(match plan::contains(&expr, varies) {
            true => Self::Varying(expr.into(), input.clone()),
            false => Self::Fixed(compile(&expr, input).ok()?),
        })
    }

    pub fn of(&self, rows: &RecordBatch, values: &Values) -> Result<ArrayRef> {
        let computed = match self {
            Self::Fixed(expr) => expr.evaluate(rows),
            Self::Varying(expr, input) => compile(&values.put_in(expr)?, input)?.evaluate(rows),
        };
        computed?.into_array(rows.num_rows())
    }
}
