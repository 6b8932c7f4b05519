//! The rows of the catalog's tables.

macro_rules! row {
    ($($column:ident: $value:expr),* $(,)?) => {
        vec![$((stringify!($column), $crate::postgres_semantics::types::Datum::from($value).into_owned())),*]
    };
}

mod access;
mod dependencies;
mod relations;
mod server;
mod types;

use keelstore_catalog::Privilege;
use keelstore_core::Result;

use super::Catalog;
use super::objects::{Entry, PUBLIC, What};
use super::tables::{Row, Table};
use crate::postgres_semantics::functions::catalog::acl_item;
use crate::postgres_semantics::types::{Datum, Object};

const BTREE: i64 = 403;
const HASH: i64 = 405;
const GIN: i64 = 2742;
/// The schema `system` belongs to a built-in extension, so that pg_dump leaves it out.
const EXTENSION: i64 = 14;

fn oid_of_table(name: &str) -> i64 {
    Table::named(name).expect("it is declared").oid
}

pub(super) fn of(catalog: &Catalog, table: &str) -> Result<Vec<Row>> {
    let each =
        |row: &dyn Fn(&Entry) -> Option<Row>| catalog.objects().all().filter_map(row).collect();
    Ok(match table {
        "pg_am" => [(BTREE, "btree"), (HASH, "hash"), (GIN, "gin")]
            .map(|(oid, name)| row! { oid: oid, amname: name, amtype: "i" })
            .into(),
        "pg_attrdef" => relations::defaults(catalog)?,
        "pg_attribute" => relations::attributes(catalog),
        "pg_class" => relations::classes(catalog),
        "pg_constraint" => each(&relations::constraint),
        "pg_cursors" => server::cursors(&catalog.client),
        "pg_database" | "pg_tablespace" => vec![Row::new()],
        "pg_depend" => dependencies::all(catalog)?,
        "pg_description" => {
            catalog.objects().all().flat_map(|entry| descriptions(catalog, entry)).collect()
        }
        "pg_enum" => each(&types::label),
        "pg_extension" => vec![row! { oid: EXTENSION, extversion: env!("CARGO_PKG_VERSION") }],
        "pg_index" => each(&relations::index),
        "pg_namespace" => each(&|entry| schema(catalog, entry)),
        "pg_prepared_statements" => server::prepared(&catalog.client),
        "pg_rewrite" => each(&dependencies::rule),
        "pg_roles" => access::roles(catalog),
        "pg_auth_members" => access::members(catalog),
        "pg_default_acl" => access::defaults(catalog),
        "pg_policy" => access::policies(catalog)?,
        "information_schema.table_privileges" => access::listed_privileges(catalog, false),
        "information_schema.column_privileges" => access::listed_privileges(catalog, true),
        "pg_sequence" => each(&relations::sequence),
        "pg_settings" => server::settings(&catalog.client),
        "pg_stat_activity" => server::activity(catalog),
        "pg_type" => types::all(catalog),
        _ => Vec::new(),
    })
}

fn schema(catalog: &Catalog, entry: &Entry) -> Option<Row> {
    let What::Schema = entry.what else { return None };
    let own = catalog.privileges(entry);
    // pg_dump would take NULL for PostgreSQL's default, in which anyone may use the schema public.
    let only_owner = || {
        acl_item(
            (own.owner_name(), own.owner_name()),
            Privilege::OF_SCHEMAS.iter().map(|it| (*it, false)).collect(),
        )
    };
    let acl = access::acl(catalog, own, None, Privilege::OF_SCHEMAS);
    let acl = acl.or_else(|| (entry.oid == PUBLIC).then(|| Datum::from_iter([only_owner()])));
    Some(
        row! { oid: entry.oid, nspname: entry.name.as_str(), nspowner: catalog.owner_oid(entry), nspacl: acl },
    )
}

fn descriptions(catalog: &Catalog, entry: &Entry) -> Vec<Row> {
    let row = |(column, text)| {
        let class = oid_of_table(match entry.what.kind() {
            Some(Object::Namespace) => "pg_namespace",
            Some(Object::Type) => "pg_type",
            _ => "pg_class",
        });
        row! { objoid: entry.oid, classoid: class, objsubid: column, description: text }
    };
    catalog.comments(entry).into_iter().map(row).collect()
}
