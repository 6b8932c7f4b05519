//! Users, as the catalog keeps them. Authentication is on whenever there is one.

use std::collections::BTreeMap;
use std::fmt;

use keelstore_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::world::Secret;

pub type Users = BTreeMap<String, User>;

/// Each may do all that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Reader,
    Writer,
    Admin,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Reader, Self::Writer, Self::Admin];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reader => "reader",
            Self::Writer => "writer",
            Self::Admin => "admin",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// Random. It tells a user from an earlier one of the same name.
    pub id: u64,
    pub role: Role,
    /// Of SCRAM-SHA-256, as PostgreSQL spells it.
    pub verifier: Secret,
}

/// Whether the user of this name can go from `was` to `next`.
pub(crate) fn admit(
    users: &Users,
    name: &str,
    was: Option<&User>,
    next: Option<&User>,
) -> Result<()> {
    match (users.get(name), was) {
        (Some(_), None) => return Err(Error::already_exists("user", name)),
        (now, was) if now != was => {
            return Err(Error::conflict(format!("user {name:?} changed meanwhile")));
        }
        _ => {}
    }
    let others = users.iter().filter(|(other, _)| *other != name).map(|(_, user)| user);
    if !others.chain(next).any(|user| user.role == Role::Admin) {
        return Err(Error::invalid("that would leave no admin; make another user one first"));
    }
    Ok(())
}
