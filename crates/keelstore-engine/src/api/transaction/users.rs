//! Changes users, roles, tokens and privileges within a transaction.

use keelstore_catalog::records::Record;
use keelstore_catalog::{CatalogChange, FormatVersion, Privileges, Securable, Token, User};
use keelstore_core::{Error, Result};

use super::Transaction;
use crate::api::check_name;

const TOKENS_MAX: usize = 100;

impl Transaction {
    /// The user gets a new id.
    pub fn create_user(&mut self, name: &str, user: User) -> Result<()> {
        check_name(name)?;
        let id = self.engine.node.world.random.next();
        self.set_user(name, None, Some(User { id, ..user }))
    }

    pub fn alter_user(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut User) -> Result<()>,
    ) -> Result<()> {
        let was = self.user(name)?;
        let mut next = was.clone();
        change(&mut next)?;
        self.set_user(name, Some(was), Some(next))
    }

    /// Its members lose it.
    pub fn drop_user(&mut self, name: &str) -> Result<()> {
        let (was, all) = (self.user(name)?, self.view()?.0);
        for (member, user) in all.users.iter().filter(|it| it.1.member_of.contains_key(name)) {
            let mut next = user.clone();
            next.member_of.remove(name);
            self.set_user(member, Some(user.clone()), Some(next))?;
        }
        self.set_user(name, Some(was), None)
    }

    pub fn create_token(&mut self, user: &str, name: &str, token: Token) -> Result<()> {
        check_name(name)?;
        self.alter_user(user, |user| match user.tokens.insert(name.to_owned(), token) {
            Some(_) => Err(Error::already_exists("token", name)),
            None if user.tokens.len() > TOKENS_MAX => {
                Err(Error::past_limit(format!("a user has at most {TOKENS_MAX} tokens; drop one")))
            }
            None => Ok(()),
        })
    }

    pub fn drop_token(&mut self, user: &str, name: &str) -> Result<()> {
        self.alter_user(user, |user| {
            user.tokens.remove(name).map(drop).ok_or_else(|| Error::not_found("token", name))
        })
    }

    pub fn set_privileges(&mut self, object: &Securable, next: Privileges) -> Result<()> {
        let Some(change) = self.view()?.0.privileges_change(object, next) else { return Ok(()) };
        self.engine.node.write_version().require(FormatVersion::V2, "an owner or a privilege")?;
        self.change(change)
    }

    /// Call it for an object that is dropped, so that a new one of its name starts afresh.
    pub fn forget_privileges(&mut self, object: &Securable) -> Result<()> {
        self.set_privileges(object, Privileges::clone(object.initial()))
    }

    fn set_user(&mut self, name: &str, was: Option<User>, next: Option<User>) -> Result<()> {
        let version = self.engine.node.write_version();
        if next.as_ref().is_some_and(|it| it.role.is_none()) {
            version.require(FormatVersion::V2, "a user without ROLE reader, writer or admin")?;
        }
        next.to_stored(version)?;
        self.change(CatalogChange::SetUser { name: name.to_owned(), was, next })
    }

    fn user(&mut self, name: &str) -> Result<User> {
        self.view()?.0.users.get(name).cloned().ok_or_else(|| match keelstore_catalog::Role::named(
            name,
        ) {
            Some(role) => Error::not_found("user", name)
                .at(format_args!("the built-in role {role} cannot be changed")),
            None => Error::not_found("user", name),
        })
    }
}
