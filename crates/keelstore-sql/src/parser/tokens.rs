//! Tokenizes a statement, substitutes its parameters, and enforces the limits on its size.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use keelstore_core::limits::{NESTING_MAX, STATEMENT_BYTES_MAX};
use keelstore_core::{Error, Result};

use super::pieces::Pieces;
use super::weight::count_readings;
use super::{DIALECT, Params, fetch, respell, syntax};

/// The limit on operators and keywords chained in one expression. Each can deepen the expression's
/// tree by a level, as a parenthesis does, and a tree that is too deep overflows the stack.
const CHAIN_MAX: usize = 4096;
/// The limit on joins and set operations. Each can deepen the plan's tree, and a tree that is too
/// deep overflows the stack.
const RELATIONS_MAX: usize = 1024;

pub(super) fn too_deep() -> Error {
    Error::past_limit(format!("the statement is nested past the limit of {NESTING_MAX} levels"))
}

/// Returns the statement's tokens, the number of tokens that the parser will read (counting
/// repeats), and the number of parameters. `admit` is called with the number of tokens so far, and
/// may reject the statement.
pub(super) fn read(
    sql: &str,
    params: Params,
    mut admit: impl FnMut(usize) -> Result<()>,
) -> Result<(Vec<TokenWithSpan>, u64, usize)> {
    let too_large =
        || Error::too_large("the statement, with its parameters, is past the limit of 16 MiB");
    let mut bytes = sql.len();
    if bytes > STATEMENT_BYTES_MAX {
        return Err(too_large());
    }
    if sql.contains('\0') {
        return Err(Error::invalid(
            "a statement cannot hold a zero byte; pass such text as a parameter",
        ));
    }
    let (mut tokens, mut highest) = (Vec::<TokenWithSpan>::new(), 0);
    for piece in Pieces::new(sql) {
        for TokenWithSpan { token, span } in piece.map_err(|error| syntax(error.into()))? {
            let placed = |token| TokenWithSpan { token, span };
            match token {
                Token::Whitespace(_) => {}
                // The statement inside a PREPARE gets its values later.
                Token::Placeholder(_) if respell::starts_with(&tokens, "PREPARE") => {
                    tokens.push(placed(token))
                }
                Token::Placeholder(name) => {
                    let (index, text) = params.get(&name)?;
                    highest = highest.max(index + 1);
                    bytes += text.len();
                    if bytes > STATEMENT_BYTES_MAX {
                        return Err(too_large());
                    }
                    if matches!(params, Params::Json(_)) && text.starts_with('[') {
                        admit(tokens.len() + 2 * text.matches(',').count())?;
                    }
                    let before = tokens.last().map(|last| &last.token);
                    let mut value = params.tokens(index)?;
                    // Two minus signs in a row would not be read as an integer, so the value gets
                    // parentheses.
                    if before == Some(&Token::Minus) && text.starts_with('-') {
                        value = [vec![Token::LParen], value, vec![Token::RParen]].concat();
                    }
                    tokens.extend(value.into_iter().map(placed));
                }
                Token::CustomBinaryOperator(operator) => {
                    tokens.extend(split_signs(&operator)?.into_iter().map(placed))
                }
                token => tokens.push(placed(token)),
            }
        }
        admit(tokens.len())?;
    }
    if let Params::Json(params) = params
        && highest < params.len()
    {
        return Err(Error::invalid(format!(
            "the statement takes {highest} parameters, and {} were given",
            params.len()
        )));
    }
    fetch::replace_by_limit(&mut tokens)?;
    let tokens = respell::respell(tokens)?;
    check_depth(&tokens)?;
    let readings = count_readings(&tokens)?;
    Ok((tokens, readings, highest))
}

/// Splits trailing signs off an operator. The tokenizer reads the `>-` of `k>-1` as one operator.
fn split_signs(operator: &str) -> Result<Vec<Token>> {
    let (first, signs) = operator.split_at(operator.trim_end_matches(['+', '-']).len().max(1));
    let mut tokens =
        Tokenizer::new(&DIALECT, first).tokenize().map_err(|error| syntax(error.into()))?;
    tokens.extend(signs.chars().map(|sign| if sign == '-' { Token::Minus } else { Token::Plus }));
    Ok(tokens)
}

/// The state of the depth check inside one pair of parentheses.
#[derive(Default)]
struct Level {
    /// The number of operators and keywords since the last comma.
    chain: usize,
    /// `inner` is the longest chain nested inside the current list item. `longest` is the longest
    /// chain of any item so far.
    inner: usize,
    longest: usize,
    lists_relations: bool,
}

fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut outer, mut level, mut relations) = (Vec::new(), Level::default(), 0);
    for TokenWithSpan { token, .. } in tokens {
        match token {
            Token::LParen | Token::LBracket | Token::LBrace if outer.len() == NESTING_MAX => {
                return Err(too_deep());
            }
            Token::LParen | Token::LBracket | Token::LBrace => {
                outer.push(std::mem::take(&mut level))
            }
            Token::RParen | Token::RBracket | Token::RBrace => {
                let closed = std::mem::replace(&mut level, outer.pop().unwrap_or_default());
                level.inner = level.inner.max(closed.longest);
                level.chain += 1;
            }
            Token::Comma => {
                relations += usize::from(level.lists_relations);
                (level.chain, level.inner) = (0, 0);
            }
            Token::Number(..) | Token::SingleQuotedString(_) | Token::Period => {}
            Token::Word(word) => {
                use Keyword::{BY, EXCEPT, FROM, INTERSECT, JOIN, NoKeyword, SELECT, UNION, WITH};
                match word.keyword {
                    FROM | WITH => level.lists_relations = true,
                    SELECT | BY => level.lists_relations = false,
                    JOIN | UNION | INTERSECT | EXCEPT => relations += 1,
                    _ => {}
                }
                level.chain += usize::from(word.keyword != NoKeyword);
            }
            _ => level.chain += 1,
        }
        level.longest = level.longest.max(level.chain + level.inner);
        if level.longest > CHAIN_MAX {
            let advice = "IN (…) takes a list of any length";
            return Err(Error::past_limit(format!(
                "an expression is past the limit of {CHAIN_MAX} operators; {advice}"
            )));
        }
        if relations > RELATIONS_MAX {
            return Err(Error::past_limit(format!(
                "the statement is past the limit of {RELATIONS_MAX} joins and unions"
            )));
        }
    }
    Ok(())
}
