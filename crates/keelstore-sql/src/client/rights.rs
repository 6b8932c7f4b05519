//! Who a client is, and which kinds of statement it may run. [`Access`](super::Access) decides about single objects.
//!
//! The user is looked up each time, so a change also takes effect on open connections.

use std::net::IpAddr;
use std::sync::Arc;

use keelstore_catalog::{
    Privilege, Rights, Role, Secret, Securable, Users, authenticates, roles_of,
};
use keelstore_core::{Error, ErrorKind, Result};

use super::Client;
use super::quotas::Quota;
use crate::common::action::Action;

/// A user who has authenticated.
#[derive(Clone, Debug)]
pub struct Login {
    pub name: Arc<str>,
    pub id: u64,
    /// The hash of the API token, if that was given instead of the password.
    pub token: Option<Secret>,
    pub address: Option<IpAddr>,
}

impl Login {
    pub fn by_password(name: &str, id: u64, address: Option<IpAddr>) -> Self {
        Self { name: name.into(), id, token: None, address }
    }
}

pub(super) enum Identity {
    /// It may do anything while authentication is off, and nothing once it is on.
    Anonymous,
    User(Login),
    /// The server itself, with the rights of a role, or else with all rights.
    Server(Option<Arc<str>>),
}

/// What follows for a client from the users, and from its SET ROLE.
pub(super) struct Standing {
    users: Arc<Users>,
    role: Option<Arc<str>>,
    /// The error is that of a role that the client cannot have.
    rights: Result<Arc<Rights>>,
    pub quota: Quota,
}

fn unauthenticated<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::Unauthenticated, cause))
}

/// Whether `member` may SET ROLE to `role`.
pub(crate) fn is_member(users: &Users, member: &str, role: &str) -> bool {
    let all = roles_of(users, member, false);
    let highest = all
        .iter()
        .filter_map(|it| it.1.role)
        .max()
        .or(Role::named(member).filter(|_| all.is_empty()));
    highest == Some(Role::Admin)
        || all.iter().any(|it| it.0 == role)
        || Role::named(role).is_some_and(|it| !users.contains_key(role) && highest >= Some(it))
}

impl Client {
    pub(crate) fn login(&self) -> Option<&Login> {
        if let Identity::User(login) = &self.identity { Some(login) } else { None }
    }

    pub(crate) fn user_name(&self) -> Option<&Arc<str>> {
        match &self.identity {
            Identity::Anonymous => None,
            Identity::User(login) => Some(&login.name),
            Identity::Server(role) => role.as_ref(),
        }
    }

    pub(crate) fn user_id(&self) -> Option<u64> {
        self.login()
            .map(|it| it.id)
            .or_else(|| Some(self.engine.users().get(&**self.user_name()?)?.id))
    }

    /// The name that SQL gives the user. Without users, every client is the admin.
    pub(crate) fn session_user(&self) -> &str {
        self.user_name().map_or("admin", |name| name)
    }

    /// Whether the client may SET ROLE to this one.
    pub(crate) fn can_become(&self, users: &Users, role: &str) -> bool {
        self.user_name().is_none_or(|own| is_member(users, own, role))
    }

    /// The rights that the client would have after SET ROLE.
    pub(super) fn rights_as(&self, users: &Users, role: Option<&str>) -> Result<Rights> {
        let Some(name) = role.or(self.user_name().map(|it| &**it)) else {
            return Ok(Rights::built_in(users, Role::Admin));
        };
        let rights = Rights::of(users, name).ok_or_else(|| Error::not_found("role", name))?;
        match role.is_none() || self.can_become(users, name) {
            true => Ok(rights),
            false => Err(Error::forbidden(format!(
                "permission denied to set role {name:?}: {:?} is not a member of it",
                self.session_user()
            ))),
        }
    }

    pub(super) fn standing(&self) -> Arc<Standing> {
        let (users, role) = (self.engine.users(), self.settings.lock().role());
        let mut known = self.standing.lock();
        if let Some(known) =
            known.as_ref().filter(|it| Arc::ptr_eq(&it.users, &users) && it.role == role)
        {
            return known.clone();
        }
        let names = self.user_name().into_iter().chain(&role);
        let quota =
            self.shared.quotas.of(names.flat_map(|it| roles_of(&users, it, false)).collect());
        let rights = self.rights_as(&users, role.as_deref()).map(Arc::new);
        known.insert(Arc::new(Standing { users, role, rights, quota })).clone()
    }

    /// The rights of the current role. A role that the client has lost gives none.
    pub(crate) fn rights(&self) -> Arc<Rights> {
        self.standing()
            .rights
            .clone()
            .unwrap_or_else(|_| Arc::new(Rights::none(self.session_user())))
    }

    /// The role whose rights apply, as `current_user` gives it.
    pub fn current_role(&self) -> String {
        self.rights().name.clone()
    }

    /// Checks that the login still holds.
    fn authenticate(&self, users: &Users) -> Result<()> {
        let Login { name, id, token, .. } = match &self.identity {
            Identity::Anonymous if authenticates(users) => return unauthenticated("log in first"),
            Identity::User(login) => login,
            _ => return Ok(()),
        };
        let Some(user) = users.get(&**name).filter(|user| user.id == *id) else {
            return unauthenticated(format!("user {name:?} has been dropped"));
        };
        match token.as_ref().map(|hash| user.tokens.values().find(|it| it.hash == *hash)) {
            _ if user.cannot_log_in => unauthenticated(format!("role {name:?} may not log in")),
            Some(None) => unauthenticated("the token has been dropped"),
            Some(Some(own)) if own.expires_at.is_some_and(|at| at <= self.engine.now()) => {
                unauthenticated("the token has expired")
            }
            _ => Ok(()),
        }
    }

    /// Checks that the client may request `action`. Every statement and route starts with this. If the action
    /// [can be granted](Action::can_be_granted), its objects are checked later.
    pub fn authorize(&self, action: Action) -> Result<()> {
        let standing = self.standing();
        self.authenticate(&standing.users)?;
        if (action.makes_a_login() || action == Action::GrantRole)
            && self.login().is_some_and(|it| it.token.is_some())
        {
            let name = action.name();
            return Err(Error::forbidden(format!(
                "for {name}, log in with a password, not with a token"
            )));
        }
        let Rights { name, role, .. } = match &standing.rights {
            Ok(rights) => &**rights,
            Err(_) if action.can_reset_the_role() => return Ok(()),
            Err(error) => return Err(Error::forbidden(format!("{}; RESET ROLE", error.message))),
        };
        if matches!(action, Action::CreateToken | Action::DropToken)
            && **name != *self.session_user()
            && *role != Some(Role::Admin)
        {
            let cause = "a token has its user's rights, and not those of SET ROLE; RESET ROLE";
            return Err(Error::forbidden(format!(
                "permission denied for {}: {cause}",
                action.name()
            )));
        }
        if let Some(login) = self.login().filter(|_| role.is_none()) {
            let names = self.engine.names();
            let database = names.objects.privileges(&Securable::Database);
            let may_connect = |it: &Rights| it.has(database, Privilege::Connect, None);
            if !standing.rights.as_deref().is_ok_and(may_connect)
                && !self.rights_as(&standing.users, None).is_ok_and(|it| may_connect(&it))
            {
                let cause = format!("{:?} lacks the privilege CONNECT", login.name);
                return Err(Error::forbidden(format!(
                    "permission denied for the database: {cause}"
                )));
            }
        }
        match action.role().filter(|needed| *role < Some(*needed) && !action.can_be_granted()) {
            None => Ok(()),
            Some(needed) => {
                let own = role.map_or("has no built-in role".to_owned(), |it| format!("is a {it}"));
                Err(Error::forbidden(format!(
                    "{} needs the role {needed}; {name:?} {own}",
                    action.name()
                )))
            }
        }
    }

    pub(crate) fn may(&self, action: Action) -> bool {
        self.authorize(action).is_ok()
    }

    /// Checks that the client has lost none of the roles with which it began an action.
    pub(crate) fn confirm(&self, was: &Arc<Rights>, action: Action) -> Result<()> {
        let standing = self.standing();
        self.authenticate(&standing.users)?;
        if standing.rights.as_ref().is_ok_and(|now| now == was) {
            return Ok(());
        }
        let role = Some(&*was.name).filter(|it| *it != self.session_user());
        let now =
            self.rights_as(&standing.users, role).map_err(|it| Error::forbidden(it.message))?;
        let lost = match was.role.min(action.role()).filter(|needed| now.role < Some(*needed)) {
            _ if now.is_admin() => None,
            Some(role) => Some(format!("the role {role}")),
            None if was.bypasses_policies && !now.bypasses_policies => Some("BYPASSRLS".to_owned()),
            None => was.roles.difference(&now.roles).next().map(|it| format!("the role {it:?}")),
        };
        lost.map_or(Ok(()), |lost| {
            Err(Error::forbidden(format!(
                "{:?} has lost {lost} since {} began",
                was.name,
                action.name()
            )))
        })
    }
}
