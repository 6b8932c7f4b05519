//! Resolves a name as a statement writes it to the [stored name](stored_name) of an object.

use std::sync::Arc;

use keelstore_catalog::{ObjectKind, PUBLIC, stored_name, temporary_owner};
use keelstore_core::{EnumType, Error, ErrorKind, Result, SqlState};
use keelstore_engine::{Names, Table};

use crate::parser::{Name, Named, Reference, qualify};

pub(crate) const BUILT_IN_SCHEMAS: [&str; 3] = ["pg_catalog", "information_schema", "system"];
/// The name by which any client can refer to its own temporary schema.
pub(crate) const TEMPORARY: &str = "pg_temp";

#[derive(Clone)]
pub(crate) struct SearchPath {
    pub defined: Arc<Names>,
    /// The setting `search_path`. It may name schemas that do not exist.
    pub schemas: Arc<[String]>,
    /// The client's temporary schema, if it has one.
    pub temporary: Option<String>,
}

impl SearchPath {
    /// The path in which a view's text is read, whoever reads it.
    pub fn of_views(defined: Arc<Names>) -> Self {
        Self { defined, schemas: Arc::new([PUBLIC.to_owned()]), temporary: None }
    }

    /// Returns the real name of a schema that can have users' objects, if it exists.
    fn schema<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        match &self.temporary {
            Some(own) if name == TEMPORARY || name == own => Some(own),
            _ if name == PUBLIC => Some(PUBLIC),
            _ => self.defined.objects.get(ObjectKind::Schema, name).map(|_| name),
        }
    }

    /// The schemas of the path that exist.
    pub fn existing(&self) -> impl Iterator<Item = &str> {
        self.schemas.iter().filter_map(|name| {
            self.schema(name).or(Some(&**name).filter(|it| BUILT_IN_SCHEMAS.contains(it)))
        })
    }

    /// The schemas in which a name is looked up, in order.
    pub fn searched<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a str> {
        let all =
            self.temporary.as_deref().into_iter().chain(self.existing()).chain(["pg_catalog"]);
        name.schema.as_deref().into_iter().chain(all.take_while(|_| name.schema.is_none()))
    }

    /// Returns the stored name that `own` has in a schema, if an object can have it there.
    pub fn within(&self, schema: &str, own: &str) -> Option<String> {
        let schema = self.schema(schema)?;
        Some(stored_name(schema, own))
            .filter(|stored| self.defined.objects.split(stored).0 == schema)
    }

    pub fn find(&self, name: &Name, exists: impl Fn(&str) -> bool) -> Option<String> {
        self.searched(name)
            .filter_map(|schema| self.within(schema, &name.own))
            .find(|stored| exists(stored))
    }

    /// Returns the stored name of an existing table or view. `kind` is for the error.
    pub fn relation(&self, name: &Name, kind: &str) -> Result<String> {
        check_not_built_in(name)?;
        self.find(name, |stored| self.defined.has_relation(stored))
            .ok_or_else(|| self.missing(name, kind))
    }

    pub fn missing(&self, name: &Name, kind: &str) -> Error {
        // The engine knows better if it is stopping.
        let stopping =
            self.defined.table("").err().filter(|error| error.kind == ErrorKind::Unavailable);
        let shown = stored_name(name.schema.as_deref().unwrap_or(PUBLIC), &name.own);
        stopping.unwrap_or_else(|| Error::not_found(kind, &shown))
    }

    pub fn table(&self, name: &Name) -> Result<Arc<Table>> {
        self.defined.table(&self.relation(name, "table")?)
    }

    /// Finds a table by one string: a name on the path, or else a stored name.
    pub fn table_called(&self, text: &str) -> Result<Arc<Table>> {
        let (schema, own) = self.defined.objects.split(text);
        self.table(&Name {
            schema: (schema != PUBLIC).then(|| schema.to_owned()),
            own: own.to_owned(),
        })
    }

    pub fn enum_type(&self, name: &Name) -> Option<Arc<EnumType>> {
        let enums = &self.defined.enums;
        self.find(name, |stored| enums.contains_key(stored)).map(|stored| enums[&stored].clone())
    }

    /// Finds the serial column whose sequence has this name. Returns its table and its index.
    pub fn serial_column(&self, name: &Name) -> Option<(Arc<Table>, usize)> {
        self.searched(name).filter_map(|schema| self.within(schema, &name.own)).find_map(|stored| {
            let tables = stored
                .rmatch_indices('_')
                .filter_map(|(end, _)| self.defined.find_table(&stored[..end]));
            let mut columns = tables.flat_map(|table| {
                (0..table.schema().columns.len()).map(move |column| (table, column))
            });
            let is_it = |(table, column): &(&Arc<Table>, usize)| {
                table.schema().columns[*column].sequence().is_some()
                    && sequence_name(table, *column) == stored
            };
            columns.find(is_it).map(|(table, column)| (table.clone(), column))
        })
    }

    /// Returns the stored name of what a view's text refers to, if that is a user's object.
    pub fn referred_to(&self, reference: &Reference) -> Option<String> {
        match reference.kind {
            Named::Relation => self.relation(&reference.name, "").ok(),
            Named::Type => self.enum_type(&reference.name).map(|own| own.name.clone()),
            Named::Changes => {
                self.table_called(&reference.name.own).ok().map(|table| table.name().to_owned())
            }
        }
    }

    /// A view's query, in which each name means on this path what it means to the view.
    pub fn view_query(&self, query: &str) -> Result<String> {
        let of_views = Self::of_views(self.defined.clone());
        qualify(query, |reference| {
            let meant =
                of_views.referred_to(reference).filter(|_| reference.kind != Named::Changes);
            let differs = meant.filter(|meant| self.referred_to(reference).as_ref() != Some(meant));
            Ok(differs.map(|meant| self.defined.objects.split(&meant).0.to_owned()))
        })
    }

    /// Returns the stored name for a new object.
    pub fn place(&self, name: &Name) -> Result<String> {
        check_not_built_in(name)?;
        let first = || self.schemas.iter().find(|schema| self.schema(schema).is_some());
        let schema = name.schema.as_ref().or_else(first).ok_or_else(|| {
            SqlState::InvalidSchemaName
                .error("no schema on the search_path exists; name the schema")
        })?;
        self.schema(schema).ok_or_else(|| Error::not_found("schema", schema))?;
        self.within(schema, &name.own).ok_or_else(|| {
            Error::invalid(format!(
                "{:?} cannot be in the schema public, as it starts with the name of another schema",
                name.own
            ))
        })
    }

    /// [`Self::place`] for an object that cannot be temporary.
    pub fn lasting_place(&self, name: &Name) -> Result<String> {
        let stored = self.place(name)?;
        temporary_owner(&stored)
            .map_or(Ok(stored), |_| Err(Error::unsupported("only a table can be temporary")))
    }
}

/// The stored name of a serial column's sequence.
pub(crate) fn sequence_name(table: &Table, column: usize) -> String {
    format!("{}_{}_seq", table.name(), table.schema().columns[column].name)
}

fn check_not_built_in(name: &Name) -> Result<()> {
    match name.schema.as_deref().filter(|schema| BUILT_IN_SCHEMAS.contains(schema)) {
        Some(schema) => {
            Err(Error::invalid(format!("{name} is in the schema {schema}, which takes no changes")))
        }
        None => Ok(()),
    }
}
