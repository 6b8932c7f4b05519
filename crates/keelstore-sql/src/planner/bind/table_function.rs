//! Functions in FROM.

use std::sync::Arc;

use datafusion::catalog::TableFunctionArgs;
use datafusion::logical_expr::lit;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, ObjectName, TableAlias};
use keelstore_core::{Error, Position, Result, SqlState};

use super::call::{Arguments, Chosen, function_name};
use super::from::Source;
use super::scope::{Place, Range};
use super::type_name::TypeName;
use super::{Binder, Output, Relation, Typed, unsupported};
use crate::common::error::from_datafusion;
use crate::exec::plan;
use crate::exec::scan::Changes;
use crate::parser::identifier;
use crate::postgres_semantics::functions::{Kind, REGISTRY};
use crate::postgres_semantics::types::Type;

const PLACE: Place = Place { takes_sets: true, ..Place::plain("a function in FROM") };

fn range(name: &str) -> Range {
    Range { name: name.to_owned(), ..Range::default() }
}

impl Binder<'_> {
    pub(super) fn table_function(
        &mut self,
        name: &ObjectName,
        args: &[FunctionArg],
        is_numbered: bool,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let name = &function_name(name)?;
        self.in_frame(PLACE, |this| {
            let args = this.arguments(args)?;
            let is_constant = args.values.iter().all(|arg| arg.constant_integer().is_some())
                && args.names.iter().all(Option::is_none);
            match name.as_str() {
                "changes" | "range" if is_numbered => {
                    unsupported(format!("WITH ORDINALITY after {name}"))
                }
                "changes" => this.changes(args.values, alias),
                "range" => this.series(name, args.values, alias),
                "generate_series"
                    if is_constant
                        && !is_numbered
                        && args
                            .values
                            .get(2)
                            .is_none_or(|step| step.constant_integer() != Some(0)) =>
                {
                    this.series(name, args.values, alias)
                }
                "unnest" => this.unnested(args.values, is_numbered, alias),
                _ if this.is_aggregate(name) => {
                    Err(SqlState::GroupingError.error("an aggregate is not allowed in FROM"))
                }
                _ => match alias
                    .filter(|alias| alias.columns.iter().any(|column| column.data_type.is_some()))
                {
                    Some(typed) => {
                        let (rows, untyped) = (
                            this.records(name, args, typed)?,
                            TableAlias { columns: Vec::new(), ..typed.clone() },
                        );
                        this.function_rows(name, vec![rows], is_numbered, Some(&untyped))
                    }
                    None => {
                        let value = this.call_with(name, args)?;
                        this.function_rows(name, vec![value], is_numbered, alias)
                    }
                },
            }
        })
    }

    pub(super) fn unnest(
        &mut self,
        arrays: &[ast::Expr],
        is_numbered: bool,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        self.in_frame(PLACE, |this| {
            this.exprs(arrays).and_then(|arrays| this.unnested(arrays, is_numbered, alias))
        })
    }

    fn unnested(
        &mut self,
        arrays: Vec<Typed>,
        is_numbered: bool,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let values = arrays
            .into_iter()
            .map(|array| self.call("unnest", vec![array]))
            .collect::<Result<_>>()?;
        self.function_rows("unnest", values, is_numbered, alias)
    }

    /// Binds a function such as `json_to_recordset`, whose columns are defined by the alias.
    fn records(&mut self, name: &str, args: Arguments, alias: &TableAlias) -> Result<Typed> {
        let chosen = self.choose_function(name, args)?;
        let field = |column: &ast::TableAliasColumnDef| {
            Some(
                TypeName::of(column.data_type.as_ref()?, self.path.as_ref())
                    .map(|it| (identifier(&column.name), it)),
            )
        };
        let Some(fields) = alias
            .columns
            .iter()
            .map(field)
            .collect::<Option<Result<Vec<_>>>>()
            .filter(|_| chosen.result == Type::row([]).array())
        else {
            return Err(SqlState::SyntaxError.error("only a function that returns records takes types for its columns, and then for each"));
        };
        let fields = fields?;
        if fields.iter().any(|(_, name)| name.size.is_some() || name.fields.is_some()) {
            return unsupported(format!("a type with a length for a column of {name}"));
        }
        let result =
            Type::Record(fields.into_iter().map(|(name, own)| (name, own.ty)).collect()).array();
        let rows = self.apply(Chosen { result, ..chosen });
        self.set(name, rows)
    }

    /// Makes a FROM item from function results. A value of a row type produces one column for each
    /// field.
    fn function_rows(
        &mut self,
        name: &str,
        values: Vec<Typed>,
        is_numbered: bool,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let is_scalar = matches!(&values[..], [value] if value.ty.fields().is_empty());
        let declared = REGISTRY
            .named(name)
            .find_map(|function| if let Kind::Set(column) = function.kind { column } else { None });
        let own = declared
            .map(str::to_owned)
            .or(alias.filter(|_| is_scalar).map(|alias| identifier(&alias.name)))
            .unwrap_or(name.to_owned());
        let mut plan = plan::one_row();
        let numbers = self.attach_sets(
            &mut plan,
            &values.iter().map(|value| &value.expr).collect::<Vec<_>>(),
            is_numbered,
        )?;
        let mut outputs = Vec::new();
        for value in values {
            match value.ty {
                Type::Record(_) => outputs.extend(self.fields(value)?),
                _ if name == "generate_series" => {
                    outputs.push(Output { label: "value".to_owned(), ..Output::new(&own, value) })
                }
                _ => outputs.push(Output::new(&own, value)),
            }
        }
        if is_numbered {
            outputs.push(Output::new(
                "ordinality",
                numbers.last().cloned().unwrap_or(Typed::bigint(1)),
            ));
        }
        for output in &mut outputs {
            output.value.expr = self.attach(&mut plan, output.value.expr.clone())?;
        }
        let relation = self.projected(Relation { plan, outputs, order: Vec::new() })?;
        Source::of(relation, Range { is_scalar: is_scalar && !is_numbered, ..range(name) }, alias)
    }

    /// Binds `range` or `generate_series` with constant arguments. DataFusion generates the rows
    /// one batch at a time, so the series can have any length.
    fn series(
        &mut self,
        name: &str,
        args: Vec<Typed>,
        alias: Option<&TableAlias>,
    ) -> Result<Source> {
        let constant =
            |arg: &Typed| arg.constant_integer().map(lit).or(arg.constant().cloned().map(lit));
        let Some(constants) = args.iter().map(constant).collect::<Option<Vec<_>>>() else {
            return unsupported(format!("{name} of what is no constant"));
        };
        let rows = self.session.table_functions()[name]
            .create_table_provider_with_args(TableFunctionArgs::new(&constants, self.session));
        let Source { plan, scope, .. } =
            self.scan(rows.map_err(from_datafusion)?, range(name), None, None)?;
        let mut value = scope.columns[0].value.clone();
        if name == "generate_series" && args.iter().all(|arg| arg.ty != Type::BigInt) {
            value = self.cast(value, &Type::Int)?;
        }
        let own = alias.map_or(name.to_owned(), |alias| identifier(&alias.name));
        let outputs = vec![Output { label: "value".to_owned(), ..Output::new(own, value) }];
        Source::of(
            self.projected(Relation { plan, outputs, order: Vec::new() })?,
            Range { is_scalar: true, ..range(name) },
            alias,
        )
    }

    fn changes(&mut self, args: Vec<Typed>, alias: Option<&TableAlias>) -> Result<Source> {
        let usage = || {
            Error::invalid(
                "changes takes a table's name and a position, as in changes('orders', 1200)",
            )
        };
        let [table, after] = <[_; 2]>::try_from(args).map_err(|_| usage())?;
        let after = after
            .ty
            .is_implicitly(&Type::BigInt)
            .then(|| self.cast(after, &Type::BigInt).ok())
            .flatten()
            .ok_or_else(usage)?;
        let after =
            after.constant_integer().or((self.is_describing && after.is_null()).then_some(0));
        let after = after.and_then(|after| u64::try_from(after).ok()).ok_or_else(usage)?;
        let (names, path) = self.names.zip(self.path.as_ref()).expect("a transform has no FROM");
        let table = path.table_called(table.constant_text().ok_or_else(usage)?)?;
        let rows = Arc::new(Changes::new((*names.statement.open(&table)).clone(), Position(after)));
        self.scan(rows, range("changes"), Some((&table, table.schema())), alias)
    }
}
