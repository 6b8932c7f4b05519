//! Makes the database, and fills it with what is defined.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{Field, Schema, SchemaRef};
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{ColumnType, Error, Result};
use keelstore_engine::{Role, Table};
use keelstore_formats::postgres::{TYPES, Type, field_type, type_length, type_modifier};
use parking_lot::RwLock;
use rusqlite::{Connection, Params};

use super::{failed, functions};
use crate::define::{show_default, show_name};
use crate::{Action, Client, Relation};

const PG_CATALOG: i64 = 11;
const SYSTEM: i64 = 13;
const PUBLIC: i64 = 2200;
/// A table's comes from its id, so that it lasts, and has its key's two after it.
const FIRST_TABLE_OID: i64 = 16_384;
/// What has no id gets one from its name.
const FIRST_HASHED_OID: i64 = 1 << 30;

/// The database's tables, and the type of each column's name.
pub(super) struct Shape {
    pub tables: BTreeMap<String, SchemaRef>,
    pub columns: HashMap<String, ColumnType>,
}

pub(super) static SHAPE: LazyLock<Shape> = LazyLock::new(|| {
    let read = || {
        let (database, mut shape) =
            (empty(&Arc::default())?, Shape { tables: BTreeMap::new(), columns: HashMap::new() });
        let mut statement = database.prepare(
            "SELECT t.name, c.name, c.type FROM sqlite_schema t, pragma_table_xinfo(t.name) c
            WHERE t.type IN ('table', 'view')",
        )?;
        let mut fields = BTreeMap::<String, Vec<Field>>::new();
        for row in statement.query_map([], |row| <(String, String, String)>::try_from(row))? {
            let (table, column, declared) = row?;
            let ty = match declared.as_str() {
                "BOOLEAN" => ColumnType::Boolean,
                "INT" | "INTEGER" => ColumnType::Int,
                "INT_ARRAY" => ColumnType::Array(Box::new(ColumnType::Int)),
                "TEXT_ARRAY" => ColumnType::Array(Box::new(ColumnType::Text)),
                _ => ColumnType::Text,
            };
            let field = shape.columns.entry(column.clone()).or_insert(ty).field(&column);
            fields.entry(table).or_default().push(field);
        }
        shape.tables.extend(fields.into_iter().map(|(name, own)| (name, Schema::new(own).into())));
        Ok::<_, rusqlite::Error>(shape)
    };
    read().expect("the catalog's own statements are valid")
});

/// A relation, a constraint, a type or a schema.
#[derive(Default)]
pub(super) struct Object {
    pub namespace: i64,
    pub name: String,
    /// Its whole definition, and then for an index that of each column.
    pub definitions: Vec<String>,
}

#[derive(Default)]
pub(super) struct Objects(pub RwLock<BTreeMap<i64, Object>>);

impl Objects {
    pub fn is_visible(&self, oid: i64) -> Option<bool> {
        self.0.read().get(&oid).map(|object| object.namespace != SYSTEM)
    }

    /// As a cast of `regclass` or `regtype` to text gives it.
    pub fn name(&self, oid: i64) -> String {
        match self.0.read().get(&oid) {
            Some(Object { namespace: SYSTEM, name, .. }) => format!("system.{name}"),
            Some(object) => show_name(&object.name),
            None => functions::format_type(oid, -1).unwrap_or_else(|| oid.to_string()),
        }
    }

    /// The relation or schema of a name as a statement would spell it.
    pub fn find(&self, text: &str) -> Option<i64> {
        let schemas = [("pg_catalog.", PG_CATALOG), ("system.", SYSTEM), ("public.", PUBLIC)];
        let (name, only) = schemas
            .iter()
            .find_map(|&(prefix, oid)| Some((text.strip_prefix(prefix)?, Some(oid))))
            .unwrap_or((text, None));
        let quoted = name.strip_prefix('"').and_then(|name| name.strip_suffix('"'));
        let name = quoted.map_or(name.to_ascii_lowercase(), |name| name.replace("\"\"", "\""));
        let is_it = |it: &Object| {
            it.name == name && only.map_or(it.namespace != SYSTEM, |only| only == it.namespace)
        };
        self.0.read().iter().rev().find(|(_, object)| is_it(object)).map(|(oid, _)| *oid)
    }

    fn add(&self, oid: Option<i64>, namespace: i64, name: &str, definitions: Vec<String>) -> i64 {
        let (mut all, hash) = (self.0.write(), BuildHasherDefault::<DefaultHasher>::new());
        let first = FIRST_HASHED_OID + (hash.hash_one((namespace, name)) >> 35) as i64;
        let oid = oid.or_else(|| (first..).find(|oid| !all.contains_key(oid))).unwrap_or(first);
        all.insert(oid, Object { namespace, name: name.to_owned(), definitions });
        oid
    }
}

fn empty(objects: &Arc<Objects>) -> rusqlite::Result<Connection> {
    let database = Connection::open_in_memory()?;
    functions::register(&database, objects)?;
    database.execute_batch(include_str!("tables.sql"))?;
    Ok(database)
}

pub(super) fn database(
    client: &Client,
    relations: &[Relation],
) -> Result<(Connection, Arc<Objects>)> {
    let objects = Arc::<Objects>::default();
    let filler = Filler { database: empty(&objects).map_err(failed)?, objects: &objects };
    filler.insert("BEGIN", [])?;
    for (oid, name) in [(PG_CATALOG, "pg_catalog"), (SYSTEM, "system"), (PUBLIC, "public")] {
        objects.add(Some(oid), 0, name, Vec::new());
    }
    for name in SHAPE.tables.keys() {
        objects.add(None, PG_CATALOG, name, Vec::new());
    }
    filler.types()?;
    relations.iter().try_for_each(|relation| filler.relation(relation))?;
    let sees_all = client.authorize(Action::ReadUsers).is_ok();
    for (oid, (name, user)) in (10..).zip(client.engine.users().iter()) {
        if sees_all || client.user_name() == Some(name) {
            let sql = "INSERT INTO pg_roles (oid, rolname, rolsuper) VALUES (?, ?, ?)";
            filler.insert(sql, (oid, name, user.role == Role::Admin))?;
        }
    }
    for setting in client.settings.lock().all() {
        filler.insert("INSERT INTO pg_settings VALUES (?, ?)", setting)?;
    }
    filler.insert("COMMIT", [])?;
    Ok((filler.database, objects))
}

struct Filler<'a> {
    database: Connection,
    objects: &'a Objects,
}

impl Filler<'_> {
    fn insert(&self, sql: &str, values: impl Params) -> Result<()> {
        let done = self.database.prepare_cached(sql).and_then(|mut it| it.execute(values));
        done.map(drop).map_err(|error| Error::bug(error.to_string()))
    }

    fn types(&self) -> Result<()> {
        let sql =
            "INSERT INTO pg_type (oid, typname, typlen, typcategory, typelem, typarray, typinput)
            VALUES (?, ?, ?, ?, ?, ?, ?)";
        for (ty, array, ours) in &TYPES {
            let category = match ours {
                Some(ColumnType::Boolean) => "B",
                Some(ColumnType::Text) => "S",
                Some(ours) if ours.is_number() => "N",
                Some(ours) if !ours.is_time() => "U",
                _ if *ty == Type::INTERVAL => "T",
                _ => "D",
            };
            // Tools take the limit of a name from that type.
            let length =
                if *ty == Type::NAME { NAME_BYTES_MAX as i16 + 1 } else { type_length(ty) };
            let input = format!("{}in", ty.name());
            self.insert(sql, (ty.oid(), ty.name(), length, category, 0, array.oid(), input))?;
            self.insert(sql, (array.oid(), array.name(), -1, "A", ty.oid(), 0, "array_in"))?;
        }
        Ok(())
    }

    fn class(&self, oid: i64, name: &str, namespace: i64, kind: &str, width: usize) -> Result<()> {
        let sql = "INSERT INTO pg_class (oid, relname, relnamespace, relkind, relnatts, relam, relhasindex)
            VALUES (?1, ?2, ?3, ?4, ?5, CASE ?4 WHEN 'r' THEN 2 WHEN 'i' THEN 405 ELSE 0 END, 0)";
        self.insert(sql, (oid, name, namespace, kind, width as i64))
    }

    fn attribute(
        &self,
        of: i64,
        number: i64,
        field: &Field,
        not_null: bool,
        default: Option<String>,
    ) -> Result<()> {
        let sql = "INSERT INTO pg_attribute
            (attrelid, attnum, attname, atttypid, attlen, attndims, atttypmod, attnotnull, atthasdef)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let (ty, modifier) =
            (field_type(field), ColumnType::of_field(field).map_or(-1, |it| type_modifier(&it)));
        let (is_array, length) = (ty.name().starts_with('_'), type_length(&ty));
        let row = (
            of,
            number,
            field.name(),
            ty.oid(),
            length,
            is_array,
            modifier,
            not_null,
            default.is_some(),
        );
        self.insert(sql, row)?;
        let sql = "INSERT INTO pg_attrdef VALUES (0, ?, ?, ?)";
        default.map_or(Ok(()), |default| self.insert(sql, (of, number, default)))
    }

    fn relation(&self, relation: &Relation) -> Result<()> {
        let Relation { schema, name, columns, table, query } = relation;
        let namespace = if *schema == "system" { SYSTEM } else { PUBLIC };
        let oid = table.as_ref().map(|table| FIRST_TABLE_OID + 4 * table.id().0 as i64);
        let oid = self.objects.add(oid, namespace, name, Vec::from_iter(query.clone()));
        self.class(
            oid,
            name,
            namespace,
            if table.is_some() { "r" } else { "v" },
            columns.fields().len(),
        )?;
        for (index, field) in columns.fields().iter().enumerate() {
            let (mut not_null, mut default) = (false, None);
            if let Some(schema) = table.as_ref().map(|table| table.schema()) {
                let is_key = schema.key_columns().contains(&index) && !schema.nulls_not_distinct;
                not_null = is_key || schema.columns[index].not_null;
                default = show_default(&schema.columns[index])?;
            }
            self.attribute(oid, index as i64 + 1, field, not_null, default)?;
        }
        let keyed = table.as_ref().filter(|table| table.schema().is_keyed());
        keyed.map_or(Ok(()), |table| self.key(oid, table))
    }

    fn key(&self, of: i64, table: &Table) -> Result<()> {
        let (schema, name) = (table.schema(), format!("{}_pkey", table.name()));
        let (key, index, constraint) = (schema.key_columns(), of + 2, of + 1);
        let columns: Vec<_> = key.iter().map(|&c| show_name(&schema.columns[c].name)).collect();
        let (list, own, on) = (columns.join(", "), show_name(&name), show_name(table.name()));
        let whole = format!("CREATE UNIQUE INDEX {own} ON public.{on} USING hash ({list})");
        self.objects.add(Some(index), PUBLIC, &name, [vec![whole], columns].concat());
        self.objects.add(Some(constraint), PUBLIC, &name, vec![format!("PRIMARY KEY ({list})")]);
        self.class(index, &name, PUBLIC, "i", key.len())?;
        for (number, column) in (1..).zip(key.iter().map(|&c| &schema.columns[c])) {
            self.attribute(index, number, &column.ty.field(&column.name), false, None)?;
        }
        let numbers: Vec<_> = key.iter().map(|column| (column + 1).to_string()).collect();
        let zeros = vec!["0"; key.len()].join(" ");
        self.insert("UPDATE pg_class SET relhasindex = 1 WHERE oid = ?", [of])?;
        self.insert(
            "INSERT INTO pg_index (indexrelid, indrelid, indnatts, indnkeyatts, indnullsnotdistinct,
            indkey, indcollation, indclass, indoption) VALUES (?1, ?2, ?3, ?3, ?4, ?5, ?6, ?6, ?6)",
            (index, of, key.len() as i64, schema.nulls_not_distinct, numbers.join(" "), zeros),
        )?;
        self.insert(
            "INSERT INTO pg_constraint (oid, conname, conrelid, conindid, conkey) VALUES (?, ?, ?, ?, ?)",
            (constraint, name, of, index, format!("[{}]", numbers.join(","))),
        )
    }
}
