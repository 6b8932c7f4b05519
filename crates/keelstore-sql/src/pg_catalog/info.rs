//! Answers the functions that ask about the session and about the catalog's objects.

use keelstore_catalog::{Object as Stored, ObjectKind, Privilege};
use keelstore_core::{Error, Result, SqlState};
use keelstore_engine::Table;
use keelstore_formats::postgres;

use super::Catalog;
use super::objects::{Entry, PG_CATALOG, PUBLIC, What};
use crate::client::{ISOLATION, TEMPORARY};
use crate::common::action::Action;
use crate::parser::{Name, show_index, show_index_part, show_name};
use crate::postgres_semantics::functions::catalog::{Asked, ServerInfo, Step, format_type};
use crate::postgres_semantics::types::{Object, Type};

fn key_names(table: &Table) -> Vec<String> {
    let schema = table.schema();
    schema.key_columns().iter().map(|&key| show_name(&schema.columns[key].name)).collect()
}

impl Catalog {
    fn schema_oid(&self, name: &str) -> Option<i64> {
        self.objects()
            .schema(self.path.temporary.as_deref().filter(|_| name == TEMPORARY).unwrap_or(name))
    }

    /// Finds an object as a statement would.
    pub(super) fn look_up(&self, kind: Object, name: &Name) -> Option<i64> {
        self.path
            .searched(name)
            .find_map(|schema| self.objects().oid(kind, self.schema_oid(schema)?, &name.own))
    }

    pub(super) fn stored_oid(&self, kind: Object, stored: &str) -> Option<i64> {
        let (schema, name) = self.path.defined.objects.split(stored);
        self.objects().oid(kind, self.objects().schema(schema)?, name)
    }

    fn is_on_path(&self, entry: &Entry) -> bool {
        entry
            .what
            .kind()
            .is_some_and(|kind| self.look_up(kind, &Name::bare(&entry.name)) == Some(entry.oid))
    }

    pub(super) fn full_name(&self, entry: &Entry) -> String {
        let schema = self.objects().get(entry.schema).map(|schema| show_name(&schema.name) + ".");
        schema.unwrap_or_default() + &show_name(&entry.name)
    }

    /// The query of a view of any kind.
    pub(super) fn query_of<'a>(&'a self, what: &'a What) -> Option<&'a str> {
        match what {
            What::View(stored) => Some(&self.path.defined.views.get(stored)?.query),
            What::Table(table) => Some(&table.schema().materializes.as_ref()?.query),
            _ => None,
        }
    }

    fn view_definition(&self, query: &str) -> Result<String> {
        let query = self.path.view_query(query)?;
        // The semicolon must not become a part of a comment.
        let ends_in_comment = query.lines().last().is_some_and(|line| line.contains("--"));
        Ok(format!("{query}{};", if ends_in_comment { "\n" } else { "" }))
    }

    /// Lists the comments on an object and on its columns, with the columns' numbers.
    pub(super) fn comments(&self, entry: &Entry) -> Vec<(usize, String)> {
        let objects = &self.path.defined.objects;
        let stored = match &entry.what {
            What::Schema if entry.oid == PUBLIC => {
                return vec![(0, "standard public schema".to_owned())];
            }
            What::Schema => objects.get(ObjectKind::Schema, &entry.name),
            What::Enum(own) => objects.get(ObjectKind::Enum, &own.name),
            What::Table(table) => {
                let all = [&table.schema().comment]
                    .into_iter()
                    .chain(table.schema().columns.iter().map(|it| &it.comment));
                return all
                    .enumerate()
                    .filter_map(|(number, text)| Some((number, text.clone()?)))
                    .collect();
            }
            What::View(stored) => {
                let number = |column: &str| {
                    let view =
                        self.relations().iter().find(|it| self.oid_of(it) == Some(entry.oid))?;
                    Some(view.columns.index_of(column).ok()? + 1)
                };
                let all = self.path.defined.views[stored].comments.iter();
                return all
                    .filter_map(|(column, text)| {
                        Some((if column.is_empty() { 0 } else { number(column)? }, text.clone()))
                    })
                    .collect();
            }
            _ => None,
        };
        match stored {
            Some(
                Stored::Schema { comment: Some(text) } | Stored::Enum { comment: Some(text), .. },
            ) => vec![(0, text.clone())],
            _ => Vec::new(),
        }
    }

    fn table_bytes(&self, table: &Table) -> Result<(u64, u64)> {
        let shards = self.wait(async { table.inspect().await?.describe().await })?;
        let rows = shards.iter().map(|it| it.row_bytes());
        Ok((rows.sum(), shards.iter().map(|it| it.index_bytes).sum()))
    }
}

impl ServerInfo for Catalog {
    fn setting(&self, name: &str) -> Result<String> {
        Ok(self.client.settings.lock().get(name)?.1.to_owned())
    }

    fn session_user(&self) -> &str {
        self.client.session_user()
    }

    fn current_user(&self) -> String {
        self.client.current_role()
    }

    fn find(&self, kind: Object, text: &str) -> Result<i64> {
        let text = text.trim();
        if let Ok(oid) = text.parse() {
            return Ok(oid);
        }
        let missing =
            |state: SqlState, what: &str| state.error(format!("{what} {text:?} does not exist"));
        match kind {
            Object::Class => self
                .look_up(kind, &Name::of_text(text)?)
                .ok_or_else(|| Error::not_found("table", text)),
            Object::Namespace => self
                .schema_oid(&Name::of_text(text)?.own)
                .ok_or_else(|| Error::not_found("schema", text)),
            Object::Procedure => self
                .objects()
                .oid(kind, PG_CATALOG, &Name::of_text(text)?.own)
                .ok_or_else(|| missing(SqlState::UndefinedFunction, "function")),
            Object::Type => {
                let name = text.to_ascii_lowercase();
                let name = name.trim_start_matches("pg_catalog.");
                let mut all = postgres::TYPES.iter().flat_map(|(ty, array, _)| [ty, array]);
                let listed = all.find(|ty| {
                    ty.name() == name || format_type(ty.oid().into(), None).as_deref() == Some(name)
                });
                let built_in = listed.cloned().or_else(|| Some(Type::named(name)?.wire_type()));
                let of_enum = || {
                    let own =
                        self.path.enum_type(&Name::of_text(text.trim_end_matches("[]")).ok()?)?;
                    Some(self.enum_oid(&own.name, text.ends_with("[]")))
                };
                built_in
                    .map(|ty| ty.oid().into())
                    .or_else(of_enum)
                    .ok_or_else(|| missing(SqlState::UndefinedObject, "type"))
            }
        }
    }

    /// Returns the object's name, as a cast of its OID to text shows it.
    fn name(&self, kind: Object, oid: i64) -> String {
        if let Some(name) = format_type(oid, None).filter(|_| kind == Object::Type) {
            return name;
        }
        match self.objects().get(oid).filter(|entry| entry.what.kind() == Some(kind)) {
            None if oid == 0 => "-".to_owned(),
            None => oid.to_string(),
            Some(Entry { what: What::Array(element), .. }) => self.name(kind, *element) + "[]",
            Some(entry) if self.is_on_path(entry) => show_name(&entry.name),
            Some(entry) => self.full_name(entry),
        }
    }

    fn definition(&self, oid: i64, part: usize) -> Result<Option<String>> {
        let Some(entry) = self.objects().get(oid) else { return Ok(None) };
        Ok(match (&entry.what, part) {
            (what, 0) if let Some(query) = self.query_of(what) => {
                Some(self.view_definition(query)?)
            }
            (What::Key(table), 0) => Some(format!("PRIMARY KEY ({})", key_names(table).join(", "))),
            (What::Index(table), 0) => self.objects().get(oid - 2).map(|on| {
                let (name, on, columns) =
                    (show_name(&entry.name), self.full_name(on), key_names(table).join(", "));
                format!("CREATE UNIQUE INDEX {name} ON {on} USING hash ({columns})")
            }),
            (What::Index(table), _) => key_names(table).into_iter().nth(part - 1),
            (What::Secondary(table, nth), 0) => {
                let (schema, on) =
                    (table.schema(), self.objects().get(super::objects::table_oid(table)));
                on.map(|on| show_index(schema, &schema.indexes[*nth], &self.full_name(on)))
            }
            (What::Secondary(table, nth), _) => table.schema().indexes[*nth]
                .parts
                .get(part - 1)
                .map(|it| show_index_part(table.schema(), it)),
            _ => None,
        })
    }

    fn is_visible(&self, oid: i64) -> Option<bool> {
        format_type(oid, None)
            .map(|_| true)
            .or_else(|| Some(self.is_on_path(self.objects().get(oid)?)))
    }

    fn enum_oid(&self, name: &str, is_array: bool) -> i64 {
        let own = self.stored_oid(Object::Type, name);
        let array = || {
            self.objects()
                .all()
                .find(|it| matches!(it.what, What::Array(element) if Some(element) == own))
        };
        let (oid, text) = match is_array {
            true => (array().map(|it| it.oid), postgres::Type::TEXT_ARRAY),
            false => (own, postgres::Type::TEXT),
        };
        oid.unwrap_or(text.oid().into())
    }

    fn comment(&self, oid: i64, column: usize) -> Option<String> {
        self.comments(self.objects().get(oid)?).into_iter().find(|it| it.0 == column).map(|it| it.1)
    }

    fn bytes(&self, oid: Option<i64>) -> Result<Option<(u64, u64)>> {
        let Some(oid) = oid else {
            let sum = |(rows, index), table: &std::sync::Arc<Table>| {
                self.table_bytes(table).map(|more| (rows + more.0, index + more.1))
            };
            return self.path.defined.tables.values().try_fold((0, 0), sum).map(Some);
        };
        Ok(match self.objects().get(oid).map(|entry| &entry.what) {
            Some(What::Table(table)) => Some(self.table_bytes(table)?),
            Some(What::View(stored))
                if let Some(view) = self.path.defined.live_views.get(stored) =>
            {
                let (shards, own) = (
                    self.wait(async { view.table.inspect().await?.describe().await })?,
                    view.table.schema().view_fingerprint(view.nth),
                );
                Some((
                    shards
                        .iter()
                        .filter_map(|shard| {
                            Some(shard.rollups.iter().find(|it| it.fingerprint == own)?.bytes)
                        })
                        .sum(),
                    0,
                ))
            }
            Some(What::Index(table)) => Some((self.table_bytes(table)?.1, 0)),
            other => other.map(|_| (0, 0)),
        })
    }

    fn has_privilege(
        &self,
        role: Option<&str>,
        asked: &Asked,
        privilege: (Privilege, bool),
    ) -> Result<Option<bool>> {
        self.holds(role, asked, privilege)
    }

    fn has_role(&self, member: Option<&str>, role: &str, inherited: bool) -> Result<bool> {
        self.is_in_role(member, role, inherited)
    }

    fn role_name(&self, oid: i64) -> String {
        self.role_of_oid(oid).cloned().unwrap_or_else(|| format!("unknown (OID={oid})"))
    }

    fn is_restricted(&self, table: i64) -> bool {
        let access = self.client.access(self.path.defined.clone());
        matches!(self.objects().get(table), Some(Entry { what: What::Table(own), .. }) if access.is_restricted(own))
    }

    fn set(&self, name: &str, value: Option<&str>, is_local: bool) -> Result<String> {
        self.client.require_connection("set_config")?;
        if name.eq_ignore_ascii_case(ISOLATION) {
            return Err(SqlState::ActiveTransaction
                .error("the isolation level must be set before any query; use SET TRANSACTION"));
        }
        self.client.change_setting(name, value, is_local)?;
        self.setting(name)
    }

    fn schemas(&self, with_implicit: bool) -> Vec<String> {
        let listed: Vec<_> = self.path.existing().collect();
        let implicit = self.path.temporary.as_deref().into_iter().chain(["pg_catalog"]);
        let implicit = implicit.filter(|name| with_implicit && !listed.contains(name));
        implicit.chain(listed.iter().copied()).map(str::to_owned).collect()
    }

    fn process_id(&self) -> i32 {
        self.client.connection.lock().process_id
    }

    fn cancel(&self, process_id: i64, closes: bool) -> Result<bool> {
        let mut all = self.inventory.connections().into_iter();
        let Some(other) = all.find(|it| i64::from(it.connection.lock().process_id) == process_id)
        else {
            return Ok(false);
        };
        if other.user_name() != self.client.user_name() {
            self.client.authorize(Action::SeeOthersQueries)?;
        }
        if closes {
            other.terminated.cancel();
        }
        other.cancel();
        Ok(true)
    }

    fn serial_sequence(&self, table: &str, column: &str) -> Result<Option<String>> {
        let Some(What::Table(table)) =
            self.objects().get(self.find(Object::Class, table)?).map(|it| &it.what)
        else {
            return Ok(None);
        };
        let index = table
            .schema()
            .columns
            .iter()
            .position(|it| it.name == column)
            .ok_or_else(|| Error::not_found("column", column))?;
        Ok(self.sequence_of(table, index).map(|entry| self.full_name(entry)))
    }

    fn count(&self, sequence: i64, step: Step) -> Result<Option<i64>> {
        self.step(sequence, step)
    }

    fn last_serial(&self) -> Result<i64> {
        self.client.connection.lock().serials.last.ok_or_else(super::sequences::not_used_yet)
    }
}
