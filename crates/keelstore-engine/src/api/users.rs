//! Creates, alters and drops users.

use keelstore_catalog::{CatalogChange, Role, Secret, User};
use keelstore_core::{Error, Result};

use super::{Engine, check_name};

impl Engine {
    pub async fn create_user(&self, name: &str, role: Role, verifier: Secret) -> Result<()> {
        check_name(name)?;
        let next = Some(User { id: self.world().random.next(), role, verifier });
        self.change(CatalogChange::SetUser { name: name.to_owned(), was: None, next }).await
    }

    /// Changes a user's role or password verifier. An argument that is `None` changes nothing.
    pub async fn alter_user(
        &self,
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
        self.change(CatalogChange::SetUser { name: name.to_owned(), was: Some(was), next }).await
    }

    pub async fn drop_user(&self, name: &str) -> Result<()> {
        let was = Some(self.user(name)?);
        self.change(CatalogChange::SetUser { name: name.to_owned(), was, next: None }).await
    }

    fn user(&self, name: &str) -> Result<User> {
        self.users().get(name).cloned().ok_or_else(|| Error::not_found("user", name))
    }
}
