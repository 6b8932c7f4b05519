//! Parameters as literals. Each is placed among the tokens, never in the text, so whatever it holds
//! stays one value. One with no type takes its type from where it stands, like any literal.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use keelstore_core::{ColumnType, Error, Result};
use keelstore_formats::postgres::{Type, column_type};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::DIALECT;
use super::literal::number;

/// PostgreSQL's protocol can count no more.
const OPEN_PARAMS_MAX: usize = u16::MAX as usize;

/// The values of `$1`, `$2` and so on.
#[derive(Clone, Copy)]
pub enum Params<'a> {
    Json(&'a [&'a RawValue]),
    Typed(&'a [Param]),
    /// They are not known yet.
    Open,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Param {
    /// `None` is NULL.
    pub text: Option<String>,
    /// The number of its type in PostgreSQL, or 0.
    pub oid: u32,
}

/// The index of `$1` is 0.
pub(crate) fn param_number(name: &str) -> Option<usize> {
    name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

impl Params<'_> {
    pub const NONE: Self = Self::Typed(&[]);

    /// The text of a parameter, if there is one of this name.
    pub(super) fn get(&self, name: &str) -> Result<(usize, &str)> {
        let text = |index: usize| match self {
            Self::Json(all) => Some(all.get(index)?.get()),
            Self::Typed(all) => Some(all.get(index)?.text.as_deref().unwrap_or_default()),
            Self::Open => (index < OPEN_PARAMS_MAX).then_some(""),
        };
        let found = param_number(name).and_then(|index| Some((index, text(index)?)));
        found.ok_or_else(|| Error::invalid(format!("there is no parameter {name}")))
    }

    pub(super) fn tokens(&self, index: usize, before: Option<&Token>) -> Result<Vec<Token>> {
        let name = || format!("${}", index + 1);
        match self {
            Self::Json(all) => json(all[index])
                .map_err(|error| Error::invalid(format!("parameter {}: {error}", name()))),
            Self::Typed(all) => Ok(all[index].tokens(before)),
            Self::Open => Ok(vec![Token::Placeholder(name())]),
        }
    }
}

impl Param {
    pub(crate) fn column_type(&self) -> Option<ColumnType> {
        column_type(&Type::from_oid(self.oid)?)
    }

    fn tokens(&self, before: Option<&Token>) -> Vec<Token> {
        use Keyword::{FIRST, LIMIT, NEXT, OFFSET};
        let is_count = matches!(before, Some(Token::Word(word))
            if [LIMIT, OFFSET, FIRST, NEXT].contains(&word.keyword));
        let ty = match self.column_type() {
            _ if is_count => Some(ColumnType::BigInt),
            // As with literals, so that the product of two small ones fits.
            Some(ty) if ty.is_integer() => Some(ColumnType::BigInt),
            ty => ty.map(|ty| with_room_for(ty, self.text.as_deref().unwrap_or("0.0"))),
        };
        let literal = match self.text.as_deref().map(|text| (text, text.trim().parse::<i64>())) {
            None => Token::make_keyword("NULL"),
            Some((_, Ok(integer))) if ty == Some(ColumnType::BigInt) => {
                return number(&integer.to_string());
            }
            Some((text, _)) => Token::SingleQuotedString(text.to_owned()),
        };
        let name = match (ty, Type::from_oid(self.oid)) {
            (None, Some(ty @ (Type::TIME | Type::INTERVAL))) => ty.name().to_owned(),
            (None | Some(ColumnType::Text), _) => return vec![literal],
            (Some(ty), _) => ty.to_string(),
        };
        let name = Tokenizer::new(&DIALECT, &name).tokenize().expect("a type's name is tokens");
        let name = name.into_iter().filter(|token| !matches!(token, Token::Whitespace(_)));
        [literal, Token::DoubleColon].into_iter().chain(name).collect()
    }
}

/// A DECIMAL gets as many digits and places as the numbers in the text have.
fn with_room_for(ty: ColumnType, text: &str) -> ColumnType {
    match ty {
        ColumnType::Array(element) => ColumnType::Array(Box::new(with_room_for(*element, text))),
        ColumnType::Decimal { .. } => {
            let (mut whole, mut scale) = (1, 0);
            for number in text.split(['{', '}', '[', ']', ',', '"', ' ']) {
                let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
                let exponent = i64::from(exponent.parse::<i32>().unwrap_or(0));
                let (left, right) = digits.split_once('.').unwrap_or((digits, ""));
                whole = whole.max(left.trim_start_matches(['-', '+']).len() as i64 + exponent);
                scale = scale.max(right.len() as i64 - exponent);
            }
            let precision = (whole + scale).min(38);
            ColumnType::Decimal {
                precision: precision as u8,
                scale: (precision - whole).max(0) as u8,
            }
        }
        other => other,
    }
}

fn json(param: &RawValue) -> serde_json::Result<Vec<Token>> {
    let json = param.get();
    let kind = |value: &RawValue| match value.get().as_bytes()[0] {
        b'-' | b'0'..=b'9' => b'0',
        b'f' => b't',
        other => other,
    };
    Ok(vec![match kind(param) {
        b'"' => Token::SingleQuotedString(serde_json::from_str(json)?),
        b'0' => return Ok(number(json)),
        b'n' | b't' => Token::make_keyword(json),
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            let mut kinds = items.iter().map(|item| kind(item)).filter(|&kind| kind != b'n');
            let first = kinds.next();
            if matches!(first, Some(b'[' | b'{')) || kinds.any(|kind| Some(kind) != first) {
                return Ok(vec![Token::SingleQuotedString(json.to_owned())]);
            }
            let items = items.into_iter().map(self::json).collect::<Result<Vec<_>, _>>()?;
            let start = vec![Token::make_keyword("ARRAY"), Token::LBracket];
            return Ok([start, items.join(&Token::Comma), vec![Token::RBracket]].concat());
        }
        _ => Token::SingleQuotedString(json.to_owned()),
    }])
}
