//! CREATE, ALTER and DROP USER, and CREATE and DROP TOKEN.

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_catalog::Role;
use keelstore_core::Result;

use super::Words;

pub(crate) enum UserStatement {
    Create {
        name: String,
        password: String,
        role: Role,
        if_not_exists: bool,
    },
    /// Without a name, it is the current user.
    Alter {
        name: Option<String>,
        password: Option<String>,
        role: Option<Role>,
    },
    Drop {
        name: String,
        if_exists: bool,
    },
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
        // The parser's own message quotes the offending token, which may be a password.
        let usage = |verb: &str| {
            let form = "USER name PASSWORD '…' ROLE reader | writer | admin";
            keelstore_core::SqlState::SyntaxError
                .error(format!("syntax error; write {verb} {form}"))
        };
        Ok(Some(if self.take("CREATE USER") {
            let if_not_exists = self.take("IF NOT EXISTS");
            let Some((name, Some(password), role)) = self.user() else {
                return Err(usage("CREATE"));
            };
            let role = role.unwrap_or(Role::Reader);
            UserStatement::Create { name, password, role, if_not_exists }
        } else if self.take("ALTER USER") {
            let is_own = ["CURRENT_USER", "CURRENT_ROLE", "SESSION_USER"]
                .iter()
                .any(|word| self.is_word(0, word));
            let user =
                self.user().filter(|(_, password, role)| password.is_some() || role.is_some());
            let (name, password, role) = user.ok_or_else(|| usage("ALTER"))?;
            UserStatement::Alter { name: (!is_own).then_some(name), password, role }
        } else if self.take("DROP USER") {
            let if_exists = self.take("IF EXISTS");
            UserStatement::Drop { name: self.name()?, if_exists }
        } else {
            return Ok(None);
        }))
    }

    fn user(&mut self) -> Option<(String, Option<String>, Option<Role>)> {
        let (name, mut password, mut role) = (self.name().ok()?, None, None);
        self.take("WITH");
        while !matches!(self.0.peek_token_ref().token, Token::EOF | Token::SemiColon) {
            if password.is_none() && (self.take("PASSWORD") || self.take("ENCRYPTED PASSWORD")) {
                password = Some(self.string("").ok()?);
            } else if role.is_none() && self.take("ROLE") {
                role = Some(Role::ALL.into_iter().find(|role| self.take(&role.to_string()))?);
            } else {
                return None;
            }
        }
        Some((name, password, role))
    }
}
