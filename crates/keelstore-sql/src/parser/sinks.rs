//! CREATE, ALTER, FLUSH and DROP SINK.

use keelstore_core::Result;

use super::{Name, Options, Words};
use crate::common::action::Action;

pub(crate) enum SinkStatement {
    Create { name: String, from: Name, is_iceberg: bool, options: Options, if_not_exists: bool },
    Pause { name: String, is_paused: bool },
    Set { name: String, options: Options },
    Resync(String),
    Flush(String),
    Drop { name: String, if_exists: bool },
}

impl SinkStatement {
    pub fn action(&self) -> Action {
        match self {
            Self::Create { .. } => Action::CreateSink,
            Self::Pause { .. } | Self::Set { .. } | Self::Resync(_) => Action::AlterSink,
            Self::Flush(_) => Action::FlushSink,
            Self::Drop { .. } => Action::DropSink,
        }
    }

    pub fn cannot_roll_back(&self) -> bool {
        !matches!(self, Self::Flush(_) | Self::Drop { .. })
    }
}

impl Words<'_> {
    pub(super) fn sink_statement(&mut self) -> Result<Option<SinkStatement>> {
        Ok(Some(if self.take("CREATE SINK") {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.name()?);
            self.require("FROM")?;
            let (from, is_iceberg) = (self.table()?, self.take("INTO ICEBERG"));
            if !is_iceberg && !self.take("INTO KAFKA") {
                return self.expected("INTO ICEBERG or INTO KAFKA");
            }
            self.require("WITH")?;
            SinkStatement::Create {
                name,
                from,
                is_iceberg,
                options: self.options()?,
                if_not_exists,
            }
        } else if self.take("ALTER SINK") {
            let (name, is_paused) = (self.name()?, self.take("PAUSE"));
            if is_paused || self.take("RESUME") {
                SinkStatement::Pause { name, is_paused }
            } else if self.take("RESYNC") {
                SinkStatement::Resync(name)
            } else if self.take("SET") {
                SinkStatement::Set { name, options: self.options()? }
            } else {
                return self.expected("PAUSE, RESUME, RESYNC or SET");
            }
        } else if self.take("FLUSH SINK") {
            SinkStatement::Flush(self.name()?)
        } else if self.take("DROP SINK") {
            let if_exists = self.take("IF EXISTS");
            SinkStatement::Drop { name: self.name()?, if_exists }
        } else {
            return Ok(None);
        }))
    }
}
