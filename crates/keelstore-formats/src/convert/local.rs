//! Values as people write them in CSV and JSON: `1.234,5`, `4 Mar 2026 1:30 PM`.
//!
//! Each value is rewritten in the standard spelling and then converted as usual. An ambiguous value
//! is refused with an error that names it.

mod dates;
mod numbers;

use keelstore_core::{ColumnType, Value};

use super::{Converted, Raw, describe, to_type};
use crate::{DateOrder, DecimalMark, Epoch};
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
    /// Like [`super::convert`], but also accepts local spellings.
    #[inline]
    pub fn convert<'a>(
        self,
        raw: &Raw<'a>,
        ty: &ColumnType,
        epoch: Option<Epoch>,
    ) -> Result<Value<'a>, String> {
        let usual = to_type(raw, ty, epoch.unwrap_or_default());
        let converted = match raw {
            Raw::Text(text) if ty.is_number() && (usual.is_err() || self.decimal.is_some()) => {
                self.number(text.trim(), ty, usual)
            }
            Raw::Text(text) if ty.is_time() && usual.is_err() => self.time(text.trim(), ty, usual),
            Raw::Text(text) if ty.is_time() && epoch.is_none() && dates::is_compact(text) => Err(
                "it may be a date or a count; write it like 2026-03-04, or give the option epoch"
                    .into(),
            ),
            _ => usual,
        };
        converted.map_err(|cause| describe(raw, ty, &cause.text))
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

    fn time<'a>(self, text: &str, ty: &ColumnType, usual: Converted<'a>) -> Converted<'a> {
        match iso_time(text, self.date_order)? {
            Some(iso) => super::time::convert(&iso, ty, Epoch::default()),
            None => usual,
        }
    }
}
