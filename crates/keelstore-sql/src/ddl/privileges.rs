//! GRANT, REVOKE and ALTER DEFAULT PRIVILEGES.

use keelstore_catalog::{
    EVERYONE, Grant, GrantedColumn, Privilege, Privileges, Rights, Role, Securable, Users,
    temporary_owner,
};
use keelstore_core::{Error, Result, SqlState};
use keelstore_engine::Transaction;

use super::objects::find;
use super::users::{existing_roles, refuse_public};
use crate::client::securable;
use crate::common::presentation::Presentation;
use crate::parser::{DATABASE, Granting, How, Kind, Name, RoleName, Targets};
use crate::planner::query::Planner;

const OF_SEQUENCES: &str =
    "nothing was changed: a sequence has the privileges of its column's table";

/// A privilege on a whole object, or on one of its columns.
type Item = (Privilege, Option<GrantedColumn>);

fn invalid(cause: String) -> Error {
    SqlState::InvalidGrantOperation.error(cause)
}

fn items(
    granting: &Granting,
    (kind, possible): (&str, &[Privilege]),
    column: impl Fn(&str) -> Result<GrantedColumn>,
) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for (privilege, names) in &granting.privileges {
        let (kind, possible) =
            if names.is_empty() { (kind, possible) } else { ("a column", Privilege::OF_COLUMNS) };
        if let Some(privilege) = privilege.filter(|it| !possible.contains(it)) {
            return Err(invalid(format!("{privilege} is not a privilege on {kind}")));
        }
        let mut columns =
            names.iter().map(|name| column(name).map(Some)).collect::<Result<Vec<_>>>()?;
        columns.extend(names.is_empty().then_some(None));
        for own in possible.iter().filter(|it| privilege.is_none_or(|wanted| wanted == **it)) {
            items.extend(columns.iter().map(|column| (*own, column.clone())));
        }
    }
    Ok(items)
}

fn no_columns(_: &str) -> Result<GrantedColumn> {
    Err(invalid("columns can be named only for a table or a view".to_owned()))
}

/// Removes the grants whose grantors no longer have the grant option. Returns whether there were any.
pub(super) fn drop_abandoned(object: &mut Privileges, users: &Users) -> bool {
    let (held, mut open): (Vec<_>, Vec<_>) =
        std::mem::take(&mut object.grants).into_iter().partition(|it| it.grantor.is_none());
    object.grants = held;
    loop {
        let has_grantor = |grant: &mut Grant| {
            let grantor = grant.grantor.as_ref().and_then(|name| Rights::of(users, name));
            grantor.is_some_and(|it| {
                it.grantor(object, grant.privilege, grant.column.as_ref()).is_some()
            })
        };
        let backed = Vec::from_iter(open.extract_if(.., has_grantor));
        if backed.is_empty() {
            return !open.is_empty();
        }
        object.grants.extend(backed);
    }
}

/// One statement's change, applied to one object after the other.
struct Changer<'a> {
    planner: &'a Planner,
    granting: &'a Granting,
    grantees: Vec<String>,
}

impl Changer<'_> {
    fn apply(
        &self,
        work: &mut Transaction,
        object: &Securable,
        items: &[Item],
        rights: &Rights,
    ) -> Result<()> {
        let all = work.definitions()?;
        let (before, shown) = (all.objects.privileges(object), all.describe(object));
        let mut next = Privileges::clone(before);
        for (privilege, column) in items {
            let grantor = rights.grantor(before, *privilege, column.as_ref()).ok_or_else(|| {
                Error::forbidden(format!(
                    "permission denied for {shown}: {:?} is not its owner, and lacks the grant option for {privilege}",
                    rights.name
                ))
            })?;
            for grantee in &self.grantees {
                // Revoking a table's privilege also revokes it on each column.
                let is_meant = |it: &Grant| {
                    (&it.grantee, &it.grantor, it.privilege) == (grantee, &grantor, *privilege)
                        && (column.is_none() || it.column == *column)
                };
                match self.granting.how {
                    How::Grant { with_option: true } if grantee == EVERYONE => {
                        return Err(invalid(
                            "the grant option cannot be given to PUBLIC".to_owned(),
                        ));
                    }
                    How::Grant { with_option } => next.add(Grant {
                        grantor: grantor.clone(),
                        column: column.clone(),
                        is_grantable: with_option,
                        ..Grant::to(grantee, *privilege)
                    }),
                    How::Revoke { only_option: true, .. } => next
                        .grants
                        .iter_mut()
                        .filter(|it| is_meant(it))
                        .for_each(|it| it.is_grantable = false),
                    How::Revoke { .. } => next.grants.retain(|it| !is_meant(it)),
                }
            }
        }
        if let How::Revoke { cascade, .. } = self.granting.how
            && drop_abandoned(&mut next, &all.users)
            && !cascade
        {
            return Err(SqlState::DependentObjectsStillExist.error(format!(
                "privileges on {shown} were granted on to other roles; add CASCADE"
            )));
        }
        work.set_privileges(object, next)
    }

    fn of_relation(&self, relation: &str) -> Result<(Securable, Vec<Item>)> {
        let defined = &self.planner.path().defined;
        if temporary_owner(relation).is_some() {
            return Err(Error::unsupported("a temporary table takes no privileges"));
        }
        let column = |name: &str| match defined.views.get(relation) {
            None => defined.table(relation)?.schema().id_of(name).map(GrantedColumn::Id),
            Some(view) => {
                let mut binder = self.planner.binder().only_for_types();
                let columns = binder.view_columns(relation, &view.query, Presentation::Text)?;
                columns.index_of(name).map_err(|_| Error::not_found("column", name))?;
                Ok(GrantedColumn::Name(name.to_owned()))
            }
        };
        Ok((
            securable(defined, relation),
            items(self.granting, ("a table", Privilege::OF_TABLES), column)?,
        ))
    }
}

/// Returns what to tell the client.
pub(crate) fn grant(
    planner: &Planner,
    work: &mut Transaction,
    granting: &Granting,
    targets: &Targets,
) -> Result<Option<String>> {
    let (path, grantees) =
        (planner.path(), existing_roles(&planner.names.client, work, &granting.grantees)?);
    let (changer, schema) = (Changer { planner, granting, grantees }, |name| {
        find(path, Kind::Schema, &Name::bare(name))
    });
    let objects: Result<Vec<_>> = match targets {
        Targets::Sequences => return Ok(Some(OF_SEQUENCES.to_owned())),
        Targets::Relations(names) => {
            names.iter().map(|name| changer.of_relation(&path.relation(name, "table")?)).collect()
        }
        Targets::AllInSchemas(names) => {
            names.iter().try_for_each(|name| schema(name).map(drop))?;
            let all = path.defined.tables.keys().chain(path.defined.views.keys());
            let inside =
                all.filter(|it| names.iter().any(|name| name == path.defined.objects.split(it).0));
            inside.map(|relation| changer.of_relation(relation)).collect()
        }
        Targets::Schemas(names) => {
            let items = items(granting, ("a schema", Privilege::OF_SCHEMAS), no_columns)?;
            names.iter().map(|name| Ok((Securable::Schema(schema(name)?), items.clone()))).collect()
        }
        Targets::Database(name) if name != DATABASE => Err(Error::not_found("database", name)),
        Targets::Database(_) => {
            items(granting, ("a database", Privilege::OF_THE_DATABASE), no_columns)
                .map(|it| vec![(Securable::Database, it)])
        }
    };
    let mut notice = None;
    for (object, items) in objects? {
        changer.apply(work, &object, &items, &planner.names.access.rights)?;
        let owner = path.defined.objects.privileges(&object).owner.as_ref();
        if matches!(granting.how, How::Revoke { .. })
            && owner.is_some_and(|it| changer.grantees.contains(it))
        {
            notice = Some("an owner keeps every privilege; use OWNER TO".to_owned());
        }
    }
    Ok(notice)
}

pub(crate) fn alter_defaults(
    planner: &Planner,
    work: &mut Transaction,
    (roles, schemas): (&[RoleName], &[String]),
    (granting, of_tables): (&Granting, bool),
) -> Result<Option<String>> {
    let client = &planner.names.client;
    let roles =
        existing_roles(client, work, if roles.is_empty() { &[RoleName::Current] } else { roles })?;
    refuse_public(&roles)?;
    let changer =
        Changer { planner, granting, grantees: existing_roles(client, work, &granting.grantees)? };
    let schemas =
        schemas.iter().map(|name| find(planner.path(), Kind::Schema, &Name::bare(name)).map(Some));
    let mut schemas = schemas.collect::<Result<Vec<_>>>()?;
    schemas.extend(schemas.is_empty().then_some(None));
    if !of_tables {
        return Ok(Some(OF_SEQUENCES.to_owned()));
    }
    let items = items(granting, ("a table", Privilege::OF_TABLES), no_columns)?;
    for (role, schema) in roles.iter().flat_map(|role| schemas.iter().map(move |it| (role, it))) {
        super::ownership::require_member(planner, work, role)?;
        let object = Securable::Defaults { role: role.clone(), schema: schema.clone() };
        changer.apply(work, &object, &items, &Rights::built_in(&Users::new(), Role::Admin))?;
        // The record names its role only while it has grants, so that an empty one is not kept.
        let grants = work.names()?.objects.privileges(&object).grants.clone();
        let owner = (!grants.is_empty() && role != "admin").then(|| role.clone());
        work.set_privileges(&object, Privileges { owner, grants })?;
    }
    Ok(None)
}
