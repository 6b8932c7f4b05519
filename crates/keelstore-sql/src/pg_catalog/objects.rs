//! Maps each relation, constraint, schema and type to its OID, and each OID back to a name.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::postgres;

use super::Catalog;
use super::tables::{TABLES, VIEWS};
use crate::parser::show_name;
use crate::postgres_semantics::functions::catalog::{ServerInfo, format_type};
use crate::postgres_semantics::types::{Object, Type};

pub(super) const PG_CATALOG: i64 = 11;
const INFORMATION_SCHEMA: i64 = 12;
pub(super) const SYSTEM: i64 = 13;
pub(super) const PUBLIC: i64 = 2200;
pub(super) const SCHEMAS: [(i64, &str); 4] = [
    (PG_CATALOG, "pg_catalog"),
    (INFORMATION_SCHEMA, "information_schema"),
    (SYSTEM, "system"),
    (PUBLIC, "public"),
];
/// A table's OID is derived from its id, so that it is stable. The constraint and the index of its
/// primary key have the next two OIDs.
const FIRST_TABLE_OID: i64 = 16_384;
/// An object that has no id gets its OID from a hash of its name.
const FIRST_HASHED_OID: i64 = 1 << 30;
/// A pseudo-schema for the types' input functions.
const PROCEDURES: i64 = 0;

pub(super) struct Entry {
    pub schema: i64,
    pub name: String,
    /// The object's whole definition, followed for an index by the definition of each column.
    pub definitions: Vec<String>,
}

#[derive(Default)]
pub(super) struct Objects {
    pub by_oid: BTreeMap<i64, Entry>,
    by_name: BTreeMap<(i64, String), i64>,
}

pub(super) fn table_oid(table: &keelstore_engine::Table) -> i64 {
    FIRST_TABLE_OID + 4 * table.id().0 as i64
}

/// Returns the name of a type's input function, which drivers use to recognize array types.
pub(super) fn input_function(ty: &postgres::Type) -> String {
    if ty.name().starts_with('_') { "array_in".to_owned() } else { format!("{}in", ty.name()) }
}

impl Objects {
    pub fn new(defined: &keelstore_engine::Names, system_tables: &[&str]) -> Self {
        let mut objects = Self::default();
        for table in defined.tables.values() {
            let (oid, schema, key_name) =
                (table_oid(table), table.schema(), format!("{}_pkey", table.name()));
            if schema.is_keyed() {
                let columns: Vec<_> = schema
                    .key_columns()
                    .iter()
                    .map(|&key| show_name(&schema.columns[key].name))
                    .collect();
                let (list, own, on) =
                    (columns.join(", "), show_name(&key_name), show_name(table.name()));
                objects.add(
                    Some(oid + 1),
                    PUBLIC,
                    &key_name,
                    vec![format!("PRIMARY KEY ({list})")],
                );
                let whole = format!("CREATE UNIQUE INDEX {own} ON public.{on} USING hash ({list})");
                objects.add(Some(oid + 2), PUBLIC, &key_name, [vec![whole], columns].concat());
            }
        }
        // Relations are added after keys, so that a relation wins if both have the same name.
        defined.tables.values().for_each(|table| {
            objects.add(Some(table_oid(table)), PUBLIC, table.name(), Vec::new())
        });
        defined
            .views
            .iter()
            .for_each(|(name, query)| objects.add(None, PUBLIC, name, vec![query.clone()]));
        system_tables.iter().for_each(|name| objects.add(None, SYSTEM, name, Vec::new()));
        for name in TABLES.iter().map(|table| table.name).chain(VIEWS.map(|view| view.0)) {
            let (schema, name) = name
                .split_once('.')
                .map_or((PG_CATALOG, name), |(_, name)| (INFORMATION_SCHEMA, name));
            objects.add(None, schema, name, Vec::new());
        }
        let types = postgres::TYPES.iter().map(|(ty, ..)| ty).chain([&postgres::Type::TEXT_ARRAY]);
        types.for_each(|ty| objects.add(None, PROCEDURES, &input_function(ty), Vec::new()));
        objects
    }

    fn add(&mut self, oid: Option<i64>, schema: i64, name: &str, definitions: Vec<String>) {
        let first = FIRST_HASHED_OID
            + (BuildHasherDefault::<DefaultHasher>::new().hash_one((schema, name)) >> 35) as i64;
        let oid =
            oid.or_else(|| (first..).find(|oid| !self.by_oid.contains_key(oid))).unwrap_or(first);
        self.by_oid.insert(oid, Entry { schema, name: name.to_owned(), definitions });
        self.by_name.insert((schema, name.to_owned()), oid);
    }

    pub fn oid(&self, schema: i64, name: &str) -> Option<i64> {
        self.by_name.get(&(schema, name.to_owned())).copied()
    }

    pub fn procedure(&self, name: &str) -> Option<i64> {
        self.oid(PROCEDURES, name)
    }
}

impl Entry {
    /// Whether the object can be named without its schema.
    pub fn is_visible(&self) -> bool {
        matches!(self.schema, PUBLIC | PG_CATALOG | PROCEDURES)
    }
}

fn folded(part: &str) -> String {
    let quoted = part.strip_prefix('"').and_then(|part| part.strip_suffix('"'));
    quoted.map_or_else(|| part.to_ascii_lowercase(), |part| part.replace("\"\"", "\""))
}

impl ServerInfo for Catalog {
    fn setting(&self, name: &str) -> Result<String> {
        Ok(self.client.settings.lock().get(name)?.1.to_owned())
    }

    fn user_name(&self) -> Option<&str> {
        self.client.user_name()
    }

    fn definition(&self, oid: i64, part: usize) -> Option<String> {
        self.objects().by_oid.get(&oid)?.definitions.get(part).cloned()
    }

    fn is_visible(&self, oid: i64) -> Option<bool> {
        self.objects().by_oid.get(&oid).map(Entry::is_visible)
    }

    /// Returns the OID of the object that `text` would name in a statement.
    fn find(&self, kind: Object, text: &str) -> Result<i64> {
        let text = text.trim();
        let prefixed = text.split_once('.').and_then(|(first, name)| {
            Some((SCHEMAS.iter().find(|it| it.1 == folded(first))?.0, name))
        });
        let name = folded(prefixed.map_or(text, |(_, name)| name));
        let missing =
            |state: SqlState, what: &str| state.error(format!("{what} {text:?} does not exist"));
        match kind {
            _ if let Ok(oid) = text.parse() => Ok(oid),
            Object::Class => {
                let schemas = prefixed.map_or(vec![PUBLIC, PG_CATALOG], |(schema, _)| vec![schema]);
                schemas
                    .into_iter()
                    .find_map(|schema| self.objects().oid(schema, &name))
                    .ok_or_else(|| Error::not_found("table", text))
            }
            Object::Namespace => SCHEMAS
                .iter()
                .find(|it| it.1 == name)
                .map(|it| it.0)
                .ok_or_else(|| Error::not_found("schema", text)),
            Object::Procedure => self
                .objects()
                .procedure(&name)
                .ok_or_else(|| missing(SqlState::UndefinedFunction, "function")),
            Object::Type => {
                let all = postgres::TYPES
                    .iter()
                    .flat_map(|(ty, array, _)| [ty, array])
                    .map(|ty| (ty.name(), i64::from(ty.oid())));
                let listed = all
                    .into_iter()
                    .find(|(own, oid)| {
                        *own == name || format_type(*oid, -1).as_ref() == Some(&name)
                    })
                    .map(|it| it.1);
                listed
                    .or_else(|| Some(Type::named(&name)?.wire_type().oid().into()))
                    .ok_or_else(|| missing(SqlState::UndefinedObject, "type"))
            }
        }
    }

    /// Returns the object's name, as a cast of its OID to text shows it.
    fn name(&self, kind: Object, oid: i64) -> String {
        let schema = |oid| SCHEMAS.iter().find(|it| it.0 == oid).map(|it| it.1.to_owned());
        let name = match kind {
            _ if oid == 0 => Some("-".to_owned()),
            Object::Namespace => schema(oid),
            Object::Type => format_type(oid, -1),
            Object::Class | Object::Procedure => self.objects().by_oid.get(&oid).map(|entry| {
                let prefix =
                    schema(entry.schema).filter(|_| !entry.is_visible()).map(|schema| schema + ".");
                prefix.unwrap_or_default() + &show_name(&entry.name)
            }),
        };
        name.unwrap_or_else(|| oid.to_string())
    }
}
