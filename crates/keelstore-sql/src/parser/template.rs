//! A query without the values in its WHERE clause. Queries that differ only in those share a plan.
//!
//! Only that clause gives up its values. Elsewhere a value can decide a result's type or a column's name.

use std::borrow::Cow;
use std::fmt::Write;

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use keelstore_formats::postgres::Type;

use super::offsets::Offsets;
use super::params::cast_name;
use super::{DIALECT, Params, param_number};

/// The longest query that has a template, and the most text that its parameters may have.
const BYTES_MAX: usize = 4096;

enum Slot {
    /// A literal's text, and the OID of its type or 0.
    Literal(String, u32),
    Param(usize),
    /// A parameter in LIMIT or OFFSET. Each value gets a plan of its own.
    Count(usize),
}

pub(crate) struct Template {
    /// The query, with a zero byte in the place of each slot.
    text: String,
    slots: Vec<Slot>,
}

/// A template with values for its slots.
pub(crate) struct Filled<'a> {
    template: &'a Template,
    /// The text of each slot's value, and the OID of its type or 0.
    pub values: Vec<(Cow<'a, str>, u32)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Clause {
    Select,
    From,
    Where,
    Count,
    Other,
}

fn keyword(token: &Token) -> Keyword {
    if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword }
}

/// Whether what follows is compared with something.
fn is_comparison(token: &Token) -> bool {
    use Token::{ArrowAt, AtArrow, Eq, Gt, GtEq, Lt, LtEq, Neq, Overlap};
    matches!(token, Eq | Neq | Lt | LtEq | Gt | GtEq | AtArrow | ArrowAt | Overlap)
        || matches!(keyword(token), Keyword::BETWEEN | Keyword::AND | Keyword::LIKE)
}

fn integer_type(digits: &str) -> Option<u32> {
    let fits_an_int = i32::try_from(digits.parse::<i64>().ok()?).is_ok();
    Some(if fits_an_int { Type::INT4 } else { Type::INT8 }.oid())
}

impl Template {
    pub fn of(sql: &str) -> Option<Self> {
        let may_be_a_query = sql.trim_start().starts_with(['s', 'S', 'w', 'W', '/', '-']);
        (may_be_a_query && sql.len() <= BYTES_MAX && !sql.contains('\0')).then_some(())?;
        let mut tokens = Tokenizer::new(&DIALECT, sql).tokenize_with_location().ok()?;
        tokens.retain(|it| !matches!(it.token, Token::Whitespace(_)));
        matches!(keyword(&tokens.first()?.token), Keyword::SELECT | Keyword::WITH).then_some(())?;

        let mut template = Self { text: String::with_capacity(sql.len()), slots: Vec::new() };
        let (mut offsets, mut copied, mut clause) = (Offsets::new(sql), 0, Clause::Select);
        // For each open bracket, whether it has a list of values to compare with.
        let mut lists = Vec::new();
        for at in 1..tokens.len() {
            let (token, before) = (&tokens[at].token, &tokens[at - 1].token);
            let is_listed = matches!(before, Token::LParen | Token::LBracket | Token::Comma)
                && lists.last() == Some(&true);
            let (is_operand, mut first) =
                (clause == Clause::Where && (is_listed || is_comparison(before)), at);
            let slot = match token {
                Token::LParen | Token::LBracket => {
                    lists.push(matches!(
                        keyword(before),
                        Keyword::IN | Keyword::ANY | Keyword::ARRAY
                    ));
                    continue;
                }
                Token::RParen | Token::RBracket => {
                    lists.pop();
                    continue;
                }
                Token::Word(word)
                    if lists.is_empty()
                        && *before != Token::Period
                        && keyword(before) != Keyword::AS =>
                {
                    use Keyword::{EXCEPT, FETCH, GROUP, HAVING, INTERSECT, ORDER, UNION, WINDOW};
                    clause = match word.keyword {
                        Keyword::FROM if clause == Clause::Select => Clause::From,
                        Keyword::WHERE if clause == Clause::From => Clause::Where,
                        Keyword::LIMIT | Keyword::OFFSET if clause != Clause::Select => {
                            Clause::Count
                        }
                        GROUP | HAVING | WINDOW | ORDER | FETCH | UNION | INTERSECT | EXCEPT => {
                            Clause::Other
                        }
                        _ => clause,
                    };
                    continue;
                }
                Token::Placeholder(name) if clause == Clause::Where => {
                    Slot::Param(param_number(name)?)
                }
                Token::Placeholder(name) if clause == Clause::Count => {
                    Slot::Count(param_number(name)?)
                }
                Token::Placeholder(_) => return None,
                Token::Number(digits, false)
                    if is_operand && let Some(oid) = integer_type(digits) =>
                {
                    Slot::Literal(digits.clone(), oid)
                }
                Token::SingleQuotedString(text) if is_operand => Slot::Literal(text.clone(), 0),
                Token::SingleQuotedString(text)
                    if clause == Clause::Where && is_comparison(&tokens[at - 2].token) =>
                {
                    let ty = match keyword(before) {
                        Keyword::DATE => Type::DATE,
                        Keyword::TIMESTAMP => Type::TIMESTAMP,
                        Keyword::TIMESTAMPTZ => Type::TIMESTAMPTZ,
                        _ => continue,
                    };
                    first -= 1;
                    Slot::Literal(text.clone(), ty.oid())
                }
                _ => continue,
            };
            template.text.extend([&sql[copied..offsets.of(tokens[first].span.start)], "\0"]);
            copied = offsets.of(tokens[at].span.end);
            template.slots.push(slot);
        }
        template.text.push_str(&sql[copied..]);
        Some(template)
    }

    /// Returns `None` if some parameter is NULL, is missing, or is no plain value.
    pub fn fill<'a>(&'a self, params: Params<'a>) -> Option<Filled<'a>> {
        let (mut values, mut highest) = (Vec::with_capacity(self.slots.len()), 0);
        for slot in &self.slots {
            let index = match slot {
                Slot::Literal(text, oid) => {
                    values.push((text.into(), *oid));
                    continue;
                }
                Slot::Param(index) | Slot::Count(index) => *index,
            };
            let (text, oid): (Cow<str>, _) = match params {
                Params::Typed(all) => (all.get(index)?.text.as_ref()?.into(), all[index].oid),
                Params::Json(all) => match all.get(index)?.get() {
                    json if json.starts_with('"') => {
                        (serde_json::from_str::<String>(json).ok()?.into(), 0)
                    }
                    json => (json.into(), integer_type(json)?),
                },
                Params::Open => return None,
            };
            let is_count = || text.parse::<u16>().is_ok() && !text.starts_with('+');
            (matches!(slot, Slot::Param(_)) || is_count()).then_some(())?;
            values.push((text, oid));
            highest = highest.max(index + 1);
        }
        let has_too_many = matches!(params, Params::Json(all) if all.len() > highest);
        let bytes: usize = values.iter().map(|(text, _)| text.len()).sum();
        (!has_too_many && bytes <= BYTES_MAX).then_some(Filled { template: self, values })
    }
}

impl Filled<'_> {
    /// Appends what decides [`Self::generic_text`].
    pub fn write_key(&self, out: &mut Vec<u8>) {
        out.extend(self.template.text.len().to_le_bytes());
        out.extend_from_slice(self.template.text.as_bytes());
        for (slot, (text, oid)) in self.template.slots.iter().zip(&self.values) {
            out.extend(oid.to_le_bytes());
            out.extend_from_slice(if matches!(slot, Slot::Count(_)) {
                text.as_bytes()
            } else {
                &[]
            });
            out.push(0);
        }
    }

    /// The query with its parameters, and with `0` for each literal that was taken out.
    pub fn text_to_log(&self) -> String {
        let slots = self.template.slots.iter().map(|slot| match slot {
            Slot::Literal(..) => "0".to_owned(),
            Slot::Param(index) | Slot::Count(index) => format!("${}", index + 1),
        });
        let pieces = self.template.text.split('\0').zip(slots.chain([String::new()]));
        pieces.flat_map(|(piece, slot)| [piece.to_owned(), slot]).collect()
    }

    /// The query with `$n` for the value of its nth slot.
    pub fn generic_text(&self) -> String {
        let mut pieces = self.template.text.split('\0');
        let mut out = pieces.next().unwrap_or_default().to_owned();
        for (number, (slot, (text, oid))) in (1..).zip(self.template.slots.iter().zip(&self.values))
        {
            let value = if matches!(slot, Slot::Count(_)) {
                format!("'{text}'")
            } else {
                format!("${number}")
            };
            let _ = match Type::from_oid(*oid).as_ref().and_then(cast_name) {
                Some(name) => write!(out, " CAST({value} AS {name}) "),
                None => write!(out, " {value} "),
            };
            out.extend(pieces.next());
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parser::Param;

    fn generic(sql: &str, params: &[&str]) -> Option<String> {
        let params: Vec<_> =
            params.iter().map(|&it| Param { text: Some(it.into()), oid: 0 }).collect();
        let text = Template::of(sql)?.fill(Params::Typed(&params))?.generic_text();
        Some(text.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn only_the_values_that_where_compares_with_are_taken_out() {
        let sql = "SELECT 'é', a = 1, count(*) FILTER (WHERE b > 2) FROM t\n\
                   WHERE c IN (3, 'it''s') AND round(d, 1) >= 5000000000 AND e < DATE '2026-01-01' \
                   AND f = $2 AND g = 1.5 GROUP BY 1 HAVING min(h) = 4 LIMIT $1";
        assert_eq!(
            generic(sql, &["7", "x"]).unwrap(),
            "SELECT 'é', a = 1, count(*) FILTER (WHERE b > 2) FROM t \
             WHERE c IN ( CAST($1 AS int4) , $2 ) AND round(d, 1) >= CAST($3 AS int8) \
             AND e < CAST($4 AS date) AND f = $5 AND g = 1.5 GROUP BY 1 HAVING min(h) = 4 LIMIT '7'"
        );
    }

    #[test]
    fn a_parameter_elsewhere_or_an_odd_count_leaves_no_template() {
        assert_eq!(generic("SELECT $1 FROM t", &["1"]), None);
        assert_eq!(generic("SELECT a FROM t LIMIT $1", &["1' OR '1"]), None);
        assert_eq!(generic("SELECT a FROM t WHERE a = $2", &["1"]), None);
        assert_eq!(generic("SET x = 1", &[]), None);
    }
}
