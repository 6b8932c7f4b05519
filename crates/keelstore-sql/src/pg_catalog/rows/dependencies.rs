//! The rows of `pg_depend`. By them, pg_dump orders its statements, and dbt finds the views that a
//! CASCADE drops.

use std::collections::BTreeSet;

use keelstore_core::Result;

use super::{EXTENSION, oid_of_table};
use crate::client::SearchPath;
use crate::parser::{Named, references};
use crate::pg_catalog::Catalog;
use crate::pg_catalog::objects::{Entry, SYSTEM, What, table_oid};
use crate::pg_catalog::tables::Row;
use crate::postgres_semantics::types::Object;

pub(super) fn rule(entry: &Entry) -> Option<Row> {
    let What::Rule(view) = entry.what else { return None };
    Some(row! { oid: entry.oid, ev_class: view })
}

pub(super) fn all(catalog: &Catalog) -> Result<Vec<Row>> {
    let (mut rows, path) = (Vec::new(), SearchPath::of_views(catalog.path.defined.clone()));
    for Entry { oid, schema, what, .. } in catalog.objects().all() {
        // `kind` is `n` for a normal dependency, `a` for a part that is dropped with its owner, `i`
        // for a part that cannot be dropped by itself, and `e` for a member of an extension.
        let mut add = |own: &str, kind: &str, class: &str, on: i64, column: usize| {
            rows.push(row! { classid: oid_of_table(own), objid: *oid, refclassid: oid_of_table(class), refobjid: on, refobjsubid: column, deptype: kind });
        };
        match what {
            What::Schema if *oid == SYSTEM => {
                add("pg_namespace", "e", "pg_extension", EXTENSION, 0)
            }
            What::BuiltIn if *schema == SYSTEM => {
                add("pg_class", "e", "pg_extension", EXTENSION, 0)
            }
            What::Sequence(sequence, Some((table, column))) => {
                add(
                    "pg_class",
                    sequence.identity.map_or("a", |_| "i"),
                    "pg_class",
                    table_oid(table),
                    column + 1,
                );
            }
            What::Default(table, column) => {
                add("pg_attrdef", "a", "pg_class", table_oid(table), column + 1);
                if let Some(sequence) = catalog.sequence_of(table, *column) {
                    add("pg_attrdef", "n", "pg_class", sequence.oid, 0);
                }
            }
            What::Rule(view) => {
                let Some(query) =
                    catalog.objects().get(*view).and_then(|it| catalog.query_of(&it.what))
                else {
                    continue;
                };
                add("pg_rewrite", "i", "pg_class", *view, 0);
                let named = references(query).unwrap_or_default();
                let read = named
                    .iter()
                    .filter(|it| it.kind != Named::Type)
                    .filter_map(|it| path.referred_to(it));
                for read in read
                    .filter_map(|it| catalog.stored_oid(Object::Class, &it))
                    .collect::<BTreeSet<_>>()
                {
                    add("pg_rewrite", "n", "pg_class", read, 0);
                }
            }
            _ => {}
        }
    }
    Ok(rows)
}
