//! Translates PostgreSQL's regular expressions into those of the `regex` crates.

use std::iter::Peekable;
use std::str::Chars;

use keelstore_core::{Error, Result, SqlState};

use crate::common::error::invalid_argument;

pub(super) struct Translated {
    pub pattern: String,
    /// Whether the first quantifier is non-greedy, which makes the whole match the shortest one
    /// instead of the longest.
    pub prefers_shortest: bool,
    /// Whether trying the pattern's alternatives in order can find a match other than the longest
    /// or the shortest one.
    pub has_choices: bool,
}

#[derive(Default)]
struct Options {
    ignores_case: bool,
    /// `.` and `[^…]` do not match a newline.
    stops_at_newline: bool,
    /// `^` and `$` match at each line.
    has_lines: bool,
    is_expanded: bool,
    is_literal: bool,
}

pub(super) fn malformed(cause: impl std::fmt::Display) -> Error {
    SqlState::InvalidRegularExpression.error(format!("invalid regular expression: {cause}"))
}

impl Options {
    fn set(&mut self, flags: &str) -> Result<()> {
        for flag in flags.chars() {
            match flag {
                'i' | 'c' => self.ignores_case = flag == 'i',
                'n' | 'm' | 'p' | 'w' | 's' => {
                    (self.stops_at_newline, self.has_lines) =
                        ("nmp".contains(flag), "nmw".contains(flag));
                }
                'x' | 't' => self.is_expanded = flag == 'x',
                'q' => self.is_literal = true,
                'g' => {}
                'b' | 'e' => return Err(Error::unsupported("the flags b and e are not supported")),
                _ => {
                    return Err(invalid_argument(format!(
                        "a regular expression has no flag {flag:?}"
                    )));
                }
            }
        }
        Ok(())
    }
}

type Letters<'a> = Peekable<Chars<'a>>;

fn literal(letter: char) -> String {
    regex::escape(letter.encode_utf8(&mut [0; 4]))
}

fn by_code(letters: &mut Letters, radix: u32, digits_max: usize) -> Result<String> {
    let digits = std::iter::from_fn(|| letters.next_if(|letter| letter.is_digit(radix)));
    let code =
        u32::from_str_radix(&format!("0{}", String::from_iter(digits.take(digits_max))), radix);
    Ok(literal(
        code.ok()
            .and_then(char::from_u32)
            .ok_or_else(|| malformed("no character has that code"))?,
    ))
}

/// Translates the escape sequence after a backslash.
fn escaped(letters: &mut Letters) -> Result<String> {
    Ok(match letters.next().ok_or_else(|| malformed("it ends with a backslash"))? {
        'd' => "[0-9]".into(),
        'D' => "[^0-9]".into(),
        same @ ('s' | 'S' | 'w' | 'W' | 'A' | 'a' | 'f' | 'n' | 'r' | 't' | 'v') => {
            format!("\\{same}")
        }
        'Z' => "\\z".into(),
        'y' => "\\b".into(),
        'Y' => "\\B".into(),
        'm' => "\\b{start}".into(),
        'M' => "\\b{end}".into(),
        'b' => "\\x08".into(),
        'B' => "\\\\".into(),
        'e' => "\\x1b".into(),
        'u' => by_code(letters, 16, 4)?,
        'U' | 'x' => by_code(letters, 16, 8)?,
        '0' => by_code(letters, 8, 2)?,
        '1'..='9' => {
            return Err(Error::unsupported(
                "back references in a regular expression are not supported",
            ));
        }
        other if other.is_ascii_alphabetic() => {
            return Err(malformed(format!("\\{other} is no escape")));
        }
        other => literal(other),
    })
}

/// Translates the bracket expression after a `[`.
fn class(letters: &mut Letters, options: &Options) -> Result<String> {
    let mut out = String::from("[");
    if letters.next_if_eq(&'^').is_some() {
        out.push_str(if options.stops_at_newline { "^\\n" } else { "^" });
    }
    let start = out.len();
    loop {
        match letters.next().ok_or_else(|| malformed("a [ is not closed"))? {
            ']' if out.len() > start => return Ok(out + "]"),
            '[' if letters.next_if_eq(&':').is_some() => {
                let name: String = letters.by_ref().take_while(|&letter| letter != ']').collect();
                out += &match name.trim_end_matches(':') {
                    "alpha" => "\\p{Alphabetic}".into(),
                    "alnum" => "\\p{Alphabetic}0-9".into(),
                    "upper" => "\\p{Uppercase}".into(),
                    "lower" => "\\p{Lowercase}".into(),
                    "word" => "\\w".into(),
                    "print" => "\\P{Cc}".into(),
                    "graph" => "[^\\s\\p{Cc}]".into(),
                    name @ ("digit" | "xdigit" | "space" | "blank" | "punct" | "cntrl"
                    | "ascii") => {
                        format!("[:{name}:]")
                    }
                    other => return Err(malformed(format!("there is no class {other:?}"))),
                };
            }
            '[' if matches!(letters.peek(), Some('.' | '=')) => {
                return Err(Error::unsupported(
                    "collating elements in a regular expression are not supported",
                ));
            }
            '\\' => out += &escaped(letters)?,
            '-' if out.len() > start
                && !out.ends_with(['-', ']'])
                && letters.peek() != Some(&']') =>
            {
                out.push('-')
            }
            other => out += &literal(other),
        }
    }
}

pub(super) fn translate(mut pattern: &str, flags: &str) -> Result<Translated> {
    let mut options = Options::default();
    options.set(flags)?;
    let own = pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    if let Some(rest) = pattern.strip_prefix("***=") {
        (pattern, options.is_literal) = (rest, true);
    } else if let Some((flags, rest)) =
        own.filter(|(own, _)| own.bytes().all(|it| it.is_ascii_lowercase()))
    {
        options.set(flags)?;
        pattern = rest;
    }
    let modes =
        [(options.ignores_case, "i"), (!options.stops_at_newline, "s"), (options.has_lines, "m")];
    let mut out: String =
        modes.iter().filter(|(is_on, _)| *is_on).map(|(_, it)| format!("(?{it})")).collect();
    let (mut letters, mut is_shortest, mut depth) = (pattern.chars().peekable(), None, 0);
    while let Some(letter) = letters.next() {
        match letter {
            _ if options.is_literal => out += &literal(letter),
            '#' if options.is_expanded => while letters.next_if(|&it| it != '\n').is_some() {},
            _ if options.is_expanded && letter.is_whitespace() => {}
            '\\' => out += &escaped(&mut letters)?,
            '[' => out += &class(&mut letters, &options)?,
            '(' => {
                depth += 1;
                out += match letters.next_if_eq(&'?').map(|_| letters.next()) {
                    None => "(",
                    Some(Some(':')) => "(?:",
                    Some(Some('=' | '!' | '<')) => {
                        let what = "lookahead and lookbehind in a regular expression";
                        return Err(Error::unsupported(format!("{what} are not supported")));
                    }
                    Some(_) => return Err(malformed("a ? follows a (")),
                };
            }
            '{' if !letters.peek().is_some_and(char::is_ascii_digit) => out += "\\{",
            '*' | '+' | '?' | '{' => {
                out.push(letter);
                if letter == '{' {
                    out.extend(letters.by_ref().take_while(|&letter| letter != '}').chain(['}']));
                }
                if out.ends_with("){1,1}") {
                    return Err(Error::unsupported(
                        "{1,1} after a group, which changes its greed, is not supported",
                    ));
                }
                let lazy = letters.next_if_eq(&'?');
                out.extend(lazy);
                is_shortest.get_or_insert(lazy.is_some());
            }
            '|' | ')' | '.' | '^' | '$' => {
                if letter == '|' && depth == 0 {
                    is_shortest = Some(false);
                }
                depth -= i32::from(letter == ')');
                out.push(letter);
            }
            _ => out += &literal(letter),
        }
    }
    let has_choices = !options.is_literal && pattern.contains(['|', '?', '(', '{']);
    Ok(Translated { pattern: out, prefers_shortest: is_shortest == Some(true), has_choices })
}
