//! COPY: to a file, to the client, and from the client.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Error, Result};
use keelstore_formats::postgres::CopyFormat;

use super::{Options, Statement, Words, quoted, stored_query};

impl Words<'_> {
    pub(super) fn copy(&mut self) -> Result<Statement> {
        let query = if self.0.peek_token_ref().token == Token::LParen {
            self.query()?
        } else {
            let (table, mut columns) = (self.table()?, Vec::new());
            if self.0.peek_token_ref().token == Token::LParen {
                self.list(|words| words.name().map(|name| columns.push(name)))?;
            }
            if self.take("FROM STDIN") {
                return Ok(Statement::CopyIn { table, columns, format: self.copy_format()? });
            }
            let columns: Vec<_> = columns.iter().map(|name| quoted(name)).collect();
            let columns = if columns.is_empty() { "*".to_owned() } else { columns.join(", ") };
            let parts: Vec<_> =
                table.schema.iter().chain([&table.own]).map(|part| quoted(part)).collect();
            stored_query(&format!("SELECT {columns} FROM {}", parts.join(".")))?
        };
        if self.take("FROM") {
            let advice = "use CREATE SOURCE … FROM FILES, `keelstore load`, or psql's \\copy";
            return Err(Error::unsupported(format!("COPY FROM a file is not supported; {advice}")));
        }
        self.require("TO")?;
        if self.take("STDOUT") {
            return Ok(Statement::CopyOut { query, format: self.copy_format()? });
        }
        let (url, mut format) = (self.string("STDOUT, or a URL or a path in quotes")?, None);
        if self.take("WITH") || self.0.peek_token_ref().token == Token::LParen {
            self.list(|words| {
                words.require("FORMAT")?;
                format = Some(words.string("").or_else(|_| words.name())?);
                Ok(())
            })?;
        }
        Ok(Statement::CopyToFile { query, url, format })
    }

    /// Parses COPY's options, either in parentheses or in the older syntax without them:
    /// `CSV HEADER DELIMITER AS ';'`.
    fn copy_format(&mut self) -> Result<CopyFormat> {
        let mut options = Options::new();
        self.take("WITH");
        if self.0.peek_token_ref().token == Token::LParen {
            self.list(|words| {
                let name = words.name()?;
                let is_bare =
                    matches!(words.0.peek_token_ref().token, Token::Comma | Token::RParen);
                options.push((name, if is_bare { "true".to_owned() } else { words.value()? }));
                Ok(())
            })?;
        }
        while matches!(self.0.peek_token_ref().token, Token::Word(_)) {
            let name = self.name()?;
            self.take("AS");
            options.push(match name.as_str() {
                "csv" | "binary" => ("format".to_owned(), name),
                "delimiter" | "null" | "quote" | "escape" | "encoding" => (name, self.value()?),
                _ => (name, "true".to_owned()),
            });
        }
        CopyFormat::new(&options)
    }
}
