//! Reads what the source's catalog says of a mirror's tables and of its publication.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_catalog::{MirrorRecord, NamePattern, UpstreamName};
use keelstore_core::{Error, Result};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use super::connection::{Connection, Row};
use super::types::Types;
use super::{oid_array, publication_of};

#[derive(Deserialize)]
pub struct Description {
    /// The mirror's role, quoted for SQL.
    pub user: String,
    pub publication: Option<Publication>,
    pub tables: Vec<Table>,
    pub types: Types,
}

#[derive(Deserialize)]
pub struct Publication {
    pub version: String,
    pub comment: Option<String>,
    pub has_all_tables: bool,
    pub has_all_changes: bool,
    pub is_via_root: bool,
    /// The oid of each published schema's entry, by the schema's oid.
    pub schemas: BTreeMap<u32, u32>,
    /// By the relation's oid.
    pub entries: BTreeMap<u32, Entry>,
}

#[derive(Deserialize)]
pub struct Entry {
    pub oid: u32,
    /// The relation's name, quoted for SQL.
    pub name: String,
    pub has_filter: bool,
    pub columns: Option<BTreeSet<String>>,
}

#[derive(Deserialize)]
pub struct Table {
    pub name: UpstreamName,
    pub quoted_schema: String,
    pub columns_ever: u32,
    pub may_use_schema: bool,
    pub may_select: bool,
    pub hides_rows: bool,
    /// Whether other tables inherit from it without being partitions.
    pub has_heirs: bool,
    pub columns: Vec<Column>,
    /// The table itself, and then its partitions at all levels.
    pub relations: Vec<Relation>,
}

#[derive(Deserialize)]
pub struct Column {
    pub number: u32,
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
    pub version: u32,
    pub is_generated: bool,
}

#[derive(Deserialize)]
pub struct Relation {
    /// The oids from the table down to this relation.
    pub path: Vec<u32>,
    /// Quoted for SQL.
    pub name: String,
    pub schema_oid: u32,
    pub attachment: String,
    pub file: u32,
    pub toast: Option<u32>,
    /// The names, by this relation's own numbers.
    pub columns: BTreeMap<u32, String>,
    pub is_partitioned: bool,
    pub is_logged: bool,
    /// The owner, unless the mirror's role has its rights.
    pub other_owner: Option<String>,
    pub is_superusers: bool,
    pub identity: Identity,
    /// The replica identity's index, or else the primary key.
    pub key: Option<Key>,
    pub earlier: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Identity {
    #[serde(rename = "d")]
    Default,
    #[serde(rename = "i")]
    Index,
    #[serde(rename = "f")]
    Full,
    #[serde(rename = "n")]
    Nothing,
}

#[derive(Deserialize)]
pub struct Key {
    pub oid: u32,
    pub columns: Vec<String>,
}

impl Relation {
    pub fn oid(&self) -> u32 {
        self.path.last().copied().unwrap_or_default()
    }
}

impl Table {
    pub fn root(&self) -> &Relation {
        &self.relations[0]
    }

    /// The relations that hold rows.
    pub fn leaves(&self) -> impl Iterator<Item = &Relation> + Clone {
        self.relations.iter().filter(|it| !it.is_partitioned)
    }

    pub fn matches(&self, pattern: &NamePattern, column: Option<&Column>) -> bool {
        let names = [&self.name.0, &self.name.1].into_iter().chain(column.map(|it| &it.name));
        pattern.iter().zip(names).all(|(part, name)| part == "*" || part == name)
    }
}

/// Prepares a statement on a connection, in place of any earlier one.
fn prepare(types: &str, sql: &str) -> String {
    format!("DEALLOCATE ALL; PREPARE own {types} AS {sql}")
}

pub async fn describe(connection: &mut Connection, mirror: &MirrorRecord) -> Result<Description> {
    let definition = &mirror.definition;
    let schema = if definition.publication.is_some() { "*" } else { "public" };
    let all = vec![vec![schema.to_owned(), "*".to_owned()]];
    let tables = if definition.tables.is_empty() { &all } else { &definition.tables };
    let patterns = [tables, &definition.exclude_tables, &definition.exclude_columns];
    let patterns = patterns.map(|it| escape_literal(&serde_json::json!(it).to_string())).join(", ");
    let query = prepare("(name, json, json, json)", include_str!("describe.sql"));
    let query =
        format!("{query}; EXECUTE own ({}, {patterns})", escape_literal(publication_of(mirror)));
    let row = Row::last_of(connection.query(&query).await?)?;
    let read = serde_json::from_str::<Description>(row.text(0)?).ok();
    let read = read.filter(|it| it.tables.iter().all(|table| !table.relations.is_empty()));
    read.ok_or_else(|| Error::unavailable("the source's catalog cannot be read"))
}

impl Description {
    /// Returns statements that prepare `own`, a cheap query. Its rows have a fingerprint of the catalog's rows that
    /// this description comes from, the snapshot, and the end of the durable log.
    pub fn prepare_fingerprint(&self) -> String {
        let relations = self.tables.iter().flat_map(|it| &it.relations).map(Relation::oid);
        let relations = oid_array(relations.chain(self.types.relations()));
        let types = oid_array(self.types.oids());
        let schemas =
            oid_array(BTreeSet::from_iter(self.tables.iter().map(|it| it.root().schema_oid)));
        let rows = [
            format!("pg_class WHERE oid = ANY ({relations})"),
            format!("pg_attribute WHERE attrelid = ANY ({relations}) AND attnum > 0"),
            format!("pg_index WHERE indrelid = ANY ({relations})"),
            format!("pg_inherits WHERE inhparent = ANY ({relations})"),
            format!("pg_enum WHERE enumtypid = ANY ({types})"),
            format!("pg_namespace WHERE oid = ANY ({schemas})"),
            "pg_publication".to_owned(),
            "pg_publication_rel".to_owned(),
            "pg_publication_namespace".to_owned(),
        ];
        let sums =
            rows.map(|rows| format!("(SELECT sum(hashtextextended(xmin::text, 0)) FROM {rows})"));
        prepare(
            "",
            &format!(
                "SELECT ARRAY[{}], pg_current_snapshot(), pg_current_wal_flush_lsn()",
                sums.join(", ")
            ),
        )
    }
}
