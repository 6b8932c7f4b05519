//! Casts follow the rules of input, so a literal in a query means what the same text means in a
//! file, and a cast gives what an INSERT would store.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, ScalarUDF, TryCast, cast};
use datafusion::sql::sqlparser::ast;
use keelstore_core::{ColumnType, Error};
use keelstore_formats::{Epoch, convert_array};

use super::kernel;
use crate::error::to_datafusion;
use crate::parse::column_type;

const CONVERT: &str = "convert";
const TRY_CONVERT: &str = "try_convert";

/// Gives the names of our types their meaning in a cast.
#[derive(Debug)]
pub(super) struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql: &ast::DataType) -> Result<Option<FieldRef>> {
        use ast::DataType as S;
        match (column_type(sql), sql) {
            (Ok(ty), _) => Ok(Some(ty.field("").into())),
            // Only a query has these. For an array, DataFusion asks again about the element.
            (_, S::Time(..) | S::Interval { .. } | S::Timestamp(..))
            | (_, S::Array(ast::ArrayElemTypeDef::SquareBracket(_, None))) => Ok(None),
            (Err(error), _) => Err(to_datafusion(error)),
        }
    }
}

/// Replaces the casts, written or implied, that Arrow lacks or does differently.
pub(super) fn mend(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use ColumnType::{Array, Decimal, Double, Json, Real, Text, Uuid};
    let is_try = matches!(expr, Expr::TryCast(_));
    let (Expr::Cast(Cast { expr: inner, field }) | Expr::TryCast(TryCast { expr: inner, field })) =
        &mut expr
    else {
        return Ok(Transformed::no(expr));
    };
    let to = ColumnType::of_field(field).filter(|to| to.arrow() == *field.data_type());
    let from = inner.get_type(schema)?;
    let to = match (ColumnType::of_arrow(&from), to) {
        (Some(Text), Some(to)) if to != Text => to,
        (Some(Uuid | Array(_)), Some(Text)) => Text,
        (None, Some(Text)) if matches!(from, DataType::Interval(_) | DataType::Duration(_)) => Text,
        (Some(Array(from)), Some(Array(to))) if *from == Text && *to != Text => Array(to),
        (_, Some(Json)) => Json,
        // Arrow would count in the timestamp's own unit.
        (Some(from), Some(to)) if from.is_number() && to.is_time() && to != ColumnType::Date => to,
        // Arrow divides, which can miss the nearest float.
        (Some(Decimal { .. }), Some(to @ (Real | Double))) if is_constant(inner) => to,
        // Arrow would cut the fraction off.
        (Some(Decimal { precision: precision @ ..=38, scale: scale @ 1.. }), Some(to))
            if to.is_integer() =>
        {
            **inner =
                cast(std::mem::take(&mut **inner), DataType::Decimal128(precision - scale + 1, 0));
            return Ok(Transformed::yes(expr));
        }
        (Some(Real | Double), Some(to)) if to.is_integer() => {
            let wide = cast(std::mem::take(&mut **inner), DataType::Float64);
            **inner = rounding().call(vec![wide]);
            return Ok(Transformed::yes(expr));
        }
        _ => return Ok(Transformed::no(expr)),
    };
    Ok(Transformed::yes(conversion(&to, is_try).call(vec![std::mem::take(&mut **inner)])))
}

fn conversion(to: &ColumnType, is_try: bool) -> ScalarUDF {
    let name = match (*to == ColumnType::Json, is_try) {
        (false, false) => CONVERT,
        (false, true) => TRY_CONVERT,
        (true, false) => "convert_to_json",
        (true, true) => "try_convert_to_json",
    };
    kernel::new(name, to.field("").with_nullable(is_try), convert)
}

fn rounding() -> ScalarUDF {
    kernel::new("round_ties_even", Field::new("", DataType::Float64, false), round)
}

pub(super) fn kernels() -> impl Iterator<Item = ScalarUDF> {
    let both = |to| [conversion(&to, false), conversion(&to, true)];
    [ColumnType::Text, ColumnType::Json].into_iter().flat_map(both).chain([rounding()])
}

/// Whether an expression that has been mended does so anywhere.
pub(crate) fn casts_number_to_time(expr: &Expr, schema: &DFSchema) -> bool {
    let does = |expr: &Expr| match expr {
        Expr::ScalarFunction(call) if [CONVERT, TRY_CONVERT].contains(&call.name()) => {
            Ok(call.args[0].get_type(schema)?.is_numeric() && expr.get_type(schema)?.is_temporal())
        }
        _ => Ok(false),
    };
    expr.exists(does).unwrap_or(false)
}

fn is_constant(expr: &Expr) -> bool {
    !expr.any_column_refs() && !expr.contains_outer()
}

/// Where `to` is nullable, a value that does not fit becomes NULL.
fn convert(array: &ArrayRef, to: &Field) -> Result<ArrayRef> {
    let ty = ColumnType::of_field(to).expect("the field is of one of our types");
    let (converted, violations) =
        convert_array(array, &ty, Epoch::Millis, true).map_err(to_datafusion)?;
    match violations.into_iter().next() {
        Some(violation) if !to.is_nullable() => {
            Err(to_datafusion(Error::invalid(violation.message)))
        }
        _ => Ok(converted),
    }
}

fn round(array: &ArrayRef, _: &Field) -> Result<ArrayRef> {
    Ok(Arc::new(array.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even)))
}
