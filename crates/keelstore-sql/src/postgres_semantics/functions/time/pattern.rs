//! The patterns of `to_char`, `to_date` and `to_timestamp`, such as `FMDay, DD Mon YYYY`.

/// The field names. A name comes before any name that is its prefix, so the longest one matches.
#[rustfmt::skip]
const FIELDS: [&str; 54] = [
    "A.D.", "A.M.", "AD", "AM", "B.C.", "BC", "CC", "DAY", "DDD", "DD", "DY", "D", "FF1", "FF2", "FF3",
    "FF4", "FF5", "FF6", "FX", "HH24", "HH12", "HH", "IDDD", "ID", "IW", "IYYY", "IYY", "IY", "I", "J",
    "MI", "MM", "MONTH", "MON", "MS", "OF", "P.M.", "PM", "Q", "RM", "SSSSS", "SSSS", "SS", "TZH",
    "TZM", "TZ", "US", "WW", "W", "Y,YYY", "YYYY", "YYY", "YY", "Y",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Case {
    Upper,
    Lower,
    Capital,
}

pub(super) enum Item {
    Field(Field),
    Literal(char),
}

pub(super) struct Field {
    /// The field's name, which is one of [`FIELDS`].
    pub name: &'static str,
    pub case: Case,
    /// Whether the field has the prefix `FM`, which turns off padding.
    pub is_compact: bool,
    /// The case of the field's `TH` suffix, if it has one.
    pub ordinal: Option<Case>,
}

impl Case {
    /// Converts `text`, which must start with a capital, to this case.
    pub fn of(self, text: &str) -> String {
        match self {
            Self::Upper => text.to_uppercase(),
            Self::Lower => text.to_lowercase(),
            Self::Capital => text.to_owned(),
        }
    }
}

/// Consumes `word` in upper or lower case. The name of a day or a month can also be capitalized.
fn take(rest: &mut &str, word: &str) -> Option<Case> {
    let (own, after) =
        rest.split_at_checked(word.len()).filter(|(own, _)| own.eq_ignore_ascii_case(word))?;
    let case = match (own == word, own == word.to_lowercase()) {
        (true, _) => Case::Upper,
        (_, true) => Case::Lower,
        _ => ["Day", "Dy", "Month", "Mon"].contains(&own).then_some(Case::Capital)?,
    };
    *rest = after;
    Some(case)
}

pub(super) fn read(mut rest: &str) -> Vec<Item> {
    let (mut items, mut is_quoted) = (Vec::new(), false);
    loop {
        if !is_quoted {
            let is_compact = take(&mut rest, "FM").or_else(|| take(&mut rest, "TM")).is_some();
            if let Some((name, case)) =
                FIELDS.iter().find_map(|name| Some((*name, take(&mut rest, name)?)))
            {
                items.push(Item::Field(Field {
                    name,
                    case,
                    is_compact,
                    ordinal: take(&mut rest, "TH"),
                }));
                continue;
            }
        }
        let mut letters = rest.chars();
        match letters.next() {
            None => return items,
            Some('"') => is_quoted ^= true,
            Some('\\') if is_quoted || letters.as_str().starts_with('"') => {
                items.extend(letters.next().map(Item::Literal))
            }
            Some(letter) => items.push(Item::Literal(letter)),
        }
        rest = letters.as_str();
    }
}
