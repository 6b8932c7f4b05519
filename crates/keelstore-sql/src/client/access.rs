//! What a role may do with single objects, by their stored names.

use std::sync::Arc;

use keelstore_catalog::{
    GrantedColumn, Privilege, Privileges, Rights, Role, Securable, Users, temporary_owner,
};
use keelstore_core::{Column, Error, Result};
use keelstore_engine::{Names, Table};

/// The record of a table or a view.
pub(crate) fn securable(defined: &Names, relation: &str) -> Securable {
    match defined.find_table(relation) {
        Some(table) => Securable::Table(table.id()),
        None => Securable::View(relation.to_owned()),
    }
}

#[derive(Clone)]
pub(crate) struct Access {
    pub rights: Arc<Rights>,
    pub defined: Arc<Names>,
}

impl Access {
    pub fn privileges(&self, relation: &str) -> &Privileges {
        self.defined.objects.privileges(&securable(&self.defined, relation))
    }

    /// The access with which a view reads its tables.
    pub fn of_owner(&self, view: &str, users: &Users) -> Self {
        let rights = match &self.privileges(view).owner {
            Some(owner) => Rights::of(users, owner).unwrap_or_else(|| Rights::none(owner)),
            None => Rights::built_in(users, Role::Admin),
        };
        Self { rights: Arc::new(rights), defined: self.defined.clone() }
    }

    /// Only its own connection can name a temporary table.
    pub fn owns(&self, relation: &str) -> bool {
        temporary_owner(relation).is_some() || self.rights.owns(self.privileges(relation))
    }

    /// Without a column, it asks about the whole table or view.
    pub fn has(
        &self,
        relation: &str,
        privilege: Privilege,
        column: Option<&GrantedColumn>,
    ) -> bool {
        temporary_owner(relation).is_some()
            || self.rights.has(self.privileges(relation), privilege, column)
    }

    pub fn has_on(&self, table: &Table, privilege: Privilege, column: &Column) -> bool {
        self.has(table.name(), privilege, Some(&GrantedColumn::Id(column.id)))
    }

    /// Whether listings show a table or a view.
    pub fn can_see(&self, relation: &str) -> bool {
        temporary_owner(relation).is_some() || self.rights.has_any(self.privileges(relation))
    }

    /// `table` must be a present one, not one of the past.
    pub fn is_restricted(&self, table: &Table) -> bool {
        let security = &table.schema().row_security;
        security.is_enabled && self.rights.is_restricted(security, self.privileges(table.name()))
    }

    /// Whether the role may see every value of a table or a view, and so any error about it.
    pub fn sees_all_of(&self, relation: &str) -> bool {
        let live = self.defined.live_views.get(relation).map(|view| &view.table);
        if self.defined.find_table(relation).is_some_and(|it| it.schema().materializes.is_some()) {
            return self.owns(relation);
        }
        self.has(relation, Privilege::Select, None)
            && live.or(self.defined.find_table(relation)).is_none_or(|it| !self.is_restricted(it))
    }

    fn describe(&self, relation: &str) -> String {
        let is_view =
            self.defined.views.contains_key(relation) || self.defined.is_materialized(relation);
        format!("{} {relation:?}", if is_view { "view" } else { "table" })
    }

    fn lacks(&self, object: String, privilege: Privilege) -> Error {
        let name = &self.rights.name;
        Error::forbidden(format!(
            "permission denied for {object}: {name:?} lacks the privilege {privilege}"
        ))
    }

    pub fn refusal(&self, relation: &str, privilege: Privilege, column: Option<&str>) -> Error {
        let column = column.map(|name| format!("column {name:?} of ")).unwrap_or_default();
        self.lacks(column + &self.describe(relation), privilege)
    }

    pub fn require_in_schema(&self, schema: &str, privilege: Privilege) -> Result<()> {
        let own = self.defined.objects.privileges(&Securable::Schema(schema.to_owned()));
        match self.rights.has(own, privilege, None) {
            true => Ok(()),
            false => Err(self.lacks(format!("schema {schema:?}"), privilege)),
        }
    }

    /// Requires a privilege on the schema that a stored name is in.
    pub fn require_around(&self, name: &str, privilege: Privilege) -> Result<()> {
        match temporary_owner(name) {
            Some(_) => Ok(()),
            None => self.require_in_schema(self.defined.objects.split(name).0, privilege),
        }
    }

    /// Requires the right to give something a stored name.
    pub fn require_new_name(&self, name: &str) -> Result<()> {
        // It would hide a table of the catalog from the other users.
        if self.defined.objects.split(name).1.starts_with("pg_") && !self.rights.is_admin() {
            return Err(Error::forbidden("only an admin can give a name that starts with pg_"));
        }
        self.require_around(name, Privilege::Create)
    }

    pub fn require_in_database(&self, privilege: Privilege) -> Result<()> {
        match self.rights.has(
            self.defined.objects.privileges(&Securable::Database),
            privilege,
            None,
        ) {
            true => Ok(()),
            false => Err(self.lacks("the database".to_owned(), privilege)),
        }
    }

    /// Requires a privilege on a whole table or view.
    pub fn require(&self, relation: &str, privilege: Privilege) -> Result<()> {
        self.require_around(relation, Privilege::Usage)?;
        if self.has(relation, privilege, None) {
            Ok(())
        } else {
            Err(self.refusal(relation, privilege, None))
        }
    }

    /// Requires a privilege on at least one column.
    pub fn require_some(&self, relation: &str, privilege: Privilege) -> Result<()> {
        match self.rights.has_on_some_column(self.privileges(relation), privilege) {
            true => self.require_around(relation, Privilege::Usage),
            false => self.require(relation, privilege),
        }
    }

    /// `columns` are places in the table's schema.
    pub fn require_columns(
        &self,
        table: &Table,
        privilege: Privilege,
        columns: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        self.require_some(table.name(), privilege)?;
        let mut columns = columns.into_iter().map(|place| &table.schema().columns[place]);
        match columns.find(|column| !self.has_on(table, privilege, column)) {
            Some(column) => Err(self.refusal(table.name(), privilege, Some(&column.name))),
            None => Ok(()),
        }
    }

    pub fn require_owner(&self, relation: &str) -> Result<()> {
        self.require_around(relation, Privilege::Usage)?;
        match self.owns(relation) {
            true => Ok(()),
            false => Err(self.not_owner(&self.describe(relation))),
        }
    }

    /// `shown` names the object for the error.
    pub fn require_owner_of(&self, object: &Securable, shown: &str) -> Result<()> {
        match self.rights.owns(self.defined.objects.privileges(object)) {
            true => Ok(()),
            false => Err(self.not_owner(shown)),
        }
    }

    fn not_owner(&self, object: &str) -> Error {
        let name = &self.rights.name;
        Error::forbidden(format!(
            "permission denied for {object}: {name:?} is neither its owner nor an admin"
        ))
    }

    /// Refuses a way to a table's rows on which no policy can hold. `way` names it.
    pub fn require_unrestricted(&self, table: &Table, way: &str) -> Result<()> {
        match self.is_restricted(table) {
            false => Ok(()),
            true => Err(Error::forbidden(format!(
                "permission denied for {way}: row-level security restricts {:?} on table {:?}",
                self.rights.name,
                table.name()
            ))),
        }
    }
}
