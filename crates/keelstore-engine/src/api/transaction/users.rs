//! Creates, alters and drops users within a transaction.

use keelstore_catalog::{CatalogChange, Role, Secret, User};
use keelstore_core::{Error, Result};

use super::Transaction;
use crate::api::check_name;

impl Transaction {
    pub fn create_user(&mut self, name: &str, role: Role, verifier: Secret) -> Result<()> {
        check_name(name)?;
        let next = Some(User { id: self.engine.node.world.random.next(), role, verifier });
        self.change(CatalogChange::SetUser { name: name.to_owned(), was: None, next })
    }

    /// Changes a user's role or password verifier. An argument that is `None` changes nothing.
    pub fn alter_user(
        &mut self,
        name: &str,
        role: Option<Role>,
        verifier: Option<Secret>,
    ) -> Result<()> {
        let was = self.user(name)?;
        let next = Some(User {
            id: was.id,
            role: role.unwrap_or(was.role),
            verifier: verifier.unwrap_or_else(|| was.verifier.clone()),
        });
        self.change(CatalogChange::SetUser { name: name.to_owned(), was: Some(was), next })
    }

    pub fn drop_user(&mut self, name: &str) -> Result<()> {
        let was = Some(self.user(name)?);
        self.change(CatalogChange::SetUser { name: name.to_owned(), was, next: None })
    }

    fn user(&mut self, name: &str) -> Result<User> {
        self.view()?.0.users.get(name).cloned().ok_or_else(|| Error::not_found("user", name))
    }
}
