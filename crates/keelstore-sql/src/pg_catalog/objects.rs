//! Gives every object an OID, and finds objects by their OIDs and by their names.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use keelstore_catalog::{Object as Stored, ObjectKind};
use keelstore_core::{EnumType, Sequence};
use keelstore_engine::Table;
use keelstore_formats::postgres;

use super::tables::{TABLES, VIEWS};
use crate::client::{SearchPath, sequence_name};
use crate::postgres_semantics::types::Object;

pub(super) const PG_CATALOG: i64 = 11;
const INFORMATION_SCHEMA: i64 = 12;
pub(super) const SYSTEM: i64 = 13;
pub(super) const PUBLIC: i64 = 2200;
const SCHEMAS: [(i64, &str); 4] = [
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

pub(super) enum What {
    Schema,
    /// A table or a view of a built-in schema.
    BuiltIn,
    Table(Arc<Table>),
    Key(Arc<Table>),
    /// The index of a primary key.
    Index(Arc<Table>),
    /// A secondary index, by its place in the table's schema.
    Secondary(Arc<Table>, usize),
    /// A policy, likewise.
    Policy(Arc<Table>, usize),
    /// The DEFAULT of a column.
    Default(Arc<Table>, usize),
    /// A view, by its stored name.
    View(String),
    /// What PostgreSQL's catalog hangs a view's dependencies on. It has the view's OID.
    Rule(i64),
    /// A sequence, and the column that it counts for.
    Sequence(Sequence, Option<(Arc<Table>, usize)>),
    Enum(Arc<EnumType>),
    /// The type of the arrays of an enum, and a label of an enum. Each has the enum's OID.
    Array(i64),
    Label(i64, usize),
    /// A function that reads or writes a type's values.
    Procedure,
}

pub(super) struct Entry {
    pub oid: i64,
    /// It is 0 for a schema.
    pub schema: i64,
    pub name: String,
    pub what: What,
}

#[derive(Default)]
pub(super) struct Objects {
    by_oid: BTreeMap<i64, Entry>,
    by_name: HashMap<(Object, i64, String), i64>,
}

pub(super) fn table_oid(table: &Table) -> i64 {
    FIRST_TABLE_OID + 4 * table.id().0 as i64
}

/// Returns the names of a type's functions for input, output, binary input and binary output.
/// Drivers recognize types by them.
pub(super) fn functions_of(ty: &str) -> [String; 4] {
    let has_gap = ["numeric", "uuid", "date", "time", "interval", "json", "enum"]
        .iter()
        .any(|start| ty.starts_with(start));
    let stem = if ty.starts_with('_') {
        "array_".to_owned()
    } else {
        format!("{ty}{}", if has_gap { "_" } else { "" })
    };
    ["in", "out", "recv", "send"].map(|end| format!("{stem}{end}"))
}

impl Objects {
    pub fn new(path: &SearchPath, system_tables: &[&str]) -> Self {
        let (mut objects, defined) = (Self::default(), &*path.defined);
        for (oid, name) in SCHEMAS {
            objects.add(Some(oid), 0, name, What::Schema);
        }
        for name in
            defined.objects.all(ObjectKind::Schema).map(|(name, _)| name).chain(&path.temporary)
        {
            objects.add(None, 0, name, What::Schema);
        }
        objects.add_built_in(system_tables);

        // Another connection's temporary tables are left out, as their schema is.
        let place = |objects: &Self, stored: &str| {
            let (schema, name) = defined.objects.split(stored);
            Some((objects.schema(schema)?, name.to_owned()))
        };
        for (stored, table) in defined.tables.iter().chain(&defined.temporary) {
            if let Some((schema, name)) = place(&objects, stored) {
                objects.add_table(table, schema, &name);
            }
        }
        for stored in defined.views.keys() {
            if let Some((schema, name)) = place(&objects, stored) {
                let oid = objects.add(None, schema, &name, What::View(stored.clone()));
                objects.add(None, schema, &name, What::Rule(oid));
            }
        }
        for (stored, object) in defined.objects.all(ObjectKind::Sequence) {
            if let (Some((schema, name)), Stored::Sequence(sequence)) =
                (place(&objects, stored), object)
            {
                objects.add(None, schema, &name, What::Sequence(*sequence, None));
            }
        }
        for (stored, own) in &defined.enums {
            if let Some((schema, name)) = place(&objects, stored) {
                let oid = objects.add(None, schema, &name, What::Enum(own.clone()));
                objects.add(None, schema, &format!("_{name}"), What::Array(oid));
                for (index, label) in own.labels.iter().enumerate() {
                    objects.add(None, oid, label, What::Label(oid, index));
                }
            }
        }
        objects
    }

    fn add_built_in(&mut self, system_tables: &[&str]) {
        for name in system_tables {
            self.add(None, SYSTEM, name, What::BuiltIn);
        }
        let tables = TABLES.iter().map(|table| (Some(table.oid), table.name));
        for (oid, name) in tables.chain(VIEWS.iter().map(|view| (None, view.0))) {
            let (schema, name) = name
                .split_once('.')
                .map_or((PG_CATALOG, name), |(_, name)| (INFORMATION_SCHEMA, name));
            self.add(oid, schema, name, What::BuiltIn);
        }
        let types = postgres::TYPES.iter().map(|(ty, ..)| ty.name()).chain(["_text", "enum"]);
        for name in types.flat_map(functions_of) {
            self.add(None, PG_CATALOG, &name, What::Procedure);
        }
    }

    fn add_table(&mut self, table: &Arc<Table>, schema: i64, name: &str) {
        let oid = self.add(Some(table_oid(table)), schema, name, What::Table(table.clone()));
        if table.schema().materializes.is_some() {
            self.add(None, schema, name, What::Rule(oid));
        }
        if table.schema().is_keyed() {
            let name = format!("{name}_pkey");
            self.add(Some(oid + 1), schema, &name, What::Key(table.clone()));
            self.add(Some(oid + 2), schema, &name, What::Index(table.clone()));
        }
        for (nth, index) in table.schema().indexes.iter().enumerate() {
            self.add(None, schema, &index.name, What::Secondary(table.clone(), nth));
        }
        for (nth, policy) in table.schema().row_security.policies.iter().enumerate() {
            self.add(None, oid, &policy.name, What::Policy(table.clone(), nth));
        }
        for (index, column) in table.schema().columns.iter().enumerate() {
            if let Some(sequence) = column.sequence() {
                let name = &sequence_name(table, index)[table.name().len() - name.len()..];
                self.add(
                    None,
                    schema,
                    name,
                    What::Sequence(sequence, Some((table.clone(), index))),
                );
            }
            if column.default.is_some() && column.sequence().is_none_or(|it| it.identity.is_none())
            {
                self.add(None, oid, &column.name, What::Default(table.clone(), index));
            }
        }
    }

    fn add(&mut self, oid: Option<i64>, schema: i64, name: &str, what: What) -> i64 {
        let kind = what.kind();
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((kind, schema, name));
        let first = FIRST_HASHED_OID + (hash >> 35) as i64;
        let oid =
            oid.or_else(|| (first..).find(|oid| !self.by_oid.contains_key(oid))).unwrap_or(first);
        if let Some(kind) = kind {
            let known = self.by_name.entry((kind, schema, name.to_owned())).or_insert(oid);
            // A name that a user has given wins over one that was derived from another.
            if !matches!(
                what,
                What::Index(_) | What::Secondary(..) | What::Sequence(_, Some(_)) | What::Array(_)
            ) {
                *known = oid;
            }
        }
        self.by_oid.insert(oid, Entry { oid, schema, name: name.to_owned(), what });
        oid
    }

    pub fn all(&self) -> impl Iterator<Item = &Entry> {
        self.by_oid.values()
    }

    pub fn get(&self, oid: i64) -> Option<&Entry> {
        self.by_oid.get(&oid)
    }

    pub fn oid(&self, kind: Object, schema: i64, name: &str) -> Option<i64> {
        self.by_name.get(&(kind, schema, name.to_owned())).copied()
    }

    pub fn schema(&self, name: &str) -> Option<i64> {
        self.oid(Object::Namespace, 0, name)
    }
}

impl What {
    /// The kind of name by which the object is found, if it has one.
    pub fn kind(&self) -> Option<Object> {
        match self {
            Self::Schema => Some(Object::Namespace),
            Self::BuiltIn
            | Self::Table(_)
            | Self::Index(_)
            | Self::Secondary(..)
            | Self::View(_)
            | Self::Sequence(..) => Some(Object::Class),
            Self::Enum(_) | Self::Array(_) => Some(Object::Type),
            Self::Procedure => Some(Object::Procedure),
            Self::Key(_)
            | Self::Default(..)
            | Self::Rule(_)
            | Self::Label(..)
            | Self::Policy(..) => None,
        }
    }
}
