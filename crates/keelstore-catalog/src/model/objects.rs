//! Schemas, and the objects in them that are not tables.
//!
//! An object in the schema `public` is stored under its own name, and any other as `schema.name`. So
//! one string names a table everywhere: in routes, metrics, messages and the system tables. A name in
//! `public` may contain dots too. It stays unambiguous because no schema can be created whose name
//! such a name starts with.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{EnumType, Micros, Sequence, TableId};

use super::privileges::{Privileges, Securable};
use super::sinks::SinkRecord;

pub const PUBLIC: &str = "public";
const TEMPORARY: &str = "pg_temp_";

/// The schema of a connection's temporary tables. `owner` is a pin that stays open for as long as the
/// connection.
pub fn temporary_schema(owner: u64) -> String {
    format!("{TEMPORARY}{owner:020}")
}

/// Returns the `owner` of a [temporary](temporary_schema) table, given the table's stored name.
pub fn temporary_owner(name: &str) -> Option<u64> {
    let (digits, _) = name.strip_prefix(TEMPORARY)?.split_once('.')?;
    digits.parse().ok().filter(|_| digits.len() == 20)
}

pub fn stored_name(schema: &str, name: &str) -> String {
    if schema == PUBLIC { name.to_owned() } else { format!("{schema}.{name}") }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// It names every table outside `public` with its schema.
    pub query: String,
    /// A random id, which stays when the view is renamed. It is 0 for a view from format 1.
    pub id: u64,
    /// The ids of the tables and views that had the query's names when the view was created.
    pub first_read: Vec<u64>,
    /// The comments on the columns by name, and that on the view itself under the empty name.
    pub comments: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Schema {
        comment: Option<String>,
    },
    Enum {
        labels: Vec<String>,
        comment: Option<String>,
    },
    /// A sequence that no column has taken as its DEFAULT yet.
    Sequence(Sequence),
    /// It is named by the URL of its folder.
    Backup(BackupRecord),
    /// It is in no schema.
    Sink(Box<SinkRecord>),
    /// It is named by a [key](Securable::key).
    Privileges(Arc<Privileges>),
}

/// A folder that a table or the database is backed up to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupRecord {
    /// `None` for the whole database.
    pub table: Option<TableId>,
    pub schedule: Option<Duration>,
    /// The time of the last backup that succeeded.
    pub last_at: Micros,
    /// Why the scheduled backups since then have failed.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    Schema,
    Enum,
    Sequence,
    Backup,
    Sink,
    Privileges,
}

impl Object {
    pub fn kind(&self) -> ObjectKind {
        match self {
            Self::Schema { .. } => ObjectKind::Schema,
            Self::Enum { .. } => ObjectKind::Enum,
            Self::Sequence(_) => ObjectKind::Sequence,
            Self::Backup(_) => ObjectKind::Backup,
            Self::Sink(_) => ObjectKind::Sink,
            Self::Privileges(_) => ObjectKind::Privileges,
        }
    }

    /// Whether a change that has seen `was` may replace this. A sink's progress does not count.
    pub(crate) fn is_still(&self, was: &Self) -> bool {
        match (self, was) {
            (Self::Sink(now), Self::Sink(was)) => {
                (now.id, now.generation) == (was.id, was.generation)
            }
            _ => self == was,
        }
    }
}

impl ObjectKind {
    /// The kind's name in messages, and in the catalog's table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Schema => "schema",
            Self::Enum => "type",
            Self::Sequence => "sequence",
            Self::Backup => "backup",
            Self::Sink => "sink",
            Self::Privileges => "privileges",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Objects(BTreeMap<ObjectKind, BTreeMap<String, Object>>);

impl Objects {
    pub fn get(&self, kind: ObjectKind, name: &str) -> Option<&Object> {
        self.0.get(&kind)?.get(name)
    }

    pub fn all(&self, kind: ObjectKind) -> impl Iterator<Item = (&String, &Object)> {
        self.0.get(&kind).into_iter().flatten()
    }

    pub fn sinks(&self) -> impl Iterator<Item = (&String, &SinkRecord)> {
        self.all(ObjectKind::Sink).filter_map(|(name, it)| {
            if let Object::Sink(sink) = it { Some((name, &**sink)) } else { None }
        })
    }

    pub fn privileges(&self, object: &Securable) -> &Arc<Privileges> {
        match self.get(ObjectKind::Privileges, &object.key()) {
            Some(Object::Privileges(own)) => own,
            _ => object.initial(),
        }
    }

    /// Those that differ from the [initial](Securable::initial) ones.
    pub fn all_privileges(&self) -> impl Iterator<Item = (Securable, &Arc<Privileges>)> {
        self.all(ObjectKind::Privileges).filter_map(|(key, object)| match object {
            Object::Privileges(own) => Some((Securable::of_key(key)?, own)),
            _ => None,
        })
    }

    /// What a new table or view with this stored name gets from its owner's default privileges.
    pub fn privileges_of_new(&self, name: &str, owner: Option<String>) -> Privileges {
        let mut new = Privileges { owner, grants: Vec::new() };
        for schema in [None, Some(self.split(name).0.to_owned())] {
            let defaults = Securable::Defaults { role: new.owner_name().to_owned(), schema };
            self.privileges(&defaults).grants.iter().for_each(|grant| new.add(grant.clone()));
        }
        new
    }

    pub fn passwords(&mut self) -> impl Iterator<Item = &mut super::secret::Password> {
        let sinks = self.0.get_mut(&ObjectKind::Sink).into_iter().flat_map(BTreeMap::values_mut);
        sinks.flat_map(|it| {
            if let Object::Sink(sink) = it { sink.target.passwords() } else { Vec::new() }
        })
    }

    pub fn enums(&self) -> impl Iterator<Item = Arc<EnumType>> {
        self.all(ObjectKind::Enum).filter_map(|(name, object)| match object {
            Object::Enum { labels, .. } => {
                Some(Arc::new(EnumType { name: name.clone(), labels: labels.clone() }))
            }
            _ => None,
        })
    }

    pub(crate) fn insert(&mut self, name: String, object: Object) {
        self.0.entry(object.kind()).or_default().insert(name, object);
    }

    pub(crate) fn remove(&mut self, kind: ObjectKind, name: &str) {
        self.0.entry(kind).or_default().remove(name);
    }

    /// Splits a stored name into its schema and the name within that.
    pub fn split<'a>(&self, name: &'a str) -> (&'a str, &'a str) {
        let is_schema = |schema| {
            self.get(ObjectKind::Schema, schema).is_some() || temporary_owner(name).is_some()
        };
        name.split_once('.').filter(|(schema, _)| is_schema(schema)).unwrap_or((PUBLIC, name))
    }
}

/// A change of a serial column's counter, which holds the last value that was given out.
#[derive(Clone, Copy, Debug)]
pub struct CounterStep {
    /// The counter is first raised to this, or set to it if `resets` is true.
    pub floor: i64,
    pub resets: bool,
    /// Then this is added. The sum stops at the largest `i64`.
    pub by: i64,
}
