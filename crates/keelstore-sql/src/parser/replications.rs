//! CREATE, ALTER and DROP REPLICATION.

use keelstore_core::Result;

use super::{Name, Options, Words};

pub(crate) enum ReplicationStatement {
    Create { name: String, table: Name, url: String, options: Options, if_not_exists: bool },
    Pause { name: String, is_paused: bool },
    Set { name: String, options: Options },
    Promote(String),
    Drop { name: String, if_exists: bool },
}

impl Words<'_> {
    pub(super) fn replication_statement(&mut self) -> Result<Option<ReplicationStatement>> {
        Ok(Some(if self.take("CREATE REPLICATION") {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.name()?);
            self.require("INTO")?;
            let (table, url, options) = (self.table()?, self.place("FROM")?, self.with()?);
            ReplicationStatement::Create { name, table, url, options, if_not_exists }
        } else if self.take("ALTER REPLICATION") {
            let (name, is_paused) = (self.name()?, self.take("PAUSE"));
            if is_paused || self.take("RESUME") {
                ReplicationStatement::Pause { name, is_paused }
            } else if self.take("PROMOTE") {
                ReplicationStatement::Promote(name)
            } else if self.take("SET") {
                ReplicationStatement::Set { name, options: self.options()? }
            } else {
                return self.expected("PAUSE, RESUME, PROMOTE or SET");
            }
        } else if self.take("DROP REPLICATION") {
            let if_exists = self.take("IF EXISTS");
            ReplicationStatement::Drop { name: self.name()?, if_exists }
        } else {
            return Ok(None);
        }))
    }
}
