//! CREATE TABLE and ALTER TABLE.

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence};
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Column, ColumnId, ColumnType, Error, MergeRule, Result};

use super::{DIALECT, Options, Words, column_type, syntax};

#[derive(Default)]
pub(crate) struct CreateTable {
    pub name: String,
    /// Each column with its DEFAULT expression, which is not evaluated yet.
    pub columns: Vec<(Column, Option<Expr>)>,
    pub key: Vec<String>,
    pub nulls_not_distinct: bool,
    /// The table named by LIKE. It supplies the columns, the key, and any options that are not
    /// specified.
    pub like: Option<String>,
    pub options: Options,
}

pub(crate) enum AlterTable {
    Rename(String),
    Swap(String),
    /// Edits that are applied together, atomically.
    Edits(Vec<Edit>),
}

pub(crate) enum Edit {
    Add { column: Box<(Column, Option<Expr>)>, if_not_exists: bool },
    Drop { column: String, if_exists: bool },
    Rename { column: String, to: String },
    Widen { column: String, to: ColumnType },
    Set(Options),
}

impl CreateTable {
    fn set_key(&mut self, key: Vec<String>) -> Result<()> {
        if !std::mem::replace(&mut self.key, key).is_empty() {
            return Err(Error::invalid(
                "a table has one PRIMARY KEY; write PRIMARY KEY (a, b) for two columns",
            ));
        }
        Ok(())
    }
}

impl Words<'_> {
    pub(super) fn create_table(&mut self) -> Result<CreateTable> {
        let mut create = CreateTable { name: self.table()?, ..CreateTable::default() };
        self.list(|words| {
            if create.like.is_some() {
                return Err(Error::invalid("LIKE stands alone; add columns with ALTER TABLE"));
            } else if create.columns.is_empty() && create.key.is_empty() && words.take("LIKE") {
                create.like = Some(words.table()?);
                words.take("INCLUDING ALL");
                return Ok(());
            } else if words.take("CONSTRAINT") {
                words.name()?;
                words.require("PRIMARY KEY")?;
            } else if !words.take("PRIMARY KEY") {
                return words.column(&mut create);
            }
            let mut key = Vec::new();
            words.list(|words| words.name().map(|name| key.push(name)))?;
            create.nulls_not_distinct = words.take("NULLS NOT DISTINCT");
            create.set_key(key)
        })?;
        create.options = self.with()?;
        Ok(create)
    }

    pub(super) fn alter_table(&mut self) -> Result<AlterTable> {
        if self.take("RENAME TO") {
            return self.table().map(AlterTable::Rename);
        } else if self.take("SWAP WITH") {
            return self.table().map(AlterTable::Swap);
        }
        let mut edits = vec![self.edit()?];
        while self.0.consume_token(&Token::Comma) {
            edits.push(self.edit()?);
        }
        Ok(AlterTable::Edits(edits))
    }

    fn edit(&mut self) -> Result<Edit> {
        let fixed = |what: &str| {
            Err(Error::invalid(format!(
                "{what} cannot be altered; build a new table and SWAP them"
            )))
        };
        let of_key = ["ADD PRIMARY KEY", "ADD CONSTRAINT", "DROP PRIMARY KEY", "DROP CONSTRAINT"];
        if of_key.iter().any(|words| self.take(words)) {
            fixed("the key")
        } else if self.take("ALTER COLUMN") || self.take("ALTER") {
            let column = self.name()?;
            if !self.take("SET DATA TYPE") && !self.take("TYPE") {
                return fixed("a column's default, NOT NULL and rule");
            }
            Ok(Edit::Widen { column, to: column_type(&self.0.parse_data_type().map_err(syntax)?)? })
        } else if self.take("ADD COLUMN") || self.take("ADD") {
            let (if_not_exists, mut alone) = (self.take("IF NOT EXISTS"), CreateTable::default());
            self.column(&mut alone)?;
            if !alone.key.is_empty() {
                return fixed("the key");
            }
            Ok(Edit::Add { column: Box::new(alone.columns.remove(0)), if_not_exists })
        } else if self.take("DROP COLUMN") || self.take("DROP") {
            let if_exists = self.take("IF EXISTS");
            Ok(Edit::Drop { column: self.name()?, if_exists })
        } else if self.take("RENAME COLUMN") || self.take("RENAME") {
            let column = self.name()?;
            self.require("TO")?;
            Ok(Edit::Rename { column, to: self.name()? })
        } else if self.take("SET") {
            self.options().map(Edit::Set)
        } else {
            self.expected(
                "ADD COLUMN, ALTER COLUMN, DROP COLUMN, RENAME COLUMN, RENAME TO, SET or SWAP WITH",
            )
        }
    }

    fn column(&mut self, create: &mut CreateTable) -> Result<()> {
        let name = self.name()?;
        let place = format!("column {name:?}");
        let ty = column_type(&self.0.parse_data_type().map_err(syntax)?)
            .map_err(|error| error.at(&place))?;
        let id = ColumnId(create.columns.len() as u32 + 1);
        let mut column = Column::new(id, name, ty);
        let mut default = None;
        loop {
            if self.take("PRIMARY KEY") {
                create.set_key(vec![column.name.clone()])?;
                create.nulls_not_distinct = self.take("NULLS NOT DISTINCT");
            } else if self.take("NOT NULL") {
                column.not_null = true;
            } else if default.is_none() && self.take("DEFAULT") {
                // Parse only arithmetic and operators that bind more tightly, so that a following
                // NOT NULL is not read as part of the expression.
                let precedence = DIALECT.prec_value(Precedence::Between);

                default = Some(self.0.parse_subexpr(precedence).map_err(syntax)?);
            } else if column.merge.is_none() && self.take("MERGE") {
                column.merge = MergeRule::ALL.into_iter().find(|rule| self.take(&rule.to_string()));
                if column.merge.is_none() {
                    return self.expected(&format!(
                        "one of {}",
                        MergeRule::ALL.map(|rule| rule.to_string()).join(", ")
                    ));
                }
            } else if !self.take("NULL") {
                create.columns.push((column, default));
                return Ok(());
            }
        }
    }
}
