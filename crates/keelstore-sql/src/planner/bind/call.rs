//! Calls of functions and operators.

use datafusion::logical_expr::{Expr, Like, lit};
use datafusion::sql::sqlparser::ast::{
    self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, NullTreatment, ObjectName, OrderByExpr,
};
use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::postgres;

use super::expr::idents;
use super::hint::with_hint;
use super::literal::constant;
use super::missing::is_only_in_postgresql;
use super::type_name::TypeName;
use super::{Binder, Shown, Typed, library_functions, type_list, unsupported};
use crate::exec::{call_expr, evaluate_constant};
use crate::parser::identifier;
use crate::postgres_semantics::functions::time::{Unit, extracted_type};
use crate::postgres_semantics::functions::{
    Argument, Call, Function, Kind, REGISTRY, Shape, resolve,
};
use crate::postgres_semantics::types::Type;

/// The functions that the binder implements itself, each with its description in
/// `docs/functions.md`.
pub(crate) const SPECIAL_FORMS: [(&str, &str); 16] = [
    (
        "coalesce nvl ifnull",
        "The first argument that is not NULL. Those after it are not computed.",
    ),
    ("nullif", "NULL if its two arguments are equal, and otherwise the first."),
    ("greatest least", "The extreme of the arguments that are not NULL."),
    ("pg_typeof", "The type of its argument."),
    (
        "enum_range enum_first enum_last",
        "The labels of its argument's enum: all of them, the first or the last.",
    ),
    ("make_map", "A map of its arguments, which are keys and values in turn."),
    (
        "count",
        "An aggregate: the rows with `*`, and otherwise the values that are not NULL. It is a BIGINT.",
    ),
    (
        "sum avg mean",
        "Aggregates of numbers or intervals. See [Numbers](sql.md#numbers) for their types.",
    ),
    ("min max", "Aggregates of any type."),
    ("bool_and every bool_or", "Aggregates: whether all values are true, or any."),
    (
        "approx_percentile",
        "An aggregate: `approx_percentile(x, 0.9)` is within 0.4% of `percentile_disc(0.9)` of `x`, as a float. It takes little memory, and a view of it can be [live](materialized-views.md).",
    ),
    ("array_agg", "An aggregate: the values as an array, NULLs too."),
    ("grouping", "A bit for each argument, set where the row's grouping set leaves it out."),
    (
        "row_number rank dense_rank percent_rank cume_dist ntile",
        "Window functions: a row's place in its partition.",
    ),
    (
        "lag lead",
        "Window functions: the value some rows before or after. The offset is a constant.",
    ),
    ("first_value last_value nth_value", "Window functions: a value of the frame."),
];

/// The size limit for constant folding. A result that exceeds this plus twice the size of its
/// arguments is computed when the query runs.
const FOLDED_BYTES_MAX: usize = 4096;

/// A call as it is written.
pub(super) struct Written<'a> {
    pub name: String,
    pub call: &'a ast::Function,
    pub args: &'a [FunctionArg],
    pub is_distinct: bool,
    pub order: &'a [OrderByExpr],
    pub ignores_nulls: bool,
}

/// The arguments of a call, each with its parameter's name if it is passed by name.
#[derive(Default)]
pub(super) struct Arguments {
    pub names: Vec<Option<String>>,
    pub values: Vec<Typed>,
}

impl From<Vec<Typed>> for Arguments {
    fn from(values: Vec<Typed>) -> Self {
        Self { names: vec![None; values.len()], values }
    }
}

/// A resolved function overload, with each argument cast to its parameter's type.
pub(super) struct Chosen {
    pub function: &'static Function,
    pub args: Vec<Typed>,
    pub result: Type,
}

pub(super) fn function_name(name: &ObjectName) -> Result<String> {
    match &idents(name).iter().map(identifier).collect::<Vec<_>>()[..] {
        [own] if !own.starts_with('$') => Ok(own.clone()),
        [schema, own]
            if !own.starts_with('$')
                && matches!(schema.as_str(), "pg_catalog" | "information_schema") =>
        {
            Ok(own.clone())
        }
        _ => Err(SqlState::UndefinedFunction.error(format!("function {name} does not exist"))),
    }
}

pub(super) fn no_function(name: &str, args: &[Typed]) -> Error {
    SqlState::UndefinedFunction.error(match args {
        _ if name.starts_with(|c: char| c.is_alphabetic() || "_$".contains(c)) => {
            format!("function {}({}) does not exist", name.trim_start_matches('$'), type_list(args))
        }
        [left, right, ..] => format!("operator does not exist: {} {name} {}", left.ty, right.ty),
        _ => format!("operator does not exist: {name} {}", type_list(args)),
    })
}

impl<'a> Written<'a> {
    fn of(call: &'a ast::Function) -> Result<Self> {
        let (name, ignores_nulls) =
            (function_name(&call.name)?, call.null_treatment == Some(NullTreatment::IgnoreNulls));
        let mut written =
            Self { name, call, args: &[], is_distinct: false, order: &[], ignores_nulls };
        if call.parameters != FunctionArguments::None {
            return unsupported("a call with two lists of arguments");
        }
        if let FunctionArguments::List(list) = &call.args {
            (written.args, written.is_distinct) =
                (&list.args, list.duplicate_treatment == Some(DuplicateTreatment::Distinct));
            for clause in &list.clauses {
                match clause {
                    FunctionArgumentClause::OrderBy(order) => written.order = order,
                    FunctionArgumentClause::IgnoreOrRespectNulls(it) => {
                        written.ignores_nulls = *it == NullTreatment::IgnoreNulls
                    }
                    other => return unsupported(format!("{other} in a call")),
                }
            }
        }
        Ok(written)
    }

    pub fn has_aggregate_clause(&self) -> bool {
        self.is_distinct
            || !self.order.is_empty()
            || self.call.filter.is_some()
            || !self.call.within_group.is_empty()
    }
}

impl Binder<'_> {
    pub(super) fn arguments(&mut self, args: &[FunctionArg]) -> Result<Arguments> {
        let mut bound = Arguments::default();
        for arg in args {
            let (name, value) = match arg {
                FunctionArg::Named { name, arg, .. }
                | FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), arg, .. } => {
                    (Some(identifier(name)), arg)
                }
                FunctionArg::ExprNamed { .. } => {
                    return Err(
                        SqlState::SyntaxError.error("a parameter's name must come before =>")
                    );
                }
                FunctionArg::Unnamed(arg) => (None, arg),
            };
            bound.names.push(name);
            bound.values.push(match value {
                FunctionArgExpr::Expr(expr) => self.expr(expr)?,
                FunctionArgExpr::QualifiedWildcard(table) => self.whole_row(&idents(table))?,
                _ => self.whole_row(&[])?,
            });
        }
        Ok(bound)
    }

    pub(super) fn function(&mut self, call: &ast::Function) -> Result<Typed> {
        let written = Written::of(call)?;
        let name = written.name.as_str();
        if let FunctionArguments::Subquery(query) = &call.args {
            return if name == "array" {
                self.array_subquery(query)
            } else {
                Err(SqlState::SyntaxError.error("a subquery needs parentheses of its own"))
            };
        } else if call.over.is_some() {
            return self.window_call(&written);
        } else if name == "grouping" {
            return self.grouping(&written);
        } else if self.is_aggregate(name) {
            return self.aggregate_call(&written);
        } else if self.session.window_functions().contains_key(name) {
            return match call.within_group.is_empty() {
                true => {
                    Err(SqlState::WrongObjectType
                        .error(format!("window function {name} needs OVER")))
                }
                false => unsupported(format!("{name} with WITHIN GROUP")),
            };
        } else if (written.has_aggregate_clause() || written.ignores_nulls)
            && !is_only_in_postgresql(name)
        {
            let cause = format!(
                "{name} is no aggregate, so it takes no DISTINCT, ORDER BY, FILTER or WITHIN GROUP"
            );
            return Err(SqlState::WrongObjectType.error(cause));
        }
        match name {
            "row" => self.row(&ast::Expr::Function(call.clone())),
            "coalesce" | "nvl" | "ifnull" if !written.args.is_empty() => {
                let args = self.in_branches(|this| this.arguments(written.args))?;
                self.coalesce(args.values)
            }
            _ => self.arguments(written.args).and_then(|args| self.call_with(name, args)),
        }
    }

    pub(super) fn call(&mut self, name: &str, args: Vec<Typed>) -> Result<Typed> {
        self.call_with(name, args.into())
    }

    pub(super) fn call_with(&mut self, name: &str, mut args: Arguments) -> Result<Typed> {
        let is_text = |value: &Typed| matches!(value.ty, Type::Text | Type::Unknown);
        let is_number = |value: &Typed| {
            value.ty == Type::Unknown
                && value.constant_text().is_none_or(|text| text.trim().parse::<f64>().is_ok())
        };
        let named_type = |ty: Type| TypeName::plain(ty);
        if let Some(value) = self.session_value(name, &args.values) {
            return Ok(value);
        }
        match (name, &mut args.values[..]) {
            ("nullif", _) => return self.null_if(args.values),
            ("greatest" | "least", [_, ..]) => return self.extreme(name, args.values),
            ("pg_typeof", [value]) if self.context.catalog.is_some() => {
                let is_varchar = matches!(value.shown, Shown::Varchar | Shown::Sized(_))
                    && *value.ty.innermost() == Type::Text;
                let oid = match (value.ty.innermost(), value.ty.element()) {
                    (Type::Enum(own), element) => {
                        self.context.catalog().enum_oid(&own.name, element.is_some())
                    }
                    (_, None) if is_varchar => postgres::Type::VARCHAR.oid().into(),
                    (_, Some(_)) if is_varchar => postgres::Type::VARCHAR_ARRAY.oid().into(),
                    _ => value.ty.wire_type().oid().into(),
                };
                return constant(
                    oid.into(),
                    Type::Reg(crate::postgres_semantics::types::Object::Type),
                );
            }
            ("current_timestamp" | "localtimestamp" | "localtime" | "current_time", [places])
                if let Some(places @ 0..) = places.constant_integer() =>
            {
                let now = self.call(name, Vec::new())?;
                return self.cast_as_written(
                    now.clone(),
                    &TypeName { size: Some((places, 0)), ..named_type(now.ty) },
                );
            }
            ("enum_range" | "enum_first" | "enum_last", [value])
                if let Type::Enum(own) = &value.ty =>
            {
                let mut labels = own.labels.iter().map(String::as_str);
                return match name {
                    "enum_range" => constant(labels.collect(), value.ty.clone().array()),
                    _ => constant(
                        if name == "enum_first" { labels.next() } else { labels.next_back() }
                            .into(),
                        value.ty.clone(),
                    ),
                };
            }
            ("make_map", pairs @ [_, _, ..]) if pairs.len().is_multiple_of(2) => {
                let every_other = |first| pairs.iter().skip(first).step_by(2).cloned().collect();
                let keys = self.call("make_array", every_other(0))?;
                let values = self.call("make_array", every_other(1))?;
                return self.call("map", vec![keys, values]);
            }
            ("to_date", [_]) => {
                return self.cast_as_written(args.values.remove(0), &named_type(Type::Date));
            }
            ("to_timestamp", [value])
                if is_text(value) && !is_number(value)
                    || matches!(value.ty, Type::Date | Type::Timestamp | Type::TimestampTz) =>
            {
                return self.cast(args.values.remove(0), &Type::TimestampTz);
            }
            // Text that contains JSON needs no explicit cast.
            ("->" | "->>" | "?", [value, _]) if is_text(value) => {
                *value = self.try_cast(value.clone(), &named_type(Type::Json))?
            }
            ("generate_subscripts" | "array_lower" | "array_upper", [vector, ..])
                if vector.shown == Shown::Vector =>
            {
                vector.shown = Shown::AsIs;
                let from_one = self.call_with(name, args)?;
                return self.call("-", vec![from_one, Typed::int(1)]);
            }
            _ => {}
        }
        if REGISTRY.named(name).next().is_none() {
            return self.call_elsewhere(name, args);
        }
        let chosen = self.choose_function(name, args)?;
        match chosen.function.kind {
            Kind::Set(_) if chosen.result.innermost() == &Type::row([]) => {
                Err(SqlState::SyntaxError.error(format!(
                    "{name} stands in FROM, with a list of columns and their types"
                )))
            }
            Kind::Set(_) => {
                let elements = self.apply(chosen);
                self.set(name, elements)
            }
            _ => Ok(self.apply(chosen)),
        }
    }

    /// Binds a call to a name that is not in the registry: a type name used as a cast, or a
    /// DataFusion function.
    fn call_elsewhere(&mut self, name: &str, mut args: Arguments) -> Result<Typed> {
        if let (Some(ty), [_]) = (Type::named(name), &args.values[..]) {
            return self.cast_as_written(args.values.remove(0), &TypeName::plain(ty));
        } else if is_only_in_postgresql(name) {
            return unsupported(if name.starts_with('@') {
                format!("the operator {name}")
            } else {
                format!("the function {name}")
            });
        } else if let Some(function) = self.library_function(name) {
            return match args.names.iter().flatten().next() {
                Some(_) => unsupported(format!("naming the arguments of {name}")),
                None => self.library_call(&function, args.values),
            };
        }
        let library = library_functions(self.session);
        let special = SPECIAL_FORMS.iter().flat_map(|form| form.0.split(' '));
        let known = REGISTRY
            .names()
            .chain(special)
            .map(|name| name as &str)
            .chain(library.iter().map(String::as_str));
        let is_word = |other: &&str| *other != name && other.starts_with(char::is_alphabetic);
        Err(with_hint(no_function(name, &args.values), name, known.filter(is_word)))
    }

    pub(super) fn choose_function(&mut self, name: &str, args: Arguments) -> Result<Chosen> {
        let functions: Vec<_> = REGISTRY.named(name).collect();
        let described = args
            .names
            .iter()
            .zip(&args.values)
            .map(|(name, value)| Argument { name: name.as_deref(), ty: &value.ty });
        let is_foreign = args
            .values
            .iter()
            .any(|value| value.ty.has_leaf(&|leaf| matches!(leaf, Type::Foreign(_))));
        let resolved = resolve(&functions, &described.collect::<Vec<_>>())?.filter(|_| !is_foreign);
        let resolved = resolved.ok_or_else(|| no_function(name, &args.values))?;
        let function = resolved.function;
        if function.reads_catalog && self.context.catalog.is_none() {
            return unsupported(format!("{name} in a transform"));
        }
        self.reads_clock |= function.reads_clock && !self.is_generic;
        self.reads_session |= function.reads_catalog;
        let mut placed = vec![None; function.params.len().max(args.values.len())];
        for (value, (place, ty)) in args.values.into_iter().zip(&resolved.places) {
            placed[*place] = Some(self.cast(value, ty)?);
        }
        let mut args = Vec::new();
        for (place, value) in placed.into_iter().enumerate() {
            args.push(
                match (value, function.params.get(place).map(|param| (&param.shape, param.default)))
                {
                    (Some(value), _) => value,
                    (None, Some((Shape::Is(ty), Some(default)))) => {
                        self.cast(Typed::quoted(default), ty)?
                    }
                    _ => return Err(Error::bug(format!("a parameter of {name} has no value"))),
                },
            );
        }
        let (types, constants): (Vec<_>, Vec<_>) =
            args.iter().map(|arg| (arg.ty.clone(), arg.constant_integer())).unzip();
        let unit = args
            .first()
            .filter(|_| name == "extract")
            .and_then(Typed::constant_text)
            .and_then(Unit::named);
        let result = unit.map_or_else(
            || resolved.result(&types, &constants),
            |unit| extracted_type(unit, &types[1]),
        );
        Ok(Chosen { function, args, result })
    }

    /// Calls one of the internal functions, whose names start with `$`.
    pub(super) fn internal(&mut self, name: &str, args: Vec<Typed>, result: Type) -> Typed {
        self.apply(Chosen {
            function: REGISTRY.named(name).next().expect("it is registered"),
            args,
            result,
        })
    }

    pub(super) fn apply(&mut self, Chosen { function, args, result }: Chosen) -> Typed {
        if let Some(like) = plain_like(function.name, &args) {
            return Typed::boolean(like);
        }
        let (types, exprs) = args.into_iter().map(|arg| (arg.ty, arg.expr)).unzip();
        self.apply_as(function, types, exprs, result)
    }

    /// Builds a call. If all arguments are constants, it is evaluated now. If that fails, the call
    /// stays in the plan, and fails only if a row needs its value.
    pub(super) fn apply_as(
        &mut self,
        function: &'static Function,
        types: Vec<Type>,
        args: Vec<Expr>,
        result: Type,
    ) -> Typed {
        let constant_bytes =
            args.iter().map(|arg| Some(arg.as_literal()?.size())).sum::<Option<usize>>();
        let expr =
            call_expr(Call::new(function, types, result.clone(), self.context.clone()), args);
        let varies = function.is_volatile || function.reads_clock && self.is_generic;
        let is_foldable = !varies && !matches!(function.kind, Kind::Set(_));
        let folded = constant_bytes.filter(|_| is_foldable).and_then(|bytes| {
            evaluate_constant(&expr)
                .ok()
                .filter(|value| value.size() <= FOLDED_BYTES_MAX + 2 * bytes)
        });
        Typed::new(folded.map_or(expr, lit), result)
    }
}

/// Returns DataFusion's own LIKE, which a scan can evaluate, if it is equivalent. It is when the
/// pattern contains no escape.
fn plain_like(name: &str, args: &[Typed]) -> Option<Expr> {
    let [text, pattern] = args else { return None };
    let is_plain =
        matches!(name, "~~" | "!~~") && text.ty == Type::Text && text.constant().is_none();
    pattern
        .constant_text()
        .filter(|pattern| is_plain && pattern.len() < 1024 && !pattern.contains('\\'))?;
    Some(Expr::Like(Like::new(
        name == "!~~",
        text.expr.clone().into(),
        pattern.expr.clone().into(),
        None,
        false,
    )))
}
