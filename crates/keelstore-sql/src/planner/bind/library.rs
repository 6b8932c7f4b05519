//! DataFusion's functions that PostgreSQL lacks. DataFusion decides their types.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, ScalarUDF, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use keelstore_core::{Error, Result, SqlState};

use super::call::no_function;
use super::casts::{arrow_cast, conform};
use super::{Binder, SPECIAL_FORMS, Typed};
use crate::common::error::from_datafusion;
use crate::exec::plan;
use crate::postgres_semantics::functions::REGISTRY;
use crate::postgres_semantics::types::Type;

/// Functions that are not offered because they describe input files, which no query has.
const WITHHELD: [&str; 2] = ["input_file_name", "file_row_index"];

fn is_offered(name: &str) -> bool {
    let is_special = SPECIAL_FORMS.iter().any(|form| form.0.split(' ').any(|own| own == name));
    !is_special
        && !name.starts_with('$')
        && name != "row"
        && !WITHHELD.contains(&name)
        && REGISTRY.named(name).next().is_none()
}

pub(crate) fn library_functions(session: &SessionState) -> BTreeSet<String> {
    let names = session.scalar_functions().keys().chain(session.aggregate_functions().keys());
    names.filter(|name| is_offered(name)).cloned().collect()
}

/// Converts DataFusion's error for a call. Here an "internal" error means that it does not accept
/// the arguments.
fn refusal(name: &str, error: datafusion::error::DataFusionError) -> Error {
    let cause = match error.find_root() {
        datafusion::error::DataFusionError::Internal(cause) => cause.clone(),
        _ => from_datafusion(error).message,
    };
    SqlState::InvalidParameterValue.error(format!("{name}: {cause}"))
}

impl Binder<'_> {
    pub(super) fn library_function(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        // `json_get` returns an Arrow union, which no result can show.
        let name = if name == "json_get" { "json_get_json" } else { name };
        self.session.scalar_functions().get(name).filter(|_| is_offered(name)).cloned()
    }

    pub(super) fn library_aggregate(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.session.aggregate_functions().get(name).cloned()
    }

    /// Casts a value to a type that DataFusion's functions accept. DataFusion has no NUMERIC.
    fn for_library(&mut self, value: Typed) -> Result<Typed> {
        let to = value.ty.map_leaves(&|leaf| match leaf {
            Type::Numeric => Type::Double,
            Type::Unknown | Type::Char => Type::Text,
            other => other.clone(),
        });
        self.cast(value, &to)
    }

    pub(super) fn library_call(
        &mut self,
        function: &ScalarUDF,
        values: Vec<Typed>,
    ) -> Result<Typed> {
        let mut values = values;
        // These functions parse text to a time with no zone, although their declared result has
        // one.
        if function.name().starts_with("to_timestamp_")
            && values.first().is_some_and(|text| matches!(text.ty, Type::Text | Type::Unknown))
        {
            values = vec![self.call("to_timestamp", values)?];
        }
        // Replace non-constant arguments with placeholder columns, so that DataFusion's simplifier
        // cannot rewrite Keelstore's own expressions.
        let (mut fields, mut args, mut stand_ins) = (Vec::new(), Vec::new(), HashMap::new());
        for value in &values {
            let is_untyped = value.ty == Type::Unknown;
            let value = self.for_library(value.clone())?;
            args.push(match value.constant() {
                Some(constant) if is_untyped && constant.is_null() => lit(ScalarValue::Null),
                Some(ScalarValue::Utf8View(text)) => lit(ScalarValue::Utf8(text.clone())),
                Some(_) => value.expr,
                None => {
                    let column = Column::from_name(self.fresh_name("argument"));
                    fields.push(Field::new(&column.name, value.ty.arrow(), true));
                    stand_ins.insert(column.clone(), value.expr);
                    Expr::Column(column)
                }
            });
        }
        let name = function.name();
        let schema = Arc::new(DFSchema::try_from(Schema::new(fields)).map_err(from_datafusion)?);
        let context = SimplifyContext::builder()
            .with_schema(schema.clone())
            .with_config_options(self.session.config_options().clone());
        let simplifier = ExprSimplifier::new(context.build());
        let call = simplifier
            .coerce(function.call(args), &schema)
            .map_err(|_| no_function(name, &values))?;
        let simplified =
            keelstore_formats::catching(|| simplifier.simplify(call)).map_err(Error::invalid)?;
        let call = simplified.map_err(|error| refusal(name, error))?;
        let (_, field) = call.to_field(&schema).map_err(|error| refusal(name, error))?;
        let expr = plan::replace(call, |node| stand_ins.get(node.try_as_col()?).cloned());
        self.spend(plan::size(&expr))?;
        let ty = if name == "json_get_json" { Type::Json } else { Type::of_field(&field) };
        Ok(conform(expr, field.data_type(), ty))
    }

    /// Returns the arguments cast to the types that the aggregate takes, and the field of its
    /// result.
    pub(super) fn library_arguments(
        &mut self,
        function: &AggregateUDF,
        values: Vec<Typed>,
    ) -> Result<(Vec<Expr>, FieldRef)> {
        let widened = |value: Typed| value.constant_integer().map_or(value, Typed::bigint);
        let values = values
            .into_iter()
            .map(|value| self.for_library(widened(value)))
            .collect::<Result<Vec<_>>>()?;
        let fields: Vec<_> =
            values.iter().map(|value| Arc::new(Field::new("", value.ty.arrow(), true))).collect();
        let wanted = fields_with_udf(&fields, function)
            .map_err(|_| no_function(function.name(), &values))?;
        let result =
            function.return_field(&wanted).map_err(|error| refusal(function.name(), error))?;
        let convert = |value: Typed, to: &DataType| match value.constant() {
            Some(constant) => constant.cast_to(to).map(lit).map_err(from_datafusion),
            None => Ok(arrow_cast(value.expr, &value.ty.arrow(), to.clone())),
        };
        let args =
            values.into_iter().zip(&wanted).map(|(value, field)| convert(value, field.data_type()));
        Ok((args.collect::<Result<_>>()?, result))
    }
}
