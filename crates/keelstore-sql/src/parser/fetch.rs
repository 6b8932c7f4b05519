//! `FETCH FIRST count ROWS ONLY`, the standard's spelling of LIMIT.
//!
//! The clause is rewritten to LIMIT at the token level, because the parser accepts only a bare
//! number as the count, and SQLAlchemy writes `($1::INTEGER)`.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};
use keelstore_core::{Error, Result};

fn keyword(token: Option<&TokenWithSpan>) -> Keyword {
    match token {
        Some(TokenWithSpan { token: Token::Word(word), .. }) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

pub(super) fn replace_by_limit(tokens: &mut Vec<TokenWithSpan>) -> Result<()> {
    use Keyword::{FETCH, FIRST, NEXT, ONLY, ROW, ROWS, WITH};
    // The start of each FETCH clause that has not ended yet. Clauses can nest, because a count can
    // be a subquery with its own FETCH.
    let mut open = Vec::new();
    for at in 0..tokens.len() {
        match (keyword(tokens.get(at)), keyword(tokens.get(at + 1))) {
            (FETCH, FIRST | NEXT) => open.push(at),
            (ROW | ROWS, WITH) if !open.is_empty() => {
                return Err(Error::unsupported("WITH TIES is not supported; filter on rank()"));
            }
            (ROW | ROWS, ONLY) => {
                let Some(start) = open.pop() else { continue };
                tokens[start].token = Token::make_keyword("LIMIT");
                for noise in [start + 1, at, at + 1] {
                    tokens[noise].token = Token::Whitespace(Whitespace::Space);
                }
                if at == start + 2 {
                    tokens[at].token = Token::Number("1".to_owned(), false);
                }
            }
            _ => {}
        }
    }
    tokens.retain(|it| !matches!(it.token, Token::Whitespace(_)));
    Ok(())
}
