//! Creates, alters and drops users.

use keelstore_core::{Error, Result};

use super::{Engine, check_name};
use crate::catalog::Change;
use crate::world::Secret;
use crate::{Role, User};

impl Engine {
    pub async fn create_user(&self, name: &str, role: Role, verifier: Secret) -> Result<()> {
        check_name(name)?;
        let next = Some(User { id: self.world().random.next(), role, verifier });
        self.change(Change::SetUser { name: name.to_owned(), was: None, next }).await
    }

    /// Leaves alone what is not given.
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
        self.change(Change::SetUser { name: name.to_owned(), was: Some(was), next }).await
    }

    pub async fn drop_user(&self, name: &str) -> Result<()> {
        let was = Some(self.user(name)?);
        self.change(Change::SetUser { name: name.to_owned(), was, next: None }).await
    }

    fn user(&self, name: &str) -> Result<User> {
        self.users().get(name).cloned().ok_or_else(|| Error::not_found("user", name))
    }
}
