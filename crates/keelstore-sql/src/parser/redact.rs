//! Takes the values out of a statement's text, and out of its error, for the logs.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use keelstore_core::{Error, ErrorKind};

use super::DIALECT;
use crate::common::action::Action;

const BYTES_MAX: usize = 4096;
const BYTES_MIN: usize = 512;
/// Each byte can become a token, and those are outside the memory budget.
const READ_BYTES_MAX: usize = 64 << 10;

/// Returns the start of a statement on one line, with `?` for each literal, and without comments. If the statement may
/// have a password, even a word after `=` or PASSWORD counts as a literal. A text that could not be parsed has no
/// `action`, and keeps only its keywords.
pub(crate) fn without_literals(sql: &str, action: Option<Action>) -> String {
    let of_start =
        |bytes| (redact(&sql[..sql.floor_char_boundary(bytes)], action), bytes < sql.len());
    let ((mut out, is_whole), is_cut) = match of_start(BYTES_MAX) {
        // Spaces or a comment have pushed the statement itself out.
        ((out, _), true) if out.len() < BYTES_MIN => of_start(READ_BYTES_MAX),
        first => first,
    };
    if is_cut && out.is_empty() {
        out += action.map_or("", Action::name);
    }
    if is_cut || !is_whole || out.len() > BYTES_MAX {
        out.truncate(out.floor_char_boundary(BYTES_MAX));
        out.push('…');
    }
    out
}

/// Also returns whether all of the text consists of tokens.
fn redact(start: &str, action: Option<Action>) -> (String, bool) {
    let (has_secrets, mut tokens) = (action.is_none_or(Action::may_contain_a_password), Vec::new());
    let sets = action == Some(Action::Set);
    let read = Tokenizer::new(&DIALECT, start).tokenize_with_location_into_buf(&mut tokens);
    let (mut out, mut is_value) = (String::with_capacity(start.len()), false);
    for token in tokens.iter().map(|it| &it.token) {
        match token {
            Token::Whitespace(_) if out.is_empty() || out.ends_with(' ') => {}
            Token::Whitespace(_) => out.push(' '),
            Token::Comma | Token::RParen | Token::SemiColon => {
                out += &token.to_string();
                is_value = false;
            }
            Token::Eq if is_value && !out.ends_with('?') => out.push('='),
            _ if is_value => {
                out.extend((!out.ends_with('?')).then_some('?'));
                // After a mistake in the quoting, any number of tokens may be parts of the secret.
                is_value = !matches!(token, Token::SingleQuotedString(_));
            }
            Token::Word(word) if action.is_none() && word.keyword == Keyword::NoKeyword => {
                out.push('?')
            }
            Token::Word(word) if word.quote_style.is_none() => {
                out += &word.value;
                is_value = has_secrets && word.keyword == Keyword::PASSWORD
                    || sets && word.keyword == Keyword::TO;
            }
            Token::Word(word) => out += &format!("\"{}\"", word.value.replace('"', "\"\"")),
            Token::Placeholder(_) => out += &token.to_string(),
            _ => {
                let text = token.to_string();
                let is_literal = text.contains(|c: char| c.is_alphanumeric() || "'$\"".contains(c));
                out += if is_literal { "?" } else { &text };
                is_value = (has_secrets || sets) && *token == Token::Eq;
            }
        }
    }
    out.truncate(out.trim_end().len());
    (out, read.is_ok())
}

/// Returns an error's message without what may be a value. Quoted text stays only if `sql`, which has no literals,
/// has it too.
pub(crate) fn without_values(error: &Error, sql: &str) -> String {
    let message = &error.message[..error.message.floor_char_boundary(BYTES_MAX)];
    use ErrorKind::{Busy, Cancelled, Forbidden, Invalid, NotFound, TooLarge, Unauthenticated};
    if matches!(error.kind, Busy | Cancelled | Forbidden | Unauthenticated) {
        return message.to_owned();
    }
    let is_about_data = matches!(error.kind, Invalid | NotFound | TooLarge)
        || ["22", "23"].iter().any(|class| error.state().code().starts_with(class));
    let message = message.split_once(", found").map_or(message, |it| it.0);
    let (sql, mut out, mut letters) = (sql.to_lowercase(), String::new(), message.chars());
    while let Some(letter) = letters.next() {
        match letter {
            // An apostrophe opens nothing.
            '\'' if out.ends_with(char::is_alphanumeric) => out.push(letter),
            '"' | '\'' => {
                let rest = letters.as_str();
                let name = rest.split_once(letter).map(|it| it.0).filter(|it| {
                    let own = it.rsplit('.').next().unwrap_or(it).to_lowercase();
                    let mut words = sql.split(|c: char| !c.is_alphanumeric() && c != '_');
                    !own.is_empty() && words.any(|word| word == own)
                });
                out.extend([letter].into_iter().chain(name.unwrap_or("…").chars()).chain([letter]));
                // A value may have quotes of its own, so it may last until the last one.
                let end = name.map(str::len).or(rest.rfind(letter)).map_or(rest.len(), |at| at + 1);
                letters = rest[end..].chars();
            }
            '0'..='9' if is_about_data => out.extend((!out.ends_with('?')).then_some('?')),
            _ => out.push(letter),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use keelstore_core::SqlState;

    use super::*;

    #[test]
    fn no_form_of_literal_or_secret_stays() {
        for (sql, action, expected) in [
            (
                "SELECT a1,\n  -1.5e3, 'x''y', E'\\n', $t$z$t$, x'ff' /* 7 */ FROM \"T\"\"\" WHERE b >= $1 -- 8",
                Some(Action::Query),
                "SELECT a1, -?, ?, ?, ?, ? FROM \"T\"\"\" WHERE b >= $1",
            ),
            ("SET app.x TO word", Some(Action::Set), "SET app.x TO ?"),
            ("SELECT 'open", None, "SELECT…"),
            ("ALTER USER u pasword \"sesame\"", None, "ALTER USER ? ? ?"),
            ("ALTER USER u PASSWORD 'ab'sesame'", None, "ALTER USER ? PASSWORD ??…"),
            (
                &format!("/*{}*/ GRANT r TO u", " ".repeat(7000)),
                Some(Action::GrantRole),
                "GRANT r TO u",
            ),
            (
                "CREATE USER u PASSWORD 'x' ROLE writer",
                Some(Action::CreateUser),
                "CREATE USER u PASSWORD ? ROLE writer",
            ),
            (
                "CREATE USER u PASSWORD my-word",
                Some(Action::CreateUser),
                "CREATE USER u PASSWORD ?",
            ),
            (
                "ALTER SINK s SET (password = word, \"kafka.key\" = \"b\")",
                Some(Action::CreateUser),
                "ALTER SINK s SET (password = ?, \"kafka.key\" = ?)",
            ),
        ] {
            assert_eq!(without_literals(sql, action), expected);
        }
    }

    #[test]
    fn an_error_keeps_names_and_loses_values() {
        let error = SqlState::InvalidTextRepresentation
            .error(r#"record 12: column "total": "a \"secret\" 5" isn't an INT"#);
        assert_eq!(
            without_values(&error, "INSERT INTO t (total) VALUES (?)"),
            r#"record ?: column "total": "…" isn't an INT"#
        );
        let error = Error::past_limit("no text has the character 987654321");
        assert_eq!(without_values(&error, "SELECT chr(?)"), "no text has the character ?");
    }
}
