//! `to_char` and `to_number` with PostgreSQL's patterns for numbers, in the C locale.

use keelstore_core::{Error, Result, SqlState};

use crate::postgres_semantics::functions::cast::unreadable;
use crate::postgres_semantics::functions::time::{ordinal_suffix, roman};
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::{Datum, Numeric, Rounding, Type};

#[derive(Clone, Copy, PartialEq)]
enum Item {
    Digit {
        is_zero: bool,
    },
    Point,
    Group,
    /// `S`, a sign that is written directly next to the number.
    Sign,
    /// `MI`, `PL` and `SG`: signs that stay at their position in the pattern.
    FixedSign {
        minus: bool,
        plus: bool,
    },
    Brackets,
    Currency,
    Shift,
    Roman {
        is_upper: bool,
    },
    Ordinal {
        is_upper: bool,
    },
    Exponent,
    Fill,
    Literal(char),
}

const WORDS: [(&str, Item); 17] = [
    ("9", Item::Digit { is_zero: false }),
    ("0", Item::Digit { is_zero: true }),
    (".", Item::Point),
    ("D", Item::Point),
    (",", Item::Group),
    ("G", Item::Group),
    ("SG", Item::FixedSign { minus: true, plus: true }),
    ("S", Item::Sign),
    ("MI", Item::FixedSign { minus: true, plus: false }),
    ("PL", Item::FixedSign { minus: false, plus: true }),
    ("PR", Item::Brackets),
    ("L", Item::Currency),
    ("V", Item::Shift),
    ("RN", Item::Roman { is_upper: true }),
    ("TH", Item::Ordinal { is_upper: true }),
    ("EEEE", Item::Exponent),
    ("FM", Item::Fill),
];

struct Pattern {
    items: Vec<Item>,
    /// The number of digits before the point; `places` is the number after it. Digits after a `V`
    /// count as before the point.
    whole: usize,
    places: usize,
    shift: usize,
}

impl Pattern {
    fn read(mut text: &str) -> Result<Self> {
        let (mut items, mut is_quoted) = (Vec::new(), false);
        while let Some(letter) = text.chars().next() {
            let is_next =
                |word: &str| text.starts_with(word) || text.starts_with(&word.to_lowercase());
            let (mut taken, found) =
                (letter.len_utf8(), WORDS.iter().find(|it| !is_quoted && is_next(it.0)));
            match (found, text[taken..].chars().next()) {
                (Some(&(word, item)), _) => {
                    let is_upper = letter.is_uppercase();
                    items.push(match item {
                        Item::Roman { .. } => Item::Roman { is_upper },
                        Item::Ordinal { .. } => Item::Ordinal { is_upper },
                        other => other,
                    });
                    taken = word.len();
                }
                (None, Some(next)) if letter == '\\' && (is_quoted || next == '"') => {
                    items.push(Item::Literal(next));
                    taken += next.len_utf8();
                }
                _ if letter == '"' => is_quoted ^= true,
                _ => items.push(Item::Literal(letter)),
            }
            text = &text[taken..];
        }
        let digits_after = |mark: Item| {
            let after = items.iter().skip_while(|&&item| item != mark);
            after.filter(|item| matches!(item, Item::Digit { .. })).count()
        };
        let count = |wanted: Item| items.iter().filter(|&&item| item == wanted).count();
        if count(Item::Point) + count(Item::Shift) > 1 || count(Item::Sign) > 1 {
            return Err(
                SqlState::SyntaxError.error("a number's pattern has one point and one sign")
            );
        }
        let all = count(Item::Digit { is_zero: true }) + count(Item::Digit { is_zero: false });
        let (places, shift) = (digits_after(Item::Point), digits_after(Item::Shift));
        Ok(Self { whole: all - places, places, shift, items })
    }

    fn has(&self, item: Item) -> bool {
        self.items.contains(&item)
    }

    fn scientific(&self, value: &Numeric) -> String {
        let Some(finite) = value.finite() else {
            return format!(" {}.{}", "#".repeat(self.whole), "#".repeat(self.places + 4));
        };
        let exponent = if value.sign() == 0.0 { 0 } else { finite.order_of_magnitude() };
        let unit =
            Numeric::parse(&format!("1e{exponent}")).and_then(Result::ok).unwrap_or(Numeric::NaN);
        let significand = value.divide_to(&unit, self.places as i64).unwrap_or(Numeric::NaN);
        format!("{}{significand}e{exponent:+03}", if value.sign() < 0.0 { "" } else { " " })
    }

    /// Formats `value`. `places` can be fewer than the pattern has, for a float that has no more
    /// significant digits.
    fn write(&self, value: &Numeric, places: usize) -> String {
        let is_filled = self.has(Item::Fill);
        if let Some(&Item::Roman { is_upper }) =
            self.items.iter().find(|it| matches!(it, Item::Roman { .. }))
        {
            let text = value
                .to_integer()
                .filter(|it| (1..4000).contains(it))
                .map_or("#".repeat(15), roman);
            let text = if is_upper { text } else { text.to_lowercase() };
            return if is_filled { text } else { format!("{text:>15}") };
        } else if self.has(Item::Exponent) {
            return self.scientific(value);
        }
        let shifted = (0..self.shift).fold(value.clone(), |value, _| value.multiply(&10.into()));
        let rounded = shifted.round(places as i64, Rounding::HalfUp);
        let (is_negative, text) = (rounded.sign() < 0.0, rounded.abs().to_string());
        let (mut whole, mut fraction) = match text.split_once('.').unwrap_or((&text, "")) {
            (whole, _) if whole.len() > self.whole.max(1) || whole != "0" && self.whole == 0 => {
                ("#".repeat(self.whole), "#".repeat(places))
            }
            (whole, fraction) => (whole.to_owned(), fraction.to_owned()),
        };
        let zeros = self.items.iter().filter_map(|item| match item {
            Item::Digit { is_zero } => Some(*is_zero),
            _ => None,
        });
        let zeros: Vec<_> = zeros.collect();
        if is_filled {
            let forced = zeros[self.whole..].iter().rposition(|&it| it).map_or(0, |last| last + 1);
            fraction.truncate(fraction.trim_end_matches('0').len().max(forced));
        }
        if whole == "0" && (self.whole == 0 || self.has(Item::Point) && !fraction.is_empty()) {
            whole.clear();
        }
        let padded =
            zeros[..self.whole].iter().position(|&it| it).map_or(0, |first| self.whole - first);
        let digits = format!("{}{whole}", "0".repeat(padded.saturating_sub(whole.len())));
        self.lay_out(
            &digits,
            &fraction,
            places > 0 && value.finite().is_some() || whole.contains('#'),
            is_negative,
            rounded.to_integer(),
        )
    }

    fn lay_out(
        &self,
        whole: &str,
        fraction: &str,
        has_point: bool,
        is_negative: bool,
        integer: Option<i64>,
    ) -> String {
        let blank = if self.has(Item::Fill) { "" } else { " " };
        let is_number = |item: &Item| matches!(item, Item::Digit { .. } | Item::Point);
        let (first, last) =
            (self.items.iter().position(is_number), self.items.iter().rposition(is_number));
        let sign = if is_negative { "-" } else { "+" };
        let (before, after) = match self.items.iter().position(|&item| item == Item::Sign) {
            Some(at) if Some(at) < last && self.items[..at].iter().all(|it| *it != Item::Point) => {
                (sign, "")
            }
            Some(_) => ("", sign),
            None if self.has(Item::Brackets) => {
                if is_negative {
                    ("<", ">")
                } else {
                    (blank, blank)
                }
            }
            None if self
                .items
                .iter()
                .any(|it| matches!(it, Item::FixedSign { minus: true, .. })) =>
            {
                ("", "")
            }
            None => (if is_negative { "-" } else { blank }, ""),
        };
        let (mut out, mut has_begun, mut blanks) = (String::new(), false, self.whole - whole.len());
        let mut digits = whole.chars().chain(fraction.chars());
        for (index, item) in self.items.iter().enumerate() {
            if is_number(item)
                && blanks == 0
                && first.is_some()
                && !std::mem::replace(&mut has_begun, true)
            {
                out.push_str(before);
            }
            match *item {
                Item::Digit { .. } if blanks > 0 => {
                    blanks -= 1;
                    out.push_str(blank);
                }
                Item::Digit { .. } => out.extend(digits.next()),
                Item::Point if has_point => out.push('.'),
                Item::Group => out.push_str(if has_begun { "," } else { blank }),
                Item::FixedSign { minus, plus } => {
                    out.push_str(if is_negative && minus || !is_negative && plus {
                        sign
                    } else {
                        blank
                    })
                }
                Item::Currency => out.push(' '),
                Item::Ordinal { is_upper } if !is_negative && !self.has(Item::Point) => {
                    out.extend(
                        integer
                            .filter(|_| !whole.contains('#'))
                            .map(|it| ordinal_suffix(it, is_upper)),
                    );
                }
                Item::Literal(letter) => out.push(letter),
                _ => {}
            }
            if Some(index) == last {
                out.push_str(after);
            }
        }
        out
    }

    /// Parses a number. Each pattern item consumes one character of the text, so the pattern
    /// decides which characters are digits.
    fn parse(&self, text: &str) -> Result<Numeric> {
        let (mut letters, mut number, mut places) = (text.chars().peekable(), String::new(), 0);
        let (mut is_negative, is_data) =
            (false, |it: &char| it.is_ascii_digit() || ".,+-".contains(*it));
        for item in &self.items {
            match item {
                Item::Digit { .. } | Item::Point => {
                    letters.next_if_eq(&' ');
                    if number.is_empty() {
                        is_negative |=
                            letters.next_if(|it| "+-<".contains(*it)).is_some_and(|it| it != '+');
                    }
                    match letters.next() {
                        Some('0'..='9') if number.contains('.') && places == self.places => {}
                        Some(digit @ '0'..='9') => {
                            places += usize::from(number.contains('.'));
                            number.push(digit);
                        }
                        Some('.') if self.has(Item::Point) && !number.contains('.') => {
                            number.push('.')
                        }
                        Some('-') => is_negative = true,
                        _ => {}
                    }
                }
                Item::Group => drop(letters.next_if_eq(&',')),
                Item::Sign | Item::FixedSign { .. } => {
                    is_negative |= letters.next_if(|it| "+-".contains(*it)) == Some('-');
                }
                Item::Currency => _ = letters.next_if(|it| !is_data(it)),
                Item::Ordinal { .. } => (0..2).for_each(|_| _ = letters.next_if(|it| !is_data(it))),
                Item::Literal(own) => _ = letters.next_if(|&next| *own != ' ' || next != '-'),
                Item::Roman { .. } | Item::Exponent => {
                    return Err(Error::unsupported("RN and EEEE are not supported in to_number"));
                }
                _ => {}
            }
        }
        let number = format!("{}{number}e-{}", if is_negative { "-" } else { "" }, self.shift);
        Numeric::parse(&number).ok_or_else(|| unreadable(text, &Type::Numeric))?
    }
}

fn to_char(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let pattern = call.compiled(args[1].text(), || Pattern::read(args[1].text()))?;
    let (value, places) = match &args[0] {
        Datum::Int(value) => ((*value).into(), pattern.places),
        Datum::Float(value) if value.is_finite() && !pattern.has(Item::Exponent) => {
            let digits: usize = if call.args[0] == Type::Real { 6 } else { 15 };
            let places =
                pattern.places.min(digits.saturating_sub(format!("{:.0}", value.abs()).len()));
            let text = format!("{value:.*}", places + pattern.shift);
            (Numeric::parse(&text).expect("a float is a number")?, places)
        }
        Datum::Float(value) if call.args[0] == Type::Real && !pattern.has(Item::Exponent) => {
            // The letters of `NaN` or `Infinity` count as digits.
            (Numeric::of_float(*value, 17), pattern.places.min(if value.is_nan() { 3 } else { 0 }))
        }
        Datum::Float(value) => (Numeric::of_float(*value, 17), pattern.places),
        other => (other.numeric().clone(), pattern.places),
    };
    Ok(pattern.write(&value, places).into())
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("to_char(T, pattern text) -> text for int4, int8, numeric, float4, float8",
        "Writes a number by a pattern such as `'FM999,990.00'`.", |c, a| to_char(c, a));
    r.add("to_number(text, pattern text) -> numeric", "Reads a number by such a pattern.",
        |c, a| Ok(c.compiled(a[1].text(), || Pattern::read(a[1].text()))?.parse(a[0].text())?.into()));
}
