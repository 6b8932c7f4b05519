//! Parses the lines that declare functions.
//!
//! `ceil ceiling(T) -> T for numeric, float8` declares two names for each of two types. A parameter
//! is a type, `name type`, `name type = default`, or `variadic type`. The result is a type,
//! `setof type`, or `table(name type, …)`. Several declarations can share a line, separated by
//! `; `.

use super::{Compute, Function, Kind};
use crate::postgres_semantics::types::Type;

/// The types that a parameter takes, or that a result has.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Shape {
    Is(Type),
    /// Any type, regardless of the types of the other arguments.
    Any,
    /// Any type but an array.
    NonArray,
    /// An array of any number of dimensions.
    AnyDimensions,
    /// The common type of all the call's `anyelement` arguments and of the elements of its
    /// `anyarray` arguments.
    Element,
    /// A one-dimensional array of the [`Shape::Element`] type.
    Array,
}

#[derive(Clone)]
pub(crate) struct Param {
    pub name: Option<&'static str>,
    pub shape: Shape,
    /// The default value, as the text of a literal.
    pub default: Option<&'static str>,
}

fn shape(name: &str, variable: &str) -> Shape {
    match name {
        "any" => Shape::Any,
        "anynonarray" => Shape::NonArray,
        "array" => Shape::AnyDimensions,
        "anyelement" => Shape::Element,
        "anyarray" => Shape::Array,
        _ => Shape::Is(plain(name, variable)),
    }
}

fn plain(name: &str, variable: &str) -> Type {
    Type::named(&name.replace('T', variable)).unwrap_or_else(|| panic!("{name} is no type"))
}

fn param(text: &'static str, variable: &str) -> Param {
    let (text, default) = text.split_once(" = ").map_or((text, None), |(a, b)| (a, Some(b)));
    let (name, ty) = text.split_once(' ').map_or((None, text), |(a, b)| (Some(a), b));
    Param { name, shape: shape(ty, variable), default: default.map(|it| it.trim_matches('\'')) }
}

fn result(text: &'static str, variable: &str) -> (Kind, Shape) {
    if let Some(columns) = text.strip_prefix("table(").and_then(|rest| rest.strip_suffix(')')) {
        let column = |text: &'static str| text.split_once(' ').expect("a column has a name");
        return match columns.split(", ").map(column).collect::<Vec<_>>()[..] {
            [(name, ty)] => (Kind::Set(Some(name)), shape(ty, variable)),
            ref all => {
                let fields = all.iter().map(|(name, ty)| ((*name).to_owned(), plain(ty, variable)));
                (Kind::Set(None), Shape::Is(Type::Record(fields.collect())))
            }
        };
    }
    match text.strip_prefix("setof ") {
        Some(element) => (Kind::Set(None), shape(element, variable)),
        None => (Kind::Scalar, shape(text, variable)),
    }
}

pub(super) fn read(line: &'static str, compute: Compute) -> Vec<Function> {
    let mut functions = Vec::new();
    for declaration in line.split("; ") {
        let (declaration, types) = declaration.split_once(" for ").unwrap_or((declaration, ""));
        let (head, returns) = declaration.split_once(") -> ").expect("it has a result");
        let (names, params) = head.split_once('(').expect("it has parameters");
        for (name, variable) in
            names.split(' ').flat_map(|n| types.split(", ").map(move |t| (n, t)))
        {
            let params: Vec<_> =
                params.split_terminator(", ").map(|it| param(it, variable)).collect();
            let (kind, returns) = result(returns, variable);
            functions.push(Function {
                id: 0,
                name,
                is_variadic: params.last().is_some_and(|last| last.name == Some("variadic")),
                params,
                returns,
                kind,
                is_strict: true,
                is_volatile: false,
                is_total: false,
                is_extension: false,
                reads_catalog: false,
                reads_clock: false,
                compute,
                kernel: None,
                refine: None,
            });
        }
    }
    functions
}
