//! Parameters as literals. Each is placed among the tokens, never in the text, so whatever it holds
//! stays one value. One with no type takes its type from where it stands, like any literal.

use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use keelstore_core::{ColumnType, Error, Result, SqlState};
use keelstore_formats::postgres::{Type, column_type};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::DIALECT;
use crate::types;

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
        found.ok_or_else(|| {
            SqlState::UndefinedParameter.error(format!("there is no parameter {name}"))
        })
    }

    pub(super) fn tokens(&self, index: usize) -> Result<Vec<Token>> {
        let name = || format!("${}", index + 1);
        match self {
            Self::Json(all) => json(all[index])
                .map_err(|error| Error::invalid(format!("parameter {}: {error}", name()))),
            Self::Typed(all) => Ok(all[index].tokens()),
            Self::Open => Ok(vec![Token::Placeholder(name())]),
        }
    }
}

impl Param {
    pub(crate) fn column_type(&self) -> Option<ColumnType> {
        column_type(&Type::from_oid(self.oid)?)
    }

    /// One that is text has no type yet, as drivers send dates and JSON as text too.
    fn tokens(&self) -> Vec<Token> {
        let literal =
            self.text.clone().map_or(Token::make_keyword("NULL"), Token::SingleQuotedString);
        let Some(ty) = types::Type::of_oid(self.oid)
            .filter(|ty| !matches!(ty, types::Type::Text | types::Type::Char))
        else {
            return vec![literal];
        };
        let name = ty
            .map_leaves(&|leaf| {
                match leaf {
                    types::Type::Char => types::Type::Text,
                    // Some drivers declare any small number so, and the product of two would overflow.
                    types::Type::SmallInt => types::Type::Int,
                    other => other.clone(),
                }
            })
            .to_string();
        let name = Tokenizer::new(&DIALECT, &name).tokenize().expect("a type's name is tokens");
        let name = name.into_iter().filter(|token| !matches!(token, Token::Whitespace(_)));
        let start =
            [Token::make_keyword("CAST"), Token::LParen, literal, Token::make_keyword("AS")];
        start.into_iter().chain(name).chain([Token::RParen]).collect()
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
        b'0' => Token::Number(json.to_owned(), false),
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
