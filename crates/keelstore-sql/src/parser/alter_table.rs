//! ALTER TABLE and ALTER VIEW.

use datafusion::sql::sqlparser::ast::Expr;
use keelstore_core::{ColumnId, Error, Result, Sequence};

use super::privileges::RoleName;
use super::table::{Constraints, DeclaredColumn};
use super::types::DeclaredType;
use super::{Name, Options, Words, syntax};

pub(crate) enum AlterTable {
    /// Without a schema, the new name is in the old one's.
    Rename(Name),
    SetSchema(String),
    SetOwner(RoleName),
    Swap(Name),
    /// Edits that are applied together, atomically.
    Edits(Vec<Edit>),
}

pub(crate) enum Edit {
    Add { column: Box<DeclaredColumn>, constraints: Constraints, if_not_exists: bool },
    Drop { column: String, if_exists: bool, cascade: bool },
    Rename { column: String, to: String },
    Alter { column: String, edit: Box<ColumnEdit> },
    AddConstraint(Constraints),
    DropConstraint { name: String, if_exists: bool },
    Set(Options),
    EnableRowSecurity(bool),
    ForceRowSecurity(bool),
}

pub(crate) enum ColumnEdit {
    Type { to: DeclaredType, using: Option<Expr> },
    Default(Option<Expr>),
    NotNull(bool),
    AddIdentity(Sequence),
    DropIdentity { if_exists: bool },
    Restart(Option<i64>),
}

impl AlterTable {
    /// The new number of shards, if that is all that the statement sets.
    pub fn shards(&self) -> Option<&str> {
        let Self::Edits(edits) = self else { return None };
        let [Edit::Set(options)] = &edits[..] else { return None };
        let [(name, count)] = &options[..] else { return None };
        (name == "shards").then_some(count)
    }
}

impl Words<'_> {
    pub(super) fn alter_table(&mut self) -> Result<AlterTable> {
        if self.take("RENAME TO") {
            self.table().map(AlterTable::Rename)
        } else if self.take("SET SCHEMA") {
            self.name().map(AlterTable::SetSchema)
        } else if self.take("OWNER TO") {
            self.role_name().map(AlterTable::SetOwner)
        } else if self.take("SWAP WITH") {
            self.table().map(AlterTable::Swap)
        } else {
            self.separated(Self::edit).map(AlterTable::Edits)
        }
    }

    fn edit(&mut self) -> Result<Edit> {
        let mut constraints = Constraints::default();
        if self.take("DROP PRIMARY KEY") {
            Err(Error::invalid("the key cannot be altered; build a new table and SWAP them"))
        } else if self.take("ALTER COLUMN") || self.take("ALTER") {
            Ok(Edit::Alter { column: self.name()?, edit: Box::new(self.column_edit()?) })
        } else if self.take("ADD") {
            if !self.take("COLUMN") && self.starts_constraint() {
                return self
                    .constraint(None, &mut constraints)
                    .map(|()| Edit::AddConstraint(constraints));
            }
            let if_not_exists = self.take("IF NOT EXISTS");
            let column = Box::new(self.column(ColumnId(0), &mut constraints)?);
            Ok(Edit::Add { column, constraints, if_not_exists })
        } else if self.take("DROP") {
            let is_constraint = !self.take("COLUMN") && self.take("CONSTRAINT");
            let (if_exists, name) = (self.take("IF EXISTS"), self.name()?);
            let cascade = !self.take("RESTRICT") && self.take("CASCADE");
            Ok(if is_constraint {
                Edit::DropConstraint { name, if_exists }
            } else {
                Edit::Drop { column: name, if_exists, cascade }
            })
        } else if self.take("RENAME COLUMN") || self.take("RENAME") {
            let column = self.name()?;
            self.require("TO")?;
            Ok(Edit::Rename { column, to: self.name()? })
        } else if let Some(words) = ["ENABLE", "DISABLE", "FORCE", "NO FORCE"]
            .into_iter()
            .find(|words| self.take(&format!("{words} ROW LEVEL SECURITY")))
        {
            Ok(match words.ends_with("FORCE") {
                true => Edit::ForceRowSecurity(words == "FORCE"),
                false => Edit::EnableRowSecurity(words == "ENABLE"),
            })
        } else if self.take("SET") {
            self.options().map(Edit::Set)
        } else {
            self.expected(
                "ADD COLUMN, ALTER COLUMN, DROP COLUMN, RENAME COLUMN, RENAME TO, SET or SWAP WITH",
            )
        }
    }

    fn column_edit(&mut self) -> Result<ColumnEdit> {
        Ok(if self.take("SET DATA TYPE") || self.take("TYPE") {
            let to = DeclaredType::of(&self.0.parse_data_type().map_err(syntax)?)?;
            ColumnEdit::Type { to, using: self.take("USING").then(|| self.expr()).transpose()? }
        } else if self.take("SET DEFAULT") {
            ColumnEdit::Default(Some(self.default_value()?))
        } else if self.take("DROP DEFAULT") {
            ColumnEdit::Default(None)
        } else if self.take("SET NOT NULL") {
            ColumnEdit::NotNull(true)
        } else if self.take("DROP NOT NULL") {
            ColumnEdit::NotNull(false)
        } else if self.take("ADD GENERATED") {
            ColumnEdit::AddIdentity(self.identity()?)
        } else if self.take("DROP IDENTITY") {
            ColumnEdit::DropIdentity { if_exists: self.take("IF EXISTS") }
        } else if self.take("RESTART") {
            ColumnEdit::Restart(self.restart_value()?)
        } else {
            return Err(Error::unsupported(
                "this form of ALTER COLUMN is not supported; it takes TYPE, DEFAULT, NOT NULL, IDENTITY or RESTART",
            ));
        })
    }
}
