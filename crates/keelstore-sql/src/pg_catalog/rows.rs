//! The rows of the catalog's tables.

use arrow::datatypes::Field;
use keelstore_catalog::Role;
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{ColumnType, Result};
use keelstore_engine::Table;
use keelstore_formats::postgres::{TYPES, Type, field_type, type_length, type_modifier};

use super::Catalog;
use super::objects::{PUBLIC, SCHEMAS, SYSTEM, input_function, table_oid};
use super::tables::Row;
use crate::common::action::Action;
use crate::parser::show_default;
use crate::planner::names::Relation;
use crate::postgres_semantics::types::Datum;

const TABLE_METHOD: i64 = 2;
const INDEX_METHOD: i64 = 405;

macro_rules! row {
    ($($column:ident: $value:expr),* $(,)?) => {
        vec![$((stringify!($column), Datum::from($value).into_owned())),*]
    };
}

pub(super) fn of(catalog: &Catalog, table: &str) -> Result<Vec<Row>> {
    let keyed = || catalog.defined.tables.values().filter(|table| table.schema().is_keyed());
    Ok(match table {
        "pg_namespace" => SCHEMAS.map(|(oid, name)| row! { oid: oid, nspname: name }).into(),
        "pg_database" => vec![Row::new()],
        "pg_am" => vec![
            row! { oid: TABLE_METHOD, amname: "keelstore", amtype: "t" },
            row! { oid: INDEX_METHOD, amname: "hash", amtype: "i" },
        ],
        "pg_type" => types(catalog),
        "pg_class" => catalog
            .relations()
            .iter()
            .map(|it| class(catalog, it))
            .chain(keyed().map(|it| index_class(it)))
            .collect(),
        "pg_attribute" => {
            attributes(catalog).chain(keyed().flat_map(|it| index_attributes(it))).collect()
        }
        "pg_attrdef" => defaults(catalog)?,
        "pg_index" => keyed().map(|it| index(it)).collect(),
        "pg_constraint" => keyed().map(|it| constraint(it)).collect(),
        "pg_roles" => roles(catalog),
        "pg_settings" => catalog
            .client
            .settings
            .lock()
            .all()
            .map(|(name, value)| row! { name: name, setting: value })
            .collect(),
        _ => Vec::new(),
    })
}

fn types(catalog: &Catalog) -> Vec<Row> {
    let row = |ty: &Type, category: &str, element: u32, array: u32| {
        // Tools derive the maximum identifier length from the length of the type `name`.
        let length =
            if *ty == Type::NAME { NAME_BYTES_MAX as i64 + 1 } else { type_length(ty).into() };
        row! {
            oid: i64::from(ty.oid()), typname: ty.name(), typlen: length, typcategory: category,
            typelem: i64::from(element), typarray: i64::from(array),
            typinput: catalog.objects().procedure(&input_function(ty)),
        }
    };
    let pair = |(ty, array, ours): &(Type, Type, Option<ColumnType>)| {
        let category = match ours {
            Some(ColumnType::Boolean) => "B",
            Some(ColumnType::Text) => "S",
            Some(ours) if ours.is_number() => "N",
            Some(ours) if !ours.is_time() => "U",
            _ if *ty == Type::INTERVAL => "T",
            _ => "D",
        };
        [row(ty, category, 0, array.oid()), row(array, "A", ty.oid(), 0)]
    };
    TYPES.iter().flat_map(pair).collect()
}

/// Returns the OIDs of the relation and of its schema.
fn oid_of(catalog: &Catalog, relation: &Relation) -> (Option<i64>, i64) {
    let schema = if relation.schema == "system" { SYSTEM } else { PUBLIC };
    (catalog.objects().oid(schema, &relation.name), schema)
}

fn class(catalog: &Catalog, relation: &Relation) -> Row {
    let ((oid, schema), table) = (oid_of(catalog, relation), relation.table.as_ref());
    row! {
        oid: oid, relname: relation.name.as_str(), relnamespace: schema, relnatts: relation.columns.fields().len(),
        relkind: table.map_or("v", |_| "r"), relam: table.map_or(0, |_| TABLE_METHOD),
        relhasindex: table.is_some_and(|table| table.schema().is_keyed()),
    }
}

fn index_class(table: &Table) -> Row {
    row! {
        oid: table_oid(table) + 2, relname: format!("{}_pkey", table.name()), relnamespace: PUBLIC,
        relnatts: table.schema().key_columns().len(), relkind: "i", relam: INDEX_METHOD, relhasindex: false,
    }
}

fn attribute(
    of: Option<i64>,
    index: usize,
    field: &Field,
    is_not_null: bool,
    has_default: bool,
) -> Row {
    let (ty, modifier) =
        (field_type(field), ColumnType::of_field(field).map_or(-1, |it| type_modifier(&it)));
    row! {
        attrelid: of, attnum: index + 1, attname: field.name().as_str(), atttypid: i64::from(ty.oid()),
        attlen: i64::from(type_length(&ty)), attndims: i64::from(ty.name().starts_with('_')), atttypmod: modifier,
        attnotnull: is_not_null, atthasdef: has_default,
    }
}

fn attributes(catalog: &Catalog) -> impl Iterator<Item = Row> {
    catalog.relations().iter().flat_map(|relation| {
        let (oid, schema) =
            (oid_of(catalog, relation).0, relation.table.as_ref().map(|table| table.schema()));
        relation.columns.fields().iter().enumerate().map(move |(index, field)| {
            let is_not_null = schema.is_some_and(|it| {
                it.columns[index].not_null
                    || it.key_columns().contains(&index) && !it.nulls_not_distinct
            });
            attribute(
                oid,
                index,
                field,
                is_not_null,
                schema.is_some_and(|it| it.columns[index].default.is_some()),
            )
        })
    })
}

fn index_attributes(table: &Table) -> impl Iterator<Item = Row> {
    let columns = table.schema().key_columns().iter().map(|&key| &table.schema().columns[key]);
    columns.enumerate().map(|(index, column)| {
        attribute(Some(table_oid(table) + 2), index, &column.ty.field(&column.name), false, false)
    })
}

fn defaults(catalog: &Catalog) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for table in catalog.defined.tables.values() {
        for (index, column) in table.schema().columns.iter().enumerate() {
            rows.extend(show_default(column)?.map(
                |text| row! { oid: 0, adrelid: table_oid(table), adnum: index + 1, adbin: text },
            ));
        }
    }
    Ok(rows)
}

fn key_numbers(table: &Table) -> Datum<'static> {
    table.schema().key_columns().iter().map(|column| column + 1).collect()
}

fn index(table: &Table) -> Row {
    let (oid, width) = (table_oid(table), table.schema().key_columns().len());
    let zeros = || Datum::from_iter(vec![0; width]);
    row! {
        indexrelid: oid + 2, indrelid: oid, indnatts: width, indnkeyatts: width,
        indnullsnotdistinct: table.schema().nulls_not_distinct, indkey: key_numbers(table),
        indcollation: zeros(), indclass: zeros(), indoption: zeros(),
    }
}

fn constraint(table: &Table) -> Row {
    let oid = table_oid(table);
    row! { oid: oid + 1, conname: format!("{}_pkey", table.name()), conrelid: oid, conindid: oid + 2, conkey: key_numbers(table) }
}

/// Returns the rows of `pg_roles`. Only an admin sees the other users.
fn roles(Catalog { client, .. }: &Catalog) -> Vec<Row> {
    let (users, sees_all) = (client.engine.users(), client.authorize(Action::ReadUsers).is_ok());
    let seen = (10_i64..)
        .zip(users.iter())
        .filter(|(_, (name, _))| sees_all || client.user_name() == Some(name));
    let row = |(oid, (name, user)): (_, (&String, &keelstore_catalog::User))| {
        row! { oid: oid, rolname: name.as_str(), rolsuper: user.role == Role::Admin, rolcreaterole: user.role == Role::Admin }
    };
    seen.map(row).collect()
}
