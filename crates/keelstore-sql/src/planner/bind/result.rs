//! Binds whole statements, and converts their output values for a client or for a table's columns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::catalog::TableProvider;
use datafusion::common::DFSchemaRef;
use datafusion::logical_expr::{ExplainOption, Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{AnalyzeFormatKind, Select, Statement};
use keelstore_core::{Column, ColumnType, Error, Result, SqlState};
use keelstore_formats::postgres::{self, with_declared_type, with_wire_type};

use super::casts::arrow_cast;
use super::from::Source;
use super::scope::{Place, Range};
use super::subquery::is_correlated;
use super::{Binder, Output, Relation, Shown, refuse, unsupported};
use crate::common::error::from_datafusion;
use crate::common::presentation::Presentation;
use crate::exec::plan;
use crate::postgres_semantics::types::Type;

/// The Arrow type that a NUMERIC is sent as. Arrow has no type in which each value has its own
/// scale.
const ARROW_NUMERIC: DataType = DataType::Decimal256(76, 38);

pub(crate) struct Plan {
    pub steps: LogicalPlan,
    /// The schema of the result. The columns' names are only here, not in `steps`.
    pub schema: SchemaRef,
}

/// The SELECT of a source, over the columns of one record.
pub(crate) struct Transform {
    pub input: DFSchemaRef,
    pub filter: Option<Expr>,
    pub outputs: Vec<(String, Expr)>,
}

/// Returns the Arrow type in which a value of type `ty` is sent. `leaf` can override it for a type
/// that is not nested.
fn arrow_form(ty: &Type, leaf: &impl Fn(&Type) -> Option<DataType>) -> DataType {
    let nested = |name: &str, ty: &Type| {
        let field = ty
            .column_type()
            .filter(ColumnType::is_json)
            .map_or_else(|| ty.nested_field(name), |it| it.field(name));
        let form = arrow_form(ty, leaf);
        field.with_data_type(if form == ty.arrow() {
            ty.nested_field("").data_type().clone()
        } else {
            form
        })
    };
    match ty {
        Type::Array(element) if element.is_json() => ty.arrow(),
        Type::Array(element) => DataType::List(nested("item", element).into()),
        Type::Record(fields) => {
            DataType::Struct(fields.iter().map(|(name, ty)| nested(name, ty)).collect())
        }
        _ => leaf(ty).unwrap_or_else(|| ty.arrow()),
    }
}

impl Binder<'_> {
    pub fn statement(&mut self, statement: &Statement, presentation: Presentation) -> Result<Plan> {
        match statement {
            Statement::Query(query) => {
                self.query(query).and_then(|relation| self.presented(relation, presentation))
            }
            Statement::Explain {
                analyze,
                verbose,
                statement,
                format,
                options,
                query_plan,
                estimate,
                ..
            } => {
                refuse(&[
                    (options.is_some(), "EXPLAIN with options in parentheses"),
                    (*query_plan || *estimate, "this form of EXPLAIN"),
                ])?;
                let mut how =
                    ExplainOption::default().with_analyze(*analyze).with_verbose(*verbose);
                if let Some(
                    AnalyzeFormatKind::Keyword(format) | AnalyzeFormatKind::Assignment(format),
                ) = format
                {
                    how = how.with_format(
                        format
                            .to_string()
                            .parse()
                            .or_else(|_| unsupported(format!("EXPLAIN FORMAT {format}")))?,
                    );
                }
                let query = self.statement(statement, presentation)?.steps;
                if *analyze && self.names.is_some_and(|it| it.statement.hides_rows.load(Relaxed)) {
                    return Err(keelstore_core::Error::forbidden(
                        "permission denied for EXPLAIN ANALYZE: its counts would tell of the rows that a policy or a view hides; use EXPLAIN",
                    ));
                }
                let explained = LogicalPlanBuilder::from(query).explain_option_format(how);
                let steps =
                    explained.and_then(LogicalPlanBuilder::build).map_err(from_datafusion)?;
                let fields = steps
                    .schema()
                    .fields()
                    .iter()
                    .map(|field| field.as_ref().clone().with_nullable(true));
                Ok(Plan { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), steps })
            }
            _ => unsupported("EXPLAIN of what is no query"),
        }
    }

    pub fn view_columns(
        &mut self,
        name: &str,
        text: &str,
        presentation: Presentation,
    ) -> Result<SchemaRef> {
        let view = self.view(name, text)?;
        Ok(self.presented(view, presentation)?.schema)
    }

    pub(super) fn plan_of(relation: &Relation, columns: Vec<(Expr, Field)>) -> Result<Plan> {
        let (exprs, fields): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let steps = plan::project(
            relation.sorted(),
            (0..).zip(exprs).map(|(nth, expr): (u32, _)| expr.alias(format!("_{nth}"))).collect(),
        )?;
        if is_correlated(&steps) {
            return Err(SqlState::GroupingError
                .error("a subquery names an aggregate or a column where that has no value"));
        }
        Ok(Plan { steps, schema: Arc::new(Schema::new(fields)) })
    }

    fn presented(&mut self, mut relation: Relation, presentation: Presentation) -> Result<Plan> {
        let outputs = std::mem::take(&mut relation.outputs).into_iter();
        Self::plan_of(
            &relation,
            outputs.map(|output| self.present(output, presentation)).collect::<Result<_>>()?,
        )
    }

    pub(super) fn present(
        &mut self,
        Output { label, value, .. }: Output,
        presentation: Presentation,
    ) -> Result<(Expr, Field)> {
        let mut value = self.resolved(value)?;
        let is_arrow = matches!(presentation, Presentation::Arrow | Presentation::Parquet)
            && value.shown != Shown::AnyDigits;
        let fixed =
            |to: Type| move |leaf: &Type| if leaf.is_numeric() { to.clone() } else { leaf.clone() };
        let to = match value.shown {
            Shown::BigInt => value.ty.map_leaves(&fixed(Type::BigInt)),
            Shown::Places(scale) if is_arrow => {
                value.ty.map_leaves(&fixed(Type::Decimal { precision: 38, scale }))
            }
            _ => value.ty.clone(),
        };
        value = self.cast(value, &to)?;
        let (own, is_vector) = (value.ty.clone(), value.shown == Shown::Vector);
        let is_declared = presentation == Presentation::Postgres && own.dimensions() < 2;
        let (declared, shown) =
            (value.column(Default::default(), "").ok().filter(|_| is_declared), value.shown);
        let is_whole_text = is_vector
            || presentation == Presentation::Postgres
                && (own.dimensions() > 1 || !own.innermost().fields().is_empty());
        let is_text = |leaf: &Type| {
            matches!(leaf, Type::Numeric | Type::Reg(_))
                || *leaf == Type::Interval && presentation == Presentation::Parquet
        };
        let sent = if is_whole_text {
            Type::Text
        } else {
            own.map_leaves(&|leaf| if is_text(leaf) { Type::Text } else { leaf.clone() })
        };
        let (expr, zone) = (self.cast(value, &sent)?.expr, self.context.zone.arrow_label());
        let form = arrow_form(if is_whole_text { &sent } else { &own }, &|leaf| match leaf {
            Type::TimestampTz => {
                Some(DataType::Timestamp(TimeUnit::Microsecond, Some(zone.clone())))
            }
            Type::Numeric if is_arrow => Some(ARROW_NUMERIC),
            _ => is_text(leaf)
                .then(|| if own == *leaf { DataType::Utf8View } else { DataType::Utf8 }),
        });
        let field = sent
            .column_type()
            .map_or_else(|| Field::new(&label, DataType::Null, true), |ty| ty.field(&label));
        let mut field = field.with_data_type(form.clone()).with_nullable(true);
        if is_vector
            || is_whole_text && presentation == Presentation::Postgres
            || own.innermost() == &Type::Numeric && !is_arrow
            || matches!(own, Type::Reg(_) | Type::Char)
        {
            field = with_wire_type(
                field,
                &if is_vector { postgres::Type::TEXT } else { own.wire_type() },
            );
        }
        let scalar = match (shown, declared) {
            (Shown::Sized(_), Some(column)) if column.modifier.is_some() => {
                field = with_declared_type(field, &column);
                None
            }
            (Shown::Oid, Some(_)) if *own.innermost() == Type::Int => Some(postgres::Type::OID),
            (Shown::Letter, Some(_)) if *own.innermost() == Type::Text => {
                Some(postgres::Type::CHAR)
            }
            _ => None,
        };
        if let Some(ty) = scalar
            .and_then(|ty| if own.element().is_some() { postgres::array_of(&ty) } else { Some(ty) })
        {
            field = with_wire_type(field, &ty);
        }
        if sent == Type::TimestampTz && form != sent.arrow() {
            // DataFusion takes TIMESTAMP and TIMESTAMPTZ constants with the same microseconds for
            // equal, so this value may arrive as a TIMESTAMP. A direct cast would then shift it.
            let micros = arrow_cast(expr, &sent.arrow(), DataType::Int64);
            return Ok((arrow_cast(micros, &DataType::Int64, form), field));
        }
        Ok((arrow_cast(expr, &sent.arrow(), form), field))
    }

    /// Binds a source's SELECT. `column_named` returns the type of the column that an output goes
    /// to.
    pub fn transform<'c>(
        &mut self,
        select: &Select,
        (input, declared): (Arc<dyn TableProvider>, &[Column]),
        column_named: impl Fn(&str) -> Option<&'c ColumnType>,
    ) -> Result<Transform> {
        Self::check_clauses(select)?;
        self.in_frame(Place::SELECT, |this| {
            let mut relation = this.scanned(input, "input", &[])?;
            for (output, column) in relation
                .outputs
                .iter_mut()
                .zip(declared)
                .filter(|(_, it)| it.ty.is_stored_as_text())
            {
                output.value = this.of_stored(output.value.expr.clone(), column);
            }
            let source =
                Source::of(relation, Range { name: "input".to_owned(), ..Range::default() }, None)?;
            this.frame().scopes.push(source.scope);
            let (terms, mut outputs) = (this.select_list(&select.projection)?, Vec::new());
            let filter = this.clause(select.selection.as_ref(), Place::plain("WHERE"))?;
            if !this.frame().aggregates.is_empty()
                || !this.frame().groupings.is_empty()
                || !this.frame().computed.is_empty()
            {
                return Err(one_at_a_time());
            }
            for Output { label, value, .. } in terms.outputs {
                let value =
                    this.assigned(value, column_named(&label).unwrap_or(&ColumnType::Text))?;
                this.spend(plan::weight(&value.expr))?;
                outputs.push((label, value.expr));
            }
            this.spend(filter.iter().map(plan::weight).sum())?;
            Ok(Transform { input: source.plan.schema().clone(), filter, outputs })
        })
    }
}

pub(crate) fn one_at_a_time() -> Error {
    Error::invalid(
        "a transform works on one record at a time, so it is a SELECT with at most a WHERE: no FROM, \
         subquery, aggregate, window, DISTINCT, ORDER BY or LIMIT",
    )
}
