//! Creates, alters and drops users and their tokens within a transaction.

use keelstore_catalog::{CatalogChange, Role, Secret, Token, User};
use keelstore_core::{Error, Result};

use super::Transaction;
use crate::api::check_name;

const TOKENS_MAX: usize = 100;

impl Transaction {
    pub fn create_user(&mut self, name: &str, role: Role, verifier: Secret) -> Result<()> {
        check_name(name)?;
        let next = Some(User {
            id: self.engine.node.world.random.next(),
            role,
            verifier,
            tokens: Default::default(),
        });
        self.change(CatalogChange::SetUser { name: name.to_owned(), was: None, next })
    }

    /// Changes a user's role or password verifier. An argument that is `None` changes nothing.
    pub fn alter_user(
        &mut self,
        name: &str,
        role: Option<Role>,
        verifier: Option<Secret>,
    ) -> Result<()> {
        self.change_user(name, |user| {
            user.role = role.unwrap_or(user.role);
            user.verifier = verifier.unwrap_or_else(|| user.verifier.clone());
            Ok(())
        })
    }

    pub fn drop_user(&mut self, name: &str) -> Result<()> {
        let was = Some(self.user(name)?);
        self.change(CatalogChange::SetUser { name: name.to_owned(), was, next: None })
    }

    pub fn create_token(&mut self, user: &str, name: &str, token: Token) -> Result<()> {
        check_name(name)?;
        self.engine
            .node
            .write_version()
            .require(keelstore_catalog::FormatVersion::V2, "a token")?;
        self.change_user(user, |user| match user.tokens.insert(name.to_owned(), token) {
            Some(_) => Err(Error::already_exists("token", name)),
            None if user.tokens.len() > TOKENS_MAX => {
                Err(Error::past_limit(format!("a user has at most {TOKENS_MAX} tokens; drop one")))
            }
            None => Ok(()),
        })
    }

    pub fn drop_token(&mut self, user: &str, name: &str) -> Result<()> {
        self.change_user(user, |user| {
            user.tokens.remove(name).map(drop).ok_or_else(|| Error::not_found("token", name))
        })
    }

    fn change_user(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut User) -> Result<()>,
    ) -> Result<()> {
        let was = self.user(name)?;
        let mut next = was.clone();
        change(&mut next)?;
        self.change(CatalogChange::SetUser {
            name: name.to_owned(),
            was: Some(was),
            next: Some(next),
        })
    }

    fn user(&mut self, name: &str) -> Result<User> {
        self.view()?.0.users.get(name).cloned().ok_or_else(|| Error::not_found("user", name))
    }
}
