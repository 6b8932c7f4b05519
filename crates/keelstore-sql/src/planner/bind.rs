//! The binder: turns the parser's tree into a logical plan in which every name and type is
//! resolved, following PostgreSQL's rules.
//!
//! Each SELECT has a frame in `scope`, where names are looked up. `expr` binds an expression to a
//! [`Typed`], and `query` binds a query to a [`Relation`]. A subexpression that needs its own plan
//! node (a step), such as a window function or a subquery, is represented by a placeholder column
//! until `steps` adds that node.

mod aggregate;
mod aggregate_call;
mod call;
mod casts;
mod change;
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
mod materialized;
mod missing;
mod order;
mod query;
#[cfg(test)]
mod reference;
mod result;
mod rights;
mod scope;
mod select;
mod set_operation;
mod steps;
mod stored;
mod subquery;
mod subquery_steps;
mod table_function;
mod type_name;
mod window;
mod with;
mod write;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use keelstore_core::{Error, Result, TableId};

pub(crate) use change::{CHANGED_TWICE, Cell, Cells};
pub(crate) use library::library_functions;
pub(crate) use materialized::{bind_alone, summarizer};
pub(crate) use result::{Plan, Transform, one_at_a_time};
pub(crate) use rights::Test;
pub(crate) use write::Target;

use super::names::Names;
use crate::client::{Access, SearchPath};
use crate::parser::{GROWTH_MAX, located, refuse, too_heavy};
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::types::Type;
use call::SPECIAL_FORMS;
use materialized::{Given, Survey};
use order::SortTerm;
use scope::Frame;
use steps::Steps;
use with::{Definition, Reusable};

const TERMS_PER_STOP_CHECK: u64 = 64;
/// The limit on terms in a SELECT, GROUP BY or ORDER BY list, as in PostgreSQL. The time to plan
/// such a list grows faster than its length.
const WIDTH_MAX: usize = 1664;
/// The planning cost of one plan node, counted in expression nodes (terms).
const TERMS_PER_STEP: u64 = 32;

/// An expression with its type. It may refer to columns of an outer query, or of a step that has
/// not been added to the plan yet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Typed {
    pub expr: Expr,
    pub ty: Type,
    shown: Shown,
}

/// How a value is presented differently from others of its type. This is lost once something is
/// computed from the value.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Shown {
    AsIs,
    /// A sum of BIGINTs, which is returned as a BIGINT when it is a result column.
    BigInt,
    /// A NUMERIC that is known to have at most this many decimal places.
    Places(u8),
    /// A stored NUMERIC. No Arrow decimal holds each of its values, so it is sent as text.
    AnyDigits,
    /// Text that has been cast to VARCHAR.
    Varchar,
    /// The value of a column or a cast whose type has this size.
    Sized(Size),
    /// An INT that is an `oid`, or text that is a `"char"`. Drivers expect these in the catalog.
    Oid,
    Letter,
    /// Text that is a `name` in the catalog. A subscript gives one of its characters, counted from 0.
    Name,
    /// A catalog array, such as `int2vector`, which is indexed from 0 and printed with spaces.
    Vector,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Size {
    Length(u32),
    Precision(u8),
    /// The digits of the value's own [`Type::Decimal`].
    Digits,
}

impl Shown {
    fn of_catalog_type(name: &str) -> Self {
        match name.trim_end_matches("[]") {
            "oid" => Self::Oid,
            "char" => Self::Letter,
            "name" => Self::Name,
            "int2vector" | "oidvector" => Self::Vector,
            _ => Self::AsIs,
        }
    }
}

/// An output column of a query.
#[derive(Clone, Debug)]
pub(crate) struct Output {
    /// The name that PostgreSQL gives the column, such as `count`.
    name: String,
    /// The name shown in the result, such as `count(*)`. A query can refer to the column by `name`
    /// or by `label`.
    pub label: String,
    pub value: Typed,
}

/// A bound query. Its outputs are expressions over the plan's columns.
#[derive(Clone)]
struct Relation {
    plan: LogicalPlan,
    outputs: Vec<Output>,
    /// The intended order of the rows, by columns of the plan. A sort is added only where the order
    /// is observable.
    order: Vec<SortTerm>,
}

/// Binds the queries and expressions of one statement.
pub(crate) struct Binder<'a> {
    session: &'a SessionState,
    /// The tables and views that can be named. `None` for a source's transform, which reads no
    /// table.
    names: Option<&'a Arc<Names>>,
    /// Where names are looked up. `None` for a source's transform.
    pub path: Option<SearchPath>,
    /// The table that the next name in FROM stands for, and afterwards the id of its rows.
    target: Option<Target>,
    row_id: Option<Typed>,
    /// In the query of a materialized view, what the next names in FROM stand for. `None` is a name to look up.
    given: Option<VecDeque<Option<Given>>>,
    survey: Option<Survey>,
    /// Whose privileges count. `None` checks nothing.
    acting: Option<Access>,
    /// The columns that may not be named, each with its error.
    denied: HashMap<Column, Error>,
    /// The tables whose policies are being bound.
    open_policies: Vec<TableId>,
    /// For a new policy, the FROM item of each column that it names without one.
    column_ranges:
        Option<std::collections::BTreeMap<datafusion::sql::sqlparser::tokenizer::Location, String>>,
    /// Whether others will read the result, so that it must not depend on the caller's policies.
    stores_result: bool,
    context: Context,
    /// The SELECTs being bound. Like `definitions` and `open_views`, this is a stack with the
    /// innermost last.
    frames: Vec<Frame>,
    definitions: Vec<Definition>,
    open_views: Vec<String>,
    views: HashMap<String, Reusable>,
    steps: Steps,
    /// The types of the columns that a subquery may refer to.
    column_types: HashMap<Column, DataType>,
    qualifiers: HashSet<String>,
    made: usize,
    /// The types of the parameters that have no value yet, as far as they are known.
    pub params: Vec<Option<Type>>,
    /// The indexes of the parameters that are cast to `oid`, or to an array of it.
    pub oid_params: Vec<usize>,
    /// Whether the value of `now()` or a similar function has been used in an expression.
    pub reads_clock: bool,
    /// Likewise for a function that reads the session or the catalog, such as `current_user`.
    pub reads_session: bool,
    /// Whether the statement is only being described. It will not run, and each parameter is NULL.
    pub is_describing: bool,
    /// Whether the plan will run many times. Its parameters and the clock are then no constants, and
    /// `reads_clock` is set only if the time has become one nevertheless.
    pub is_generic: bool,
    /// The terms of the shared WITH queries that the query being bound has used so far.
    hidden_terms: u64,
    /// The planning work done so far. It is limited to
    /// `terms_max`: `GROWTH_MAX`, plus an allowance for each expression in the statement's own
    /// text.
    terms: u64,
    terms_max: u64,
    earns_terms: bool,
}

impl<'a> Binder<'a> {
    pub fn new(session: &'a SessionState, names: Option<&'a Arc<Names>>, context: Context) -> Self {
        Self {
            session,
            names,
            path: names.map(|names| names.path.clone()),
            target: None,
            row_id: None,
            given: None,
            survey: None,
            acting: names.map(|names| names.access.clone()),
            denied: HashMap::new(),
            open_policies: Vec::new(),
            column_ranges: None,
            stores_result: false,
            oid_params: Vec::new(),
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
            reads_session: false,
            is_describing: false,
            is_generic: false,
            hidden_terms: 0,
            terms: 0,
            terms_max: GROWTH_MAX,
            earns_terms: true,
        }
    }

    /// Generates a unique name. `hint` makes
    /// the output of EXPLAIN easier to read.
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
        let before = self.terms;
        self.terms = self.terms.saturating_add(terms);
        if before / TERMS_PER_STOP_CHECK != self.terms / TERMS_PER_STOP_CHECK {
            crate::common::stop::check()?;
        }
        if self.terms > self.terms_max { Err(too_heavy()) } else { Ok(()) }
    }

    /// Charges for a part of the statement's own text, which also raises the work limit.
    fn count(&mut self, terms: u64) -> Result<()> {
        self.terms_max += if self.earns_terms { 8 * terms } else { 0 };
        self.spend(terms)
    }

    /// Copies a value for a second use in an expression, and charges its size against the work
    /// limit.
    fn again(&mut self, value: &Typed) -> Result<Typed> {
        self.steps.note_copy(&value.expr);
        self.spend(crate::exec::plan::size(&value.expr)).map(|()| value.clone())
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

    /// A quoted literal, whose type is not known yet.
    fn quoted(text: impl Into<String>) -> Self {
        Self::new(lit(ScalarValue::Utf8View(Some(text.into()))), Type::Unknown)
    }

    /// Returns a value with the same type and presentation, computed by `expr`.
    fn with_expr(&self, expr: Expr) -> Self {
        Self { expr, ty: self.ty.clone(), shown: self.shown }
    }

    fn constant(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    fn is_null(&self) -> bool {
        self.constant().is_some_and(ScalarValue::is_null)
    }

    /// Whether both are the same expression. DataFusion's own comparison overlooks the difference
    /// between a TIMESTAMP and a TIMESTAMPTZ constant.
    fn is_same_as(&self, other: &Self) -> bool {
        self.expr == other.expr && self.ty == other.ty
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

fn check_width(terms: usize) -> Result<()> {
    let cause = || format!("a SELECT, GROUP BY or ORDER BY is past the limit of {WIDTH_MAX} terms");
    if terms > WIDTH_MAX { Err(Error::past_limit(cause())) } else { Ok(()) }
}

/// Lists the values' type names, for an error message.
fn type_list<'a>(values: impl IntoIterator<Item = &'a Typed>) -> String {
    values.into_iter().map(|value| value.ty.to_string()).collect::<Vec<_>>().join(", ")
}
