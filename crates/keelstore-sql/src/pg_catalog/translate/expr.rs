//! Expressions. Each one's SQL is an operand that needs no further parentheses.

use datafusion::sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, DataType, Expr, Ident, Query, Subscript, TrimWhereField,
    UnaryOperator, Value, ValueWithSpan,
};
use keelstore_core::{ColumnType, Error, Result};
use keelstore_formats::{Epoch, Raw, convert};

use super::{BIGINT, BOOLEAN, INT, TEXT, Translated, Ty, Typed, quoted, unsupported};
use crate::parse::identifier;

const STEPS_MAX: usize = 100_000;
/// Of a term that can make a long value, each of which SQLite keeps.
const COSTLY_STEPS: usize = 50;

/// In lower case, with no schema and no quotes.
pub(super) fn type_name(ty: &DataType) -> String {
    ty.to_string().to_lowercase().replace("pg_catalog.", "").replace('"', "")
}

fn string(expr: &Expr) -> Option<String> {
    if let Expr::Value(value) = expr { value.value.clone().into_string() } else { None }
}

impl Translated {
    pub(super) fn sql(&mut self, expr: &Expr) -> Result<String> {
        Ok(self.expr(expr)?.0)
    }

    fn bind(&mut self, text: String) -> String {
        self.texts.push(text);
        format!("?{}", self.texts.len())
    }

    /// A string takes the type of what stands beside it.
    fn beside(&mut self, expr: &Expr, other: &Ty) -> Result<String> {
        use keelstore_core::Value as Cell;
        let (Some(text), Ty::Plain(ty)) = (string(expr), other) else { return self.sql(expr) };
        match convert(&Raw::Text(text.into()), ty, Epoch::Millis) {
            Ok(Cell::Boolean(value)) => Ok(u8::from(value).to_string()),
            Ok(Cell::Integer(value)) => Ok(format!("({value})")),
            _ => self.sql(expr),
        }
    }

    pub(super) fn text(&mut self, expr: &Expr) -> Result<String> {
        Ok(match self.expr(expr)? {
            (sql, Ty::Object) => format!("_name({sql})"),
            (sql, BOOLEAN) => format!("CASE {sql} WHEN 1 THEN 'true' WHEN 0 THEN 'false' END"),
            (sql, _) => format!("CAST({sql} AS TEXT)"),
        })
    }

    pub(super) fn subquery(&mut self, query: &Query) -> Result<Typed> {
        let (sql, types) = self.query(query)?;
        Ok((format!("({sql})"), types.into_iter().next().unwrap_or(Ty::Unknown)))
    }

    /// Some forms write an operand twice, which nesting would double each time.
    pub(super) fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps > STEPS_MAX {
            return Err(Error::too_large("a query of pg_catalog is past the limit of 2,000 terms"));
        }
        Ok(())
    }

    pub(super) fn expr(&mut self, expr: &Expr) -> Result<Typed> {
        let is_cheap = match expr {
            Expr::BinaryOp { op, .. } => matches!(op, BinaryOperator::And | BinaryOperator::Or),
            _ => matches!(expr, Expr::Value(_) | Expr::Nested(_)),
        };
        self.spend(if is_cheap { 1 } else { COSTLY_STEPS })?;
        let not = |negated: &bool| if *negated { "NOT " } else { "" };
        let test = |sql: String| Ok((format!("({sql})"), BOOLEAN));
        match expr {
            Expr::Identifier(name) => Ok(self.column(std::slice::from_ref(name))),
            Expr::CompoundIdentifier(parts) => Ok(self.column(parts)),
            Expr::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            Expr::Nested(expr) | Expr::Collate { expr, .. } => self.expr(expr),
            Expr::Value(value) => match (&value.value, string(expr)) {
                (_, Some(text)) => Ok((self.bind(text), Ty::Unknown)),
                (Value::Null, _) => Ok(("NULL".to_owned(), Ty::Unknown)),
                // Not a bare number, which ORDER BY would take for a column's.
                (Value::Boolean(value), _) => test(format!("{} = 1", u8::from(*value))),
                (Value::Number(digits, _), _) => match digits.parse::<i64>() {
                    Ok(number) if number < 0 => Ok((format!("({number})"), BIGINT)),
                    Ok(number) => {
                        Ok((number.to_string(), if number >> 31 == 0 { INT } else { BIGINT }))
                    }
                    Err(_) => unsupported(digits),
                },
                _ => unsupported(value),
            },
            Expr::IsNull(inner) => test(format!("{} IS NULL", self.sql(inner)?)),
            Expr::IsNotNull(inner) => test(format!("{} IS NOT NULL", self.sql(inner)?)),
            Expr::IsTrue(inner) => test(format!("{} IS 1", self.sql(inner)?)),
            Expr::IsNotTrue(inner) => test(format!("{} IS NOT 1", self.sql(inner)?)),
            Expr::IsFalse(inner) => test(format!("{} IS 0", self.sql(inner)?)),
            Expr::IsNotFalse(inner) => test(format!("{} IS NOT 0", self.sql(inner)?)),
            Expr::IsDistinctFrom(left, right) => test(self.pair(left, "IS NOT", right)?),
            Expr::IsNotDistinctFrom(left, right) => test(self.pair(left, "IS", right)?),
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => {
                test(format!("NOT {}", self.sql(expr)?))
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
                self.expr(expr).map(|(sql, ty)| (format!("(- {sql})"), ty))
            }
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            Expr::Between { expr, negated, low, high } => {
                let (value, ty) = self.expr(expr)?;
                let (low, high) = (self.beside(low, &ty)?, self.beside(high, &ty)?);
                test(format!("{value} {}BETWEEN {low} AND {high}", not(negated)))
            }
            Expr::InList { expr, list, negated } => {
                let (value, ty) = self.expr(expr)?;
                let list = self.list(list, |this, item| this.beside(item, &ty))?;
                test(format!("{value} {}IN ({list})", not(negated)))
            }
            Expr::InSubquery { expr, subquery, negated } => test(format!(
                "{} {}IN {}",
                self.sql(expr)?,
                not(negated),
                self.subquery(subquery)?.0
            )),
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => {
                test(format!("{} IN {}", self.sql(left)?, self.members(right)?))
            }
            Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => {
                test(format!("{} NOT IN {}", self.sql(left)?, self.members(right)?))
            }
            Expr::Like { negated, any: false, expr, pattern, escape_char } => test(format!(
                "{}{}",
                not(negated),
                self.like(expr, "''", pattern, escape_char.as_ref())?
            )),
            Expr::ILike { negated, any: false, expr, pattern, escape_char } => test(format!(
                "{}{}",
                not(negated),
                self.like(expr, "'(?i)'", pattern, escape_char.as_ref())?
            )),
            Expr::Exists { subquery, negated } => {
                test(format!("{}EXISTS {}", not(negated), self.subquery(subquery)?.0))
            }
            Expr::Subquery(query) => self.subquery(query),
            Expr::Cast { expr, data_type, .. } => self.cast(expr, data_type),
            Expr::Function(call) => self.call(call),
            Expr::Case { operand, conditions, else_result, .. } => {
                let (mut sql, subject) = match operand {
                    Some(operand) => {
                        self.expr(operand).map(|(sql, ty)| (format!("CASE {sql}"), ty))?
                    }
                    None => ("CASE".to_owned(), BOOLEAN),
                };
                let mut ty = Ty::Unknown;
                let branches = conditions.iter().map(|it| (Some(&it.condition), &it.result));
                for (condition, result) in
                    branches.chain(else_result.as_deref().map(|it| (None, it)))
                {
                    let condition = condition.map(|it| self.beside(it, &subject)).transpose()?;
                    let (result, own) = self.expr(result)?;
                    let start = condition.map_or("ELSE".to_owned(), |it| format!("WHEN {it} THEN"));
                    (sql, ty) = (format!("{sql} {start} {result}"), ty.or(own));
                }
                Ok((sql + " END", ty))
            }
            Expr::Array(array) => {
                let items = array.elem.iter().map(|item| self.expr(item));
                let (items, types): (Vec<_>, Vec<_>) = items.collect::<Result<_>>()?;
                let ty = types.into_iter().fold(Ty::Unknown, Ty::or).array();
                Ok((format!("json_array({})", items.join(", ")), ty))
            }
            Expr::Tuple(items) => Ok((format!("({})", self.list(items, Self::sql)?), Ty::Unknown)),
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let (text, from) =
                    (self.text(expr)?, substring_from.as_ref().map(|it| self.sql(it)));
                let length = substring_for.as_ref().map(|it| self.sql(it)).transpose()?;
                let from = from.transpose()?.unwrap_or("1".to_owned());
                Ok((
                    format!("substr({text}, {from}, {})", length.unwrap_or("1 << 30".to_owned())),
                    TEXT,
                ))
            }
            Expr::Trim { expr, trim_where, trim_what, trim_characters: None } => {
                let side = match trim_where {
                    Some(TrimWhereField::Leading) => "l",
                    Some(TrimWhereField::Trailing) => "r",
                    _ => "",
                };
                let what = trim_what.as_ref().map_or(Ok("' '".to_owned()), |it| self.sql(it))?;
                Ok((format!("{side}trim({}, {what})", self.text(expr)?), TEXT))
            }
            other => unsupported(other),
        }
    }

    fn column(&self, parts: &[Ident]) -> Typed {
        let mut names = parts.iter().rev().map(identifier);
        let (name, table) = (names.next().unwrap_or_default(), names.next());
        let start = table.as_ref().map_or(String::new(), |table| quoted(table) + ".");
        (start + &quoted(&name), self.column_type(table.as_deref(), &name))
    }

    /// Subscripts, and the two fields of what `_pg_expandarray` gives.
    fn access(&mut self, root: &Expr, mut chain: &[AccessExpr]) -> Result<Typed> {
        let (mut sql, mut ty) = match root {
            Expr::Identifier(first) => {
                let mut parts = vec![first.clone()];
                while let [AccessExpr::Dot(Expr::Identifier(part)), rest @ ..] = chain {
                    parts.push(part.clone());
                    chain = rest;
                }
                self.column(&parts)
            }
            _ => self.expr(root)?,
        };
        for step in chain {
            (sql, ty) = match step {
                AccessExpr::Dot(Expr::Identifier(field)) => {
                    (format!("({sql} ->> {})", self.bind(identifier(field))), INT)
                }
                AccessExpr::Subscript(Subscript::Index { index }) => {
                    let index = self.sql(index)?;
                    self.spend(sql.len() / 64)?;
                    let item = format!(
                        "SELECT value FROM json_each(_items({sql})) WHERE key + _first({sql})"
                    );
                    (format!("({item} = {index})"), ty.element())
                }
                other => return unsupported(other),
            };
        }
        Ok((sql, ty))
    }

    fn members(&mut self, of: &Expr) -> Result<String> {
        match of {
            Expr::Subquery(_) => self.sql(of),
            _ => Ok(format!("(SELECT value FROM json_each(_items({})))", self.sql(of)?)),
        }
    }

    fn like(
        &mut self,
        text: &Expr,
        flags: &str,
        pattern: &Expr,
        escape: Option<&ValueWithSpan>,
    ) -> Result<String> {
        let escape =
            escape.and_then(|it| it.value.clone().into_string()).unwrap_or("\\".to_owned());
        let (text, pattern, escape) = (self.text(text)?, self.sql(pattern)?, self.bind(escape));
        Ok(format!("_matches({text}, {flags} || _like({pattern}, {escape}))"))
    }

    fn pair(&mut self, left: &Expr, operator: &str, right: &Expr) -> Result<String> {
        let (left, right) = if string(left).is_some() {
            let (right, ty) = self.expr(right)?;
            (self.beside(left, &ty)?, right)
        } else {
            let (left, ty) = self.expr(left)?;
            (left, self.beside(right, &ty)?)
        };
        Ok(format!("{left} {operator} {right}"))
    }

    fn binary(&mut self, left: &Expr, op: &BinaryOperator, right: &Expr) -> Result<Typed> {
        let name = match op {
            BinaryOperator::PGCustomBinaryOperator(parts) => {
                parts.last().cloned().unwrap_or_default()
            }
            _ => op.to_string(),
        };
        let (sql, ty) = match name.as_str() {
            "=" | "<>" | "<" | "<=" | ">" | ">=" | "AND" | "OR" => {
                (self.pair(left, &name, right)?, BOOLEAN)
            }
            "+" | "-" | "*" | "/" | "%" | "&" | "|" | "<<" | ">>" => {
                (self.pair(left, &name, right)?, BIGINT)
            }
            "~" | "~*" | "!~" | "!~*" | "~~" | "~~*" | "!~~" | "!~~*" => {
                let not = if name.starts_with('!') { "NOT " } else { "" };
                let flags = if name.ends_with('*') { "'(?i)'" } else { "''" };
                let test = match name.contains("~~") {
                    true => self.like(left, flags, right, None)?,
                    false => {
                        format!("_matches({}, {flags} || {})", self.text(left)?, self.sql(right)?)
                    }
                };
                (format!("{not}{test}"), BOOLEAN)
            }
            "||" => match (self.expr(left)?, self.expr(right)?) {
                ((left, ty @ Ty::Plain(ColumnType::Array(_))), (right, _)) => {
                    let [left, right] = [left, right]
                        .map(|it| format!("SELECT value FROM json_each(_items({it}))"));
                    (format!("SELECT json_group_array(value) FROM ({left} UNION ALL {right})"), ty)
                }
                (left, right) => {
                    let shown =
                        |(sql, ty)| if ty == Ty::Object { format!("_name({sql})") } else { sql };
                    (format!("{} || {}", shown(left), shown(right)), TEXT)
                }
            },
            _ => return unsupported(format_args!("the operator {op}")),
        };
        Ok((format!("({sql})"), ty))
    }

    fn cast(&mut self, inner: &Expr, to: &DataType) -> Result<Typed> {
        let name = type_name(to);
        let plain = |name: &str| match name.split('(').next().unwrap_or_default() {
            "text" | "name" | "char" | "varchar" | "character varying" | "bpchar" => Some(TEXT),
            "oid" | "int2" | "int4" | "int" | "integer" | "smallint" => Some(INT),
            "int8" | "bigint" => Some(BIGINT),
            "bool" | "boolean" => Some(BOOLEAN),
            _ => None,
        };
        Ok(match (name.as_str(), plain(&name)) {
            ("regclass" | "regnamespace", _) => {
                (format!("_object({}, 1)", self.sql(inner)?), Ty::Object)
            }
            ("regtype", _) => (format!("_type({})", self.sql(inner)?), Ty::Object),
            ("regproc", _) => (format!("replace({}, 'pg_catalog.', '')", self.sql(inner)?), TEXT),
            _ if name.ends_with("[]") => {
                let element = plain(name.trim_end_matches("[]")).unwrap_or(Ty::Unknown);
                (format!("_items({})", self.sql(inner)?), element.array())
            }
            (_, Some(TEXT)) => (self.text(inner)?, TEXT),
            (_, Some(BOOLEAN)) => (format!("({} <> 0)", self.beside(inner, &BOOLEAN)?), BOOLEAN),
            (_, Some(ty)) => (format!("CAST({} AS INT)", self.sql(inner)?), ty),
            (_, None) => return unsupported(format_args!("the type {to}")),
        })
    }
}
