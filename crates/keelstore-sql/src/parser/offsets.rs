//! Converts the parser's lines and columns to places in a text.

use std::str::Chars;

use datafusion::sql::sqlparser::tokenizer::Location;

pub(crate) struct Offsets<'a> {
    len: usize,
    rest: Chars<'a>,
    at: Location,
}

impl<'a> Offsets<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { len: text.len(), rest: text.chars(), at: Location::new(1, 1) }
    }

    /// Returns the byte offset of a location. Ask for locations in their order.
    pub fn of(&mut self, place: Location) -> usize {
        while self.at < place
            && let Some(letter) = self.rest.next()
        {
            self.at = match letter {
                '\n' => Location::new(self.at.line + 1, 1),
                _ => Location::new(self.at.line, self.at.column + 1),
            };
        }
        self.len - self.rest.as_str().len()
    }
}
