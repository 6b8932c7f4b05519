//! Tokenizes a statement one piece at a time. A token takes about a hundred bytes, even for a
//! single space, so a long statement must be rejected or stripped of whitespace before all of its
//! tokens are in memory.

use datafusion::sql::sqlparser::tokenizer::{
    Location, Span, Token, TokenWithSpan, Tokenizer, TokenizerError, Whitespace,
};

use super::DIALECT;

/// The limit on tokens with no separator between them. It is far more than one expression may chain
/// together.
const PIECE_TOKENS_MAX: usize = 1 << 18;

pub(super) struct Pieces<'a> {
    rest: &'a str,
    /// The location in the statement at which `rest` starts.
    at: Location,
    piece_bytes: usize,
}

impl<'a> Pieces<'a> {
    pub fn new(sql: &'a str) -> Self {
        Self { rest: sql, at: Location::new(1, 1), piece_bytes: 64 << 10 }
    }

    fn in_statement(&self, in_piece: Location) -> Location {
        let before = if in_piece.line == 1 { self.at.column - 1 } else { 0 };
        Location::new(self.at.line + in_piece.line - 1, before + in_piece.column)
    }

    /// Tokenizes a prefix of `rest`, and returns only the tokens that later bytes cannot change.
    fn settled_tokens(&self) -> Result<Vec<TokenWithSpan>, TokenizerError> {
        let mut bytes = self.piece_bytes;
        loop {
            let (piece, mut tokens) =
                (&self.rest[..self.rest.floor_char_boundary(bytes)], Vec::new());
            let read = Tokenizer::new(&DIALECT, piece).tokenize_with_location_into_buf(&mut tokens);
            let is_last = piece.len() == self.rest.len();
            if is_last && read.is_ok() {
                return Ok(tokens);
            } else if !is_last {
                // The end of the piece may have truncated the last token.
                tokens.pop();
            }
            if let Some(last) = tokens.iter().rposition(|token| stands_alone(&token.token)) {
                tokens.truncate(last + 1);
                return Ok(tokens);
            }
            if is_last {
                return read.map(|()| tokens);
            } else if tokens.len() > PIECE_TOKENS_MAX {
                let message = format!(
                    "over {PIECE_TOKENS_MAX} operators and operands follow with no space or comma"
                );
                return Err(TokenizerError { message, location: Location::new(1, 1) });
            }
            bytes *= 2;
        }
    }
}

/// Whether a piece can end after `token`: the next token is read the same way with or without it.
fn stands_alone(token: &Token) -> bool {
    use Whitespace::{Newline, Space, Tab};
    matches!(
        token,
        Token::Comma
            | Token::SemiColon
            | Token::LParen
            | Token::RParen
            | Token::Whitespace(Space | Newline | Tab)
    )
}

impl Iterator for Pieces<'_> {
    type Item = Result<Vec<TokenWithSpan>, TokenizerError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut tokens = match self.settled_tokens() {
            Ok(tokens) => tokens,
            Err(mut error) => {
                (error.location, self.rest) = (self.in_statement(error.location), "");
                return Some(Err(error));
            }
        };
        let end = tokens.last()?.span.end;
        for TokenWithSpan { span, .. } in &mut tokens {
            *span = Span::new(self.in_statement(span.start), self.in_statement(span.end));
        }
        let line = self.rest.split_inclusive('\n').take(end.line as usize - 1).map(str::len).sum();
        let columns = self.rest[line..].chars().take(end.column as usize - 1);
        let bytes = line + columns.map(char::len_utf8).sum::<usize>();
        (self.at, self.rest) = (self.in_statement(end), &self.rest[bytes..]);
        Some(Ok(tokens))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_size_give_the_tokens_and_the_errors_of_the_whole() {
        let sound = "SELECT 'é, ''x'' (', E'a\\', b', $q$ a, $$ b$q$,t._a,1e+5 , \"a, b\"\r\n\
            /* a, /* b */ , */ (x->>'y')::INT -- c, d\n\t,U&'a, b', 1.,.5 >- $1";
        for sql in [sound.to_owned(), format!("{sound}, 'open, ("), format!("{sound}\n $a$ b, c")] {
            let whole = Tokenizer::new(&DIALECT, &sql).tokenize_with_location();
            for piece_bytes in 1..sql.len() {
                let pieces = Pieces { piece_bytes, ..Pieces::new(&sql) };
                let joined = pieces.collect::<Result<Vec<_>, _>>().map(|pieces| pieces.concat());
                assert_eq!(format!("{joined:?}"), format!("{whole:?}"), "{piece_bytes}");
            }
        }
    }
}
