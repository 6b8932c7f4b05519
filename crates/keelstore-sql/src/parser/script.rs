//! Splits a script into its statements.

use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::pieces::Pieces;

/// A script, split at its semicolons.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Script<'a> {
    /// The statements that a semicolon has ended.
    pub statements: Vec<&'a str>,
    /// The text after the last complete statement, unless it is only whitespace and comments.
    pub rest: Option<&'a str>,
}

pub fn split(text: &str) -> Script<'_> {
    // Text that cannot be tokenized, such as an unclosed quote, goes into `rest`.
    let mut is_whole = true;
    let tokens = Pieces::new(text).flat_map(|piece| {
        is_whole &= piece.is_ok();
        piece.unwrap_or_default()
    });
    let (mut chars, mut at) = (text.char_indices(), Location::new(1, 1));
    let (mut script, mut start, mut has_content) = (Script::default(), 0, false);
    for TokenWithSpan { token, span } in tokens {
        if token != Token::SemiColon {
            has_content |= !matches!(token, Token::Whitespace(_));
            continue;
        }
        let is_semicolon = |&(_, char): &(usize, char)| {
            let here = at;
            at = if char == '\n' {
                Location::new(at.line + 1, 1)
            } else {
                Location::new(at.line, at.column + 1)
            };
            here == span.start
        };
        let Some((end, _)) = chars.find(is_semicolon) else { break };
        if std::mem::take(&mut has_content) {
            script.statements.push(text[start..end].trim());
        }
        start = end + 1;
    }
    script.rest = (has_content || !is_whole).then(|| text[start..].trim_start());
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_semicolon_outside_quotes_and_comments_ends_a_statement() {
        let script = split("SELECT 'é;';; -- a;\r\nSELECT $$;$$ /* ; */;\nSELECT 'open;");
        assert_eq!(script.statements, ["SELECT 'é;'", "-- a;\r\nSELECT $$;$$ /* ; */"]);
        assert_eq!(script.rest, Some("SELECT 'open;"));
        assert_eq!(split("SELECT 1; -- done\n").rest, None);
    }
}
