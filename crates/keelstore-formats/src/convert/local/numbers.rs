//! Numbers with decimal commas or thousands separators.

use std::borrow::Cow;

use crate::DecimalMark::{self, Comma, Point};

pub(super) const TWO_MEANINGS: &str = "its mark may separate a fraction or thousands; the option \
                                       decimal = 'point' or 'comma' says which parts a fraction";
const GAPS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Rewrites a number with a decimal point and no other separator. Returns `None` if it cannot be
/// read with `mark` as its decimal mark.
pub(crate) fn plain_number(text: &str, mark: DecimalMark) -> Option<String> {
    let (decimal, other) = if mark == Point { ('.', ',') } else { (',', '.') };
    let sign = if text.starts_with(['-', '−']) { "-" } else { "" };
    let unsigned = text.strip_prefix(['-', '−', '+']).unwrap_or(text);
    let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = digits.split_once(decimal).unwrap_or((digits, ""));
    let gap = whole.chars().find(|char| *char == other || GAPS.contains(char)).unwrap_or(other);
    let groups: Vec<_> = whole.split(gap).collect();
    let is_grouped_well = groups.len() == 1
        || (1..=3).contains(&groups[0].len())
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3);
    let whole = groups.concat();
    let is_number = is_grouped_well
        && is_digits(&whole)
        && is_digits(fraction)
        && (!fraction.is_empty() || !whole.is_empty() && !digits.ends_with(','))
        && (exponent.is_empty() || exponent[1..].parse::<i32>().is_ok());
    let point = if fraction.is_empty() { "" } else { "." };
    is_number.then(|| format!("{sign}{whole}{point}{fraction}{exponent}"))
}

/// Whether the number's mark could be a decimal mark or a thousands separator, as in 1,234 and
/// 1.234.
#[inline]
pub(crate) fn has_two_meanings(text: &str) -> bool {
    let [whole @ .., b'.' | b',', a, b, c] = text.as_bytes() else { return false };
    let whole =
        [&b"-"[..], b"+", "−".as_bytes(), b""].iter().find_map(|it| whole.strip_prefix(*it));
    matches!(whole, Some([b'1'..=b'9', rest @ ..])
        if rest.len() < 3 && rest.iter().chain([a, b, c]).all(u8::is_ascii_digit))
}

/// The decimal marks that a file's unambiguous numbers use.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    pub point: bool,
    pub comma: bool,
}

impl Marks {
    pub fn of(mark: Option<DecimalMark>) -> Self {
        Self { point: mark == Some(Point), comma: mark == Some(Comma) }
    }

    pub fn only(self) -> Option<DecimalMark> {
        (self.point != self.comma).then_some(if self.point { Point } else { Comma })
    }
    pub fn see(&mut self, text: &str) {
        let is_new = !self.point && text.contains(['.', ',']) || !self.comma && text.contains(',');
        if (is_new || text.matches('.').count() > 1) && !has_two_meanings(text) {
            let [point, comma] = [Point, Comma].map(|mark| plain_number(text, mark).is_some());
            self.add(Self { point: point && !comma, comma: comma && !point });
        }
    }

    pub fn add(&mut self, other: Self) {
        (self.point, self.comma) = (self.point || other.point, self.comma || other.comma);
    }

    /// Resolves a number that [`has_two_meanings`] by the decimal mark of the other numbers. With
    /// `expects_points`, a point is a decimal point even if no other number confirms it, and is
    /// never read as a thousands separator.
    pub fn settle(
        self,
        text: Cow<'_, str>,
        expects_points: bool,
    ) -> Result<Cow<'_, str>, &'static str> {
        let has_point = text.contains('.');
        let mark = match (self.point, self.comma, expects_points && has_point) {
            (true, false, _) | (false, false, true) => Point,
            (false, true, false) => Comma,
            _ => return Err(TWO_MEANINGS),
        };
        if mark == Point && has_point && text.is_ascii() {
            return Ok(text);
        }
        plain_number(&text, mark).map(Cow::Owned).ok_or(TWO_MEANINGS)
    }
}
