//! Which columns must stay in the source.
//!
//! A pattern of `exclude_columns` keeps every column that it has ever matched, through renames and in a partition
//! that is detached. The comment of the mirror's own publication records them, so it changes with the source's catalog.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_catalog::{MirrorRecord, NamePattern};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::describe::{Description, Table};

/// A relation's oid, and the number of a column in it.
type Place = (u32, u32);

pub struct Exclusions<'a> {
    description: &'a Description,
    mirror: &'a MirrorRecord,
    matched: BTreeMap<&'a NamePattern, BTreeSet<Place>>,
}

fn columns(table: &Table) -> impl Iterator<Item = (Place, &String)> {
    table
        .relations
        .iter()
        .flat_map(|it| it.columns.iter().map(|(number, name)| ((it.oid(), *number), name)))
}

impl Description {
    fn own_comment(&self, mirror: &MirrorRecord) -> &str {
        let own = self.publication.as_ref().filter(|_| mirror.definition.publication.is_none());
        own.and_then(|it| it.comment.as_deref()).unwrap_or("[]")
    }

    pub fn exclusions<'a>(&'a self, mirror: &'a MirrorRecord) -> Exclusions<'a> {
        let recorded: Vec<(NamePattern, BTreeSet<Place>)> =
            serde_json::from_str(self.own_comment(mirror)).unwrap_or_default();
        let (mut recorded, mut matched) = (BTreeMap::from_iter(recorded), BTreeMap::new());
        for pattern in &mirror.definition.exclude_columns {
            let places: &mut BTreeSet<_> = matched.entry(pattern).or_default();
            places.extend(recorded.remove(pattern).unwrap_or_default());
            for table in &self.tables {
                let by_name = table
                    .columns
                    .iter()
                    .filter(|it| table.matches(pattern, Some(it)))
                    .map(|it| &it.name);
                let by_place = columns(table).filter(|it| places.contains(&it.0)).map(|it| it.1);
                let names = BTreeSet::from_iter(by_name.chain(by_place));
                places.extend(columns(table).filter(|it| names.contains(it.1)).map(|it| it.0));
            }
        }
        Exclusions { description: self, mirror, matched }
    }
}

impl<'a> Exclusions<'a> {
    /// The names of a table's excluded columns.
    pub fn of(&self, table: &'a Table) -> BTreeSet<&'a String> {
        columns(table)
            .filter(|(place, _)| self.matched.values().any(|it| it.contains(place)))
            .map(|it| it.1)
            .collect()
    }

    /// Returns a pattern that excludes none of the present columns.
    pub fn idle_pattern(&self) -> Option<&'a NamePattern> {
        let is_idle = |places: &BTreeSet<Place>| {
            !self.description.tables.iter().flat_map(columns).any(|it| places.contains(&it.0))
        };
        self.matched.iter().find(|it| is_idle(it.1)).map(|it| *it.0)
    }

    /// Returns the statement that brings the record up to date, unless it is.
    pub fn record(&self) -> Option<String> {
        let comment = serde_json::json!(Vec::from_iter(&self.matched)).to_string();
        let publication = escape_identifier(&self.mirror.definition.slot);
        (comment != self.description.own_comment(self.mirror)).then(|| {
            format!("COMMENT ON PUBLICATION {publication} IS {}", escape_literal(&comment))
        })
    }
}
