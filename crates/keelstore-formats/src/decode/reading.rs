//! Reads a field of a Debezium or Avro row by its logical type.

use std::collections::HashMap;

use arrow::datatypes::i256;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keelstore_core::{ColumnType, MICROS_PER_DAY, MICROS_RANGE, Value};
use serde::Deserialize;

use super::Decoder;
use super::changes::{Need, Wanted};
use super::fields::{Columns, Target};
use super::logical::Logical;
use super::rows::Rows;
use crate::convert::{describe_json_error, is_exact, json_items};
use crate::{Epoch, MessageOptions, Raw, convert};

/// What Debezium sends for a large value that an update has not changed.
const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// The placeholder in an array of UUIDs: the name-based UUID of the bytes of `PLACEHOLDER`.
const PLACEHOLDER_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
/// A timestamp this far from 1970, in whatever unit, is `infinity` or `-infinity`.
const INFINITE_TICKS: u64 = 9_223_372_036_000_000_000;
/// PostgreSQL's last date, in days. Infinite dates arrive as larger magnitudes, positive or
/// negative.
const FINITE_DAYS_MAX: u64 = 2_145_042_905;
/// PostgreSQL's last year. The text of an infinite date has a later year.
const FINITE_YEAR_MAX: u64 = 5_874_897;

/// How a row's fields are read.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    options: MessageOptions,
    is_key: bool,
    has_placeholders: bool,
}

impl Decoder<'_> {
    /// What a field with this target is read into, if anything.
    pub(super) fn target_to_read(
        &mut self,
        rows: &mut Rows,
        name: &str,
        mut target: Result<Target, String>,
        reading: Reading,
    ) -> Result<Option<Target>, String> {
        rows.is_former = false;
        if let Ok(Target::Former(column)) = target {
            (rows.is_former, target) = (true, Ok(Target::Column(column)));
        }
        Ok(match target {
            Ok(Target::Column(column)) if reading.is_key && self.columns.key.contains(&column) => {
                target.ok()
            }
            // Ignore a deleted row's other fields, because their values may not be real.
            _ if reading.is_key => None,
            Ok(Target::Column(column)) => {
                self.supplied.see(column);
                target.ok()
            }
            Ok(Target::New(_)) => target.ok(),
            target => {
                target?;
                self.count_ignored(name);
                None
            }
        })
    }
}

impl Reading {
    pub fn row(options: MessageOptions) -> Self {
        Self { options, is_key: false, has_placeholders: false }
    }

    pub fn change(options: MessageOptions) -> Self {
        Self { has_placeholders: true, ..Self::row(options) }
    }

    pub fn key(options: MessageOptions) -> Self {
        Self { is_key: true, ..Self::row(options) }
    }

    /// `target` is a column or a new field.
    pub fn set(
        self,
        rows: &mut Rows,
        columns: Columns,
        target: Target,
        raw: &Raw,
        logical: &Logical,
    ) -> Result<(), String> {
        let ty = target.json_type(columns.all);
        let is_unchanged = self.has_placeholders && is_placeholder(raw, ty);
        let column = match target {
            Target::Column(column) => column,
            Target::New(field) if !is_unchanged && *raw != Raw::Null => {
                let declared = logical.column_type().map(Wanted::declared);
                rows.need_column(
                    field,
                    declared.or(Wanted::of(&self.number(raw, logical).unwrap_or(raw.clone()))),
                );
                return Ok(());
            }
            _ => return Ok(()),
        };
        if is_unchanged {
            rows.set_unchanged(column);
            return Ok(());
        }
        let mut logical = logical;
        if columns.widens(column) && *raw != Raw::Null {
            let number = self.number(raw, logical);
            match logical.column_type().map(|own| ty.widened_for(&own)) {
                Some(Some(wide)) if wide != *ty => {
                    rows.need(Need::Wider(column, wide));
                    return Ok(());
                }
                None if rows.needs_wider(column, number.as_ref().unwrap_or(raw)) => return Ok(()),
                // The column holds whatever came, so a number in it needs no explanation.
                None if matches!(logical, Logical::Unknown) && *ty == ColumnType::Text => {
                    logical = &Logical::Plain
                }
                _ => {}
            }
        }
        match self.value(raw, logical, ty, columns.epoch_of(column)) {
            Ok(value) => rows.set_value(column, &value),
            Err(cause) => Err(rows.in_column(column, &cause)),
        }
    }

    /// The digits of a decimal that comes as bytes.
    fn number(self, raw: &Raw, logical: &Logical) -> Option<Raw<'static>> {
        let digits = match (raw, logical) {
            (Raw::Text(text), &Logical::Decimal { scale }) => {
                decimal(&BASE64_STANDARD.decode(&**text).ok()?, scale)
            }
            (Raw::Bytes(bytes), &Logical::Decimal { scale }) => decimal(bytes, scale),
            (Raw::Json(text), _) if self.options.is_debezium => variable_decimal(text),
            _ => None,
        };
        Some(Raw::Number(digits?.into()))
    }

    fn value<'a>(
        self,
        raw: &Raw<'a>,
        logical: &Logical,
        ty: &ColumnType,
        epoch: Option<Epoch>,
    ) -> Result<Value<'a>, String> {
        let is_debezium = self.options.is_debezium;
        let as_is = |raw: &Raw<'a>| {
            let value = convert(raw, ty, epoch.unwrap_or_default())?;
            match (raw, ty) {
                (
                    Raw::Number(digits) | Raw::Text(digits),
                    ColumnType::Decimal { .. } | ColumnType::Real,
                ) if is_debezium && !is_exact(digits.trim_ascii(), ty) => Err(format!(
                    "{raw} would be rounded in {ty}, so the original's type is wider; widen this one \
                     with ALTER TABLE … ALTER COLUMN … TYPE"
                )),
                _ => Ok(value),
            }
        };
        match (raw, logical, ty) {
(Raw::Json(_), _, _) if logical.hides_a_decimal() && !matches!(ty, ColumnType::Array(_)) => {
 Err("it holds a decimal with a negative scale or too many digits, which cannot be read as JSON".to_owned())
}
(Raw::Number(_), Logical::Duration, ColumnType::Text | ColumnType::Interval) => Err(format!(
 "{raw} is an interval as an approximate count; for its text, set the connector's \
                 interval.handling.mode=string, or make the column BIGINT"
)),
(Raw::Number(_), Logical::Unknown, ColumnType::Text | ColumnType::Time | ColumnType::Interval) if is_debezium => Err(format!(
 "{raw} may stand for an interval or a time; have the converter send schemas, set the \
                 connector's interval.handling.mode=string, or make the column a number"
)),
(Raw::Bytes(_), Logical::Decimal { .. }, _) => as_is(&self.number(raw, logical).ok_or("its decimal is out of range")?),
            (Raw::Json(text), _, ColumnType::Array(_)) if text.starts_with('[') => {
                let items = json_items(text, &ColumnType::Text).map_err(describe_json_error)?;
                self.value(&Raw::List(items), logical, ty, epoch).map(Value::into_owned)
            }
            (Raw::List(items), _, ColumnType::Array(element)) => {
                let logical = if let Logical::Array(items) = logical { items } else { logical };
                let item = |item: &Raw<'a>| match item {
                    Raw::Json(text) if text.starts_with('[') && !element.is_json() => {
                        Err("arrays have one dimension".to_owned())
                    }
                    _ => self.value(item, logical, element, epoch),
                };
                items.iter().map(item).collect::<Result<_, _>>().map(Value::List)
            }
            (Raw::Json(text), ..) if ty.is_number() || is_debezium && *ty == ColumnType::Text => {
                variable_decimal(text)
                    .map_or_else(|| as_is(raw), |digits| as_is(&Raw::Number(digits.into())))
            }
            (Raw::Text(text), &Logical::Decimal { scale }, _) => {
                let digits = decimal(&base64(raw, text)?, scale);
                as_is(&Raw::Number(digits.ok_or_else(|| format!("{raw} is out of range"))?.into()))
            }
            (Raw::Text(text), Logical::Bytes | Logical::Unknown, ColumnType::Bytea) => {
                Ok(Value::Bytes(base64(raw, text)?.into()))
            }
            (Raw::Text(text), Logical::Unknown, _)
                if ty.is_number() && base64(raw, text).is_ok() =>
            {
                let advice =
                    "without schemas, a decimal needs the connector's decimal.handling.mode=string";
                as_is(raw).map_err(|cause| format!("{cause}; {advice}"))
            }
            (Raw::Text(text), ..) if is_debezium && ty.is_time() => {
                let year =
                    text.trim_start_matches(['-', '+']).split('-').next().unwrap_or_default();
                let is_far = text.starts_with(['-', '+'])
                    && year.parse().is_ok_and(|year: u64| year > FINITE_YEAR_MAX);
                match text.strip_suffix('Z') {
                    _ if is_far || year == "infinity" => self.infinity(!text.starts_with('-'), ty),
                    // This is how `time.precision.mode=isostring` writes a date.
                    Some(date) if !date.contains('T') => as_is(&Raw::Text(date.to_owned().into())),
                    _ => as_is(raw),
                }
            }
            (Raw::Number(digits), Logical::TimeOfDay(unit), ColumnType::Text | ColumnType::Time) => {
                let micros = convert(raw, &ColumnType::Timestamp, *unit);
                let Ok(Value::Integer(micros @ 0..=MICROS_PER_DAY)) = micros else {
                    return Err(format!("{digits} is not a time of day"));
                };
                Ok(Value::Text(crate::interval::time_of_day_text(micros).into()))
            }
            (Raw::Number(digits), Logical::Days | Logical::Timestamp(_), ColumnType::Text) => {
                let Value::Integer(micros) =
                    self.time(digits, logical, &ColumnType::Timestamp, epoch)?
                else {
                    return as_is(raw);
                };
                as_is(&Raw::Time(micros.into()))
            }
            (Raw::Number(digits), ..) if ty.is_time() => self.time(digits, logical, ty, epoch),
            _ => as_is(raw),
        }
    }

    fn time(
        self,
        digits: &str,
        logical: &Logical,
        ty: &ColumnType,
        epoch: Option<Epoch>,
    ) -> Result<Value<'static>, String> {
        let (number, is_debezium) = (digits.parse::<i64>().ok(), self.options.is_debezium);
        let is_days =
            *logical == Logical::Days || *logical == Logical::Unknown && *ty == ColumnType::Date;
        let unit = if let Logical::Timestamp(unit) = logical { Some(*unit) } else { epoch };
        let converted = match number {
            Some(days) if is_days && is_debezium && days.unsigned_abs() > FINITE_DAYS_MAX => {
                return self.infinity(days > 0, ty);
            }
            Some(days) if is_days => convert(
                &Raw::Time(i128::from(days) * i128::from(MICROS_PER_DAY)),
                ty,
                Epoch::Micros,
            ),
            Some(ticks) if is_debezium && ticks.unsigned_abs() >= INFINITE_TICKS => {
                return self.infinity(ticks > 0, ty);
            }
            _ if unit.is_none() && is_debezium => Err(format!(
                "{digits} has no known unit; declare it, as in (at TIMESTAMP EPOCH 'us') or with the \
                 option epoch, or have the converter send schemas"
            )),
            _ => convert(&Raw::Number(digits.into()), ty, unit.unwrap_or_default()),
        };
        converted.map(Value::into_owned)
    }

    fn infinity(self, is_ahead: bool, ty: &ColumnType) -> Result<Value<'static>, String> {
        if !self.options.clamps_infinity {
            return Err(format!(
                "{}infinity is not a valid {ty}; the option infinity = 'clamp' stores the end of the \
                 year 9999, or the start of the year 1",
                if is_ahead { "" } else { "-" }
            ));
        }
        let micros = *if is_ahead { MICROS_RANGE.end() } else { MICROS_RANGE.start() };
        Ok(Value::Integer(if *ty == ColumnType::Date {
            micros.div_euclid(MICROS_PER_DAY)
        } else {
            micros
        }))
    }
}

fn is_placeholder(raw: &Raw, ty: &ColumnType) -> bool {
    match raw {
        Raw::Text(text)
            if *ty == ColumnType::Bytea && text.len() == PLACEHOLDER.len().div_ceil(3) * 4 =>
        {
            BASE64_STANDARD.decode(&**text).is_ok_and(|bytes| bytes == PLACEHOLDER.as_bytes())
        }
        Raw::Text(text) => text == PLACEHOLDER,
        Raw::Bytes(bytes) => *bytes == PLACEHOLDER.as_bytes(),
        Raw::Json(text) if text.len() > 16 * PLACEHOLDER.len() => false,
        // A PostgreSQL hstore value, whose placeholder is an entry of the map.
        Raw::Json(text) if text.starts_with('{') => {
            serde_json::from_str::<HashMap<&str, &str>>(text)
                .is_ok_and(|map| map.get(PLACEHOLDER) == Some(&PLACEHOLDER))
        }
        Raw::Json(text) => json_items(text, &ColumnType::Text)
            .is_ok_and(|items| is_placeholder(&Raw::List(items), ty)),
        Raw::List(items) => match (&items[..], ty) {
            ([Raw::Text(text)], _) if text == PLACEHOLDER_UUID => true,
            ([only], ColumnType::Array(element)) => is_placeholder(only, element),
            ([only], _) => is_placeholder(only, ty),
            _ => {
                let byte = |item: &Raw| {
                    if let Raw::Number(digits) = item { digits.parse().ok() } else { None }
                };
                items.iter().map(byte).eq(PLACEHOLDER.bytes().map(Some))
            }
        },
        _ => false,
    }
}

fn base64(raw: &Raw, text: &str) -> Result<Vec<u8>, String> {
    BASE64_STANDARD.decode(text).map_err(|_| format!("{raw} is not base64"))
}

/// Converts a variable-scale decimal such as `{"scale": 2, "value": "BAg="}` to decimal text. If it
/// came from Avro, the bytes are hexadecimal instead of base64.
fn variable_decimal(text: &str) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Scaled {
        scale: i32,
        value: String,
    }
    let Scaled { scale, value } = serde_json::from_str(text).ok()?;
    let bytes = match value.strip_prefix("\\x") {
        Some(digits) => hex::decode(digits).ok()?,
        None => BASE64_STANDARD.decode(value).ok()?,
    };
    decimal(&bytes, scale)
}

/// Formats a big-endian two's complement integer as a decimal with this scale.
fn decimal(bytes: &[u8], scale: i32) -> Option<String> {
    let mut wide = [if *bytes.first()? < 0x80 { 0 } else { 0xff }; 32];
    wide[32_usize.checked_sub(bytes.len())?..].copy_from_slice(bytes);
    let digits = i256::from_be_bytes(wide).to_string();
    let (sign, digits) = digits.strip_prefix('-').map_or(("", &*digits), |rest| ("-", rest));
    Some(match usize::try_from(scale) {
        Ok(0) => format!("{sign}{digits}"),
        Ok(scale @ ..=1000) => {
            let digits = format!("{digits:0>width$}", width = scale + 1);
            let (whole, fraction) = digits.split_at(digits.len() - scale);
            format!("{sign}{whole}.{fraction}")
        }
        _ => format!("{sign}{digits}e{}", -i64::from(scale)),
    })
}
