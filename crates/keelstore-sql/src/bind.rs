//! The binder: from the parser's tree to a logical plan in which every name and type is decided, by
//! PostgreSQL's rules.
//!
//! Each SELECT has a frame in `scope`, where names are looked up. `expr` makes a [`Typed`] of an
//! expression, and `query` a [`Relation`] of a query. A part of an expression that needs a step of
//! the plan, such as a window or a subquery, stands as a column until `steps` adds that step.

mod aggregate;
mod aggregate_call;
mod call;
mod casts;
mod compare;
mod condition;
mod conditional;
mod containers;
mod expr;
mod from;
mod group;
mod hint;
mod join;
mod labels;
mod library;
mod literal;
mod missing;
mod order;
mod query;
mod result;
mod scope;
mod select;
mod set_operation;
mod steps;
mod subquery;
mod subquery_steps;
mod table_function;
mod type_name;
mod window;
mod with;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use keelstore_core::{Error, Result};

use crate::functions::Context;
use crate::names::Names;
use crate::parse::{GROWTH_MAX, located, too_heavy};
use crate::types::Type;
pub(crate) use call::SPECIAL_FORMS;
pub(crate) use library::library_functions;
use order::SortTerm;
pub use result::Presentation;
pub(crate) use result::{Plan, Target, Transform};
use scope::Frame;
use steps::Steps;
use with::{Definition, Reusable};

/// As in PostgreSQL. The time to plan such a list grows faster than its length.
const WIDTH_MAX: usize = 1664;
/// What a step of a plan costs, in terms of an expression.
const TERMS_PER_STEP: u64 = 32;

/// An expression with its type. A column in it may be that of an outer query, or of a step that the
/// plan does not have yet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Typed {
    pub expr: Expr,
    pub ty: Type,
    shown: Shown,
}

/// How a value differs from others of its type for as long as nothing is computed from it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Shown {
    AsIs,
    /// A sum of BIGINTs is a BIGINT as a column of a result.
    BigInt,
    /// A NUMERIC that is known to have at most so many places.
    Places(u8),
    /// Text that a cast has called VARCHAR.
    Varchar,
    /// An array of the catalog that counts from 0, and is written with spaces.
    Vector,
}

/// A column of a query.
#[derive(Clone, Debug)]
pub(crate) struct Output {
    /// As PostgreSQL names it, such as `count`.
    name: String,
    /// As a result shows it, such as `count(*)`. A query can use either.
    pub label: String,
    pub value: Typed,
}

/// A query's outputs are expressions over the plan's columns.
#[derive(Clone)]
struct Relation {
    plan: LogicalPlan,
    outputs: Vec<Output>,
    /// The order that its rows are meant to have, by columns of the plan. They are sorted only
    /// where that shows.
    order: Vec<SortTerm>,
}

/// Binds the queries and expressions of one statement.
pub(crate) struct Binder<'a> {
    session: &'a SessionState,
    /// A source's transform has none, as it reads no table.
    names: Option<&'a Arc<Names>>,
    context: Context,
    /// The innermost is the last, as with the next two.
    frames: Vec<Frame>,
    definitions: Vec<Definition>,
    open_views: Vec<String>,
    views: HashMap<String, Reusable>,
    steps: Steps,
    /// Of the columns that a subquery may name.
    column_types: HashMap<Column, DataType>,
    qualifiers: HashSet<String>,
    made: usize,
    /// The types of the parameters that have no value yet, as far as they are known.
    pub params: Vec<Option<Type>>,
    /// Whether the value of `now()` or the like has gone into an expression.
    pub reads_clock: bool,
    /// The statement is not to be run, and has NULL in the place of each parameter.
    pub is_describing: bool,
    /// Planning cannot be stopped, so its work is bounded: by `GROWTH_MAX`, and by some more for each
    /// expression that the statement itself spells out.
    terms: u64,
    terms_max: u64,
    earns_terms: bool,
}

impl<'a> Binder<'a> {
    pub fn new(session: &'a SessionState, names: Option<&'a Arc<Names>>, context: Context) -> Self {
        Self {
            session,
            names,
            context,
            frames: Vec::new(),
            definitions: Vec::new(),
            open_views: Vec::new(),
            views: HashMap::new(),
            steps: Steps::default(),
            column_types: HashMap::new(),
            qualifiers: HashSet::new(),
            made: 0,
            params: Vec::new(),
            reads_clock: false,
            is_describing: false,
            terms: 0,
            terms_max: GROWTH_MAX,
            earns_terms: true,
        }
    }

    /// No table's column has a name that starts with `_`. The `hint` is for those who read EXPLAIN.
    fn fresh_name(&mut self, hint: &str) -> String {
        self.made += 1;
        let hint: String =
            hint.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(24).collect();
        format!("_{hint}_{}", self.made)
    }

    fn fresh_column(&mut self, hint: &str, ty: DataType) -> Column {
        let column = Column::from_name(self.fresh_name(hint));
        self.column_types.insert(column.clone(), ty);
        column
    }

    fn spend(&mut self, terms: u64) -> Result<()> {
        self.terms = self.terms.saturating_add(terms);
        if self.terms > self.terms_max { Err(too_heavy()) } else { Ok(()) }
    }

    /// Counts a part of the statement's own text.
    fn count(&mut self, terms: u64) -> Result<()> {
        self.terms_max += if self.earns_terms { 8 * terms } else { 0 };
        self.spend(terms)
    }

    /// A copy, for a second place in an expression.
    fn again(&mut self, value: &Typed) -> Result<Typed> {
        self.steps.note_copy(&value.expr);
        self.spend(crate::plan::size(&value.expr)).map(|()| value.clone())
    }
}

impl Typed {
    fn new(expr: Expr, ty: Type) -> Self {
        Self { expr, ty, shown: Shown::AsIs }
    }

    fn null(ty: Type) -> Self {
        Self::new(lit(ScalarValue::try_new_null(&ty.arrow()).unwrap_or(ScalarValue::Null)), ty)
    }

    fn boolean(expr: Expr) -> Self {
        Self::new(expr, Type::Boolean)
    }

    fn int(value: i32) -> Self {
        Self::new(lit(value), Type::Int)
    }

    fn bigint(value: i64) -> Self {
        Self::new(lit(value), Type::BigInt)
    }

    /// A literal in quotes.
    fn quoted(text: impl Into<String>) -> Self {
        Self::new(lit(ScalarValue::Utf8View(Some(text.into()))), Type::Unknown)
    }

    /// The same value, computed in another way.
    fn with_expr(&self, expr: Expr) -> Self {
        Self { expr, ty: self.ty.clone(), shown: self.shown }
    }

    fn constant(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    fn is_null(&self) -> bool {
        self.constant().is_some_and(ScalarValue::is_null)
    }

    fn constant_text(&self) -> Option<&str> {
        self.constant()?.try_as_str()?
    }

    fn constant_integer(&self) -> Option<i64> {
        match *self.constant().filter(|_| self.ty.is_integer())? {
            ScalarValue::Int16(value) => value.map(i64::from),
            ScalarValue::Int32(value) => value.map(i64::from),
            ScalarValue::Int64(value) => value,
            _ => None,
        }
    }
}

impl Output {
    fn new(name: impl Into<String>, value: Typed) -> Self {
        let name = name.into();
        Self { label: name.clone(), name, value }
    }
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::unsupported(format!("{what} is not supported")))
}

/// Refuses the first of these clauses that is given.
pub(crate) fn refuse(clauses: &[(bool, &str)]) -> Result<()> {
    clauses.iter().find(|(is_given, _)| *is_given).map_or(Ok(()), |(_, clause)| unsupported(clause))
}

fn check_width(terms: usize) -> Result<()> {
    let cause = || format!("a SELECT, GROUP BY or ORDER BY is past the limit of {WIDTH_MAX} terms");
    if terms > WIDTH_MAX { Err(Error::past_limit(cause())) } else { Ok(()) }
}

/// The names of the types, for a message.
fn type_list<'a>(values: impl IntoIterator<Item = &'a Typed>) -> String {
    values.into_iter().map(|value| value.ty.to_string()).collect::<Vec<_>>().join(", ")
}
