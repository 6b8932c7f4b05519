//! Rewrites PostgreSQL syntax that `sqlparser` does not support, or parses incorrectly, into tokens
//! that it parses correctly.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Word};
use keelstore_core::{Error, Result, SqlState};

use super::{EVERY_FIELD, GROUPING_SETS, position_of};

pub(super) const IS_DISTINCT: &str = "IS DISTINCT FROM";
pub(super) const IS_NOT_DISTINCT: &str = "IS NOT DISTINCT FROM";

/// Unsupported clauses that the parser would report as syntax errors: the first words of each, and
/// its name in the error message.
const UNSUPPORTED: [(&str, &str); 16] = [
    ("FOR NO KEY UPDATE", "FOR UPDATE"),
    ("FOR KEY SHARE", "FOR SHARE"),
    ("EXCLUDE CURRENT ROW", "EXCLUDE in a window's frame"),
    ("EXCLUDE GROUP", "EXCLUDE in a window's frame"),
    ("EXCLUDE TIES", "EXCLUDE in a window's frame"),
    ("ROWS FROM (", "ROWS FROM"),
    ("SEARCH DEPTH FIRST", "SEARCH in a recursive query"),
    ("SEARCH BREADTH FIRST", "SEARCH in a recursive query"),
    ("GROUP BY DISTINCT", "GROUP BY DISTINCT"),
    ("VARIADIC", "VARIADIC"),
    ("XMLELEMENT (", "XML"),
    ("XMLEXISTS (", "XML"),
    ("XMLPARSE (", "XML"),
    ("XMLPI (", "XML"),
    ("XMLROOT (", "XML"),
    ("XMLSERIALIZE (", "XML"),
];

/// Whether the tokens start with `words`, a space-separated list of words and punctuation.
pub(super) fn starts_with(tokens: &[TokenWithSpan], words: &str) -> bool {
    words.split(' ').enumerate().all(|(nth, word)| match tokens.get(nth).map(|next| &next.token) {
        Some(Token::Word(own)) => own.quote_style.is_none() && own.value.eq_ignore_ascii_case(word),
        Some(Token::LParen) => word == "(",
        Some(Token::Period) => word == ".",
        Some(Token::Lt) => word == "<",
        Some(Token::Gt) => word == ">",
        _ => false,
    })
}

pub(super) fn keyword(token: &Token) -> Keyword {
    if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword }
}

fn plain_word(word: &str) -> Token {
    Token::Word(Word { value: word.to_owned(), quote_style: None, keyword: Keyword::NoKeyword })
}

fn words(words: &str) -> Vec<Token> {
    words
        .split(' ')
        .map(|word| if word == "*" { Token::Mul } else { Token::make_keyword(word) })
        .collect()
}

/// Returns how many of the `next` tokens to replace, and their replacement. `last` is the token
/// before them.
fn replacement(last: &Token, next: &[TokenWithSpan]) -> Result<Option<(usize, Vec<Token>)>> {
    use Keyword::{
        ALL, ANY, AS, BETWEEN, DELETE, DISTINCT, EXCEPT, FROM, INSERT, INTERSECT, JOIN, SELECT,
        SOME, TABLE, UNION, UPDATE, VALUES, WITH,
    };
    let (is, nth) = (
        |words| starts_with(next, words),
        |nth: usize| next.get(nth).map_or(&Token::EOF, |it| &it.token),
    );
    let (after, is_name) = (keyword(last), |at| matches!(nth(at), Token::Word(_)));
    let operator = |name: &str| vec![Token::CustomBinaryOperator(name.to_owned())];
    let is_quantifier =
        |at| matches!(keyword(nth(at)), ANY | SOME | ALL) && *nth(at + 1) == Token::LParen;
    let starts_query = matches!(last, Token::EOF | Token::LParen | Token::RParen)
        || matches!(after, UNION | INTERSECT | EXCEPT | ALL | DISTINCT | AS);
    Ok(Some(match nth(0) {
        Token::Period
            if *nth(1) == Token::Mul && matches!(last, Token::RParen | Token::RBracket) =>
        {
            (2, vec![Token::Period, Token::make_word(EVERY_FIELD, Some('"'))])
        }
        // The parser reads a window frame's offset that starts with a string as a complete
        // interval, so the cast needs parentheses.
        Token::SingleQuotedString(_)
            if *nth(1) == Token::DoubleColon
                && matches!(keyword(nth(3)), Keyword::PRECEDING | Keyword::FOLLOWING) =>
        {
            (
                3,
                [Token::LParen]
                    .into_iter()
                    .chain((0..3).map(|at| nth(at).clone()))
                    .chain([Token::RParen])
                    .collect(),
            )
        }
        Token::Word(word) if word.quote_style.is_some() || *last == Token::Period => {
            return Ok(None);
        }
        Token::Word(_) if is("TABLE") && is_name(1) && starts_query => (1, words("SELECT * FROM")),
        Token::Word(_) if after != AS => match UNSUPPORTED.iter().find(|(start, _)| is(start)) {
            Some((_, what)) => return Err(Error::unsupported(format!("{what} is not supported"))),
            None if is("CYCLE")
                && *last == Token::RParen
                && is_name(1)
                && (keyword(nth(2)) == Keyword::SET
                    || *nth(2) == Token::Comma && keyword(nth(4)) == Keyword::SET) =>
            {
                return Err(Error::unsupported("CYCLE in a recursive query is not supported"));
            }
            // The parser would read `a IS DISTINCT FROM b AND c` as `a IS DISTINCT FROM (b AND c)`.
            None if is(IS_DISTINCT) => (3, operator(IS_DISTINCT)),
            None if is(IS_NOT_DISTINCT) => (4, operator(IS_NOT_DISTINCT)),
            // The parser would read the keyword as a table name.
            None if matches!(after, FROM | JOIN)
                && ["WHERE", "FROM", "HAVING", "LIMIT", "ORDER BY", "GROUP BY"]
                    .into_iter()
                    .any(is) =>
            {
                return Err(SqlState::SyntaxError
                    .error(format!("syntax error: a table is missing before {}", nth(0))));
            }
            // Parsed as function calls, these accept any expression and can be nested in each
            // other.
            None if is("ROLLUP (") || is("CUBE (") => (1, vec![plain_word(&nth(0).to_string())]),
            None if is("GROUPING SETS (") => (2, vec![plain_word(GROUPING_SETS)]),
            // PostgreSQL allows a column list with no alias after a function that returns records,
            // so an alias is added for the parser.
            None if is("AS (")
                && *last == Token::RParen
                && is_name(2)
                && is_name(3)
                && !matches!(
                    keyword(nth(2)),
                    SELECT | WITH | TABLE | VALUES | INSERT | UPDATE | DELETE
                ) =>
            {
                (1, words("AS record"))
            }
            None if is("SET") && is_name(1) && *nth(2) == Token::LBracket => {
                return Err(Error::unsupported(
                    "SET of an element is not supported; assign the whole column",
                ));
            }
            // The standard's way to write an array type, as in `text ARRAY`.
            None if is("ARRAY")
                && matches!(last, Token::Word(_) | Token::RParen)
                && (matches!(nth(1), Token::Comma | Token::RParen | Token::EOF)
                    || matches!(
                        keyword(nth(1)),
                        Keyword::NOT | Keyword::NULL | Keyword::DEFAULT
                    )) =>
            {
                (1, vec![Token::LBracket, Token::RBracket])
            }
            None if is("ISNULL") && !is("ISNULL (") => (1, words("IS NULL")),
            None if is("LIKE") && is_quantifier(1) => (1, vec![Token::DoubleTilde]),
            None if is("ILIKE") && is_quantifier(1) => (1, vec![Token::DoubleTildeAsterisk]),
            None if is("NOT LIKE") && is_quantifier(2) => {
                (2, vec![Token::ExclamationMarkDoubleTilde])
            }
            None if is("NOT ILIKE") && is_quantifier(2) => {
                (2, vec![Token::ExclamationMarkDoubleTildeAsterisk])
            }
            None if is("OPERATOR ( pg_catalog .")
                && *nth(5) == Token::RParen
                && is_quantifier(6) =>
            {
                (6, vec![nth(4).clone()])
            }
            None if is("USING <") => (2, words("ASC")),
            None if is("USING >") => (2, words("DESC")),
            None if is("EXCLUDE NO OTHERS") => (3, Vec::new()),
            None if is("ASYMMETRIC") && after == BETWEEN
                || is("ONLY") && is_name(1) && matches!(after, FROM | JOIN | UPDATE) =>
            {
                (1, Vec::new())
            }
            None if is("COLLATE") && is_name(1) => {
                let at = if is("COLLATE pg_catalog .") { 3 } else { 1 };
                match nth(at) {
                    Token::Word(name)
                        if matches!(
                            name.value.as_str(),
                            "C" | "POSIX" | "default" | "ucs_basic"
                        ) =>
                    {
                        (at + 1, Vec::new())
                    }
                    name => {
                        return Err(Error::unsupported(format!(
                            "COLLATE {name} is not supported; text is ordered by its bytes, as in \"C\""
                        )));
                    }
                }
            }
            None => return Ok(None),
        },
        _ => return Ok(None),
    }))
}

pub(super) fn respell(mut tokens: Vec<TokenWithSpan>) -> Result<Vec<TokenWithSpan>> {
    let (mut done, mut at, mut is_in_substring) =
        (Vec::<TokenWithSpan>::with_capacity(tokens.len()), 0, false);
    while at < tokens.len() {
        let (span, last) = (tokens[at].span, done.last().map_or(&Token::EOF, |last| &last.token));
        let mut new = replacement(last, &tokens[at..]).map_err(|mut error| {
            error.position = position_of(span.start);
            error
        })?;
        // Rewrite `substring(text SIMILAR pattern ESCAPE mark)` to the form with FROM and FOR.
        if starts_with(&tokens[at..], "SIMILAR")
            && !starts_with(&tokens[at..], "SIMILAR TO")
            && keyword(last) != Keyword::AS
            && *last != Token::Period
        {
            (new, is_in_substring) = (Some((1, words("FROM"))), true);
        } else if is_in_substring && starts_with(&tokens[at..], "ESCAPE") {
            (new, is_in_substring) = (Some((1, words("FOR"))), false);
        }
        match (new, done.last_mut(), std::mem::replace(&mut tokens[at].token, Token::EOF)) {
            (Some((count, new)), ..) => {
                done.extend(new.into_iter().map(|token| TokenWithSpan { token, span }));
                at += count - 1;
            }
            // Adjacent string literals are concatenated if a line break separates them.
            (
                _,
                Some(TokenWithSpan { token: Token::SingleQuotedString(text), span: own }),
                Token::SingleQuotedString(more),
            ) if own.end.line < span.start.line => {
                text.push_str(&more);
                own.end = span.end;
            }
            (.., token) => done.push(TokenWithSpan { token, span }),
        }
        at += 1;
    }
    Ok(done)
}

/// Returns whether the tokens have `FOR SYSTEM_TIME AS OF`. If so, `POSITION` after that becomes `NOT`, which the parser
/// knows, and the words that would start another dialect's clause stop being keywords.
pub(super) fn prepare_for_the_past(tokens: &mut [TokenWithSpan]) -> bool {
    let starts = Vec::from_iter((0..tokens.len()).filter(|&at| {
        keyword(&tokens[at].token) == Keyword::FOR
            && starts_with(&tokens[at..], "FOR SYSTEM_TIME AS OF")
    }));
    for at in 0..if starts.is_empty() { 0 } else { tokens.len() } {
        let is = |words| starts_with(&tokens[at..], words);
        if is("POSITION") && at >= 4 && starts.binary_search(&(at - 4)).is_ok() {
            tokens[at].token = Token::make_keyword("NOT");
        } else if is("BEFORE") || is("CHANGES") || is("AT") && !is("AT TIME") {
            tokens[at].token = plain_word(&tokens[at].to_string());
        }
    }
    !starts.is_empty()
}
