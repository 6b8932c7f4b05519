//! BACKUP, RESTORE and UNDROP, and the statements that list and check backups.

use datafusion::sql::sqlparser::ast::{Expr, UnaryOperator};
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::Result;

use super::{Name, Options, Words, syntax};
use crate::common::action::Action;

/// A table that is `None` stands for the database. A moment is as in `FOR SYSTEM_TIME AS OF`.
pub(crate) enum BackupStatement {
    BackUp {
        table: Option<Name>,
        url: String,
        options: Options,
    },
    Restore {
        table: Option<Name>,
        url: String,
        moment: Option<Expr>,
        options: Options,
    },
    /// `from` may be `table` itself.
    RestorePast {
        table: Name,
        from: Name,
        moment: Expr,
        options: Options,
    },
    Undrop {
        table: Name,
        to: Option<Name>,
    },
    Show(String),
    Check {
        url: String,
        moment: Option<Expr>,
    },
    DropSchedule {
        url: String,
        if_exists: bool,
    },
}

impl BackupStatement {
    pub fn action(&self) -> Action {
        match self {
            Self::BackUp { .. } => Action::BackUp,
            Self::Restore { .. } => Action::Restore,
            Self::RestorePast { .. } => Action::RestorePast,
            Self::Undrop { .. } => Action::Undrop,
            Self::Show(_) => Action::ShowBackups,
            Self::Check { .. } => Action::CheckBackup,
            Self::DropSchedule { .. } => Action::DropBackupSchedule,
        }
    }

    pub fn cannot_roll_back(&self) -> bool {
        !matches!(self, Self::RestorePast { .. } | Self::Show(_) | Self::Check { .. })
    }
}

impl Words<'_> {
    pub(super) fn backup_statement(&mut self) -> Result<Option<BackupStatement>> {
        Ok(Some(if self.take("BACKUP") {
            BackupStatement::BackUp {
                table: self.table_or_database()?,
                url: self.place("TO")?,
                options: self.with()?,
            }
        } else if self.take("RESTORE") {
            let table = self.table_or_database()?;
            let names_a_folder = self.is_word(0, "FROM")
                && !matches!(self.0.peek_nth_token_ref(1).token, Token::Word(_));
            match table {
                Some(table) if !names_a_folder => {
                    let from = if self.take("FROM") { self.table()? } else { table.clone() };
                    let Some(moment) = self.as_of()? else {
                        return self.expected("AS OF, or FROM and the place of a backup in quotes");
                    };
                    BackupStatement::RestorePast { table, from, moment, options: self.with()? }
                }
                table => BackupStatement::Restore {
                    table,
                    url: self.place("FROM")?,
                    moment: self.as_of()?,
                    options: self.with()?,
                },
            }
        } else if self.take("UNDROP") {
            self.require("TABLE")?;
            BackupStatement::Undrop {
                table: self.table()?,
                to: self.take("AS").then(|| self.table()).transpose()?,
            }
        } else if self.take("SHOW BACKUPS") {
            BackupStatement::Show(self.place("IN")?)
        } else if self.take("CHECK BACKUP") {
            BackupStatement::Check { url: self.string(PLACE)?, moment: self.as_of()? }
        } else if self.take("DROP BACKUP SCHEDULE") {
            BackupStatement::DropSchedule {
                if_exists: self.take("IF EXISTS"),
                url: self.string(PLACE)?,
            }
        } else {
            return Ok(None);
        }))
    }

    fn table_or_database(&mut self) -> Result<Option<Name>> {
        if self.take("TABLE") {
            self.table().map(Some)
        } else if self.take("DATABASE") {
            Ok(None)
        } else {
            self.expected("TABLE or DATABASE")
        }
    }

    fn as_of(&mut self) -> Result<Option<Expr>> {
        if !self.take("AS OF") {
            return Ok(None);
        }
        let (is_position, moment) = (self.take("POSITION"), self.0.parse_expr().map_err(syntax)?);
        Ok(Some(if is_position {
            Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(moment) }
        } else {
            moment
        }))
    }

    pub(super) fn place(&mut self, word: &str) -> Result<String> {
        self.require(word)?;
        self.string(PLACE)
    }
}

const PLACE: &str = "a URL or a path, in quotes";
