//! Runs CREATE, ALTER and DROP USER.

pub(crate) mod tokens;
mod verifier;

use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::Transaction;

pub use verifier::Verifier;

use crate::client::Client;
use crate::common::action::Action;
use crate::common::error::unless;
use crate::parser::UserStatement;

fn authentication_is_off() -> Error {
    Error::invalid(
        "authentication is off; start the server with KEELSTORE_ADMIN_PASSWORD to turn it on",
    )
}

pub(crate) fn run(client: &Client, work: &mut Transaction, statement: UserStatement) -> Result<()> {
    match statement {
        UserStatement::Create { .. } if client.engine.users().is_empty() => {
            Err(authentication_is_off())
        }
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
            let name = name.unwrap_or_else(|| client.current_user().to_owned());
            if name != client.current_user() {
                client.authorize(Action::ManageOthersLogins)?;
            }
            let verifier = password.as_deref().map(Verifier::for_password).transpose()?;
            work.alter_user(&name, role, verifier)
        }
        UserStatement::Drop { name, if_exists } => {
            unless(if_exists, ErrorKind::NotFound, work.drop_user(&name))
        }
    }
}
