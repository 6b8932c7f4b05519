//! REASSIGN OWNED and DROP OWNED.

use keelstore_catalog::{Privileges, Securable};
use keelstore_core::{Error, Result};
use keelstore_engine::Transaction;

use super::ownership::{require_member, transfer};
use super::privileges::drop_abandoned;
use super::users::{existing_roles, refuse_public};
use crate::client::{Access, SearchPath};
use crate::parser::{Kind, Name, RoleName};
use crate::planner::query::Planner;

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
