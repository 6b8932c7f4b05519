//! Users, as the catalog keeps them. Authentication is on whenever there is one.

use std::collections::BTreeMap;
use std::fmt;

use keelstore_core::Micros;

use super::secret::Secret;

pub type Users = BTreeMap<String, User>;

/// A user's role. Each role may do everything that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// A random id, which distinguishes a user from an earlier one of the same name.
    pub id: u64,
    pub role: Role,
    /// The SCRAM-SHA-256 verifier of the password, in PostgreSQL's format.
    pub verifier: Secret,
    /// By their names.
    pub tokens: BTreeMap<String, Token>,
}

/// An API token, which stands in for its user's password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// The SHA-256 of its text.
    pub hash: Secret,
    pub created_at: Micros,
    pub expires_at: Option<Micros>,
}
