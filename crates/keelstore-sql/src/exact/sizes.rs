//! Casts to `VARCHAR(n)`, `CHAR(n)` and a bare `NUMERIC`. No column has these types, but drivers
//! and people write them, so each becomes a cast to one of ours.

use std::ops::ControlFlow::{self, Break, Continue};

use datafusion::sql::sqlparser::ast::ArrayElemTypeDef::SquareBracket;
use datafusion::sql::sqlparser::ast::{
    CastKind, CharacterLength, DataType, ExactNumberInfo, Expr, Value,
};
use keelstore_core::{ColumnType, Value as Cell};
use keelstore_formats::{Epoch, Raw, convert};

use crate::parse::{column_type, number_type};

/// Of a bare NUMERIC, unless a literal has more.
const PLACES: u8 = 10;

pub(super) fn mend(expr: &mut Expr) -> ControlFlow<&'static str> {
    if let Expr::TypedString(typed) = expr
        && column_type(&typed.data_type).is_err()
    {
        *expr = Expr::Cast {
            kind: CastKind::DoubleColon,
            expr: Box::new(Expr::Value(typed.value.clone())),
            data_type: typed.data_type.clone(),
            array: false,
            format: None,
        };
    }
    let Expr::Cast { expr: inner, data_type, .. } = expr else { return Continue(()) };
    let (ty, is_array) = match data_type {
        DataType::Array(SquareBracket(element, _)) => (&mut **element, true),
        other => (other, false),
    };
    if matches!(
        ty,
        DataType::Numeric(ExactNumberInfo::None) | DataType::Decimal(ExactNumberInfo::None)
    ) {
        let Some(places) = places(inner) else {
            return Break(
                "a NUMERIC is past the limit of 38 places; give its digits, or use a float",
            );
        };
        *ty = DataType::Decimal(ExactNumberInfo::PrecisionAndScale(38, places.max(PLACES).into()));
    } else if let Some(length) = length(ty) {
        *ty = DataType::Text;
        if fits(inner, length, is_array) {
            return Continue(());
        } else if is_array {
            return Break("cutting the elements of an array is not supported; cast it to TEXT[]");
        }
        let number = |number: u64| Box::new(Expr::value(Value::Number(number.to_string(), false)));
        *expr = Expr::Substring {
            expr: Box::new(std::mem::replace(expr, Expr::value(Value::Null))),
            substring_from: Some(number(1)),
            substring_for: Some(number(length)),
            special: false,
            shorthand: false,
        };
    }
    Continue(())
}

/// In characters.
fn length(ty: &DataType) -> Option<u64> {
    use DataType::{Char, Character, CharacterVarying, Varchar};
    match ty {
        Char(None) | Character(None) => Some(1),
        Char(Some(size))
        | Character(Some(size))
        | Varchar(Some(size))
        | CharacterVarying(Some(size)) => match size {
            CharacterLength::IntegerLength { length, unit: None } => Some(*length),
            _ => None,
        },
        _ => None,
    }
}

/// Whether it is a literal or a parameter that needs no cutting.
fn fits(expr: &Expr, length: u64, is_array: bool) -> bool {
    let is_short = |text: &str| text.chars().count() as u64 <= length;
    match expr {
        Expr::Nested(inner) => fits(inner, length, is_array),
        // A parameter's own type.
        Expr::Cast { expr, data_type: DataType::Array(SquareBracket(element, _)), .. } => {
            **element == DataType::Text && fits(expr, length, is_array)
        }
        Expr::Array(array) => is_array && array.elem.iter().all(|item| fits(item, length, false)),
        Expr::Value(value) => match &value.value {
            Value::Null | Value::Placeholder(_) => true,
            Value::SingleQuotedString(text) if is_array => {
                let texts = ColumnType::Array(Box::new(ColumnType::Text));
                match convert(&Raw::Text(text.as_str().into()), &texts, Epoch::Millis) {
                    Ok(Cell::List(items)) => items.iter().all(|item| match item {
                        Cell::Text(text) => is_short(text),
                        _ => true,
                    }),
                    // The cast will say what is wrong with it.
                    _ => true,
                }
            }
            Value::SingleQuotedString(text) => is_short(text),
            _ => false,
        },
        _ => false,
    }
}

/// The most that a literal has, or an array of them; `None` if no decimal has so many.
fn places(expr: &Expr) -> Option<u8> {
    let text = match expr {
        Expr::Nested(expr) | Expr::UnaryOp { expr, .. } | Expr::Cast { expr, .. } => {
            return places(expr);
        }
        Expr::Array(array) => {
            return array.elem.iter().try_fold(0, |most: u8, item| Some(most.max(places(item)?)));
        }
        Expr::Value(value) => match &value.value {
            Value::Number(text, _) | Value::SingleQuotedString(text) => text,
            _ => return Some(0),
        },
        _ => return Some(0),
    };
    let mut most = 0;
    for number in text.split(['{', '}', '[', ']', ',', '"', ' ']) {
        if number.parse::<f64>().is_ok()
            && let ColumnType::Decimal { scale, .. } = number_type(number)?
        {
            most = scale.max(most);
        }
    }
    Some(most)
}
