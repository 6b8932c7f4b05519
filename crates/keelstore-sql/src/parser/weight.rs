//! Limits the work of parsing and planning a statement, because neither can be cancelled.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Word};
use keelstore_core::{Error, Result};

/// How far a statement's weight may exceed eight per token. The weight is roughly the number of
/// nodes that planning works on.
pub(crate) const GROWTH_MAX: u64 = 1 << 18;

pub(crate) fn too_heavy() -> Error {
    Error::past_limit(format!(
        "the statement is past the limit of {GROWTH_MAX} terms once it is written out; \
         nest fewer subqueries, views, WITH queries, CASE, coalesce or BETWEEN"
    ))
}

/// Returns how many tokens the parser will read, counting repeats, or an error if that is too many.
/// The parser reads a parenthesis that starts a relation as a subquery first, and as a join if that
/// fails. So each further parenthesis in a row makes it read the contents once more.
pub(super) fn count_readings(tokens: &[TokenWithSpan]) -> Result<u64> {
    let (mut outer, mut readings, mut total) = (Vec::new(), 1_u64, 0_u64);
    // `base` is the value of `readings` where the last relation began. `opened` tracks whether only
    // parentheses have followed.
    let (mut base, mut opened) = (1, None);
    for TokenWithSpan { token, .. } in tokens {
        opened = match token {
            Token::LParen => {
                outer.push(readings);
                readings = readings.saturating_add(if opened == Some(true) { base } else { 0 });
                opened.map(|_| true)
            }
            Token::RParen => {
                readings = outer.pop().unwrap_or(1);
                None
            }
            Token::Comma
            | Token::Word(Word {
                keyword: Keyword::FROM | Keyword::JOIN | Keyword::USING, ..
            }) => {
                base = readings;
                Some(false)
            }
            _ => None,
        };
        total = total.saturating_add(readings);
    }
    if total > GROWTH_MAX + 8 * tokens.len() as u64 { Err(too_heavy()) } else { Ok(total) }
}
