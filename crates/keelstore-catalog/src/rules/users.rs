//! Keeps every role that something names in existence, and an admin able to log in.

use keelstore_core::{Error, Result, SqlState};

use crate::model::{Definitions, Privileges, Role, Securable, User, authenticates, roles_of};

impl Definitions {
    /// Fails unless a name is that of a user, a role or a built-in role.
    pub fn check_role(&self, name: &str) -> Result<()> {
        match self.users.contains_key(name) || Role::named(name).is_some() {
            true => Ok(()),
            false => Err(Error::not_found("role", name)),
        }
    }

    pub(super) fn check_privileges(&self, next: &Privileges) -> Result<()> {
        next.roles().try_for_each(|name| self.check_role(name))
    }

    /// Names an object for a message.
    pub fn describe(&self, object: &Securable) -> String {
        match object {
            Securable::Database => "the database".to_owned(),
            Securable::Table(id) => match self.tables.get(*id) {
                Some(table) => format!("table {:?}", table.name),
                None => "a dropped table".to_owned(),
            },
            Securable::Schema(name) => format!("schema {name:?}"),
            Securable::View(name) => format!("view {name:?}"),
            Securable::Type(name) => format!("type {name:?}"),
            Securable::Sequence(name) => format!("sequence {name:?}"),
            Securable::Defaults { role, .. } => format!("the default privileges of {role:?}"),
        }
    }

    /// Says what names a role, if anything does. A replica table's policies are another deployment's.
    fn use_of(&self, name: &str) -> Option<String> {
        let mut records = self.objects.all_privileges();
        if let Some((object, own)) = records.find(|it| it.1.roles().any(|role| role == name)) {
            let verb =
                if own.owner.as_deref() == Some(name) { "owns" } else { "has privileges on" };
            return Some(format!("{verb} {}", self.describe(&object)));
        }
        self.tables.iter().filter(|it| !it.schema.read_only).find_map(|table| {
            let mut policies = table.schema.row_security.policies.iter();
            let policy = policies.find(|it| it.roles.iter().any(|role| role == name))?;
            Some(format!("is in policy {:?} of table {:?}", policy.name, table.name))
        })
    }

    /// Checks that the user with this name can be changed from `was` to `next`.
    pub(super) fn check_user_change(
        &self,
        name: &str,
        was: Option<&User>,
        next: Option<&User>,
    ) -> Result<()> {
        let (users, changed) =
            (&self.users, || Err(Error::conflict(format!("user {name:?} changed meanwhile"))));
        match (users.get(name), was) {
            (Some(_), None) => return Err(Error::already_exists("user", name)),
            (now, was) if now != was => return changed(),
            _ => {}
        }
        let others = users.iter().filter(|(other, _)| *other != name).map(|(_, user)| user);
        if authenticates(users) && !others.chain(next).any(User::can_log_in_as_admin) {
            return Err(Error::invalid("that would leave no admin; make another user one first"));
        }
        for role in next.iter().flat_map(|it| it.member_of.keys()) {
            users.get(role).ok_or_else(|| Error::not_found("role", role))?;
            if roles_of(users, role, false).iter().any(|it| it.0 == name) {
                return Err(SqlState::InvalidGrantOperation.error(format!(
                    "role {name:?} would be a member of itself, through {role:?}"
                )));
            }
        }
        let cause = match (was, next) {
            (Some(_), None) if users.values().any(|it| it.member_of.contains_key(name)) => {
                return changed();
            }
            (Some(_), None) => self.use_of(name).map(|it| {
                format!("role {name:?} {it}; run REASSIGN OWNED and DROP OWNED for it first")
            }),
            // The new user would take the built-in role's place there.
            (None, _) if Role::named(name).is_some_and(|it| it != Role::Admin) => self
                .use_of(name)
                .map(|it| format!("the built-in role {name} {it}; choose another name")),
            _ => None,
        };
        cause.map_or(Ok(()), |cause| Err(SqlState::DependentObjectsStillExist.error(cause)))
    }
}
