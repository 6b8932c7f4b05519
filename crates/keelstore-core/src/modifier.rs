//! Type modifiers. A modifier restricts a column's values, and does not change how they are stored.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use serde::{Deserialize, Serialize};

use crate::{ColumnBuilder, ColumnType, MICROS_RANGE, Result, SqlState, Value, Violation};

/// The longest `CHAR(n)`. Every value is padded to that length, however short its input was.
pub const CHAR_LENGTH_MAX: u32 = 1024;
/// PostgreSQL counts timestamps from the year 2000, and rounds halves away from that origin.
const YEAR_2000_MICROS: i64 = 946_684_800_000_000;

/// For an array column, the modifier applies to each element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Modifier {
    /// Text of at most this many characters.
    Varchar(u32),
    /// Text that is padded with spaces to this many characters.
    Char(u32),
    /// A time or a timestamp with this many decimal places in its seconds.
    Precision(u8),
    Enum(Arc<EnumType>),
}

/// Each column has its own copy of its enum, so that backups and replica tables have it too.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EnumType {
    pub name: String,
    /// In ascending order.
    pub labels: Vec<String>,
}

impl EnumType {
    /// Whether `later` is this type, perhaps with more labels.
    pub fn leads_to(&self, later: &Self) -> bool {
        let mut rest = later.labels.iter();
        self.name == later.name && self.labels.iter().all(|own| rest.any(|label| label == own))
    }

    /// Returns the place of a label in the type's order.
    pub fn place_of(&self, label: &str) -> Result<usize> {
        self.labels.iter().position(|own| own == label).ok_or_else(|| {
            let label = &label[..label.floor_char_boundary(80)];
            SqlState::InvalidTextRepresentation
                .error(format!("{label:?} is not a value of the enum {:?}", self.name))
        })
    }
}

fn round_micros(micros: i64, origin: i64, places: u8) -> i64 {
    let (unit, since) = (10_i64.pow(6 - u32::from(places)), micros - origin);
    origin + (since + since.signum() * unit / 2) / unit * unit
}

/// Rounds a time of day that is written as `HH:MM:SS` with an optional fraction.
fn round_time(text: &str, places: u8) -> Option<String> {
    let (whole, fraction) = text.split_once('.')?;
    let seconds =
        whole.split(':').try_fold(0, |sum, part| Some(sum * 60 + part.parse::<i64>().ok()?))?;
    let micros = seconds * 1_000_000 + format!("{fraction:0<6}").parse::<i64>().ok()?;
    let micros = round_micros(micros, 0, places);
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let text =
        format!("{:02}:{:02}:{:02}.{fraction:06}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    Some(text.trim_end_matches('0').trim_end_matches('.').to_owned())
}

impl Modifier {
    pub(crate) fn suits(&self, ty: &ColumnType) -> bool {
        use ColumnType::{Text, Time, Timestamp, TimestampTz};
        match (self, ty.scalar()) {
            (Self::Varchar(1..) | Self::Char(1..=CHAR_LENGTH_MAX) | Self::Enum(_), Text) => true,
            (Self::Precision(places), Time | Timestamp | TimestampTz) => *places < 6,
            _ => false,
        }
    }

    /// Whether each value that `from` allows is unchanged, and means the same, under `to`.
    pub fn widens(from: Option<&Self>, to: Option<&Self>) -> bool {
        match (from, to) {
            (Some(Self::Varchar(from)), Some(Self::Varchar(to))) => from <= to,
            (Some(Self::Precision(from)), Some(Self::Precision(to))) => from <= to,
            (Some(Self::Enum(from)), Some(Self::Enum(to))) => from.leads_to(to),
            (Some(Self::Char(_)), _) | (_, Some(_)) => from == to,
            (_, None) => true,
        }
    }

    /// Pads or rounds a value. Fails if it is too long, or is not one of the labels.
    pub fn apply<'a>(&self, value: Value<'a>) -> Result<Value<'a>> {
        Ok(match (self, value) {
            (_, Value::List(items)) => {
                Value::List(items.into_iter().map(|item| self.apply(item)).collect::<Result<_>>()?)
            }
            (&Self::Varchar(length) | &Self::Char(length), Value::Text(text)) => {
                let (length, is_padded) = (length as usize, matches!(self, Self::Char(_)));
                Value::Text(match text.char_indices().nth(length) {
                    None if is_padded => format!("{text:length$}").into(),
                    None => text,
                    // As in PostgreSQL, excess spaces are cut off.
                    Some((end, _)) if text[end..].bytes().all(|byte| byte == b' ') => {
                        text[..end].to_owned().into()
                    }
                    Some(_) => {
                        let name = if is_padded { "CHAR" } else { "VARCHAR" };
                        return Err(SqlState::StringDataRightTruncation
                            .error(format!("the value is too long for {name}({length})")));
                    }
                })
            }
            (Self::Enum(own), Value::Text(label)) => {
                own.place_of(&label).map(|_| Value::Text(label))?
            }
            (&Self::Precision(places), Value::Text(time)) => {
                Value::Text(round_time(&time, places).map_or(time, Into::into))
            }
            (&Self::Precision(places), Value::Integer(micros)) => {
                let rounded = round_micros(micros, YEAR_2000_MICROS, places);
                if !MICROS_RANGE.contains(&rounded) {
                    return Err(
                        SqlState::DatetimeFieldOverflow.error("it is rounded past the year 9999")
                    );
                }
                Value::Integer(rounded)
            }
            (_, other) => other,
        })
    }

    /// A quick test for the usual case, in which [`Self::apply`] would change nothing.
    fn keeps_all(&self, values: &dyn Array) -> bool {
        match (self, values.as_string_view_opt()) {
            (&Self::Varchar(length), Some(texts)) => texts.lengths().all(|bytes| bytes <= length),
            (&Self::Char(length), Some(texts)) => {
                texts.iter().flatten().all(|text| text.len() == length as usize && text.is_ascii())
            }
            (Self::Enum(own), Some(texts)) if texts.len() > own.labels.len() => {
                let labels: HashSet<_> = own.labels.iter().map(String::as_str).collect();
                texts.iter().flatten().all(|text| labels.contains(text))
            }
            _ => false,
        }
    }

    /// Applies the modifier of a column to plain values. A value that it refuses becomes NULL.
    pub(crate) fn applied_to(
        &self,
        name: &str,
        ty: &ColumnType,
        values: &ArrayRef,
    ) -> (ArrayRef, Vec<Violation>) {
        if self.keeps_all(values) {
            return (values.clone(), Vec::new());
        }
        let mut violations = Vec::new();
        let cell = |row| {
            self.apply(Value::at(values, row)).unwrap_or_else(|error| {
                violations
                    .push(Violation::of_error(row, error.at(format_args!("column {name:?}"))));
                Value::Null
            })
        };
        (ColumnBuilder::collect(ty, (0..values.len()).map(cell)), violations)
    }
}
