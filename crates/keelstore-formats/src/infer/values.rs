//! The type that all of one field's values fit.

use keelstore_core::ColumnType;

use crate::convert::{
    DECIMAL_SCALE_MAX, FLOAT_DIGITS_MAX, Marks, has_two_meanings, iso_time, plain_number,
};
use crate::{DateOrder, DecimalMark, Epoch, InputOptions, Raw, convert, excerpt};

/// Once a field has this many more plain texts than numbers and dates, the rest are not examined.
const TEXTS_LEAD_MAX: u64 = 1000;
const UNIT_SIGNS: [char; 8] = ['$', '€', '£', '¥', '₹', '₩', '₽', '%'];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Boolean,
    Number,
    Date,
    Timestamp,
    Uuid,
    Text,
    Json,
}

#[derive(Clone, Copy, Default)]
struct Digits {
    whole: usize,
    fraction: usize,
    significant: usize,
    is_past_bigint: bool,
    /// Whether any value has an exponent or is not finite.
    is_float: bool,
}

impl Digits {
    fn see(&mut self, plain: &str) {
        let digits = plain.trim_start_matches('-').split(['e', 'E']).next().unwrap_or_default();
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        self.is_float |= plain.contains(|char: char| char.is_ascii_alphabetic());
        self.is_past_bigint |= fraction.is_empty() && plain.parse::<i64>().is_err();
        self.whole = self.whole.max(whole.len());
        self.fraction = self.fraction.max(fraction.len());
        let significant = digits.trim_matches(['0', '.']).bytes().filter(u8::is_ascii_digit);
        self.significant = self.significant.max(significant.count());
    }

    fn ty(self) -> ColumnType {
        let fits_a_float = self.significant <= FLOAT_DIGITS_MAX;
        let scale = if self.fraction == 0 { 0 } else { self.fraction.max(2) };
        match self.whole + scale {
            _ if self.is_float || scale > DECIMAL_SCALE_MAX && fits_a_float => ColumnType::Double,
            _ if scale == 0 && !self.is_past_bigint => ColumnType::BigInt,
            // Use a generous precision, because later files may have larger values.
            0..=14 => ColumnType::Decimal { precision: 18, scale: scale as u8 },
            15..=38 => ColumnType::Decimal { precision: 38, scale: scale as u8 },
            _ => ColumnType::Text,
        }
    }
}

#[derive(Default)]
pub(super) struct Values {
    /// The type declared by a file in a typed format, such as Parquet.
    declared: Option<ColumnType>,
    /// A conflicting type declared by a later file.
    also_declared: Option<ColumnType>,
    kind: Option<Kind>,
    /// Whether any value is certainly a boolean. Otherwise `NO` could be a country code.
    has_a_sure_boolean: bool,
    digits: Digits,
    /// Whether any value has digit groups, like 192.168.100.101 or 555 123 456. Such a field counts
    /// as numeric only if some value has a fraction.
    has_groups: bool,
    marks: Marks,
    /// One example of an ambiguous number for each mark (point and comma). Only the other numbers
    /// can resolve them.
    open_numbers: Vec<String>,
    /// The error for the first value that is certainly a date, but whose day and month are
    /// ambiguous.
    open_date: Option<String>,
    date_order: Option<DateOrder>,
    /// The number of values that are numbers or dates, and of those that are plain text.
    typed: u64,
    texts: u64,
    first_text: Option<String>,
    has_other_texts: bool,
}

impl Values {
    pub fn declare(&mut self, ty: ColumnType) {
        if *self.declared.get_or_insert_with(|| ty.clone()) != ty {
            self.also_declared = Some(ty);
        }
    }

    pub fn see_unsigned(&mut self, value: u64) {
        self.digits.is_past_bigint |= i64::try_from(value).is_err();
    }

    fn is_surely_text(&self) -> bool {
        self.has_other_texts && self.texts > self.typed + TEXTS_LEAD_MAX
    }

    fn count(&mut self, kind: Kind, text: &str) {
        self.typed += u64::from(matches!(kind, Kind::Number | Kind::Date | Kind::Timestamp));
        if kind == Kind::Text {
            self.texts += 1;
            self.has_other_texts |= self.first_text.get_or_insert_with(|| text.to_owned()) != text;
        }
    }

    /// Names the value that makes the field text, if it would otherwise be numbers or dates.
    pub fn note(&self) -> Option<String> {
        let text = self.first_text.as_ref()?;
        let bare = text.trim_matches(|char| UNIT_SIGNS.contains(&char)).trim();
        let is_amount = bare != text
            && [DecimalMark::Point, DecimalMark::Comma]
                .iter()
                .any(|mark| plain_number(bare, *mark).is_some());
        let advice = match self.has_other_texts {
            _ if is_amount => "a number cannot have a currency or percent sign",
            false if self.typed > 0 => {
                "the option null reads it as NULL in CSV, and a row of totals must be removed"
            }
            true if self.typed > self.texts => "most other values are numbers or dates",
            _ => return None,
        };
        Some(format!("the value \"{}\" makes it TEXT; {advice}", excerpt(text)))
    }

    fn join(&mut self, kind: Kind) {
        self.kind = Some(match (self.kind.unwrap_or(kind), kind) {
            (known, kind) if known == kind => kind,
            (Kind::Json, _) | (_, Kind::Json) => Kind::Json,
            (Kind::Date | Kind::Timestamp, Kind::Date | Kind::Timestamp) => Kind::Timestamp,
            _ => Kind::Text,
        });
    }

    pub fn see_json(&mut self, raw: &Raw, options: &InputOptions) {
        let kind = match raw {
            Raw::Null => return,
            Raw::Boolean(_) => {
                self.has_a_sure_boolean = true;
                Kind::Boolean
            }
            Raw::Number(digits) => {
                self.digits.see(digits);
                Kind::Number
            }
            Raw::Text(_) if self.is_surely_text() => return,
            Raw::Text(text) => self.kind_of_string(text.trim(), options),
            _ => Kind::Json,
        };
        self.count(kind, if let Raw::Text(text) = raw { text } else { "" });
        self.join(kind);
    }

    pub fn see_cell(&mut self, text: &str, options: &InputOptions) {
        if self.is_surely_text() {
            return;
        }
        let text = text.trim();
        let is = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        let kind = if is(&["true", "false", "yes", "no"]) {
            self.has_a_sure_boolean |= !is(&["no"]);
            Kind::Boolean
        } else if ["NaN", "Infinity", "-Infinity", "inf", "-inf"].contains(&text) {
            self.digits.is_float = true;
            Kind::Number
        } else if self.see_number(text, options.decimal) {
            Kind::Number
        } else {
            self.kind_of_string(text, options)
        };
        self.count(kind, text);
        self.join(kind);
    }

    fn see_number(&mut self, text: &str, given: Option<DecimalMark>) -> bool {
        // Not a number: converting it would lose the plus sign of a telephone number, or the
        // leading zeros of a code.
        if matches!(text.as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9' | b' ', ..]) {
            return false;
        } else if given.is_none() && has_two_meanings(text) {
            if self.open_numbers.iter().all(|known| known.contains(',') != text.contains(',')) {
                self.open_numbers.push(text.to_owned());
            }
            return true;
        }
        let either = [DecimalMark::Point, DecimalMark::Comma];
        let marks = given.as_ref().map_or(&either[..], std::slice::from_ref);
        let Some(plain) = marks.iter().find_map(|&mark| plain_number(text, mark)) else {
            return false;
        };
        self.marks.see(text);
        self.has_groups |= given.is_none() && text.contains(['.', ' ']) && !plain.contains('.');
        self.digits.see(&plain);
        // Text like 12E34 is more likely a code than a number.
        !plain.contains(['e', 'E']) || text.contains(['.', ',', '-', '+'])
    }

    fn kind_of_string(&mut self, text: &str, options: &InputOptions) -> Kind {
        let fits = |text: &str, ty| convert(&Raw::Text(text.into()), &ty, Epoch::default()).is_ok();
        let of_iso = |iso: &str| match iso.len() {
            10 if fits(iso, ColumnType::Date) => Some(Kind::Date),
            _ => fits(iso, ColumnType::TimestampTz).then_some(Kind::Timestamp),
        };
        if text.len() == 36 && fits(text, ColumnType::Uuid) {
            return Kind::Uuid;
        } else if text.parse::<f64>().is_ok() {
            return Kind::Text;
        } else if let Some(kind) = of_iso(text) {
            return kind;
        }
        match iso_time(text, options.date_order) {
            Ok(None) => Kind::Text,
            Ok(Some((iso, order))) => {
                if order.is_some_and(|order| *self.date_order.get_or_insert(order) != order) {
                    self.open_date.get_or_insert_with(|| {
                        format!(
                            "{text:?}: earlier dates have the day and the month in the other order"
                        )
                    });
                }
                of_iso(&iso).unwrap_or(Kind::Text)
            }
            Err(cause) if cause.contains("date_order") => {
                self.open_date.get_or_insert_with(|| format!("{text:?}: {cause}"));
                Kind::Date
            }
            Err(_) => Kind::Text,
        }
    }

    fn may_be_codes(&self) -> bool {
        self.has_groups && self.digits.fraction == 0
    }

    pub fn marks(&self) -> Option<Marks> {
        (self.kind == Some(Kind::Number) && !self.may_be_codes()).then_some(self.marks)
    }

    /// Returns the inferred type. `marks` are the decimal marks seen in all numeric fields.
    pub fn ty(mut self, marks: Marks, expects_points: bool) -> Result<ColumnType, String> {
        let (may_be_codes, differ) = (self.may_be_codes(), "so make the table with CREATE TABLE");
        let places = self.digits.fraction.max(if self.open_numbers.is_empty() { 0 } else { 3 });
        if let (Some(one), Some(other)) = (&self.declared, self.also_declared) {
            return Err(format!("it is {one} in one file and {other} in another, {differ}"));
        }
        Ok(match (self.declared, self.kind, self.open_date) {
            (Some(ty @ ColumnType::Decimal { scale, .. }), ..) if places > scale.into() => {
                return Err(format!(
                    "it is {ty} in one file and has more places in another, {differ}"
                ));
            }
            (Some(ColumnType::BigInt), None, _) if self.digits.is_past_bigint => {
                ColumnType::Decimal { precision: 20, scale: 0 }
            }
            (Some(declared), ..) => declared,
            (_, Some(Kind::Number), _) if may_be_codes => ColumnType::Text,
            (_, Some(Kind::Date | Kind::Timestamp), Some(cause)) => return Err(cause),
            (_, Some(Kind::Boolean), _) if self.has_a_sure_boolean => ColumnType::Boolean,
            (_, Some(Kind::Number), _) => {
                for text in &self.open_numbers {
                    let plain = marks.settle(text.into(), expects_points);
                    self.digits.see(&plain.map_err(|cause| format!("{text:?}: {cause}"))?);
                    self.digits.whole = self.digits.whole.max(6);
                }
                self.digits.ty()
            }
            (_, Some(Kind::Date), _) => ColumnType::Date,
            (_, Some(Kind::Timestamp), _) => ColumnType::TimestampTz,
            (_, Some(Kind::Uuid), _) => ColumnType::Uuid,
            (_, Some(Kind::Json), _) => ColumnType::Json,
            (_, Some(Kind::Text | Kind::Boolean) | None, _) => ColumnType::Text,
        })
    }
}
