//! What one term of a WHERE clause asks of a column or an expression.

use arrow::array::Array;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator};
use keelstore_core::Value;

use crate::exec::call_of;

/// The orderings that pass in `$any`, if only equality does.
const EQUAL: ScalarValue = ScalarValue::Int32(Some(0b010));

/// Every value that passes the term is one of these. Others may be too.
pub(crate) enum Wanted<'a> {
    /// Exactly these pass. NULL stands for IS NULL.
    Values(Vec<Value<'a>>),
    From(Value<'a>),
    To(Value<'a>),
    StartingWith(&'a str),
}

/// A column or an expression whose values are looked for.
#[derive(Debug)]
pub(crate) struct Subject {
    /// Its columns have no qualifier.
    pub expr: Expr,
    pub ty: DataType,
}

/// Returns a constant that is not NULL, in the form in which cells are read.
fn value(expr: &Expr) -> Option<Value<'_>> {
    use ScalarValue as S;
    Some(match expr.as_literal()? {
        S::Boolean(value) => Value::Boolean((*value)?),
        S::Int16(value) => Value::Integer((*value)?.into()),
        S::Int32(value) | S::Date32(value) => Value::Integer((*value)?.into()),
        S::Int64(value) | S::TimestampMicrosecond(value, _) | S::Time64Microsecond(value) => {
            Value::Integer((*value)?)
        }
        S::Float32(value) => Value::Float((*value)?.into()),
        S::Float64(value) => Value::Float((*value)?),
        S::Decimal128(digits, ..) => Value::Decimal((*digits)?),
        S::Utf8View(text) => Value::Text(text.as_deref()?.into()),
        S::BinaryView(bytes) | S::FixedSizeBinary(_, bytes) => {
            Value::Bytes(bytes.as_deref()?.into())
        }
        _ => return None,
    })
}

/// Returns the elements of a constant array, without the NULLs, if they have the type `ty`.
fn elements<'a>(expr: &'a Expr, ty: &DataType) -> Option<Vec<Value<'a>>> {
    let ScalarValue::List(list) = expr.as_literal()? else { return None };
    let is_alike = match (list.values().data_type(), ty) {
        (DataType::Utf8 | DataType::Utf8View, DataType::Utf8 | DataType::Utf8View) => true,
        (own, _) => {
            own == ty && keelstore_core::ColumnType::of_arrow(own).is_some() && !own.is_nested()
        }
    };
    let Value::List(mut all) = is_alike.then(|| Value::at(&**list, 0))? else { return None };
    all.retain(|it| *it != Value::Null);
    Some(all)
}

/// The start that every text which matches a LIKE pattern has.
fn start_of(pattern: &Expr) -> Option<Wanted<'_>> {
    let start = pattern.as_literal()?.try_as_str()??.split(['%', '_', '\\']).next()?;
    (!start.is_empty()).then_some(Wanted::StartingWith(start))
}

impl Subject {
    pub fn column(column: &keelstore_core::Column) -> Self {
        Self {
            expr: Expr::Column(datafusion::common::Column::from_name(&column.name)),
            ty: column.ty.arrow(),
        }
    }
    fn is(&self, expr: &Expr) -> bool {
        match expr {
            // An integer is compared with a wider one.
            Expr::Cast(cast)
                if self.ty.is_integer()
                    && cast.field.data_type().is_integer()
                    && *cast.expr == self.expr =>
            {
                true
            }
            _ => *expr == self.expr,
        }
    }

    pub fn wanted_by<'a>(&self, term: &'a Expr) -> Option<Wanted<'a>> {
        let only = |value| Some(Wanted::Values(vec![value]));
        match term {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                match (self.wanted_by(left)?, self.wanted_by(right)?) {
                    (Wanted::Values(mut all), Wanted::Values(more)) => {
                        all.extend(more);
                        Some(Wanted::Values(all))
                    }
                    _ => None,
                }
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                let (op, value) = match self.is(left) {
                    true => (*op, value(right)?),
                    false => (op.swap().filter(|_| self.is(right))?, value(left)?),
                };
                match (op, value) {
                    (Operator::Eq | Operator::IsNotDistinctFrom, value) => only(value),
                    (Operator::Gt, Value::Integer(it)) => {
                        Some(Wanted::From(Value::Integer(it.saturating_add(1))))
                    }
                    (Operator::Lt, Value::Integer(it)) => {
                        Some(Wanted::To(Value::Integer(it.saturating_sub(1))))
                    }
                    (Operator::Gt | Operator::GtEq, value) => Some(Wanted::From(value)),
                    (Operator::Lt | Operator::LtEq, value) => Some(Wanted::To(value)),
                    _ => None,
                }
            }
            Expr::InList(list) if !list.negated && self.is(&list.expr) => {
                list.list.iter().map(value).collect::<Option<_>>().map(Wanted::Values)
            }
            Expr::IsNull(inner) if self.is(inner) => only(Value::Null),
            Expr::Not(inner) if self.is(inner) => only(Value::Boolean(false)),
            Expr::Like(Like { negated: false, expr, pattern, case_insensitive: false, .. })
                if self.is(expr) =>
            {
                start_of(pattern)
            }
            _ if self.is(term) => only(Value::Boolean(true)),
            _ => match call_of(term).map(|(call, args)| (call.function.name, args))? {
                ("~~", [text, pattern]) if self.is(text) => start_of(pattern),
                ("starts_with" | "^@", [text, start]) if self.is(text) => {
                    start.as_literal()?.try_as_str()?.map(Wanted::StartingWith)
                }
                ("$any", [own, array, orders])
                    if self.is(own) && orders.as_literal() == Some(&EQUAL) =>
                {
                    let ty =
                        if let Expr::Cast(cast) = own { cast.field.data_type() } else { &self.ty };
                    elements(array, ty).map(Wanted::Values)
                }
                _ => None,
            },
        }
    }

    /// For an array: returns lists of values. An array that passes the term has an element of each list.
    pub fn elements_wanted_by<'a>(&self, term: &'a Expr) -> Option<Vec<Vec<Value<'a>>>> {
        let DataType::List(element) = &self.ty else { return None };
        let listed = |array| elements(array, element.data_type());
        match call_of(term).map(|(call, args)| (call.function.name, args))? {
            ("@>", [own, array]) | ("<@", [array, own]) if self.is(own) => {
                Some(listed(array)?.into_iter().map(|value| vec![value]).collect())
            }
            ("&&", [own, array] | [array, own]) if self.is(own) => Some(vec![listed(array)?]),
            ("$any", [one, own, orders]) if self.is(own) && orders.as_literal() == Some(&EQUAL) => {
                Some(vec![vec![value(one)?]])
            }
            _ => None,
        }
    }
}
