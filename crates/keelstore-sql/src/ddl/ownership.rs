//! Gives new objects their owners, and changes owners.

use keelstore_catalog::{FormatVersion, Privileges, Securable, temporary_owner};
use keelstore_core::{Error, Result};
use keelstore_engine::Transaction;

use super::users::{refuse_public, role_named};
use crate::client::{is_member, securable};
use crate::parser::RoleName;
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

pub(super) fn transfer(work: &mut Transaction, object: &Securable, to: &str) -> Result<()> {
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
