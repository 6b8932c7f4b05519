//! What one role may do, with all that it inherits.

use std::collections::BTreeSet;

use keelstore_core::{Command, Policy, RowSecurity};

use super::privileges::{EVERYONE, GrantedColumn, Privilege, Privileges};
use super::users::{Role, Users, roles_of};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rights {
    pub name: String,
    pub role: Option<Role>,
    pub bypasses_policies: bool,
    /// Its own name, and those of the roles that it inherits from.
    pub roles: BTreeSet<String>,
    /// The built-in roles that it has. A user of the same name hides one from grants and policies.
    built_in: Vec<Role>,
}

impl Rights {
    pub fn of(users: &Users, name: &str) -> Option<Self> {
        let all = roles_of(users, name, true);
        let Some((_, own)) = all.first() else {
            return Role::named(name).map(|role| Self::built_in(users, role));
        };
        let role = all.iter().filter_map(|it| it.1.role).max();
        Some(Self {
            name: name.to_owned(),
            role,
            bypasses_policies: own.bypasses_policies || role == Some(Role::Admin),
            roles: all.iter().map(|it| it.0.clone()).collect(),
            built_in: roles_up_to(users, role),
        })
    }

    pub fn built_in(users: &Users, role: Role) -> Self {
        Self {
            name: role.to_string(),
            role: Some(role),
            bypasses_policies: role == Role::Admin,
            roles: BTreeSet::new(),
            built_in: roles_up_to(users, Some(role)),
        }
    }

    /// Those of a role that is gone. It has only what is granted to PUBLIC.
    pub fn none(name: &str) -> Self {
        let (roles, built_in) = Default::default();
        Self { name: name.to_owned(), role: None, bypasses_policies: false, roles, built_in }
    }

    pub fn is_admin(&self) -> bool {
        self.role == Some(Role::Admin)
    }

    /// Whether what is granted to `grantee` reaches this role.
    pub fn holds(&self, grantee: &str) -> bool {
        grantee == EVERYONE
            || self.roles.contains(grantee)
            || self.built_in.iter().any(|role| role.name() == grantee)
    }

    pub fn owns(&self, object: &Privileges) -> bool {
        self.is_admin() || object.owner.as_ref().is_some_and(|owner| self.holds(owner))
    }

    fn has_everywhere(&self, privilege: Privilege) -> bool {
        use Privilege::{Connect, Delete, Insert, Select, Update, Usage};
        self.role
            >= Some(match privilege {
                Select | Usage | Connect => Role::Reader,
                Insert | Update | Delete => Role::Writer,
                _ => Role::Admin,
            })
    }

    /// Without a column, it asks about the whole object.
    pub fn has(
        &self,
        object: &Privileges,
        privilege: Privilege,
        column: Option<&GrantedColumn>,
    ) -> bool {
        self.has_everywhere(privilege)
            || self.owns(object)
            || object
                .grants
                .iter()
                .any(|it| it.covers(privilege, column) && self.holds(&it.grantee))
    }

    pub fn has_on_some_column(&self, object: &Privileges, privilege: Privilege) -> bool {
        self.has(object, privilege, None)
            || object.grants.iter().any(|it| it.privilege == privilege && self.holds(&it.grantee))
    }

    pub fn has_any(&self, object: &Privileges) -> bool {
        self.role.is_some()
            || self.owns(object)
            || object.grants.iter().any(|it| self.holds(&it.grantee))
    }

    /// The grantor that this role may grant a privilege as, if there is one. See [`Grant`](super::Grant).
    pub fn grantor(
        &self,
        object: &Privileges,
        privilege: Privilege,
        column: Option<&GrantedColumn>,
    ) -> Option<Option<String>> {
        let mut own = object.grants.iter().filter(|it| it.is_grantable && self.holds(&it.grantee));
        match self.owns(object) {
            true => Some(None),
            false => own.find(|it| it.covers(privilege, column)).map(|it| Some(it.grantee.clone())),
        }
    }

    /// Whether a table's policies decide which of its rows this role sees and writes.
    pub fn is_restricted(&self, table: &RowSecurity, privileges: &Privileges) -> bool {
        table.is_enabled && !self.bypasses_policies && (table.is_forced || !self.owns(privileges))
    }

    pub fn policies<'a>(
        &self,
        table: &'a RowSecurity,
        command: Command,
    ) -> impl Iterator<Item = &'a Policy> {
        table.policies.iter().filter(move |policy| {
            policy.command.is_none_or(|own| own == command)
                && policy.roles.iter().any(|role| self.holds(role))
        })
    }
}

fn roles_up_to(users: &Users, highest: Option<Role>) -> Vec<Role> {
    let is_held = |role: &Role| Some(*role) <= highest && !users.contains_key(role.name());
    Role::ALL.into_iter().filter(is_held).collect()
}
