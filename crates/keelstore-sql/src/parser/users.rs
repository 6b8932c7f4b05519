//! CREATE, ALTER and DROP of users and roles, and CREATE and DROP TOKEN.

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_catalog::Role;
use keelstore_core::{Error, ErrorKind, Result, SqlState};

use super::client::ClientStatement;
use super::privileges::RoleName;
use super::{Words, refuse};
use crate::common::action::Action;

pub(crate) struct UserStatement {
    /// Whether it says USER, and not ROLE.
    pub says_user: bool,
    pub edit: UserEdit,
}

pub(crate) enum UserEdit {
    Create {
        name: String,
        options: Vec<UserOption>,
        if_not_exists: bool,
    },
    Alter(RoleName, Vec<UserOption>),
    /// Without a value, it resets the setting, and without a name, all of them.
    Set {
        role: RoleName,
        name: Option<String>,
        value: Option<String>,
    },
    Drop {
        names: Vec<String>,
        if_exists: bool,
    },
}

pub(crate) enum UserOption {
    Password(Option<String>),
    BuiltIn(Role),
    NoSuperuser,
    Login(bool),
    Inherit(bool),
    BypassRls(bool),
    ConnectionLimit(Option<u32>),
    InRoles(Vec<String>),
}

impl UserStatement {
    pub fn action(&self) -> Action {
        let is_password = |option: &UserOption| matches!(option, UserOption::Password(Some(_)));
        match (&self.edit, self.says_user) {
            (UserEdit::Create { .. }, true) => Action::CreateUser,
            (UserEdit::Create { .. }, false) => Action::CreateRole,
            (UserEdit::Alter(_, options), _) if options.iter().all(is_password) => {
                Action::ChangePassword
            }
            (UserEdit::Drop { .. }, true) => Action::DropUser,
            (UserEdit::Drop { .. }, false) => Action::DropRole,
            (_, true) => Action::AlterUser,
            (_, false) => Action::AlterRole,
        }
    }
}

/// Without a user, it is the current one.
pub(crate) enum TokenStatement {
    Create { name: String, user: Option<String>, valid_until: Option<Box<Expr>> },
    Drop { name: String, user: Option<String>, if_exists: bool },
}

impl Words<'_> {
    pub(super) fn token_statement(&mut self) -> Result<Option<TokenStatement>> {
        let creates = self.take("CREATE TOKEN");
        if !creates && !self.take("DROP TOKEN") {
            return Ok(None);
        }
        let (if_exists, name) = (!creates && self.take("IF EXISTS"), self.name()?);
        let user = self.take("FOR USER").then(|| self.name()).transpose()?;
        if !creates {
            return Ok(Some(TokenStatement::Drop { name, user, if_exists }));
        }
        let valid_until = self
            .take("VALID UNTIL")
            .then(|| self.0.parse_expr().map(Box::new).map_err(super::syntax));
        Ok(Some(TokenStatement::Create { name, user, valid_until: valid_until.transpose()? }))
    }

    pub(super) fn user_statement(&mut self) -> Result<Option<UserStatement>> {
        let says_user = self.is_word(1, "USER");
        let noun = if says_user { "USER" } else { "ROLE" };
        let Some(verb) =
            ["CREATE", "ALTER", "DROP"].into_iter().find(|it| self.take(&format!("{it} {noun}")))
        else {
            return Ok(None);
        };
        match self.user_edit(verb) {
            // The parser's own message quotes the offending token, which may be a password.
            Err(error) if verb != "DROP" && error.kind == ErrorKind::Invalid && error.state() == SqlState::SyntaxError => {
                Err(SqlState::SyntaxError.error(format!(
                    "syntax error; write {verb} {noun} name PASSWORD '…' ROLE reader | writer | admin. It also takes \
                     [NO]LOGIN, [NO]INHERIT, [NO]BYPASSRLS, CONNECTION LIMIT n and IN ROLE name"
                )))
            }
            edit => edit.map(|edit| Some(UserStatement { says_user, edit })),
        }
    }

    fn user_edit(&mut self, verb: &str) -> Result<UserEdit> {
        if verb == "DROP" {
            return Ok(UserEdit::Drop {
                if_exists: self.take("IF EXISTS"),
                names: self.separated(Self::name)?,
            });
        } else if verb == "CREATE" {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.name()?);
            return Ok(UserEdit::Create { name, options: self.user_options()?, if_not_exists });
        }
        let role = self.role_name()?;
        refuse(&[(self.take("RENAME"), "renaming a role")])?;
        if self.is_word(0, "SET") || self.is_word(0, "RESET") {
            return match self.client_statement()? {
                Some(ClientStatement::Set { name, value, .. }) => {
                    Ok(UserEdit::Set { role, name: Some(name), value })
                }
                Some(ClientStatement::Reset(name)) => Ok(UserEdit::Set { role, name, value: None }),
                _ => self.expected("a setting"),
            };
        }
        let options = self.user_options()?;
        if options.is_empty() {
            self.expected("an option")
        } else {
            Ok(UserEdit::Alter(role, options))
        }
    }

    fn user_options(&mut self) -> Result<Vec<UserOption>> {
        let mut options = Vec::<UserOption>::new();
        self.take("WITH");
        while !matches!(self.0.peek_token_ref().token, Token::EOF | Token::SemiColon) {
            let Some(option) = self.user_option()? else { continue };
            if options
                .iter()
                .any(|it| std::mem::discriminant(it) == std::mem::discriminant(&option))
            {
                return self.expected("each option once");
            }
            options.push(option);
        }
        Ok(options)
    }

    /// Returns `None` for an option that only says what holds anyway.
    fn user_option(&mut self) -> Result<Option<UserOption>> {
        let switches = [
            ("LOGIN", UserOption::Login as fn(bool) -> UserOption),
            ("INHERIT", UserOption::Inherit),
            ("BYPASSRLS", UserOption::BypassRls),
        ];
        for (word, option) in switches {
            let is_on = self.take(word);
            if is_on || self.take(&format!("NO{word}")) {
                return Ok(Some(option(is_on)));
            }
        }
        for (word, advice) in [
            ("CREATEDB", "there is one database"),
            ("CREATEROLE", "an admin creates roles, and can grant one WITH ADMIN OPTION"),
            ("REPLICATION", "SELECT on a table allows its replication"),
            ("VALID", "a token can expire"),
        ] {
            if self.take(word) {
                return Err(Error::unsupported(format!(
                    "a role's option {word} is not supported; {advice}"
                )));
            } else if self.take(&format!("NO{word}")) {
                return Ok(None);
            }
        }
        Ok(Some(if self.take("PASSWORD") || self.take("ENCRYPTED PASSWORD") {
            UserOption::Password(
                (!self.take("NULL")).then(|| self.string("a password")).transpose()?,
            )
        } else if let Some(role) =
            Role::ALL.into_iter().find(|role| self.take(&format!("ROLE {role}")))
        {
            UserOption::BuiltIn(role)
        } else if self.take("SUPERUSER") {
            UserOption::BuiltIn(Role::Admin)
        } else if self.take("NOSUPERUSER") {
            UserOption::NoSuperuser
        } else if self.take("IN ROLE") || self.take("IN GROUP") {
            UserOption::InRoles(self.separated(Self::name)?)
        } else {
            self.require("CONNECTION LIMIT")?;
            let limit = Some(self.integer()?).filter(|it| *it != -1).map(u32::try_from).transpose();
            UserOption::ConnectionLimit(
                limit.map_err(|_| {
                    Error::invalid("CONNECTION LIMIT takes a count, or -1 for none")
                })?,
            )
        }))
    }
}
