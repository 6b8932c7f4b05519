//! Runs CREATE, ALTER and DROP USER.

mod verifier;

use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::{Engine, Transaction};

pub use verifier::Verifier;

use crate::common::error::unless;
use crate::parser::UserStatement;

pub(crate) fn run(engine: &Engine, work: &mut Transaction, statement: UserStatement) -> Result<()> {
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
            let created = work.create_user(&name, role, Verifier::for_password(&password)?);
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        UserStatement::Alter { name, password, role } => {
            let verifier = password.as_deref().map(Verifier::for_password).transpose()?;
            work.alter_user(&name, role, verifier)
        }
        UserStatement::Drop { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, work.drop_user(&name))
        }
    }
}
