//! Substitutes literals for parameters. Each literal is inserted into the token stream, never into
//! the text, so it stays one value whatever it contains. An untyped parameter takes its type from
//! its context, like any literal.

use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::postgres::{TYPES, Type};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::DIALECT;

/// The most parameters that PostgreSQL's protocol can represent.
const OPEN_PARAMS_MAX: usize = u16::MAX as usize;

/// The values of `$1`, `$2` and so on.
#[derive(Clone, Copy)]
pub enum Params<'a> {
    Json(&'a [&'a RawValue]),
    Typed(&'a [Param]),
    /// The values are not known yet, because the statement is only being prepared.
    Open,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Param {
    /// The value as text, or `None` for NULL.
    pub text: Option<String>,
    /// The OID of the parameter's PostgreSQL type, or 0 if it has none.
    pub oid: u32,
}

/// Returns the zero-based index of a parameter: 0 for `$1`.
pub(crate) fn param_number(name: &str) -> Option<usize> {
    name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

impl Params<'_> {
    pub const NONE: Self = Self::Typed(&[]);

    /// Returns the index and text of the named parameter, or an error if there is no such
    /// parameter.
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
    /// Returns the parameter as a literal, cast to its type. A text parameter stays untyped,
    /// because drivers also send dates and JSON as text.
    fn tokens(&self) -> Vec<Token> {
        let literal =
            self.text.clone().map_or(Token::make_keyword("NULL"), Token::SingleQuotedString);
        let Some(name) = Type::from_oid(self.oid).as_ref().and_then(cast_name) else {
            return vec![literal];
        };
        let name = Tokenizer::new(&DIALECT, &name).tokenize().expect("a type's name is tokens");
        let name = name.into_iter().filter(|token| !matches!(token, Token::Whitespace(_)));
        let start =
            [Token::make_keyword("CAST"), Token::LParen, literal, Token::make_keyword("AS")];
        start.into_iter().chain(name).chain([Token::RParen]).collect()
    }
}

/// The type that a parameter which is declared as `ty` is cast to, or `None` to leave it untyped.
pub(super) fn cast_name(ty: &Type) -> Option<String> {
    let element = TYPES.iter().find(|(_, array, _)| array == ty).map(|(element, ..)| element);
    let name = match element.unwrap_or(ty) {
        &(Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR) => {
            element.map(|_| "text")?
        }
        // Some drivers declare every small number as INT2, and the product of two would overflow.
        &Type::INT2 => "int4",
        &Type::OID if element.is_none() => "int8",
        own @ &(Type::REGCLASS | Type::REGNAMESPACE | Type::REGPROC | Type::REGTYPE) => own.name(),
        own => TYPES.iter().find(|(known, ..)| known == own)?.0.name(),
    };
    Some(format!("{name}{}", if element.is_some() { "[]" } else { "" }))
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
