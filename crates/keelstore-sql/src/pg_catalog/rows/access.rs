//! The rows that describe roles, privileges and policies.

use std::collections::BTreeMap;

use keelstore_catalog::{
    EVERYONE, Grant, GrantedColumn, Privilege, Privileges, Role, Securable, User, authenticates,
};
use keelstore_core::{Command, Condition, Result};

use crate::parser::show_condition;
use crate::pg_catalog::Catalog;
use crate::pg_catalog::objects::{Entry, What, table_oid};
use crate::pg_catalog::tables::Row;
use crate::postgres_semantics::functions::catalog::acl_item;
use crate::postgres_semantics::types::Datum;

pub(super) fn roles(catalog: &Catalog) -> Vec<Row> {
    let users = catalog.client.engine.users();
    let row = |(name, oid): (&String, &i64)| {
        let built_in = User {
            role: Role::named(name),
            cannot_log_in: authenticates(&users),
            ..User::default()
        };
        let user = users.get(name).unwrap_or(&built_in);
        let is_admin = user.role == Some(Role::Admin);
        row! {
            oid: *oid, rolname: name.as_str(), rolsuper: is_admin, rolcreaterole: is_admin,
            rolcanlogin: !user.cannot_log_in, rolinherit: !user.inherits_nothing, rolbypassrls: user.bypasses_policies,
            rolconnlimit: user.limits.connections.map_or(-1, i64::from),
        }
    };
    catalog.roles().iter().map(row).collect()
}

pub(super) fn members(catalog: &Catalog) -> Vec<Row> {
    let (users, mut rows) = (catalog.client.engine.users(), Vec::new());
    for (name, member) in catalog.roles() {
        for (role, with_option) in users.get(name).iter().flat_map(|it| &it.member_of) {
            let row = |role: &i64| {
                row! { roleid: *role, member: *member, grantor: catalog.role_oid("admin"), admin_option: *with_option }
            };
            rows.extend(catalog.roles().get(role).map(row));
        }
    }
    rows
}

/// An owner sees all grants. Other roles see those that reach them, and their own.
fn visible<'a>(catalog: &Catalog, object: &'a Privileges) -> Vec<&'a Grant> {
    let rights = catalog.client.rights();
    let is_own = |it: &Grant| {
        rights.holds(&it.grantee) || it.grantor.as_ref().is_some_and(|by| rights.holds(by))
    };
    object.grants.iter().filter(|it| rights.owns(object) || is_own(it)).collect()
}

/// The access list of an object, which starts with what its owner has, or of a column. It is NULL without grants.
pub(super) fn acl(
    catalog: &Catalog,
    object: &Privileges,
    column: Option<&GrantedColumn>,
    of_owner: &[Privilege],
) -> Option<Datum<'static>> {
    let (owner, mut items) = (object.owner_name(), BTreeMap::<_, Vec<_>>::new());
    for grant in visible(catalog, object).into_iter().filter(|it| it.column.as_ref() == column) {
        let pair = (&*grant.grantee, grant.grantor.as_deref().unwrap_or(owner));
        if pair != (owner, owner) {
            items.entry(pair).or_default().push((grant.privilege, grant.is_grantable));
        }
    }
    let first = (!of_owner.is_empty())
        .then(|| acl_item((owner, owner), of_owner.iter().map(|it| (*it, false)).collect()));
    (!items.is_empty()).then(|| {
        first.into_iter().chain(items.into_iter().map(|(pair, own)| acl_item(pair, own))).collect()
    })
}

pub(super) fn defaults(catalog: &Catalog) -> Vec<Row> {
    let all = (20_000_i64..).zip(catalog.path.defined.objects.all_privileges());
    let row = |(oid, (object, own)): (i64, (Securable, &std::sync::Arc<Privileges>))| {
        let Securable::Defaults { role, schema } = object else { return None };
        let of_owner = if schema.is_none() { Privilege::OF_TABLES } else { &[] };
        let schema = schema.map_or(Some(0), |name| catalog.objects().schema(&name))?;
        Some(row! {
            oid: oid, defaclrole: catalog.role_oid(&role), defaclnamespace: schema, defaclobjtype: "r",
            defaclacl: acl(catalog, own, None, of_owner)?,
        })
    };
    all.filter_map(row).collect()
}

pub(super) fn policies(catalog: &Catalog) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for entry in catalog.objects().all() {
        let What::Policy(table, nth) = &entry.what else { continue };
        let policy = &table.schema().row_security.policies[*nth];
        let own = (table.schema().definition(), catalog.path.defined.objects.split(table.name()).1);
        let shown = |condition: &Option<Condition>| {
            let query =
                condition.as_ref().map(|it| format!("SELECT ({})", show_condition(it, own)));
            query
                .map(|it| {
                    Ok::<_, keelstore_core::Error>(
                        catalog.path.view_query(&it)?.split_off("SELECT ".len()),
                    )
                })
                .transpose()
        };
        let letter = |command| match command {
            Command::Select => "r",
            Command::Insert => "a",
            Command::Update => "w",
            Command::Delete => "d",
        };
        rows.push(row! {
            oid: entry.oid, polname: policy.name.as_str(), polrelid: table_oid(table),
            polcmd: policy.command.map_or("*", letter), polpermissive: !policy.is_restrictive,
            polroles: Datum::from_iter(policy.roles.iter().map(|it| catalog.role_oid(it))),
            polqual: shown(&policy.using)?, polwithcheck: shown(&policy.check)?,
        });
    }
    Ok(rows)
}

/// The rows of `information_schema.table_privileges`, or else of `column_privileges`.
pub(super) fn listed_privileges(catalog: &Catalog, of_columns: bool) -> Vec<Row> {
    let of_relation = |entry: &Entry| {
        let (own, schema) = (catalog.privileges(entry), catalog.objects().get(entry.schema));
        let is_owner = !of_columns && catalog.client.rights().owns(own);
        let of_owner = Privilege::OF_TABLES.iter().filter(|_| is_owner);
        let of_owner = Vec::from_iter(
            of_owner.map(|it| Grant { is_grantable: true, ..Grant::to(own.owner_name(), *it) }),
        );
        let row = |grant: &Grant| {
            let column = match (&grant.column, &entry.what) {
                (Some(GrantedColumn::Id(id)), What::Table(table)) => {
                    Some(&table.schema().columns[table.schema().place_of(*id)?].name)
                }
                (Some(GrantedColumn::Name(name)), _) => Some(name),
                _ => None,
            };
            let grantee = if grant.grantee == EVERYONE { "PUBLIC" } else { &grant.grantee };
            (column.is_some() == of_columns).then_some(row! {
                grantor: grant.grantor.as_deref().unwrap_or(own.owner_name()), grantee: grantee,
                table_schema: schema?.name.as_str(), table_name: entry.name.as_str(), column_name: column.map(String::as_str),
                privilege_type: grant.privilege.to_string(), is_grantable: if grant.is_grantable { "YES" } else { "NO" },
            })
        };
        Vec::from_iter(of_owner.iter().chain(visible(catalog, own)).filter_map(row))
    };
    let relations =
        catalog.objects().all().filter(|it| matches!(it.what, What::Table(_) | What::View(_)));
    relations.flat_map(of_relation).collect()
}
