//! Decides for each of the source's tables whether a mirror can follow it, and with which columns.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_catalog::{MirrorRecord, UpstreamColumn, UpstreamPart, UpstreamTable};
use keelstore_core::{Error, Result};
use postgres_protocol::escape::escape_identifier;

use super::describe::{Column, Description, Identity, Relation, Table};
use super::publication::Published;

pub struct Plan<'a> {
    pub table: &'a Table,
    mirror: &'a MirrorRecord,
    description: &'a Description,
    /// By name, the columns that `exclude_columns` matches.
    excluded: BTreeSet<&'a String>,
    published: Option<Published>,
}

impl Description {
    /// Plans the tables that the mirror chooses. It fails if someone else's publication cannot serve the mirror.
    pub fn plans<'a>(&'a self, mirror: &'a MirrorRecord) -> Result<Vec<Plan<'a>>> {
        let (definition, mut plans) = (&mirror.definition, Vec::new());
        let exclusions = self.exclusions(mirror);
        for table in &self.tables {
            let excluded = exclusions.of(table);
            let published = self.publication.as_ref().and_then(|it| it.of(table));
            plans.push(Plan { table, mirror, description: self, excluded, published });
        }
        plans.sort_by_key(|it| &it.table.name);
        let Some(name) = definition.publication.as_deref().map(escape_identifier) else {
            return Ok(plans);
        };
        match &self.publication {
            None => {
                return Err(Error::invalid(format!(
                    "the source has no publication {name}. A superuser can run: CREATE PUBLICATION {name} FOR TABLE …"
                )));
            }
            Some(it) if !it.has_all_changes => {
                return Err(Error::invalid(format!(
                    "the publication leaves out some kinds of change. Run: ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate')"
                )));
            }
            Some(_) => plans.retain(|it| it.published.is_some() || it.is_named()),
        }
        for Plan { table, excluded, published, .. } in &plans {
            if let Some(column) = excluded
                .iter()
                .find(|it| published.as_ref().is_some_and(|own| own.sent.contains(**it)))
            {
                let table = &table.root().name;
                return Err(Error::invalid(format!(
                    "the publication {name} sends the excluded column {column:?} of {table}. Publish that table with a list of its other columns"
                )));
            }
        }
        Ok(plans)
    }
}

impl Plan<'_> {
    fn has_own_publication(&self) -> bool {
        self.mirror.definition.publication.is_none()
    }

    /// Whether `tables` has the table's own name, and not only a wildcard.
    pub fn is_named(&self) -> bool {
        self.mirror.definition.tables.iter().any(|it| it[1] != "*" && self.table.matches(it, None))
    }

    fn is_mirrored(&self, column: &Column) -> bool {
        let published = self.published.as_ref().filter(|_| !self.has_own_publication());
        !column.is_generated
            && !self.excluded.contains(&column.name)
            && published.is_none_or(|it| !it.unsent.contains(&column.name))
    }

    fn columns(&self) -> impl Iterator<Item = &Column> {
        self.table.columns.iter().filter(|it| self.is_mirrored(it))
    }

    fn key(&self) -> &[String] {
        self.table.root().key.as_ref().map_or(&[], |it| &it.columns)
    }

    /// The relations that the mirror's own publication needs, and its list of columns for them. Publishing a
    /// partitioned table covers its later partitions. That is safe only with a primary key, which they inherit.
    pub fn entries(&self) -> (Vec<&Relation>, Option<BTreeSet<String>>) {
        let root = self.table.root();
        let list =
            (!self.excluded.is_empty()).then(|| self.columns().map(|it| it.name.clone()).collect());
        let is_inherited = root.key.is_some() && root.identity != Identity::Index;
        (
            if is_inherited && list.is_none() { vec![root] } else { self.table.leaves().collect() },
            list,
        )
    }

    /// The rights that the mirror's role lacks, each with the statement that gives it.
    pub fn missing_rights(&self) -> Vec<String> {
        let (Table { quoted_schema: schema, .. }, user) = (self.table, &self.description.user);
        let (table, mut missing) = (&self.table.root().name, Vec::new());
        if !self.table.may_use_schema {
            missing.push(format!("{user} may not use the schema {schema}. Run: GRANT USAGE ON SCHEMA {schema} TO {user}"));
        }
        let owners = BTreeSet::from_iter(
            self.entries()
                .0
                .into_iter()
                .filter_map(|it| Some((it.other_owner.as_ref()?, it.is_superusers))),
        );
        for (owner, is_superuser) in owners.into_iter().filter(|_| self.has_own_publication()) {
            // Membership of a superuser's role would give the mirror all rights.
            let remedy = if is_superuser {
                "Give them to a role that is no superuser".to_owned()
            } else {
                format!("Run: GRANT {owner} TO {user}")
            };
            missing.push(format!(
                "only the owner can publish the tables of {owner}. {remedy}; or let the owner make a publication, and name it in the option publication"
            ));
        }
        if !self.table.may_select {
            missing.push(format!(
                "{user} may not read {table}. Run: GRANT SELECT ON {table} TO {user}"
            ));
        }
        if self.table.hides_rows {
            missing.push(format!(
                "row-level security hides rows from {user}. Run: ALTER ROLE {user} BYPASSRLS"
            ));
        }
        missing
    }

    fn identity_problem(&self, leaf: &Relation) -> Option<String> {
        let (name, key, has_list) =
            (&leaf.name, self.key(), self.has_own_publication() && !self.excluded.is_empty());
        let is_mirrored = |name: &String| self.columns().any(|it| it.name == *name);
        let own = leaf.key.as_ref().map_or(&[][..], |it| &it.columns);
        let has_key = !key.is_empty() && key.iter().all(|it| own.contains(it));
        if let Some(column) = key.iter().chain(own).find(|it| !is_mirrored(it)) {
            return Some(format!(
                "its key has the column {column:?}, which is excluded or generated"
            ));
        }
        Some(match leaf.identity {
            Identity::Default | Identity::Index if has_key => return None,
            Identity::Full if !has_list => return None,
            Identity::Full if has_key => format!(
                "under REPLICA IDENTITY FULL no column can be excluded. Run: ALTER TABLE {name} REPLICA IDENTITY DEFAULT"
            ),
            _ if has_key => format!(
                "it has no replica identity, so publishing it would block its updates. Run: ALTER TABLE {name} REPLICA IDENTITY DEFAULT"
            ),
            Identity::Index if own.is_empty() => format!(
                "the index of its replica identity is gone. Run: ALTER TABLE {name} REPLICA IDENTITY DEFAULT"
            ),
            _ if !own.is_empty() && !has_list => format!(
                "{name} has a key, but its table has no such primary key. Add that, or run: ALTER TABLE {name} REPLICA IDENTITY FULL"
            ),
            _ if has_list => {
                "it has no primary key, so none of its columns can be excluded. Give it one"
                    .to_owned()
            }
            _ => format!(
                "it has no replica identity, so publishing it would block its updates. Give it a primary key, or run: ALTER TABLE {name} REPLICA IDENTITY FULL"
            ),
        })
    }

    /// Why the table cannot be followed, whatever rights the mirror has.
    pub fn fault(&self) -> Option<String> {
        let table = self.table;
        if let Some(leaf) = table.leaves().find(|it| !it.is_logged) {
            return Some(format!(
                "{} is unlogged or foreign, so the log lacks its changes",
                leaf.name
            ));
        } else if table.has_heirs {
            return Some(
                "other tables inherit from it. They are mirrored by themselves".to_owned(),
            );
        } else if self.columns().next().is_none() {
            return Some("it has no column to mirror".to_owned());
        } else if let Some(problem) = table.leaves().find_map(|leaf| self.identity_problem(leaf)) {
            return Some(problem);
        }
        let name = escape_identifier(self.mirror.definition.publication.as_ref()?);
        let lacked = || {
            format!(
                "the publication lacks it. Run: ALTER PUBLICATION {name} ADD TABLE {}",
                table.root().name
            )
        };
        self.published.as_ref().map_or_else(|| Some(lacked()), |it| it.gap.clone())
    }

    pub fn problem(&self) -> Option<String> {
        self.fault().or_else(|| self.missing_rights().into_iter().next())
    }

    pub fn upstream(&self, problem: Option<String>) -> UpstreamTable {
        let (table, types) = (self.table, &self.description.types);
        let column = |Column { number, name, type_oid, typmod, version, .. }: &Column| {
            let (ty, modifier) = types.column_type(&self.mirror.name, *type_oid, *typmod);
            UpstreamColumn {
                number: *number,
                name: name.clone(),
                ty,
                modifier,
                version: *version,
                meaning: types.meaning(*type_oid),
            }
        };
        let numbers = BTreeMap::from_iter(table.columns.iter().map(|it| (&it.name, it.number)));
        let part = |leaf: &Relation| {
            let order =
                Vec::from_iter(leaf.columns.values().filter_map(|it| numbers.get(it).copied()));
            let mut earlier = leaf.earlier.clone();
            earlier.retain(|name, _| !self.excluded.contains(name));
            (
                leaf.oid(),
                UpstreamPart {
                    file: leaf.file,
                    attachment: leaf.attachment.clone(),
                    earlier,
                    toast: leaf.toast,
                    may_be_unlogged: self
                        .description
                        .publication
                        .as_ref()
                        .is_some_and(|it| !it.entries.contains_key(&leaf.oid())),
                    order: if order.is_sorted() { Vec::new() } else { order },
                },
            )
        };
        let published = self.published.as_ref().map_or("", |it| &it.coverage);
        UpstreamTable {
            oid: table.root().oid(),
            columns: self.columns().map(column).collect(),
            omitted: table
                .columns
                .iter()
                .filter(|it| !self.is_mirrored(it))
                .map(|it| it.name.clone())
                .collect(),
            columns_ever: table.columns_ever,
            key: self
                .key()
                .iter()
                .filter_map(|name| Some(self.columns().find(|it| it.name == *name)?.number))
                .collect(),
            coverage: format!("{published} {}", table.root().key.as_ref().map_or(0, |it| it.oid)),
            parts: table.leaves().map(part).collect(),
            problem,
        }
    }
}
