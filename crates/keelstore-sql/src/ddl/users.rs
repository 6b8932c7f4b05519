//! Creates, alters and drops users and roles, and changes their members.

pub(crate) mod tokens;
mod verifier;

use bytesize::ByteSize;
use keelstore_catalog::{EVERYONE, Limits, Role, Secret, Securable, User, authenticates, roles_of};
use keelstore_core::{Error, ErrorKind, Result, SqlState};
use keelstore_engine::Transaction;

pub use verifier::Verifier;

use crate::client::{Client, Settings, span};
use crate::common::action::Action;
use crate::common::error::unless;
use crate::parser::{
    How, RoleName, UserEdit, UserOption, UserStatement, show_duration, show_name, show_text,
};

const MEMORY_MIN: ByteSize = ByteSize::mib(16);
const SETTINGS_MAX: usize = 64;

fn authentication_is_off() -> Error {
    Error::invalid(
        "authentication is off; start the server with KEELSTORE_ADMIN_PASSWORD to turn it on",
    )
}

/// The name that a statement means. PUBLIC is the empty one.
pub(crate) fn role_named(client: &Client, name: &RoleName) -> String {
    match name {
        RoleName::Named(name) => name.clone(),
        RoleName::Public => EVERYONE.to_owned(),
        RoleName::Current => client.rights().name.clone(),
        RoleName::Session => client.session_user().to_owned(),
    }
}

/// Likewise, but the roles must exist.
pub(crate) fn existing_roles(
    client: &Client,
    work: &mut Transaction,
    names: &[RoleName],
) -> Result<Vec<String>> {
    let all = work.definitions()?;
    let existing = |name| match role_named(client, name) {
        own if matches!(name, RoleName::Public) => Ok(own),
        own => all.check_role(&own).map(|()| own),
    };
    names.iter().map(existing).collect()
}

pub(crate) fn refuse_public(names: &[String]) -> Result<()> {
    match names.iter().any(|name| name == EVERYONE) {
        true => Err(SqlState::InvalidGrantOperation.error("PUBLIC cannot stand here; name a role")),
        false => Ok(()),
    }
}

fn join(user: &mut User, role: &str, with_option: bool) -> Result<()> {
    match Role::named(role) {
        Some(_) if with_option => {
            return Err(Error::unsupported("only an admin can grant a built-in role"));
        }
        Some(role) => user.role = user.role.max(Some(role)),
        None => *user.member_of.entry(role.to_owned()).or_default() |= with_option,
    }
    Ok(())
}

fn apply(client: &Client, user: &mut User, options: Vec<UserOption>) -> Result<()> {
    for option in options {
        match option {
            UserOption::Password(None) => user.verifier = Secret::default(),
            UserOption::Password(Some(password)) => {
                user.verifier = Verifier::for_password(&password)?
            }
            UserOption::BuiltIn(role) => user.role = Some(role),
            UserOption::NoSuperuser => _ = user.role.take_if(|role| *role == Role::Admin),
            UserOption::Login(may) => user.cannot_log_in = !may,
            UserOption::Inherit(inherits) => user.inherits_nothing = !inherits,
            UserOption::BypassRls(bypasses) => user.bypasses_policies = bypasses,
            UserOption::ConnectionLimit(limit) => user.limits.connections = limit,
            UserOption::InRoles(roles) => {
                roles.iter().try_for_each(|role| join(user, role, false))?
            }
        }
    }
    match user.cannot_log_in || authenticates(&client.engine.users()) {
        true => Ok(()),
        false => Err(authentication_is_off()),
    }
}

/// Sets a limit, or the value that a setting starts with. For a limit, 0 means none.
fn set(user: &mut User, name: &str, value: Option<&str>) -> Result<()> {
    let wrong = |advice: &str| {
        Error::invalid(format!(
            "{name} cannot be {:?}; it takes {advice}",
            value.unwrap_or_default()
        ))
    };
    let limit = value.filter(|it| *it != "0");
    match &*name.to_ascii_lowercase() {
        "max_statements" => {
            let count = |text: &str| {
                text.parse::<u16>().ok().filter(|it| *it > 0).ok_or_else(|| wrong("a count"))
            };
            user.limits.statements = limit.map(count).transpose()?.map(u32::from);
        }
        "max_memory" => {
            let size = |text: &str| text.parse::<ByteSize>().ok().filter(|it| *it >= MEMORY_MIN);
            let bytes = limit.map(|it| size(it).ok_or_else(|| wrong("a size of at least '16MiB'")));
            user.limits.memory_bytes = bytes.transpose()?.map(|it| it.0);
        }
        "statement_timeout" => {
            let time = limit.map(|it| span(it).ok_or_else(|| wrong("a time such as '30s'")));
            user.limits.timeout = time.transpose()?.filter(|it| !it.is_zero());
        }
        own => {
            Settings::default().set(name, value, false)?;
            user.settings.remove(own);
            user.settings.extend(value.map(|value| (own.to_owned(), value.to_owned())));
        }
    }
    match user.settings.len() {
        ..=SETTINGS_MAX => Ok(()),
        _ => Err(Error::past_limit(format!("a role takes {SETTINGS_MAX} settings"))),
    }
}

/// What ALTER ROLE … SET has set.
pub(crate) fn settings_of(user: &User) -> Vec<(String, String)> {
    let Limits { statements, memory_bytes, timeout, .. } = user.limits;
    let limits = [
        ("max_memory", memory_bytes.map(|it| it.to_string())),
        ("max_statements", statements.map(|it| it.to_string())),
        ("statement_timeout", timeout.map(show_duration)),
    ];
    let limits = limits.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    limits.chain(user.settings.clone()).collect()
}

/// The statements that create a user or a role, without its password.
pub(crate) fn show(name: &str, user: &User) -> Vec<String> {
    let (name, noun) = (show_name(name), if user.cannot_log_in { "ROLE" } else { "USER" });
    let options = [
        (!user.verifier.0.is_empty()).then(|| " PASSWORD ''".to_owned()),
        user.role.map(|role| format!(" ROLE {role}")),
        user.inherits_nothing.then(|| " NOINHERIT".to_owned()),
        user.bypasses_policies.then(|| " BYPASSRLS".to_owned()),
        user.limits.connections.map(|limit| format!(" CONNECTION LIMIT {limit}")),
    ];
    let mut all =
        vec![format!("CREATE {noun} {name}{}", String::from_iter(options.into_iter().flatten()))];
    for (role, with_option) in &user.member_of {
        let option = if *with_option { " WITH ADMIN OPTION" } else { "" };
        all.push(format!("GRANT {} TO {name}{option}", show_name(role)));
    }
    for (setting, value) in settings_of(user) {
        let value = if setting == "search_path" { value } else { show_text(&value) };
        all.push(format!("ALTER ROLE {name} SET {setting} = {value}"));
    }
    all
}

pub(crate) fn run(client: &Client, work: &mut Transaction, statement: UserStatement) -> Result<()> {
    match statement.edit {
        UserEdit::Create { name, .. } if name.contains(|c: char| c == ':' || c.is_control()) => {
            Err(Error::invalid("a user's name cannot hold a colon or a control character"))
        }
        UserEdit::Create { name, .. } if ["public", "none"].contains(&&*name) => {
            Err(Error::invalid(format!("the name {name:?} is reserved")))
        }
        UserEdit::Create { name, options, if_not_exists } => {
            let mut user = User { cannot_log_in: !statement.says_user, ..User::default() };
            apply(client, &mut user, options)?;
            let created = match Role::named(&name).filter(|_| user.cannot_log_in) {
                Some(_) => Err(Error::already_exists("role", &name)),
                None => work.create_user(&name, user),
            };
            unless(if_not_exists, ErrorKind::AlreadyExists, created)
        }
        UserEdit::Alter(name, options) => {
            let name = role_named(client, &name);
            if name != client.session_user() {
                client.authorize(Action::ManageOthersLogins)?;
            }
            work.alter_user(&name, |user| apply(client, user, options))
        }
        UserEdit::Set { role, name, value } => {
            work.alter_user(&role_named(client, &role), |user| {
                let Some(name) = name else {
                    user.settings.clear();
                    user.limits =
                        Limits { connections: user.limits.connections, ..Limits::default() };
                    return Ok(());
                };
                set(user, &name, value.as_deref())
            })
        }
        UserEdit::Drop { names, if_exists } => names.iter().try_for_each(|name| {
            // No statement can change the privileges of a dropped table.
            let all = work.definitions()?;
            for (object, own) in all.objects.all_privileges() {
                if matches!(object, Securable::Table(id) if all.tables.get(id).is_none())
                    && own.roles().any(|role| role == name)
                {
                    work.set_privileges(&object, own.without(name))?;
                }
            }
            unless(if_exists, ErrorKind::NotFound, work.drop_user(name))
        }),
    }
}

/// GRANT and REVOKE of roles.
pub(crate) fn change_members(
    client: &Client,
    work: &mut Transaction,
    (roles, members): (&[String], &[RoleName]),
    how: How,
) -> Result<()> {
    let (all, rights) = (work.definitions()?, client.rights());
    let members = existing_roles(client, work, members)?;
    refuse_public(&members)?;
    for role in roles {
        all.check_role(role)?;
        let own = roles_of(&all.users, &rights.name, false);
        if !rights.is_admin() && own.iter().all(|it| it.1.member_of.get(role) != Some(&true)) {
            return Err(Error::forbidden(format!(
                "permission denied for role {role:?}: {:?} is no admin, and lacks its ADMIN OPTION",
                rights.name
            )));
        }
        for member in &members {
            work.alter_user(member, |user| {
                match (how, Role::named(role)) {
                    (How::Grant { with_option }, _) => return join(user, role, with_option),
                    (How::Revoke { only_option: true, .. }, _) => {
                        user.member_of.entry(role.clone()).and_modify(|it| *it = false);
                    }
                    (_, Some(role)) if user.role > Some(role) => {
                        return Err(SqlState::InvalidGrantOperation.error(format!(
                            "{member:?} has a higher built-in role than {role}; revoke that"
                        )));
                    }
                    (_, Some(role)) => _ = user.role.take_if(|own| *own == role),
                    (_, None) => _ = user.member_of.remove(role),
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}
