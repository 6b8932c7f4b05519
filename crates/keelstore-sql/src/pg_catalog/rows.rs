//! The rows of the catalog's tables.

macro_rules! row {
    ($($column:ident: $value:expr),* $(,)?) => {
        vec![$((stringify!($column), $crate::postgres_semantics::types::Datum::from($value).into_owned())),*]
    };
}

mod dependencies;
mod relations;
mod server;
mod types;

use keelstore_core::Result;

use super::Catalog;
use super::objects::{Entry, PUBLIC, What};
use super::tables::{Row, Table};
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
        "pg_namespace" => each(&schema),
        "pg_prepared_statements" => server::prepared(&catalog.client),
        "pg_rewrite" => each(&dependencies::rule),
        "pg_roles" => server::roles(&catalog.client),
        "pg_sequence" => each(&relations::sequence),
        "pg_settings" => server::settings(&catalog.client),
        "pg_stat_activity" => server::activity(catalog),
        "pg_type" => types::all(catalog),
        _ => Vec::new(),
    })
}

fn schema(Entry { oid, name, what, .. }: &Entry) -> Option<Row> {
    // These are PostgreSQL's defaults. pg_dump would write statements for any others.
    let privileges = (*oid == PUBLIC).then(|| Datum::from_iter(["admin=UC/admin", "=U/admin"]));
    matches!(what, What::Schema)
        .then(|| row! { oid: *oid, nspname: name.as_str(), nspacl: privileges })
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
