//! Cursors and prepared statements, as SQL spells them.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Error, Result};

use super::{
    ClientStatement, CursorStatement, Execution, Preparation, Statement, Words, refuse, syntax,
};

impl Words<'_> {
    pub(super) fn cursor_statement(&mut self) -> Result<Option<Statement>> {
        Ok(Some(if self.take("DECLARE") {
            Statement::Cursor(self.declare()?)
        } else if self.take("FETCH") {
            Statement::Cursor(self.fetch(false)?)
        } else if self.take("MOVE") {
            Statement::Cursor(self.fetch(true)?)
        } else if self.take("CLOSE") {
            Statement::Client(ClientStatement::Close(
                (!self.take("ALL")).then(|| self.name()).transpose()?,
            ))
        } else if self.take("PREPARE") {
            refuse(&[(
                self.is_word(0, "TRANSACTION") && !self.is_word(1, "AS"),
                "PREPARE TRANSACTION",
            )])?;
            let (name, mut types) = (self.name()?, Vec::new());
            if self.0.peek_token_ref().token == Token::LParen {
                self.list(|words| {
                    words.0.parse_data_type().map(|ty| types.push(ty)).map_err(syntax)
                })?;
            }
            self.require("AS")?;
            let text = self.rest_of_text()?;
            // Only these can be prepared, so statements cannot nest.
            if ["PREPARE", "EXECUTE"].iter().any(|word| self.is_word(0, word))
                || !matches!(
                    self.statement()?,
                    Statement::Query(_) | Statement::Insert(_) | Statement::Change(_)
                )
            {
                return Err(Error::invalid(
                    "PREPARE takes SELECT, INSERT, UPDATE, DELETE or MERGE",
                ));
            }
            Statement::Prepare(Preparation { name, types, text })
        } else if self.take("EXECUTE") {
            let (name, mut arguments) = (self.name()?, Vec::new());
            if self.0.peek_token_ref().token == Token::LParen {
                self.list(|words| words.expr().map(|value| arguments.push(value)))?;
            }
            Statement::Execute(Execution { name, arguments })
        } else {
            return Ok(None);
        }))
    }

    fn declare(&mut self) -> Result<CursorStatement> {
        let name = self.name()?;
        while ["NO SCROLL", "INSENSITIVE", "ASENSITIVE"].iter().any(|words| self.take(words)) {}
        refuse(&[
            (self.take("SCROLL"), "a SCROLL cursor"),
            (self.take("BINARY"), "a BINARY cursor"),
        ])?;
        self.require("CURSOR")?;
        let is_held = !self.take("WITHOUT HOLD") && self.take("WITH HOLD");
        self.require("FOR")?;
        Ok(CursorStatement::Declare { name, query: self.query()?, is_held })
    }

    fn fetch(&mut self, is_move: bool) -> Result<CursorStatement> {
        let is_backward = ["PRIOR", "FIRST", "LAST", "ABSOLUTE", "RELATIVE", "BACKWARD"]
            .iter()
            .any(|word| self.is_word(0, word));
        let _ = self.take("FORWARD") || self.take("NEXT");
        let count = match self.0.peek_token().token {
            Token::Number(..) => self.0.parse_literal_uint().map_err(syntax)?,
            Token::Minus => 0,
            _ if self.take("ALL") => u64::MAX,
            _ => 1,
        };
        refuse(&[(is_backward || count == 0, "moving a cursor other than forward")])?;
        let _ = self.take("FROM") || self.take("IN");
        Ok(CursorStatement::Fetch { name: self.name()?, count, is_move })
    }
}
