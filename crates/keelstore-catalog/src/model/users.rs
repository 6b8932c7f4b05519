//! Users and roles, as the catalog keeps them. As in PostgreSQL, a user is a role that can log in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use keelstore_core::Micros;

use super::secret::Secret;

pub type Users = BTreeMap<String, User>;

/// A built-in role. It applies to all tables, and may do everything that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Reader,
    Writer,
    Admin,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Reader, Self::Writer, Self::Admin];

    pub fn name(self) -> &'static str {
        ["reader", "writer", "admin"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.name() == name)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    /// A random id, which distinguishes a user from an earlier one of the same name.
    pub id: u64,
    pub role: Option<Role>,
    /// The SCRAM-SHA-256 verifier of the password, in PostgreSQL's format. It is empty without a password.
    pub verifier: Secret,
    /// By their names.
    pub tokens: BTreeMap<String, Token>,
    pub cannot_log_in: bool,
    /// NOINHERIT: it has the rights of its roles only after SET ROLE.
    pub inherits_nothing: bool,
    pub bypasses_policies: bool,
    /// The roles that it is a member of, each with whether it may grant that role to others.
    pub member_of: BTreeMap<String, bool>,
    pub limits: Limits,
    /// The values that its sessions start with.
    pub settings: BTreeMap<String, String>,
}

/// What a role and its members may use together, on each node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub statements: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub timeout: Option<Duration>,
    pub connections: Option<u32>,
}

/// An API token, which stands in for its user's password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// The SHA-256 of its text.
    pub hash: Secret,
    pub created_at: Micros,
    pub expires_at: Option<Micros>,
}

impl User {
    pub fn with_password(role: Role, verifier: Secret) -> Self {
        Self { role: Some(role), verifier, ..Self::default() }
    }

    pub(crate) fn can_log_in_as_admin(&self) -> bool {
        self.role == Some(Role::Admin) && !self.cannot_log_in && !self.verifier.0.is_empty()
    }
}

/// Whether authentication is on. Once it is, no change of a user can turn it off.
pub fn authenticates(users: &Users) -> bool {
    users.values().any(User::can_log_in_as_admin)
}

/// A role, and those that it is a member of, directly or not. With `inherited`, only those whose rights it has without
/// SET ROLE.
pub fn roles_of<'a>(users: &'a Users, name: &str, inherited: bool) -> Vec<(&'a String, &'a User)> {
    let (mut found, mut seen) = (Vec::from_iter(users.get_key_value(name)), BTreeSet::new());
    let mut next = 0;
    while let Some(&(_, user)) = found.get(next) {
        let above = user.member_of.keys().filter(|_| !(inherited && user.inherits_nothing));
        found.extend(above.filter(|it| seen.insert(*it)).filter_map(|it| users.get_key_value(it)));
        next += 1;
    }
    found
}
