//! CREATE INDEX and DROP INDEX.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Error, Result};

use super::offsets::Offsets;
use super::{Name, Words, refuse};

pub(crate) enum IndexStatement {
    Create(CreateIndex),
    /// `table` tells apart the indexes of a table and of its copy, which have the same names.
    Drop {
        names: Vec<Name>,
        table: Option<Name>,
        if_exists: bool,
    },
}

pub(crate) struct CreateIndex {
    pub name: Option<String>,
    pub table: Name,
    pub if_not_exists: bool,
    pub is_of_elements: bool,
    pub parts: Vec<DeclaredPart>,
}

pub(crate) struct DeclaredPart {
    /// A column's name or an expression, as it was written.
    pub text: String,
    pub is_descending: bool,
    pub has_nulls_first: bool,
}

impl Words<'_> {
    pub(super) fn index_statement(&mut self) -> Result<Option<IndexStatement>> {
        if self.take("CREATE UNIQUE INDEX") {
            return Err(Error::unsupported(
                "a UNIQUE index is not supported: only a table's primary key is unique",
            ));
        } else if self.take("CREATE INDEX") {
            return self.create_index().map(IndexStatement::Create).map(Some);
        } else if !self.take("DROP INDEX") {
            return Ok(None);
        }
        self.take("CONCURRENTLY");
        let (if_exists, names) = (self.take("IF EXISTS"), self.separated(Self::table)?);
        let table = self.take("ON").then(|| self.table()).transpose()?;
        // Nothing depends on an index.
        let _ = self.take("RESTRICT") || self.take("CASCADE");
        Ok(Some(IndexStatement::Drop { names, table, if_exists }))
    }

    fn create_index(&mut self) -> Result<CreateIndex> {
        // No index keeps writers waiting.
        self.take("CONCURRENTLY");
        let if_not_exists = self.take("IF NOT EXISTS");
        let name = (if_not_exists || !self.is_word(0, "ON")).then(|| self.name()).transpose()?;
        self.require("ON")?;
        self.take_only();
        let (table, mut parts) = (self.table()?, Vec::new());
        let method = self.take("USING").then(|| self.name()).transpose()?;
        if let Some(other) = method.as_deref().filter(|it| !["btree", "hash", "gin"].contains(it)) {
            let cause =
                format!("the index method {other} is not supported; use btree, hash or gin");
            return Err(Error::unsupported(cause));
        }
        self.list(|words| words.index_part().map(|part| parts.push(part)))?;
        refuse(&[
            (self.is_word(0, "INCLUDE"), "an index with INCLUDE"),
            (self.is_word(0, "WITH"), "an index with options"),
            (self.is_word(0, "WHERE"), "a partial index"),
        ])?;
        let is_of_elements = method.as_deref() == Some("gin");
        Ok(CreateIndex { name, table, if_not_exists, is_of_elements, parts })
    }

    fn index_part(&mut self) -> Result<DeclaredPart> {
        let text = self.1.ok_or_else(|| Error::invalid("an index takes no parameters"))?;
        let start = self.0.peek_token_ref().span.start;
        if self.0.peek_token_ref().token != Token::LParen
            && !matches!(self.0.peek_nth_token_ref(1).token, Token::LParen | Token::Period)
        {
            self.name()?;
        } else {
            self.expr()?;
        }
        let mut offsets = Offsets::new(text);
        let text =
            text[offsets.of(start)..offsets.of(self.0.get_current_token().span.end)].to_owned();
        if self.take("COLLATE") {
            let is_by_bytes = ["C", "POSIX", "default"].contains(&self.table()?.own.as_str());
            refuse(&[(!is_by_bytes, "a collation other than \"C\"")])?;
        }
        if matches!(self.0.peek_token_ref().token, Token::Word(_))
            && !["ASC", "DESC", "NULLS"].iter().any(|word| self.is_word(0, word))
        {
            // Text is ordered by its bytes, so every index serves what these classes are for.
            let class = self.table()?.own;
            let is_known = class.ends_with("_pattern_ops") || class == "array_ops";
            refuse(&[(!is_known, &format!("the operator class {class}"))])?;
        }
        let is_descending = !self.take("ASC") && self.take("DESC");
        let has_nulls_first = self.take("NULLS FIRST") || !self.take("NULLS LAST") && is_descending;
        Ok(DeclaredPart { text, is_descending, has_nulls_first })
    }
}
