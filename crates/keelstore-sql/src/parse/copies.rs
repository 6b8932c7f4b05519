//! CREATE, ALTER and DROP REPLICATION, BACKUP and RESTORE.

use super::{Options, Words};
use keelstore_core::Result;

pub(crate) enum CopiesStatement {
    Create { name: String, table: String, url: String, options: Options, if_not_exists: bool },
    Pause { name: String, is_paused: bool },
    Set { name: String, options: Options },
    Promote(String),
    Drop { name: String, if_exists: bool },
    BackUp { table: String, url: String },
    Restore { table: String, url: String, options: Options },
}

impl Words<'_> {
    pub(super) fn copies_statement(&mut self) -> Result<Option<CopiesStatement>> {
        Ok(Some(if self.take("CREATE REPLICATION") {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.name()?);
            self.require("INTO")?;
            let (table, url, options) = (self.table()?, self.place("FROM")?, self.with()?);
            CopiesStatement::Create { name, table, url, options, if_not_exists }
        } else if self.take("ALTER REPLICATION") {
            let (name, is_paused) = (self.name()?, self.take("PAUSE"));
            if is_paused || self.take("RESUME") {
                CopiesStatement::Pause { name, is_paused }
            } else if self.take("PROMOTE") {
                CopiesStatement::Promote(name)
            } else if self.take("SET") {
                CopiesStatement::Set { name, options: self.options()? }
            } else {
                return self.expected("PAUSE, RESUME, PROMOTE or SET");
            }
        } else if self.take("DROP REPLICATION") {
            let if_exists = self.take("IF EXISTS");
            CopiesStatement::Drop { name: self.name()?, if_exists }
        } else if self.take("BACKUP") {
            self.require("TABLE")?;
            CopiesStatement::BackUp { table: self.table()?, url: self.place("TO")? }
        } else if self.take("RESTORE") {
            self.require("TABLE")?;
            let (table, url, options) = (self.table()?, self.place("FROM")?, self.with()?);
            CopiesStatement::Restore { table, url, options }
        } else {
            return Ok(None);
        }))
    }

    fn place(&mut self, word: &str) -> Result<String> {
        self.require(word)?;
        self.string("a URL or a path, in quotes")
    }
}
