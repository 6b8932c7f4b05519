//! Values as people write them in CSV and JSON: `1.234,5`, `4 Mar 2026 1:30 PM`.
//!
//! Each value is rewritten in the standard spelling and then converted as usual. An ambiguous value
//! is refused with an error that names it.

mod dates;
mod numbers;

use keelstore_core::{Column, ColumnType, Value};

use super::{Cause, Converted, Raw, describe, to_type};
use crate::{Conventions, DateOrder, DecimalMark, Epoch};
pub(crate) use dates::iso_time;
pub(crate) use numbers::{Marks, has_two_meanings, plain_number};

#[derive(Clone, Copy, Default)]
pub(crate) struct Local {
    pub decimal: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    /// Whether decimal commas are detected without the `decimal` option. This is set only for CSV,
    /// where `1.234` is interpreted from the file's other numbers. In other formats, accepting
    /// `1,5` would mean misreading `1.234`.
    pub finds_commas: bool,
}

impl Local {
    /// Like [`super::convert`], but also accepts local spellings. They must agree with those `seen`
    /// before.
    #[inline]
    pub fn convert<'a>(
        self,
        raw: &Raw<'a>,
        column: &Column,
        epoch: Option<Epoch>,
        seen: &mut Conventions,
    ) -> Result<Value<'a>, String> {
        let ty = &column.ty;
        let usual = to_type(raw, ty, epoch.unwrap_or_default());
        let converted = match raw {
            Raw::Text(text) if ty.is_number() && (usual.is_err() || self.decimal.is_some()) => {
                self.number(text.trim(), ty, usual).and_then(|value| self.see_mark(text, seen).map(|()| value))
            }
            Raw::Text(text) if seen.decimal != Some(DecimalMark::Point) && ty.is_number() && !ty.is_integer() => {
                self.see_mark(text, seen).and(usual)
            }
            Raw::Text(text) if ty.is_time() && *ty != ColumnType::Date && epoch.is_none() && dates::is_compact(text) => Err(
                "it may be a date or a count; write it like 2026-03-04, or give the option epoch".into(),
            ),
            Raw::Text(text) if ty.is_time() && usual.is_err() => self.time(text.trim(), column, usual, seen),
            _ => usual,
        };
        converted.map_err(|cause| describe(raw, ty, &cause.text))
    }

    fn see_mark(self, number: &str, seen: &mut Conventions) -> Result<(), Cause> {
        let mut marks = Marks::default();
        if self.finds_commas && self.decimal.is_none() {
            marks.see(number.trim());
        }
        Ok(marks.only().map_or(Ok(()), |mark| seen.see_mark(mark))?)
    }

    fn number<'a>(self, text: &str, ty: &ColumnType, usual: Converted<'a>) -> Converted<'a> {
        let plain = match self.decimal {
            Some(mark) => plain_number(text, mark),
            None if has_two_meanings(text) && text.contains(',') => {
                return Err(numbers::TWO_MEANINGS.into());
            }
            None => match [DecimalMark::Point, DecimalMark::Comma].map(|it| plain_number(text, it))
            {
                [None, Some(_)] if !self.finds_commas => {
                    return Err("outside CSV it needs the option decimal = 'comma'".into());
                }
                [point, comma] => point.or(comma),
            },
        };
        match plain {
            Some(plain) => super::number::convert(&plain, ty, false),
            None if self.decimal == Some(DecimalMark::Comma) && text.contains('.') => {
                Err("with the option decimal = 'comma', a point parts only thousands".into())
            }
            None => usual,
        }
    }

    fn time<'a>(
        self,
        text: &str,
        column: &Column,
        usual: Converted<'a>,
        seen: &mut Conventions,
    ) -> Converted<'a> {
        let Some((iso, order)) = iso_time(text, self.date_order)? else { return usual };
        let value = super::time::convert(&iso, &column.ty, Epoch::default())?;
        order.map_or(Ok(()), |order| seen.see_order(&column.name, order))?;
        Ok(value)
    }
}
