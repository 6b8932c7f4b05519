//! CREATE TABLE.

use datafusion::sql::sqlparser::ast::{self, Expr};
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence};
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{
    Column, ColumnDefault, ColumnId, Error, Identity, MergeRule, Result, Sequence,
};

use super::types::DeclaredType;
use super::{DIALECT, Name, Options, Words, refuse, show_name, syntax};

#[derive(Default)]
pub(crate) struct CreateTable {
    pub name: Name,
    pub columns: Vec<DeclaredColumn>,
    pub constraints: Constraints,
    /// The table named by LIKE. It supplies the columns, the key, and any options that are not
    /// specified.
    pub like: Option<Name>,
    pub options: Options,
    pub is_temporary: bool,
    pub is_dropped_on_commit: bool,
    /// The query of CREATE TABLE … AS, and the names for its first columns.
    pub query: Option<Box<ast::Query>>,
    pub names: Vec<String>,
    pub is_without_rows: bool,
}

pub(crate) struct DeclaredColumn {
    pub column: Column,
    /// The enum that the type names, which is not looked up yet.
    pub user_type: Option<Name>,
    /// The DEFAULT, which is not evaluated yet.
    pub default: Option<Expr>,
}

#[derive(Default)]
pub(crate) struct Constraints {
    pub key: Vec<String>,
    pub nulls_not_distinct: bool,
    /// The columns of each UNIQUE constraint. Only one on the key's columns is enforced.
    pub unique: Vec<Vec<String>>,
    /// Those that are NOT ENFORCED, each with its name if it has one.
    pub unenforced: Vec<(Option<String>, String)>,
}

impl Constraints {
    fn set_key(&mut self, key: Vec<String>) -> Result<()> {
        if !std::mem::replace(&mut self.key, key).is_empty() {
            return Err(Error::invalid(
                "a table has one PRIMARY KEY; write PRIMARY KEY (a, b) for two columns",
            ));
        }
        Ok(())
    }
}

pub(crate) fn not_enforced(what: &str) -> Error {
    Error::unsupported(format!(
        "the constraint {what} is not supported, as it would not be enforced; remove it, or add NOT ENFORCED"
    ))
}

fn listed(names: &[String]) -> String {
    names.iter().map(|name| show_name(name)).collect::<Vec<_>>().join(", ")
}

impl Words<'_> {
    pub(super) fn create_table(&mut self, is_temporary: bool) -> Result<CreateTable> {
        let mut create =
            CreateTable { name: self.table()?, is_temporary, ..CreateTable::default() };
        let has_list = self.0.peek_token_ref().token == Token::LParen;
        if has_list {
            self.list(|words| words.table_element(&mut create))?;
        }
        refuse(&[
            (self.is_word(0, "PARTITION"), "PARTITION BY, unlike the option partition_by,"),
            (self.is_word(0, "INHERITS"), "INHERITS"),
        ])?;
        create.options = self.with()?;
        refuse(&[(self.take("ON COMMIT DELETE ROWS"), "ON COMMIT DELETE ROWS")])?;
        create.is_dropped_on_commit =
            !self.take("ON COMMIT PRESERVE ROWS") && self.take("ON COMMIT DROP");
        if create.columns.is_empty() && create.like.is_none() && self.take("AS") {
            create.query = Some(self.0.parse_query().map_err(syntax)?);
            create.is_without_rows = !self.take("WITH DATA") && self.take("WITH NO DATA");
        } else if !has_list {
            return self.expected("( or AS");
        } else if let Some(name) = create.names.first() {
            return Err(keelstore_core::SqlState::SyntaxError
                .error(format!("syntax error: column {name:?} needs a type")));
        }
        Ok(create)
    }

    fn table_element(&mut self, create: &mut CreateTable) -> Result<()> {
        if create.like.is_some() {
            return Err(Error::invalid("LIKE stands alone; add columns with ALTER TABLE"));
        } else if create.columns.is_empty()
            && create.constraints.key.is_empty()
            && self.take("LIKE")
        {
            create.like = Some(self.table()?);
            self.take("INCLUDING ALL");
        } else if self.starts_constraint() {
            self.constraint(None, &mut create.constraints)?;
        } else if matches!(self.0.peek_nth_token_ref(1).token, Token::Comma | Token::RParen) {
            create.names.push(self.name()?);
        } else {
            let id = ColumnId(create.columns.len() as u32 + 1);
            create.columns.push(self.column(id, &mut create.constraints)?);
        }
        Ok(())
    }

    /// Whether a table's constraint comes next, and not a column that has a keyword as its name.
    pub(super) fn starts_constraint(&self) -> bool {
        let has_list = self.0.peek_nth_token_ref(1).token == Token::LParen;
        self.is_word(0, "CONSTRAINT")
            || ["PRIMARY", "FOREIGN"].iter().any(|word| self.is_word(0, word))
                && self.is_word(1, "KEY")
            || ["UNIQUE", "CHECK", "EXCLUDE"].iter().any(|word| self.is_word(0, word))
                && (has_list || self.is_word(1, "NULLS") || self.is_word(1, "USING"))
    }

    fn names(&mut self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        self.list(|words| words.name().map(|name| names.push(name))).map(|()| names)
    }

    /// Parses a constraint of the table, or with `column` one that follows a column's type.
    pub(super) fn constraint(&mut self, column: Option<&str>, all: &mut Constraints) -> Result<()> {
        let name = self.take("CONSTRAINT").then(|| self.name()).transpose()?;
        let columns =
            |words: &mut Self| column.map_or_else(|| words.names(), |own| Ok(vec![own.to_owned()]));
        let mut unique = None;
        let text = if self.take("PRIMARY KEY") {
            all.nulls_not_distinct = self.take("NULLS NOT DISTINCT");
            all.set_key(columns(self)?)?;
            all.nulls_not_distinct |= self.take("NULLS NOT DISTINCT");
            return Ok(());
        } else if self.take("UNIQUE") {
            let _ = self.take("NULLS NOT DISTINCT") || self.take("NULLS DISTINCT");
            format!("UNIQUE ({})", listed(unique.insert(columns(self)?)))
        } else if self.take("CHECK") {
            format!("CHECK {}", self.0.parse_prefix().map_err(syntax)?)
        } else if column.is_some() && self.is_word(0, "REFERENCES") || self.take("FOREIGN KEY") {
            let own = listed(&columns(self)?);
            self.require("REFERENCES")?;
            let mut text = format!(
                "FOREIGN KEY ({own}) REFERENCES {}",
                self.0.parse_object_name(false).map_err(syntax)?
            );
            if self.0.peek_token_ref().token == Token::LParen {
                text += &format!(" ({})", listed(&self.names()?));
            }
            text
        } else if self.is_word(0, "EXCLUDE") {
            return Err(Error::unsupported("an EXCLUDE constraint is not supported"));
        } else if column.is_some()
            && (self.is_word(0, "NOT") || self.is_word(0, "NULL") || self.is_word(0, "DEFAULT"))
        {
            return Ok(());
        } else {
            return self.expected("PRIMARY KEY, UNIQUE, CHECK or FOREIGN KEY");
        };
        let noise = [
            "ON DELETE",
            "ON UPDATE",
            "CASCADE",
            "RESTRICT",
            "NO ACTION",
            "SET NULL",
            "SET DEFAULT",
            "MATCH FULL",
            "MATCH SIMPLE",
            "DEFERRABLE",
            "NOT DEFERRABLE",
            "INITIALLY DEFERRED",
            "INITIALLY IMMEDIATE",
            "NOT VALID",
            "NO INHERIT",
        ];
        while noise.iter().any(|words| self.take(words)) {}
        match (self.take("NOT ENFORCED"), unique) {
            (true, _) => all.unenforced.push((name, text)),
            (false, Some(columns)) => all.unique.push(columns),
            (false, None) => {
                return Err(not_enforced(
                    &name.map_or(text.clone(), |name| format!("{name:?}, {text},")),
                ));
            }
        }
        Ok(())
    }

    /// Parses what follows GENERATED.
    pub(super) fn identity(&mut self) -> Result<Sequence> {
        let identity = if self.take("ALWAYS") {
            Identity::Always
        } else {
            self.require("BY DEFAULT").map(|()| Identity::ByDefault)?
        };
        refuse(&[(!self.take("AS IDENTITY"), "a generated column")])?;
        let mut sequence = Sequence::default();
        if self.0.consume_token(&Token::LParen) {
            sequence = self.sequence_options()?;
            self.0.expect_token(&Token::RParen).map_err(syntax)?;
        }
        Ok(Sequence { identity: Some(identity), ..sequence })
    }

    /// Parses only arithmetic and operators that bind more tightly, so that a following NOT NULL is
    /// not read as part of the expression.
    pub(super) fn default_value(&mut self) -> Result<Expr> {
        self.0.parse_subexpr(DIALECT.prec_value(Precedence::Between)).map_err(syntax)
    }

    pub(super) fn column(
        &mut self,
        id: ColumnId,
        constraints: &mut Constraints,
    ) -> Result<DeclaredColumn> {
        let name = self.name()?;
        let place = format!("column {name:?}");
        let ty = DeclaredType::of(&self.0.parse_data_type().map_err(syntax)?);
        let DeclaredType { ty, modifier, user_type, is_serial } =
            ty.map_err(|error| error.at(&place))?;
        let mut column = Column { modifier, ..Column::new(id, name, ty) };
        let (mut default, mut sequence) = (None, is_serial.then(Sequence::default));
        loop {
            let has_default = default.is_some() || sequence.is_some();
            if ["CONSTRAINT", "PRIMARY", "UNIQUE", "CHECK", "REFERENCES"]
                .iter()
                .any(|word| self.is_word(0, word))
            {
                self.constraint(Some(&column.name), constraints)?;
            } else if self.take("NOT NULL") {
                column.not_null = true;
            } else if !has_default && self.take("DEFAULT") {
                default = Some(self.default_value()?);
            } else if !has_default && self.take("GENERATED") {
                sequence = Some(self.identity()?);
            } else if column.merge.is_none() && self.take("MERGE") {
                column.merge = MergeRule::ALL.into_iter().find(|rule| self.take(&rule.to_string()));
                if column.merge.is_none() {
                    return self.expected(&format!(
                        "one of {}",
                        MergeRule::ALL.map(|rule| rule.to_string()).join(", ")
                    ));
                }
            } else if !self.take("NULL") {
                (column.not_null, column.default) =
                    (column.not_null || sequence.is_some(), sequence.map(ColumnDefault::Serial));
                return Ok(DeclaredColumn { column, user_type, default });
            }
        }
    }
}
