//! Writes a query of the catalog in SQLite's dialect, and works out the types of its columns.
//!
//! Only the forms named here pass, each with PostgreSQL's meaning. No text of the query is copied:
//! strings are bound, names are quoted, and functions come from a list.

mod calls;
mod expr;

use std::collections::{HashMap, HashSet};

use datafusion::sql::sqlparser::ast::{
    Distinct, Expr, GroupByExpr, JoinConstraint, JoinOperator, LimitClause, ObjectName,
    OrderByExpr, OrderByKind, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr,
    SetOperator, SetQuantifier, TableAlias, TableFactor, TableWithJoins,
};
use keelstore_core::{ColumnType, Error, Result};

use super::fill::SHAPE;
use crate::parse::identifier;
pub(super) use calls::needs_the_catalog;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ty {
    Unknown,
    Plain(ColumnType),
    /// `regclass` and its like: an oid that is shown as a name.
    Object,
}

const BOOLEAN: Ty = Ty::Plain(ColumnType::Boolean);
const INT: Ty = Ty::Plain(ColumnType::Int);
const BIGINT: Ty = Ty::Plain(ColumnType::BigInt);
const TEXT: Ty = Ty::Plain(ColumnType::Text);

impl Ty {
    pub fn shown(&self) -> ColumnType {
        if let Self::Plain(ty) = self { ty.clone() } else { ColumnType::Text }
    }

    fn or(self, other: Self) -> Self {
        if self == Self::Unknown { other } else { self }
    }

    fn array(&self) -> Self {
        match self.shown() {
            ColumnType::Array(_) => Self::Plain(ColumnType::Json),
            element => Self::Plain(ColumnType::Array(Box::new(element))),
        }
    }

    /// What is no array is a vector of numbers.
    fn element(&self) -> Self {
        if let Self::Plain(ColumnType::Array(element)) = self {
            Self::Plain((**element).clone())
        } else {
            INT
        }
    }
}

#[derive(Default)]
pub(super) struct Translated {
    pub sql: String,
    pub texts: Vec<String>,
    /// Of its columns; none if it has a `*`.
    types: Vec<Ty>,
    /// The columns that subqueries have named. Tools do not give one name two types.
    named: HashMap<String, Ty>,
    /// What the catalog's own tables are called in it.
    tables: HashSet<String>,
    /// The array that the functions in the present SELECT's list give a row for each item of.
    expanded: Option<String>,
    steps: usize,
}

/// SQL, and its type.
type Typed = (String, Ty);

pub(super) fn query(query: &Query) -> Result<Translated> {
    let mut translated = Translated::default();
    (translated.sql, translated.types) = translated.query(query)?;
    Ok(translated)
}

/// A name's schema, if it has one, and its last part.
pub(super) fn qualified(name: &ObjectName) -> (Option<String>, String) {
    let mut parts = name.0.iter().rev().filter_map(|part| part.as_ident()).map(identifier);
    let last = parts.next().unwrap_or_default();
    (parts.next(), last)
}

/// In double quotes, SQLite would take a name that it does not know for a string.
fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    let what = what.to_string();
    let what = &what[..what.floor_char_boundary(200)];
    Err(Error::invalid(format!("in a query of pg_catalog, {what} is not supported")))
}

fn column_name(expr: &Expr) -> String {
    match expr {
        Expr::Identifier(name) => identifier(name),
        Expr::CompoundIdentifier(parts) => parts.last().map(identifier).unwrap_or_default(),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => column_name(expr),
        Expr::Function(call) => qualified(&call.name).1,
        Expr::Case { .. } => "case".to_owned(),
        _ => "?column?".to_owned(),
    }
}

impl Translated {
    pub fn whole_table(name: &str) -> Self {
        Self { sql: format!("SELECT * FROM {}", quoted(name)), ..Self::default() }
    }

    /// Of the result's columns, which have these names.
    pub fn types(&self, names: &[String]) -> Vec<Ty> {
        match self.types.len() == names.len() {
            true => self.types.clone(),
            false => names.iter().map(|name| self.column_type(None, name)).collect(),
        }
    }

    fn column_type(&self, table: Option<&str>, name: &str) -> Ty {
        let own = SHAPE.columns.get(name).cloned().map_or(Ty::Unknown, Ty::Plain);
        let named = self.named.get(name).cloned().unwrap_or(Ty::Unknown);
        if table.is_some_and(|it| self.tables.contains(it)) { own.or(named) } else { named.or(own) }
    }

    fn list<T>(
        &mut self,
        items: &[T],
        each: impl Fn(&mut Self, &T) -> Result<String>,
    ) -> Result<String> {
        Ok(items.iter().map(|item| each(self, item)).collect::<Result<Vec<_>>>()?.join(", "))
    }

    fn query(&mut self, query: &Query) -> Result<(String, Vec<Ty>)> {
        let mut sql = String::new();
        if let Some(with) = &query.with {
            let defined =
                self.list(&with.cte_tables, |this, it| this.defined(&it.alias, &it.query))?;
            sql = format!("WITH {defined} ");
        }
        let (body, types) = self.body(&query.body)?;
        sql += &body;
        match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(terms)) => sql += &self.order(terms)?,
            Some(_) => return unsupported("ORDER BY ALL"),
            None => {}
        }
        match &query.limit_clause {
            _ if query.fetch.is_some() => return unsupported("FETCH"),
            Some(LimitClause::LimitOffset { limit, offset, .. }) => {
                let mut count =
                    |it: Option<&Expr>| it.map_or(Ok("NULL".to_owned()), |it| self.sql(it));
                let (limit, offset) =
                    (count(limit.as_ref())?, count(offset.as_ref().map(|it| &it.value))?);
                sql += &format!(" LIMIT coalesce({limit}, -1) OFFSET coalesce({offset}, 0)");
            }
            Some(other) => return unsupported(other),
            None => {}
        }
        Ok((sql, types))
    }

    /// One query of a WITH.
    fn defined(&mut self, alias: &TableAlias, query: &Query) -> Result<String> {
        let (sql, types) = self.query(query)?;
        let names: Vec<_> = alias.columns.iter().map(|column| identifier(&column.name)).collect();
        let list = names.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
        let list = if names.is_empty() { list } else { format!("({list})") };
        self.named.extend(names.into_iter().zip(types));
        Ok(format!("{}{list} AS ({sql})", quoted(&identifier(&alias.name))))
    }

    fn order(&mut self, terms: &[OrderByExpr]) -> Result<String> {
        let terms = self.list(terms, |this, OrderByExpr { expr, options, .. }| {
            let descends = options.asc == Some(false);
            let nulls = if options.nulls_first.unwrap_or(descends) { "FIRST" } else { "LAST" };
            Ok(format!(
                "{} {} NULLS {nulls}",
                this.sql(expr)?,
                if descends { "DESC" } else { "ASC" }
            ))
        })?;
        Ok(if terms.is_empty() { terms } else { format!(" ORDER BY {terms}") })
    }

    fn body(&mut self, body: &SetExpr) -> Result<(String, Vec<Ty>)> {
        match body {
            SetExpr::Select(select) => self.select(select),
            SetExpr::Query(query) => {
                self.query(query).map(|(sql, types)| (format!("SELECT * FROM ({sql})"), types))
            }
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let word = match (op, set_quantifier) {
                    (SetOperator::Union, SetQuantifier::All) => "UNION ALL".to_owned(),
                    (_, SetQuantifier::None | SetQuantifier::Distinct) => op.to_string(),
                    _ => return unsupported(format_args!("{op} {set_quantifier}")),
                };
                let ((left, first), (mut sql, second)) = (self.body(left)?, self.body(right)?);
                // In SQLite they all bind alike.
                if matches!(**right, SetExpr::SetOperation { .. }) {
                    sql = format!("SELECT * FROM ({sql})");
                }
                let types = first.into_iter().zip(second).map(|(first, second)| first.or(second));
                Ok((format!("{left} {word} {sql}"), types.collect()))
            }
            SetExpr::Values(values) => {
                let row =
                    |this: &mut Self, row: &[Expr]| Ok(format!("({})", this.list(row, Self::sql)?));
                let rows = self.list(&values.rows, |this, it| row(this, &it.content))?;
                Ok((format!("VALUES {rows}"), Vec::new()))
            }
            other => unsupported(other),
        }
    }

    fn select(&mut self, select: &Select) -> Result<(String, Vec<Ty>)> {
        let distinct = match (&select.distinct, &select.into, &select.qualify) {
            (None | Some(Distinct::All), None, None) => "",
            (Some(Distinct::Distinct), None, None) => "DISTINCT ",
            _ => return unsupported("DISTINCT ON, INTO or QUALIFY"),
        };
        let outer = self.expanded.take();
        let mut from = Vec::from_iter(
            Some(self.list(&select.from, Self::joined)?).filter(|it| !it.is_empty()),
        );
        let (mut items, mut columns) = (Vec::new(), Vec::new());
        for item in &select.projection {
            let (expr, name) = match item {
                SelectItem::UnnamedExpr(expr) => (expr, column_name(expr)),
                SelectItem::ExprWithAlias { expr, alias } => (expr, identifier(alias)),
                SelectItem::Wildcard(_) => {
                    items.push("*".to_owned());
                    continue;
                }
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(of),
                    _,
                ) => {
                    items.push(format!("{}.*", quoted(&qualified(of).1)));
                    continue;
                }
                other => return unsupported(other),
            };
            let (sql, ty) = self.expr(expr)?;
            items.push(format!("{sql} AS {}", quoted(&name)));
            columns.push((name, ty));
        }
        let expanded = std::mem::replace(&mut self.expanded, outer);
        from.extend(expanded.map(|array| format!("json_each(_items({array})) AS _each")));
        let mut sql = format!("SELECT {distinct}{}", items.join(", "));
        let GroupByExpr::Expressions(groups, _) = &select.group_by else {
            return unsupported("GROUP BY ALL");
        };
        for (word, clause) in [
            ("FROM", from.join(", ")),
            ("WHERE", self.list(select.selection.as_slice(), Self::sql)?),
            ("GROUP BY", self.list(groups, Self::sql)?),
            ("HAVING", self.list(select.having.as_slice(), Self::sql)?),
        ] {
            sql.extend((!clause.is_empty()).then(|| format!(" {word} {clause}")));
        }
        let types =
            columns.iter().map(|(_, ty)| ty.clone()).filter(|_| columns.len() == items.len());
        let types = types.collect();
        self.named.extend(columns);
        Ok((sql, types))
    }

    fn joined(&mut self, from: &TableWithJoins) -> Result<String> {
        use JoinOperator as J;
        let mut sql = self.relation(&from.relation)?;
        for join in &from.joins {
            let (word, constraint) = match &join.join_operator {
                J::Join(on) | J::Inner(on) | J::CrossJoin(on) => ("", on),
                J::Left(on) | J::LeftOuter(on) => ("LEFT", on),
                J::Right(on) | J::RightOuter(on) => ("RIGHT", on),
                J::FullOuter(on) => ("FULL", on),
                _ => return unsupported(join),
            };
            sql += &format!(" {word} JOIN {}", self.relation(&join.relation)?);
            sql += &match constraint {
                JoinConstraint::On(expr) => format!(" ON {}", self.sql(expr)?),
                JoinConstraint::Using(names) => {
                    format!(
                        " USING ({})",
                        self.list(names, |_, name| Ok(quoted(&qualified(name).1)))?
                    )
                }
                JoinConstraint::None => String::new(),
                JoinConstraint::Natural => return unsupported("NATURAL"),
            };
        }
        Ok(sql)
    }

    fn relation(&mut self, relation: &TableFactor) -> Result<String> {
        match relation {
            TableFactor::Table { name, alias, args: None, sample: None, .. } => {
                let (schema, own) = qualified(name);
                let stored = match schema.as_deref() {
                    Some("information_schema") => format!("information_schema.{own}"),
                    _ => own.clone(),
                };
                let called = alias.as_ref().map_or(own, |alias| identifier(&alias.name));
                if SHAPE.tables.contains_key(&stored) {
                    self.tables.insert(called.clone());
                } else if schema.is_some()
                    || ["sqlite_", "pragma_", "dbstat"]
                        .iter()
                        .any(|it| stored.to_lowercase().starts_with(it))
                {
                    return Err(Error::not_found("table", &name.to_string()));
                }
                Ok(format!("{} AS {}", quoted(&stored), quoted(&called)))
            }
            TableFactor::Table { name, alias, args: Some(args), with_ordinality, .. } => {
                let (name, arguments) = (qualified(name).1, calls::arguments(&args.args)?);
                self.rows_of(&name, &arguments, alias.as_ref(), *with_ordinality)
            }
            TableFactor::UNNEST { alias, array_exprs, with_ordinality, .. } => {
                let arguments: Vec<_> = array_exprs.iter().collect();
                self.rows_of("unnest", &arguments, alias.as_ref(), *with_ordinality)
            }
            TableFactor::Derived { subquery, alias: Some(alias), .. }
                if !alias.columns.is_empty() =>
            {
                let (defined, name) =
                    (self.defined(alias, subquery)?, quoted(&identifier(&alias.name)));
                Ok(format!("(WITH {defined} SELECT * FROM {name}) AS {name}"))
            }
            TableFactor::Derived { subquery, alias, .. } => {
                let name = alias.as_ref().map(|alias| quoted(&identifier(&alias.name)));
                Ok(format!("({}) {}", self.query(subquery)?.0, name.unwrap_or_default()))
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                Ok(format!("({})", self.joined(table_with_joins)?))
            }
            other => unsupported(other),
        }
    }

    /// A function in FROM.
    fn rows_of(
        &mut self,
        function: &str,
        arguments: &[&Expr],
        alias: Option<&TableAlias>,
        with_ordinality: bool,
    ) -> Result<String> {
        let (items, ty) = match (function, arguments) {
            ("unnest", [array]) => {
                self.expr(array).map(|(sql, ty)| (format!("_items({sql})"), ty.element()))?
            }
            ("generate_series", [first, last]) => {
                (format!("_series({}, {})", self.sql(first)?, self.sql(last)?), INT)
            }
            // Those beyond the standard's are keywords only where they stand.
            ("pg_get_keywords", []) => return Ok("(SELECT NULL AS word WHERE 0)".to_owned()),
            _ => return unsupported(format_args!("the function {function}")),
        };
        let name = alias.map_or(function.to_owned(), |alias| identifier(&alias.name));
        let column = |nth: usize| alias?.columns.get(nth).map(|column| identifier(&column.name));
        let (value, number) =
            (column(0).unwrap_or(name.clone()), column(1).unwrap_or("ordinality".to_owned()));
        let mut list = format!("value AS {}", quoted(&value));
        list.extend(with_ordinality.then(|| format!(", key + 1 AS {}", quoted(&number))));
        self.named.extend([(value, ty), (number, BIGINT)]);
        Ok(format!("(SELECT {list} FROM json_each({items})) AS {}", quoted(&name)))
    }
}
