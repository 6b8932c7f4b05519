//! Converts between a table's columns as they are stored, and the values of expressions.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, lit};
use keelstore_core::{
    CHAR_LENGTH_MAX, Column, ColumnBuilder, ColumnId, ColumnType, Error, Modifier, Result, Value,
};

use super::type_name::TypeName;
use super::{Binder, Shown, Size, Typed};
use crate::common::error::from_datafusion;
use crate::postgres_semantics::types::{Category, Coercion, Type};

fn size_of(column: &Column) -> Option<Size> {
    match column.modifier {
        Some(Modifier::Varchar(length) | Modifier::Char(length)) => Some(Size::Length(length)),
        Some(Modifier::Precision(places)) => Some(Size::Precision(places)),
        _ => matches!(column.ty.scalar(), ColumnType::Decimal { .. }).then_some(Size::Digits),
    }
}

impl Typed {
    /// The column that CREATE TABLE … AS makes for this value.
    pub(super) fn column(&self, id: ColumnId, name: &str) -> Result<Column> {
        let size = if let Shown::Sized(size) = self.shown { Some(size) } else { None };
        let (scalar, modifier) = match (self.ty.innermost(), size) {
            (ty, _) if ty.is_numeric() && self.shown == Shown::BigInt => {
                (Some(ColumnType::BigInt), None)
            }
            // The digits of a computed value must not limit the rows that are written later.
            (Type::Numeric, _) | (Type::Decimal { .. }, None) => (Some(ColumnType::Numeric), None),
            (Type::Enum(own), _) => (Some(ColumnType::Text), Some(Modifier::Enum(own.clone()))),
            (Type::Char, Some(Size::Length(length @ ..=CHAR_LENGTH_MAX))) => {
                (Some(ColumnType::Text), Some(Modifier::Char(length)))
            }
            (Type::Text, Some(Size::Length(length))) => {
                (Some(ColumnType::Text), Some(Modifier::Varchar(length)))
            }
            (Type::Interval, _) => (Some(ColumnType::Interval), None),
            (ty, size) => {
                let places = if let Some(Size::Precision(places)) = size {
                    Some(Modifier::Precision(places))
                } else {
                    None
                };
                (ty.column_type().or((*ty == Type::Time).then_some(ColumnType::Time)), places)
            }
        };
        let ty = match (scalar, self.ty.dimensions()) {
            (Some(scalar), 0) => scalar,
            (Some(scalar), 1) => ColumnType::Array(Box::new(scalar)),
            _ => {
                return Err(Error::unsupported(format!(
                    "column {name:?}: a table cannot store this {}; cast it to JSON or TEXT",
                    self.ty
                )));
            }
        };
        Ok(Column { modifier, ..Column::new(id, name, ty) })
    }
}

impl Binder<'_> {
    /// The value of a column whose stored cells `cells` gives.
    pub(super) fn of_stored(&mut self, cells: Expr, column: &Column) -> Typed {
        let ty = Type::of_column(column);
        let value = match column.ty.is_stored_as_text() {
            true => {
                self.internal("$cast", vec![Typed::new(cells, ty.map_leaves(&|_| Type::Text))], ty)
            }
            false => Typed::new(cells, ty),
        };
        let plain =
            if *column.ty.scalar() == ColumnType::Numeric { Shown::AnyDigits } else { Shown::AsIs };
        Typed { shown: size_of(column).map_or(plain, Shown::Sized), ..value }
    }

    pub(super) fn stored_constant(&mut self, value: &Value, column: &Column) -> Result<Typed> {
        let cell =
            ScalarValue::try_from_array(&ColumnBuilder::collect(&column.ty, [value.clone()]), 0);
        Ok(self.of_stored(lit(cell.map_err(from_datafusion)?), column))
    }

    /// The value that a column has once `value` was assigned to it.
    pub(super) fn once_stored(&mut self, value: Typed, column: &Column) -> Result<Typed> {
        let size = match size_of(column) {
            Some(Size::Length(length)) => Some((length.into(), 0)),
            Some(Size::Precision(places)) => Some((places.into(), 0)),
            _ => None,
        };
        let value = self.cast_as_written(
            value,
            &TypeName { size, ..TypeName::plain(Type::of_column(column)) },
        )?;
        Ok(Typed { shown: size_of(column).map_or(Shown::AsIs, Shown::Sized), ..value })
    }

    /// Prepares a value so that the input conversion stores it in `column` as PostgreSQL would.
    /// Where that conversion is enough, no cast is added, because its errors identify the record.
    pub(super) fn assigned(&mut self, mut value: Typed, column: &ColumnType) -> Result<Typed> {
        let (from, to) = (value.ty.innermost().clone(), Type::from(column));
        let is_time = matches!(to.innermost().category(), Category::Time | Category::Span);
        let is_cast = match value.ty.coercion_to(&to) {
            _ if matches!(value.expr, Expr::Placeholder(_)) => true,
            // A transform's values are converted by the same rules as any source's input.
            _ if self.path.is_none() && from.column_type().is_some() => false,
            _ if matches!(from, Type::Unknown | Type::Text) => {
                is_time && value.ty.coercion_to(&to).is_some()
            }
            Some(Coercion::Implicit | Coercion::Assignment) => {
                from.digits().is_none() || to.innermost().digits().is_none()
            }
            _ => false,
        };
        if is_cast {
            value = self.cast(value, &to)?;
        }
        let readable = value.ty.map_leaves(&|leaf| match leaf {
            Type::Numeric if is_time => Type::Decimal { precision: 38, scale: 9 },
            Type::Numeric | Type::Unknown | Type::Time | Type::Interval => Type::Text,
            other => other.clone(),
        });
        self.cast(value, &readable)
    }
}
