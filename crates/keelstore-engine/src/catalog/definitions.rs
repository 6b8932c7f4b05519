//! What exists: tables, views, sources, replications and users, and the changes to that.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{Error, Result, Schema, SourceId, TableId};

use super::{ReplicationCursor, ReplicationRecord, Reset, SourceCursor, SourceRecord};
use crate::{
    CarriedSource, Placement, ReplicationDefinition, ReplicationState, SourceDefinition,
    SourceState, User, Users, users,
};

#[derive(Clone, Debug)]
pub struct Definitions {
    pub revision: u64,
    pub tables: Vec<TableRecord>,
    /// Each one's query, by name.
    pub views: BTreeMap<String, String>,
    pub sources: Vec<SourceRecord>,
    pub replications: Vec<ReplicationRecord>,
    pub users: Users,
    pub placement: Placement,
}

#[derive(Clone, Debug)]
pub struct TableRecord {
    pub id: TableId,
    pub name: String,
    pub schema: Arc<Schema>,
    pub epoch: u64,
}

#[derive(Clone, Debug)]
pub enum Change {
    CreateTable {
        name: String,
        schema: Arc<Schema>,
    },
    /// Each table with the name that it must still have, and its new one. They change as one.
    RenameTables(Vec<(TableId, String, String)>),
    /// It must still have this name. Without `cascade`, one that has sources or is a copy is
    /// refused.
    DropTable {
        id: TableId,
        name: String,
        cascade: bool,
    },
    CreateView {
        name: String,
        query: String,
        or_replace: bool,
    },
    DropView {
        name: String,
    },
    CreateSource {
        name: String,
        table: TableId,
        definition: SourceDefinition,
        state: SourceState,
        cursor: SourceCursor,
    },
    /// Conditional on the record's generation.
    AlterSource(SourceRecord, Option<Reset>),
    DropSource {
        id: SourceId,
    },
    /// With its table.
    CreateReplication {
        name: String,
        table: String,
        schema: Arc<Schema>,
        definition: ReplicationDefinition,
        state: ReplicationState,
    },
    /// This and the next two are conditional on the record's generation.
    AlterReplication(ReplicationRecord),
    /// Gives its table this name. The table that it `replaces` is dropped, and must have that name.
    TakeOver {
        replication: ReplicationRecord,
        name: String,
        replaces: Option<TableId>,
    },
    /// Moves its cursor, if that stands at the sequence number before, discards its staged splits,
    /// and gives its table these sources, paused.
    EndReplication {
        replication: ReplicationRecord,
        next: Box<ReplicationCursor>,
        sources: Vec<CarriedSource>,
        is_dropped: bool,
    },
    /// Conditional on what the user was. `None` is no user.
    SetUser {
        name: String,
        was: Option<User>,
        next: Option<User>,
    },
    /// Conditional on the revision before its own.
    Place(Placement),
    ForgetNode(String),
}

impl Definitions {
    /// Whether the change can be made to these.
    pub(super) fn admit(&self, change: &Change) -> Result<()> {
        let table = |name: &str| self.tables.iter().find(|table| table.name == name).map(|t| t.id);
        let free = |kind: &str, name: &str, is_taken: bool| match is_taken {
            true => Err(Error::already_exists(kind, name)),
            false => Ok(()),
        };
        let no_view = |name: &str| free("view", name, self.views.contains_key(name));
        let is_current = |was: &ReplicationRecord| {
            let mut all = self.replications.iter();
            match all.any(|now| (now.id, now.generation) == (was.id, was.generation)) {
                true => Ok(()),
                false => {
                    Err(Error::conflict(format!("replication {:?} changed meanwhile", was.name)))
                }
            }
        };
        match change {
            Change::CreateTable { name, .. } => {
                free("table", name, table(name).is_some()).and(no_view(name))
            }
            Change::CreateReplication { name, table: into, .. } => {
                free("replication", name, self.replications.iter().any(|it| it.name == *name))?;
                free("table", into, table(into).is_some()).and(no_view(into))
            }
            Change::AlterReplication(replication) => is_current(replication),
            Change::TakeOver { replication, name, replaces } => {
                is_current(replication)?;
                let holder = table(name).filter(|id| *id != replication.table);
                if replaces.is_some() && holder != *replaces {
                    return Err(Error::outdated());
                }
                free("table", name, holder != *replaces).and(no_view(name))
            }
            Change::EndReplication { replication, sources, .. } => {
                is_current(replication)?;
                match sources.iter().find(|new| self.sources.iter().any(|it| it.name == new.name)) {
                    Some(new) => Err(Error::conflict(format!("source {:?} is new", new.name))),
                    None => Ok(()),
                }
            }
            Change::RenameTables(renames) => {
                if renames.iter().any(|(id, from, _)| table(from) != Some(*id)) {
                    return Err(Error::outdated());
                }
                let is_kept = |name: &str| renames.iter().all(|(_, from, _)| from != name);
                renames.iter().try_for_each(|(.., to)| {
                    free("table", to, table(to).is_some() && is_kept(to)).and(no_view(to))
                })
            }
            Change::DropTable { id, name, .. } if table(name) != Some(*id) => {
                Err(Error::outdated())
            }
            Change::DropTable { cascade: true, .. } => Ok(()),
            Change::DropTable { id, .. } => {
                let sources = self.sources.iter().filter(|source| source.table == *id);
                let copies =
                    self.replications.iter().filter(|r| r.table == *id && r.owns_its_table());
                let sources = sources.map(|source| ("source", &source.name));
                match sources.chain(copies.map(|copy| ("replication", &copy.name))).next() {
                    Some((kind, name)) => Err(Error::invalid(format!(
                        "{kind} {name:?} feeds this table; drop that first, or add CASCADE"
                    ))),
                    None => Ok(()),
                }
            }
            Change::CreateView { name, or_replace, .. } => {
                free("table", name, table(name).is_some())?;
                if *or_replace { Ok(()) } else { no_view(name) }
            }
            Change::DropView { name } if !self.views.contains_key(name) => {
                Err(Error::not_found("view", name))
            }
            Change::CreateSource { name, table, .. } => {
                self.tables.iter().find(|record| record.id == *table).ok_or_else(super::dropped)?;
                free("source", name, self.sources.iter().any(|source| source.name == *name))
            }
            Change::AlterSource(SourceRecord { id, generation, name, .. }, _) => {
                match self.sources.iter().any(|now| (now.id, now.generation) == (*id, *generation))
                {
                    true => Ok(()),
                    false => Err(Error::conflict(format!("source {name:?} changed meanwhile"))),
                }
            }
            Change::SetUser { name, was, next } => {
                users::admit(&self.users, name, was.as_ref(), next.as_ref())
            }
            Change::Place(next) if next.revision != self.placement.revision + 1 => {
                Err(Error::conflict("the placement changed meanwhile"))
            }
            Change::DropView { .. }
            | Change::DropSource { .. }
            | Change::Place(_)
            | Change::ForgetNode(_) => Ok(()),
        }
    }
}
