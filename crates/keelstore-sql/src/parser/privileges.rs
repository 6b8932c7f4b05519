//! GRANT and REVOKE, default privileges, and the statements about all that a role owns.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_catalog::Privilege;
use keelstore_core::{Error, Result, SqlState};

use super::{Name, Words, refuse};
use crate::common::action::Action;

pub(crate) enum RoleName {
    Named(String),
    Public,
    Current,
    Session,
}

pub(crate) enum PrivilegeStatement {
    Grant(Granting, Targets),
    /// Without roles, it is the current one. Without schemas, it is all of them.
    Defaults {
        roles: Vec<RoleName>,
        schemas: Vec<String>,
        granting: Granting,
        of_tables: bool,
    },
    Membership {
        roles: Vec<String>,
        members: Vec<RoleName>,
        how: How,
    },
    ReassignOwned {
        from: Vec<RoleName>,
        to: RoleName,
    },
    DropOwned {
        by: Vec<RoleName>,
        cascade: bool,
    },
}

/// `option` is the grant option, or for a role the admin option.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum How {
    Grant { with_option: bool },
    Revoke { only_option: bool, cascade: bool },
}

pub(crate) struct Granting {
    pub how: How,
    /// Each privilege with its columns, if it lists any. `None` stands for ALL.
    pub privileges: Vec<(Option<Privilege>, Vec<String>)>,
    pub grantees: Vec<RoleName>,
}

pub(crate) enum Targets {
    Relations(Vec<Name>),
    AllInSchemas(Vec<String>),
    Schemas(Vec<String>),
    Database(String),
    Sequences,
}

impl PrivilegeStatement {
    pub fn action(&self) -> Action {
        match self {
            Self::Grant(Granting { how: How::Grant { .. }, .. }, _) => Action::Grant,
            Self::Grant(..) => Action::Revoke,
            Self::Defaults { .. } => Action::AlterDefaults,
            Self::Membership { how: How::Grant { .. }, .. } => Action::GrantRole,
            Self::Membership { .. } => Action::RevokeRole,
            Self::ReassignOwned { .. } => Action::ReassignOwned,
            Self::DropOwned { .. } => Action::DropOwned,
        }
    }
}

/// The words after GRANT, which may turn out to be privileges or roles. Each comes with its columns.
type Listed = Vec<(String, Vec<String>)>;

impl Words<'_> {
    pub(super) fn role_name(&mut self) -> Result<RoleName> {
        Ok(if self.take("CURRENT_USER") || self.take("CURRENT_ROLE") {
            RoleName::Current
        } else if self.take("SESSION_USER") {
            RoleName::Session
        } else {
            Some(self.name()?).filter(|it| it != "public").map_or(RoleName::Public, RoleName::Named)
        })
    }

    pub(super) fn role_names(&mut self) -> Result<Vec<RoleName>> {
        self.separated(|words| {
            words.take("GROUP");
            words.role_name()
        })
    }

    pub(super) fn privilege_statement(&mut self) -> Result<Option<PrivilegeStatement>> {
        use PrivilegeStatement as S;
        Ok(Some(if self.is_word(0, "GRANT") || self.is_word(0, "REVOKE") {
            let (how, listed) = self.start_of_grant()?;
            if self.take("ON") {
                let targets = self.targets()?;
                S::Grant(self.granting(how, listed)?, targets)
            } else {
                let (how, members) = self.end_of_grant(how, "ADMIN")?;
                S::Membership { roles: listed.into_iter().map(|it| it.0).collect(), members, how }
            }
        } else if self.take("ALTER DEFAULT PRIVILEGES") {
            let (mut roles, mut schemas) = (Vec::new(), Vec::new());
            loop {
                if self.take("FOR ROLE") || self.take("FOR USER") {
                    roles = self.role_names()?;
                } else if self.take("IN SCHEMA") {
                    schemas = self.separated(Self::name)?;
                } else {
                    break;
                }
            }
            let (how, listed) = self.start_of_grant()?;
            self.require("ON")?;
            let of_tables = self.take("TABLES");
            refuse(&[(
                !of_tables && !self.take("SEQUENCES"),
                "a default privilege, except ON TABLES,",
            )])?;
            S::Defaults { roles, schemas, granting: self.granting(how, listed)?, of_tables }
        } else if self.take("REASSIGN OWNED BY") {
            let from = self.role_names()?;
            self.require("TO")?;
            S::ReassignOwned { from, to: self.role_name()? }
        } else if self.take("DROP OWNED BY") {
            S::DropOwned {
                by: self.role_names()?,
                cascade: !self.take("RESTRICT") && self.take("CASCADE"),
            }
        } else {
            return Ok(None);
        }))
    }

    fn start_of_grant(&mut self) -> Result<(How, Listed)> {
        let how = if self.take("GRANT") {
            How::Grant { with_option: false }
        } else {
            self.require("REVOKE")?;
            let only_option = self.take("GRANT OPTION FOR") || self.take("ADMIN OPTION FOR");
            How::Revoke { only_option, cascade: false }
        };
        let listed = self.separated(|words| {
            let word =
                if words.take("ALL PRIVILEGES") { "all".to_owned() } else { words.name()? };
            let mut columns = Vec::new();
            if words.0.peek_token_ref().token == Token::LParen {
                words.list(|words| words.name().map(|name| columns.push(name)))?;
            }
            Ok((word, columns))
        })?;
        Ok((how, listed))
    }

    fn end_of_grant(&mut self, how: How, option: &str) -> Result<(How, Vec<RoleName>)> {
        self.require(if matches!(how, How::Grant { .. }) { "TO" } else { "FROM" })?;
        let roles = self.role_names()?;
        let how = match how {
            How::Grant { .. } => {
                How::Grant { with_option: self.take(&format!("WITH {option} OPTION")) }
            }
            How::Revoke { only_option, .. } => {
                How::Revoke { only_option, cascade: !self.take("RESTRICT") && self.take("CASCADE") }
            }
        };
        refuse(&[(self.take("GRANTED BY"), "GRANTED BY")]).map(|()| (how, roles))
    }

    fn granting(&mut self, how: How, listed: Listed) -> Result<Granting> {
        let privilege = |(word, columns): (String, _)| match Privilege::named(&word) {
            None if word != "all" => {
                Err(SqlState::SyntaxError.error(format!("{word:?} is not a privilege")))
            }
            known => Ok((known, columns)),
        };
        let privileges = listed.into_iter().map(privilege).collect::<Result<_>>()?;
        let (how, grantees) = self.end_of_grant(how, "GRANT")?;
        Ok(Granting { how, privileges, grantees })
    }

    fn targets(&mut self) -> Result<Targets> {
        // Without a name after it, such a word is itself the name of a table.
        let is_kind = !["TO", "FROM"].iter().any(|word| self.is_word(1, word));
        let others =
            ["ALL", "FUNCTION", "PROCEDURE", "ROUTINE", "TYPE", "DOMAIN", "LANGUAGE", "TABLESPACE"];
        Ok(if self.take("ALL TABLES IN SCHEMA") {
            Targets::AllInSchemas(self.separated(Self::name)?)
        } else if self.take("ALL SEQUENCES IN SCHEMA") || is_kind && self.take("SEQUENCE") {
            self.separated(Self::table).map(|_| Targets::Sequences)?
        } else if is_kind && self.take("SCHEMA") {
            Targets::Schemas(self.separated(Self::name)?)
        } else if is_kind && self.take("DATABASE") {
            Targets::Database(self.name()?)
        } else if others.iter().any(|word| self.is_word(0, word))
            && is_kind
            && matches!(self.0.peek_nth_token_ref(1).token, Token::Word(_))
        {
            return Err(Error::unsupported(
                "privileges are supported only on tables, views, schemas and the database; anyone may use a function or a type",
            ));
        } else {
            self.take("TABLE");
            Targets::Relations(self.separated(Self::table)?)
        })
    }
}
