//! Runs CREATE, ALTER and DROP USER.

mod verifier;

use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::Engine;

pub use verifier::Verifier;

use crate::common::error::unless;
use crate::parser::UserStatement;

pub(crate) async fn run(engine: &Engine, statement: UserStatement) -> Result<()> {
    match statement {
        UserStatement::Create { .. } if engine.users().is_empty() => Err(Error::invalid(
            "authentication is off; start the server with KEELSTORE_ADMIN_PASSWORD to turn it on",
        )),
        UserStatement::Create { name, .. }
            if name.contains(|c: char| c == ':' || c.is_control()) =>
        {
            Err(Error::invalid("a user's name cannot hold a colon or a control character"))
        }
        UserStatement::Create { name, password, role, if_not_exists } => {
            let created = engine.create_user(&name, role, Verifier::for_password(&password)?).await;
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        UserStatement::Alter { name, password, role } => {
            let verifier = password.as_deref().map(Verifier::for_password).transpose()?;
            engine.alter_user(&name, role, verifier).await
        }
        UserStatement::Drop { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, engine.drop_user(&name).await)
        }
    }
}
