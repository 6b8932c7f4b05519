//! Our types in queries. Text becomes any of them by the rules of input, so a literal in a query
//! means what the same text means in a file.

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, TypePlanner};
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TryCast, Volatility, cast,
};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};
use datafusion_functions_json::udfs::json_get_json_udf;
use keelstore_core::{ColumnType, Error};
use keelstore_formats::{Epoch, convert_array};

use crate::error::to_datafusion;
use crate::parse::column_type;

/// Gives the names of our types their meaning in a cast.
#[derive(Debug)]
pub(super) struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql: &ast::DataType) -> Result<Option<FieldRef>> {
        Ok(column_type(sql).ok().map(|ty| ty.field("").into()))
    }
}

/// Replaces the casts, written or implied, that Arrow lacks or does differently.
pub(super) fn mend(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use ColumnType::{Array, Json, Text, Uuid};
    let (Expr::Cast(Cast { expr: inner, field }) | Expr::TryCast(TryCast { expr: inner, field })) =
        &expr
    else {
        return Ok(Transformed::no(expr));
    };
    let to = ColumnType::of_field(field).filter(|to| to.arrow() == *field.data_type());
    let to = match (ColumnType::of_arrow(&inner.get_type(schema)?), to) {
        (Some(Text), Some(to)) if to != Text => to,
        (Some(Uuid | Array(_)), Some(Text)) => Text,
        (Some(Array(from)), Some(Array(to))) if *from == Text && *to != Text => Array(to),
        (_, Some(Json)) => Json,
        _ => return Ok(Transformed::no(expr)),
    };
    let is_try = matches!(expr, Expr::TryCast(_));
    let convert = Convert { to, is_try, signature: Signature::any(1, Volatility::Immutable) };
    Ok(Transformed::yes(ScalarUDF::from(convert).call(vec![(**inner).clone()])))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Convert {
    to: ColumnType,
    /// A value that does not fit becomes NULL.
    is_try: bool,
    signature: Signature,
}

impl ScalarUDFImpl for Convert {
    fn name(&self) -> &str {
        "convert"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.to.arrow())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(self
            .to
            .field(self.name())
            .with_nullable(self.is_try || args.arg_fields[0].is_nullable())
            .into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let array = call.args[0].to_array(call.number_rows)?;
        let (converted, violations) =
            convert_array(&array, &self.to, Epoch::Millis, true).map_err(to_datafusion)?;
        match violations.into_iter().next() {
            Some(violation) if !self.is_try => {
                Err(to_datafusion(Error::invalid(violation.message)))
            }
            _ => Ok(ColumnarValue::Array(converted)),
        }
    }
}

/// `->`, and comparisons of text with the types that DataFusion would not convert it to.
#[derive(Debug)]
pub(super) struct Operators;

/// Casts `expr`, if it is text, to the type of `other`.
fn match_text(expr: &mut Expr, other: &Expr, schema: &DFSchema) -> bool {
    use ColumnType::{Array, Boolean, Bytea, Text, Uuid};
    let type_of = |expr: &Expr| ColumnType::of_arrow(&expr.get_type(schema).ok()?);
    // The cheap test first: this runs for each operator of a long chain.
    if matches!(expr, Expr::BinaryExpr(_)) || type_of(expr) != Some(Text) {
        return false;
    }
    let Some(to @ (Uuid | Boolean | Bytea | Array(_))) = type_of(other) else { return false };
    *expr = cast(std::mem::take(expr), to.arrow());
    true
}

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        mut raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::{Arrow, Eq, Gt, GtEq, Lt, LtEq, NotEq};
        match raw.op {
            // As in PostgreSQL the result is JSON, with its numbers' own digits.
            Arrow => {
                return Ok(PlannerResult::Planned(
                    json_get_json_udf().call(vec![raw.left, raw.right]),
                ));
            }
            Eq | NotEq | Lt | LtEq | Gt | GtEq => {
                let _ = match_text(&mut raw.right, &raw.left, schema)
                    || match_text(&mut raw.left, &raw.right, schema);
            }
            _ => {}
        }
        Ok(PlannerResult::Original(raw))
    }
}

impl FunctionRewrite for Operators {
    fn name(&self) -> &str {
        "match_text"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        schema: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        let (subject, others): (&Expr, Vec<&mut Expr>) = match &mut expr {
            Expr::InList(list) => (&list.expr, list.list.iter_mut().collect()),
            Expr::Between(between) => (&between.expr, vec![&mut between.low, &mut between.high]),
            _ => return Ok(Transformed::no(expr)),
        };
        let changed = others
            .into_iter()
            .fold(false, |changed, other| changed | match_text(other, subject, schema));
        Ok(Transformed::new_transformed(expr, changed))
    }
}
