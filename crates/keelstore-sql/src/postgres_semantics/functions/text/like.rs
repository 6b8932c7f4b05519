//! LIKE and SIMILAR TO.

use keelstore_core::{Result, SqlState};

use super::with_case;
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::Datum;

#[derive(PartialEq)]
enum Piece {
    Letter(char),
    One,
    Many,
}

fn escape_of(args: &[Datum]) -> Result<Option<char>> {
    let mut letters = args.get(2).map_or("\\", Datum::text).chars();
    match (letters.next(), letters.next()) {
        (escape, None) => Ok(escape),
        _ => Err(SqlState::InvalidEscapeSequence.error("ESCAPE takes one character, or none")),
    }
}

fn pieces(pattern: &str, escape: Option<char>, fold: impl Fn(char) -> char) -> Result<Vec<Piece>> {
    let (mut letters, mut pieces) = (pattern.chars(), Vec::new());
    while let Some(letter) = letters.next() {
        pieces.push(match letter {
            _ if Some(letter) == escape => {
                Piece::Letter(fold(letters.next().ok_or_else(|| {
                    SqlState::InvalidEscapeSequence
                        .error("a pattern must not end with its escape character")
                })?))
            }
            '%' => Piece::Many,
            '_' => Piece::One,
            _ => Piece::Letter(fold(letter)),
        });
    }
    Ok(pieces)
}

/// Matches text against a LIKE pattern. On a mismatch it is enough to backtrack to the last `%`,
/// which then consumes one more character.
fn matches(mut text: impl Iterator<Item = char> + Clone, pieces: &[Piece]) -> bool {
    let (mut next, mut last_many) = (0, None);
    loop {
        if pieces.get(next) == Some(&Piece::Many) {
            next += 1;
            last_many = Some((next, text.clone()));
            continue;
        }
        match (pieces.get(next), text.next(), &mut last_many) {
            (piece, None, _) => return piece.is_none(),
            (Some(Piece::One), Some(_), _) => next += 1,
            (Some(Piece::Letter(own)), Some(letter), _) if *own == letter => next += 1,
            (.., Some((after, rest))) => {
                rest.next();
                (next, text) = (*after, rest.clone());
            }
            _ => return false,
        }
    }
}

fn like(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let name = call.function.name;
    let fold = |letter| if name.ends_with('*') { with_case(letter, false) } else { letter };
    let pieces = pieces(args[1].text(), escape_of(args)?, fold)?;
    Ok((matches(args[0].text().chars().map(fold), &pieces) != name.starts_with('!')).into())
}

/// Translates a SIMILAR TO pattern into a regular expression. The part between two escaped quotes
/// is its only capture group.
pub(super) fn similar_to_regexp(args: &[Datum]) -> Result<String> {
    let (escape, mut letters) = (escape_of(args)?, args[1].text().chars());
    let (mut out, mut quotes, mut is_in_class) = (String::from("^(?:"), 0, false);
    let has_quote = escape.is_some_and(|escape| args[1].text().contains(&format!("{escape}\"")));
    while let Some(letter) = letters.next() {
        let is_before_quote = has_quote && quotes == 0;
        match letter {
            _ if Some(letter) == escape => match letters.next() {
                Some('"') if !is_in_class => {
                    let too_many = || {
                        SqlState::InvalidEscapeSequence
                            .error("a pattern has at most two escaped quotes")
                    };
                    out.push_str([")(", ")(?:"].get(quotes).ok_or_else(too_many)?);
                    quotes += 1;
                }
                escaped => out.extend(escaped.into_iter().flat_map(|escaped| ['\\', escaped])),
            },
            '\\' => out.push_str("\\\\"),
            '[' | ']' => {
                is_in_class = letter == '[';
                out.push(letter);
            }
            _ if is_in_class => out.push(letter),
            // Quantifiers before the quoted part are non-greedy.
            '%' if is_before_quote => out.push_str(".*?"),
            '*' | '+' | '?' | '}' if is_before_quote => out.extend([letter, '?']),
            '%' => out.push_str(".*"),
            '_' => out.push('.'),
            '(' => out.push_str("(?:"),
            '.' | '^' | '$' => out.extend(['\\', letter]),
            _ => out.push(letter),
        }
    }
    Ok(out + ")$")
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("~~ ~~* !~~ !~~*(T, pattern text) -> bool for text, bpchar",
        "`LIKE`, `ILIKE`, `NOT LIKE` and `NOT ILIKE`.", |c, a| like(c, a));
    r.add("~~ ~~* !~~ !~~*(T, text, text) -> bool for text, bpchar", "", |c, a| like(c, a));
}
