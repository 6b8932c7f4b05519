//! Gives new objects their owners, and changes owners.

use keelstore_catalog::{FormatVersion, Privileges, Securable, temporary_owner};
use keelstore_core::{Error, Result};
use keelstore_engine::Transaction;

use super::privileges::drop_abandoned;
use super::users::{existing_roles, refuse_public, role_named};
use crate::client::{Access, SearchPath, is_member, securable};
use crate::parser::{Kind, Name, RoleName};
use crate::planner::query::Planner;

/// A record says that the user admin owns an object by naming nobody.
fn as_owner(role: &str, is_admin: bool) -> Option<String> {
    (role != "admin" || !is_admin).then(|| role.to_owned())
}

/// The owner of what the statement creates. Format 1 has no owners.
pub(crate) fn creator(planner: &Planner) -> Option<String> {
    let (rights, version) =
        (&planner.names.access.rights, planner.names.client.engine.write_version());
    as_owner(&rights.name, rights.is_admin()).filter(|_| version > FormatVersion::V1)
}

/// What a new table or view with this stored name gets.
pub(crate) fn privileges_of_new(planner: &Planner, name: &str) -> Privileges {
    match temporary_owner(name) {
        Some(_) => Privileges::default(),
        None => planner.path().defined.objects.privileges_of_new(name, creator(planner)),
    }
}

/// Call it for each table or view that a statement has created.
pub(crate) fn adopt(planner: &Planner, work: &mut Transaction, name: &str) -> Result<()> {
    let object = securable(&*work.names()?, name);
    work.set_privileges(&object, privileges_of_new(planner, name))
}

/// Likewise for a table that the engine has created in a commit of its own.
pub(super) async fn adopt_committed(planner: &Planner, name: &str) -> Result<()> {
    planner.names.client.engine.transact(async |work| adopt(planner, work, name)).await
}

/// Likewise for a schema, a type or a sequence.
pub(super) fn adopt_object(
    planner: &Planner,
    work: &mut Transaction,
    object: &Securable,
) -> Result<()> {
    work.set_privileges(object, Privileges { owner: creator(planner), grants: Vec::new() })
}

pub(super) fn require_member(planner: &Planner, work: &mut Transaction, role: &str) -> Result<()> {
    let rights = &planner.names.access.rights;
    match rights.is_admin() || is_member(&work.definitions()?.users, &rights.name, role) {
        true => Ok(()),
        false => Err(Error::forbidden(format!(
            "permission denied for role {role:?}: {:?} is not a member of it",
            rights.name
        ))),
    }
}

fn transfer(work: &mut Transaction, object: &Securable, to: &str) -> Result<()> {
    let all = work.definitions()?;
    let is_admin = keelstore_catalog::Rights::of(&all.users, to).is_some_and(|it| it.is_admin());
    let grants = all.objects.privileges(object).grants.clone();
    work.set_privileges(object, Privileges { owner: as_owner(to, is_admin), grants })
}

/// OWNER TO. A dump of another database names that one's roles, so a missing role gives only a notice.
pub(crate) fn set_owner(
    planner: &Planner,
    work: &mut Transaction,
    object: &Securable,
    to: &RoleName,
) -> Result<Option<String>> {
    let to = role_named(&planner.names.client, to);
    refuse_public(std::slice::from_ref(&to))?;
    if work.definitions()?.check_role(&to).is_err() {
        return Ok(Some(format!("role {to:?} does not exist, so the owner stays")));
    }
    require_member(planner, work, &to)?;
    transfer(work, object, &to).map(|()| None)
}

/// The roles of REASSIGN OWNED or DROP OWNED.
fn own_roles(planner: &Planner, work: &mut Transaction, names: &[RoleName]) -> Result<Vec<String>> {
    let roles = existing_roles(&planner.names.client, work, names)?;
    refuse_public(&roles)?;
    for role in &roles {
        require_member(planner, work, role)?;
        if role == "admin" {
            return Err(Error::invalid(
                "the role admin owns all that has no other owner; name each object",
            ));
        }
    }
    Ok(roles)
}

fn is_among(owner: &Option<String>, roles: &[String]) -> bool {
    owner.as_ref().is_some_and(|it| roles.contains(it))
}

pub(crate) fn reassign(
    planner: &Planner,
    work: &mut Transaction,
    from: &[RoleName],
    to: &RoleName,
) -> Result<()> {
    let (from, to) = (
        own_roles(planner, work, from)?,
        existing_roles(&planner.names.client, work, std::slice::from_ref(to))?,
    );
    refuse_public(&to).and_then(|()| require_member(planner, work, &to[0]))?;
    for (object, own) in planner.path().defined.objects.all_privileges() {
        if is_among(&own.owner, &from) && !matches!(object, Securable::Defaults { .. }) {
            transfer(work, &object, &to[0])?;
        }
    }
    Ok(())
}

/// Drops what the roles own, and takes them out of all privileges and policies.
pub(crate) async fn drop_owned(
    planner: &Planner,
    work: &mut Transaction,
    by: &[RoleName],
    cascade: bool,
) -> Result<()> {
    let (roles, all) = (own_roles(planner, work, by)?, work.definitions()?);
    let name_of = |stored: &str| {
        let (schema, own) = all.objects.split(stored);
        Name { schema: Some(schema.to_owned()), own: own.to_owned() }
    };
    let mut owned = Vec::new();
    for (object, _) in all.objects.all_privileges().filter(|it| is_among(&it.1.owner, &roles)) {
        let (rank, kind, name) = match &object {
            Securable::View(name) => (0, Kind::View, name),
            Securable::Table(id) if let Some(table) = all.tables.get(*id) => {
                (1, Kind::Table, &table.name)
            }
            Securable::Type(name) => (2, Kind::Type, name),
            Securable::Sequence(name) => (2, Kind::Sequence, name),
            Securable::Schema(name) if name != keelstore_catalog::PUBLIC => (3, Kind::Schema, name),
            _ => continue,
        };
        let kind = if rank < 2 && planner.path().defined.is_materialized(name) {
            Kind::MaterializedView
        } else {
            kind
        };
        owned.push((
            rank,
            kind,
            if kind == Kind::Schema { Name::bare(name) } else { name_of(name) },
        ));
    }
    owned.sort_by_key(|it| it.0);
    for (_, kind, name) in owned {
        let path = SearchPath { defined: work.names()?, ..planner.path().clone() };
        let access = Access { defined: path.defined.clone(), ..planner.names.access.clone() };
        super::drop::run((&path, &access), work, (kind, &[name]), true, (cascade, false)).await?;
    }
    for (object, own) in work.names()?.objects.all_privileges() {
        let mut next = roles.iter().fold(Privileges::clone(own), |left, role| left.without(role));
        if matches!(object, Securable::Defaults { .. })
            && (is_among(&own.owner, &roles) || next.grants.is_empty())
        {
            next = Privileges::default();
        } else if next != **own {
            drop_abandoned(&mut next, &all.users);
        }
        work.set_privileges(&object, next)?;
    }
    super::policies::remove_roles(work, &roles).await
}
