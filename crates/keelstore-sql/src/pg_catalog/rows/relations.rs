//! The rows that describe tables, views and sequences, and their columns and keys.

use std::collections::HashMap;

use arrow::datatypes::Field;
use datafusion::sql::sqlparser::ast::Expr;
use keelstore_catalog::{GrantedColumn, Privilege, temporary_owner};
use keelstore_core::{Column, ColumnDefault, ColumnType, Identity, IndexPart, Modifier, Result};
use keelstore_engine::Table;
use keelstore_formats::postgres::{
    Type, declared_type, field_type, type_length, type_modifier, wire_type,
};

use super::access::acl;
use super::{BTREE, GIN, HASH};
use crate::parser::{show_default, show_index_part, show_text, stored_expr};
use crate::pg_catalog::Catalog;
use crate::pg_catalog::objects::{Entry, What, table_oid};
use crate::pg_catalog::sequences::highest_of;
use crate::pg_catalog::tables::Row;
use crate::planner::names::Relation;
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::to_text;
use crate::postgres_semantics::functions::catalog::ServerInfo;
use crate::postgres_semantics::types::{self, Datum, Object};

impl Catalog {
    pub(in crate::pg_catalog) fn oid_of(&self, relation: &Relation) -> Option<i64> {
        self.objects().oid(Object::Class, self.objects().schema(&relation.schema)?, &relation.name)
    }
}

pub(super) fn classes(catalog: &Catalog) -> Vec<Row> {
    let widths: HashMap<_, _> = catalog
        .relations()
        .iter()
        .filter_map(|it| Some((catalog.oid_of(it)?, it.columns.fields().len())))
        .collect();
    let class = |entry: &Entry| {
        let Entry { oid, schema, name, what } = entry;
        let (own, table) = match what {
            What::Table(table) if let Some(view) = &table.schema().materializes => (
                row! { relkind: "m", relnatts: table.schema().columns.len(), relhasindex: !table.schema().indexes.is_empty(), relispopulated: view.refreshed_at.is_some() },
                Some(table),
            ),
            What::View(stored) if catalog.path.defined.is_materialized(stored) => {
                (row! { relkind: "m", relnatts: *widths.get(oid)? }, None)
            }
            What::Table(table) => (
                row! { relkind: "r", relnatts: table.schema().columns.len(), relhasindex: table.schema().is_keyed() || !table.schema().indexes.is_empty() },
                Some(table),
            ),
            What::Index(table) => (
                row! { relkind: "i", relnatts: table.schema().key_columns().len(), relam: HASH },
                Some(table),
            ),
            What::Secondary(table, nth) => {
                let index = &table.schema().indexes[*nth];
                (
                    row! { relkind: "i", relnatts: index.parts.len(), relam: if index.is_of_elements { GIN } else { BTREE } },
                    Some(table),
                )
            }
            What::View(_) | What::BuiltIn => {
                (row! { relkind: "v", relnatts: *widths.get(oid)? }, None)
            }
            What::Sequence(_, owner) => {
                (row! { relkind: "S", relnatts: 0_i64 }, owner.as_ref().map(|it| &it.0))
            }
            _ => return None,
        };
        let persistence = table.and_then(|it| temporary_owner(it.name())).map_or("p", |_| "t");
        let acl = acl(catalog, catalog.privileges(entry), None, Privilege::OF_TABLES);
        let rights = match what {
            What::Table(table) => {
                let security = &table.schema().row_security;
                row! { relacl: acl, relrowsecurity: security.is_enabled, relforcerowsecurity: security.is_forced }
            }
            What::View(_) => row! { relacl: acl },
            _ => Row::new(),
        };
        Some([own, rights, row! { relowner: catalog.owner_oid(entry), oid: *oid, relname: name.as_str(), relnamespace: *schema, relpersistence: persistence }].concat())
    };
    catalog.objects().all().filter_map(class).collect()
}

fn attribute(of: i64, index: usize, name: &str, (ty, modifier): (Type, i32)) -> Row {
    row! {
        attrelid: of, attnum: index + 1, attname: name, atttypid: i64::from(ty.oid()), attlen: i64::from(type_length(&ty)),
        attndims: i64::from(ty.name().starts_with('_')), atttypmod: i64::from(modifier),
    }
}

fn stored_attribute(catalog: &Catalog, of: i64, index: usize, column: &Column) -> Row {
    let own_type = match &column.modifier {
        Some(Modifier::Enum(own)) => {
            row! { atttypid: catalog.enum_oid(&own.name, column.ty != *column.ty.scalar()) }
        }
        _ => Row::new(),
    };
    [own_type, attribute(of, index, &column.name, declared_type(column))].concat()
}

pub(super) fn attributes(catalog: &Catalog) -> Vec<Row> {
    let mut rows = Vec::new();
    for (oid, relation) in
        catalog.relations().iter().filter_map(|it| Some((catalog.oid_of(it)?, it)))
    {
        let privileges = catalog.privileges(catalog.objects().get(oid).expect("it has that OID"));
        let acl = |column| acl(catalog, privileges, Some(&column), &[]);
        let Some(schema) = relation.table.as_ref().map(|table| table.schema()) else {
            let row = |(index, field): (_, &std::sync::Arc<Field>)| {
                let own =
                    attribute(oid, index, field.name(), (field_type(field), type_modifier(field)));
                [own, row! { attacl: acl(GrantedColumn::Name(field.name().clone())) }].concat()
            };
            rows.extend(relation.columns.fields().iter().enumerate().map(row));
            continue;
        };
        for (index, column) in schema.columns.iter().enumerate() {
            let identity = column.sequence().and_then(|it| it.identity);
            let more = row! {
                attnotnull: column.not_null || schema.key_columns().contains(&index) && !schema.nulls_not_distinct,
                attacl: acl(GrantedColumn::Id(column.id)),
                atthasdef: column.default.is_some() && identity.is_none(),
                attidentity: identity.map_or("", |it| if it == Identity::Always { "a" } else { "d" }),
            };
            rows.push([stored_attribute(catalog, oid, index, column), more].concat());
        }
        let key = schema.key_columns().iter().enumerate();
        rows.extend(key.map(|(index, &column)| {
            stored_attribute(catalog, oid + 2, index, &schema.columns[column])
        }));
    }
    for entry in catalog.objects().all() {
        let What::Secondary(table, nth) = &entry.what else { continue };
        for (index, part) in table.schema().indexes[*nth].parts.iter().enumerate() {
            rows.push(match column_of(table, part) {
                Some(column) => {
                    stored_attribute(catalog, entry.oid, index, &table.schema().columns[column])
                }
                None => attribute(entry.oid, index, "expr", (Type::TEXT, -1)),
            });
        }
    }
    rows
}

pub(super) fn defaults(catalog: &Catalog) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for entry in catalog.objects().all() {
        let What::Default(table, index) = &entry.what else { continue };
        let column = &table.schema().columns[*index];
        let text = match (&column.default, &column.ty) {
            (Some(ColumnDefault::Serial(_)), _) => {
                let name = catalog
                    .sequence_of(table, *index)
                    .map(|it| catalog.name(Object::Class, it.oid));
                name.map(|name| format!("nextval({}::regclass)", show_text(&name)))
            }
            // PostgreSQL does not read an array that is written as JSON.
            (Some(ColumnDefault::Constant(value)), ColumnType::Array(element)) => {
                let ty = if element.is_stored_as_text() {
                    types::Type::Text.array()
                } else {
                    types::Type::from(&column.ty)
                };
                let scale =
                    if let ColumnType::Decimal { scale, .. } = **element { scale } else { 0 };
                Some(show_text(&to_text(
                    &Datum::of_value(value.clone(), scale),
                    &ty,
                    &Context::default(),
                )?))
            }
            _ => show_default(column)?,
        };
        rows.push(
            row! { oid: entry.oid, adrelid: table_oid(table), adnum: index + 1, adbin: text },
        );
    }
    Ok(rows)
}

fn key_numbers(table: &Table) -> Datum<'static> {
    table.schema().key_columns().iter().map(|column| column + 1).collect()
}

/// The place of the column that a part of an index is, unless it is computed.
fn column_of(table: &Table, part: &IndexPart) -> Option<usize> {
    let [id] = part.source.columns()[..] else { return None };
    let place = table.schema().place_of(id)?;
    let is_bare =
        matches!(stored_expr(&show_index_part(table.schema(), part)), Ok(Expr::Identifier(_)));
    is_bare.then_some(place)
}

fn secondary_index(oid: i64, table: &Table, parts: &[IndexPart]) -> Row {
    let each = |number: &dyn Fn(&IndexPart) -> usize| Datum::from_iter(parts.iter().map(number));
    let computed = parts.iter().filter(|part| column_of(table, part).is_none());
    let computed: Vec<_> = computed.map(|part| show_index_part(table.schema(), part)).collect();
    row! {
        indexrelid: oid, indrelid: table_oid(table), indnatts: parts.len(), indnkeyatts: parts.len(),
        indisunique: false, indisprimary: false, indnullsnotdistinct: false,
        indkey: each(&|part| column_of(table, part).map_or(0, |place| place + 1)),
        indcollation: each(&|_| 0), indclass: each(&|_| 0),
        indoption: each(&|part| usize::from(part.is_descending) + 2 * usize::from(part.has_nulls_first)),
        indexprs: Some(computed.join(", ")).filter(|it| !it.is_empty()),
    }
}

pub(super) fn index(entry: &Entry) -> Option<Row> {
    if let What::Secondary(table, nth) = &entry.what {
        return Some(secondary_index(entry.oid, table, &table.schema().indexes[*nth].parts));
    }
    let What::Index(table) = &entry.what else { return None };
    let width = table.schema().key_columns().len();
    let zeros = || Datum::from_iter(vec![0; width]);
    Some(row! {
        indexrelid: entry.oid, indrelid: table_oid(table), indnatts: width, indnkeyatts: width,
        indnullsnotdistinct: table.schema().nulls_not_distinct, indkey: key_numbers(table),
        indcollation: zeros(), indclass: zeros(), indoption: zeros(),
    })
}

pub(super) fn constraint(Entry { oid, schema, name, what }: &Entry) -> Option<Row> {
    let What::Key(table) = what else { return None };
    Some(
        row! { oid: *oid, conname: name.as_str(), connamespace: *schema, conrelid: table_oid(table), conindid: oid + 1, conkey: key_numbers(table) },
    )
}

pub(super) fn sequence(entry: &Entry) -> Option<Row> {
    let What::Sequence(sequence, owner) = &entry.what else { return None };
    let ty = owner
        .as_ref()
        .map_or(&ColumnType::BigInt, |(table, column)| &table.schema().columns[*column].ty);
    Some(row! {
        seqrelid: entry.oid, seqtypid: i64::from(wire_type(ty).oid()), seqstart: sequence.start,
        seqincrement: sequence.increment, seqmax: highest_of(ty), seqmin: sequence.start.min(1),
    })
}
