//! What a publication sends of a table, and the changes that a mirror's own publication needs.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;

use super::describe::{Entry, Publication, Relation, Table};

/// How the log has a table's changes.
#[derive(Default)]
pub struct Published {
    /// It changes if the table leaves the publication, even for a moment.
    pub coverage: String,
    /// The columns that the log has of some of its relations, and those that it lacks of some.
    pub sent: BTreeSet<String>,
    pub unsent: BTreeSet<String>,
    /// Why the log lacks some of the changes.
    pub gap: Option<String>,
}

impl Publication {
    /// Returns the oid of the entry that publishes a relation, which is 0 for a publication of all tables.
    fn entry_for(&self, relation: &Relation) -> Option<(u32, Option<&Entry>)> {
        let by_schema =
            self.schemas.get(&relation.schema_oid).copied().or(self.has_all_tables.then_some(0));
        let by_name = self.entries.get(&relation.oid()).map(|entry| (entry.oid, Some(entry)));
        by_schema.map(|oid| (oid, None)).or(by_name)
    }

    /// Returns `None` if it has no part of the table.
    pub fn of(&self, table: &Table) -> Option<Published> {
        let entries = table.relations.iter().filter_map(|it| Some((it.oid(), self.entry_for(it)?)));
        let (entries, root) = (BTreeMap::from_iter(entries), table.root());
        let (mut published, mut used) = (Published::default(), BTreeSet::new());
        for leaf in table.leaves() {
            let Some((top, (oid, _))) = leaf.path.iter().find_map(|oid| entries.get_key_value(oid))
            else {
                published.gap = Some(format!("the publication lacks {}", leaf.name));
                continue;
            };
            used.insert(*oid);
            let sent_as = if self.is_via_root { *top } else { leaf.oid() };
            if sent_as != leaf.oid() {
                // The log then says nothing of a partition that is truncated.
                used.insert(leaf.file);
                if sent_as != root.oid() || leaf.identity != root.identity {
                    published.gap = Some(format!(
                        "the publication sends {} as another table. It needs publish_via_partition_root = false",
                        leaf.name
                    ));
                }
            }
            let entry = entries.get(&sent_as).and_then(|it| it.1);
            if entry.is_some_and(|it| it.has_filter) {
                published.gap = Some("the publication has a row filter for it".to_owned());
            }
            for column in table.columns.iter().filter(|it| !it.is_generated) {
                let is_sent = entry
                    .and_then(|it| it.columns.as_ref())
                    .is_none_or(|list| list.contains(&column.name));
                if is_sent { &mut published.sent } else { &mut published.unsent }
                    .insert(column.name.clone());
            }
        }
        // A table that has no partition yet must keep its coverage when it gets one.
        used.extend(entries.get(&root.oid()).map(|it| it.0));
        published.coverage = format!("{} {used:?}", self.version);
        (!entries.is_empty()).then_some(published)
    }

    /// Returns the statements that give the publication these entries for a table's relations. A relation's
    /// entry has a list of columns, or else all of them.
    pub fn changes(
        &self,
        name: &str,
        relations: &[&Relation],
        columns: Option<&BTreeSet<String>>,
    ) -> Vec<String> {
        let list = columns.map(|all| {
            format!(" ({})", Vec::from_iter(all.iter().map(|it| escape_identifier(it))).join(", "))
        });
        let mut statements = Vec::new();
        for relation in relations {
            let entry = self.entries.get(&relation.oid());
            if entry.is_none_or(|it| it.has_filter || it.columns.as_ref() != columns) {
                statements.extend(entry.map(|entry| drop_entry(name, entry)));
                let (name, list) = (escape_identifier(name), list.as_deref().unwrap_or_default());
                statements.push(format!(
                    "ALTER PUBLICATION {name} ADD TABLE ONLY {}{list}",
                    relation.name
                ));
            }
        }
        statements
    }
}

pub fn drop_entry(publication: &str, entry: &Entry) -> String {
    format!("ALTER PUBLICATION {} DROP TABLE ONLY {}", escape_identifier(publication), entry.name)
}
