//! CREATE, ALTER and DROP MIRROR.

use keelstore_core::Result;

use super::{Name, Options, Words};
use crate::common::action::Action;

pub(crate) enum MirrorStatement {
    Create {
        name: String,
        options: Options,
        if_not_exists: bool,
    },
    /// CREATE MIRROR … DRY RUN
    Preview {
        name: String,
        options: Options,
    },
    Pause {
        name: String,
        is_paused: bool,
    },
    Set {
        name: String,
        options: Options,
    },
    Resync {
        name: String,
        table: Option<Name>,
    },
    /// With `force`, the source is not asked to drop the slot and the publication.
    Drop {
        name: String,
        if_exists: bool,
        cascade: bool,
        force: bool,
    },
}

impl MirrorStatement {
    pub fn action(&self) -> Action {
        match self {
            Self::Create { .. } => Action::CreateMirror,
            Self::Preview { .. } => Action::PreviewMirror,
            Self::Pause { .. } | Self::Set { .. } | Self::Resync { .. } => Action::AlterMirror,
            Self::Drop { .. } => Action::DropMirror,
        }
    }
}

impl Words<'_> {
    pub(super) fn mirror_statement(&mut self) -> Result<Option<MirrorStatement>> {
        Ok(Some(if self.take("CREATE MIRROR") {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.name()?);
            if !self.take("FROM POSTGRES") && !self.take("FROM POSTGRESQL") {
                return self.expected("FROM POSTGRES");
            }
            self.require("WITH")?;
            let options = self.options()?;
            match self.take("DRY RUN") {
                true => MirrorStatement::Preview { name, options },
                false => MirrorStatement::Create { name, options, if_not_exists },
            }
        } else if self.take("ALTER MIRROR") {
            let (name, is_paused) = (self.name()?, self.take("PAUSE"));
            if is_paused || self.take("RESUME") {
                MirrorStatement::Pause { name, is_paused }
            } else if self.take("RESYNC") {
                MirrorStatement::Resync {
                    name,
                    table: self.take("TABLE").then(|| self.table()).transpose()?,
                }
            } else if self.take("SET") {
                MirrorStatement::Set { name, options: self.options()? }
            } else {
                return self.expected("PAUSE, RESUME, RESYNC or SET");
            }
        } else if self.take("DROP MIRROR") {
            let (if_exists, name) = (self.take("IF EXISTS"), self.name()?);
            let (force, cascade) =
                (self.take("FORCE"), !self.take("RESTRICT") && self.take("CASCADE"));
            MirrorStatement::Drop { name, if_exists, cascade, force: force || self.take("FORCE") }
        } else {
            return Ok(None);
        }))
    }
}
