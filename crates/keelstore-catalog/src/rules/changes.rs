//! Decides whether a change of definitions is allowed. Both catalogs ask before they write it.

use keelstore_core::{Error, MirroredState, Result, SourceId, SqlState, TableId};

use super::errors::{dropped, mirror_changed, resharded_first};
use crate::model::{
    CatalogChange, Definitions, DroppedName, Object, ObjectKind, ReplicationRecord, SourceRecord,
};

impl Definitions {
    /// Checks a [transactional](CatalogChange::is_transactional) change, and applies it in memory.
    /// A new source gets the id 0, since only the commit allocates its real one.
    pub fn apply(&mut self, change: &CatalogChange) -> Result<()> {
        self.check_change(change)?;
        match change.clone() {
            CatalogChange::RenameTables(renames) => {
                for (id, _, to) in renames {
                    self.tables.update(id, |table| table.name = to);
                }
            }
            CatalogChange::DropTable { id, .. } => {
                self.tables.remove(id);
                self.sources.retain(|source| source.table != id);
                self.replications.retain(|replication| replication.table != id);
            }
            CatalogChange::CreateView { name, view, .. } => drop(self.views.insert(name, view)),
            CatalogChange::SetObject { name, next: Some(object), .. } => {
                self.objects.insert(name, object)
            }
            CatalogChange::SetObject { kind, name, next: None, .. } => {
                self.objects.remove(kind, &name)
            }
            CatalogChange::DropView { name } => drop(self.views.remove(&name)),
            CatalogChange::CreateSource { name, table, definition, state, .. } => {
                let (id, generation) = (SourceId(0), 0);
                self.sources.push(SourceRecord { id, name, table, definition, state, generation });
            }
            CatalogChange::AlterSource(next, None) | CatalogChange::RewindSource(next, _) => {
                let own = self.sources.iter_mut().find(|source| source.name == next.name);
                *own.expect("it was checked") =
                    SourceRecord { generation: next.generation + 1, ..next };
            }
            CatalogChange::DropSource { name, .. } => self.sources.retain(|it| it.name != name),
            CatalogChange::SetMirror(next) => {
                self.mirrors.retain(|it| it.id != next.id);
                self.mirrors.push(next);
            }
            CatalogChange::DropMirror(was) => self.mirrors.retain(|it| it.id != was.id),
            CatalogChange::SetUser { name, next: Some(user), .. } => {
                drop(self.users.insert(name, user))
            }
            CatalogChange::SetUser { name, next: None, .. } => drop(self.users.remove(&name)),
            _ => return Err(Error::bug("this change cannot be part of a transaction")),
        }
        Ok(())
    }

    fn check_object_change(
        &self,
        kind: ObjectKind,
        name: &str,
        was: Option<&Object>,
        next: Option<&Object>,
    ) -> Result<()> {
        match (self.objects.get(kind, name), was) {
            (now, was) if kind == ObjectKind::Privileges && now != was => {
                return Err(Error::conflict("the privileges changed meanwhile; try again"));
            }
            _ if let Some(Object::Privileges(next)) = next => return self.check_privileges(next),
            (Some(_), None) => return Err(Error::already_exists(kind.name(), name)),
            (now, Some(was)) if !now.is_some_and(|now| now.is_still(was)) => {
                return Err(Error::conflict(format!("{} {name:?} changed meanwhile", kind.name())));
            }
            _ if kind != ObjectKind::Schema || was.is_some() == next.is_some() => return Ok(()),
            _ if self.has_mirror(name) => {
                return Err(SqlState::DependentObjectsStillExist
                    .error(format!("schema {name:?} belongs to a mirror; DROP MIRROR first")));
            }
            _ => {}
        }
        let others = [ObjectKind::Enum, ObjectKind::Sequence]
            .into_iter()
            .flat_map(|kind| self.objects.all(kind));
        let mut names = self
            .tables
            .iter()
            .map(|it| &it.name)
            .chain(self.views.keys())
            .chain(others.map(|it| it.0));
        match names.find(|other| other.split_once('.').is_some_and(|(start, _)| start == name)) {
            None => Ok(()),
            Some(other) if next.is_none() => Err(SqlState::DependentObjectsStillExist.error(
                format!("schema {name:?} still has {other:?}; drop that first, or add CASCADE"),
            )),
            Some(other) => Err(Error::invalid(format!(
                "{other:?} in the schema public would seem to be in the schema {name:?}; rename it first"
            ))),
        }
    }

    fn has_mirror(&self, name: &str) -> bool {
        self.mirrors.iter().any(|it| it.name == name)
    }

    /// Fails if a mirror needs the table under its name. With `is_drop`, a stopped table is not needed.
    fn check_unmirrored(&self, id: TableId, is_drop: bool) -> Result<()> {
        let Some(table) = self.tables.get(id) else { return Ok(()) };
        let mirrored = table.schema.mirrored.as_ref().filter(|it| self.has_mirror(&it.mirror));
        let Some(it) = mirrored.filter(|it| !(is_drop && it.state == MirroredState::Stopped))
        else {
            return Ok(());
        };
        let advice = "to drop it, first name it in the mirror's exclude_tables";
        let cause = format!("table {:?} belongs to mirror {:?}; {advice}", table.name, it.mirror);
        Err(SqlState::DependentObjectsStillExist.error(cause))
    }

    /// Checks that the change can be applied to these definitions.
    pub(crate) fn check_change(&self, change: &CatalogChange) -> Result<()> {
        let table = |name: &str| self.tables.named(name).map(|table| table.id);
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
        let source = |id, name: &str, generation: Option<u64>| {
            let now = self.sources.iter().find(|now| now.id == id && now.name == name);
            match now.is_some_and(|now| generation.is_none_or(|was| was == now.generation)) {
                true => Ok(()),
                false => Err(Error::conflict(format!("source {name:?} changed meanwhile"))),
            }
        };
        let mirror = |id, generation| {
            let found = self.mirrors.iter().find(|it| (it.id, it.generation) == (id, generation));
            found.map(drop).ok_or_else(mirror_changed)
        };
        match change {
            CatalogChange::SetMirror(new) if new.generation == 0 => {
                free("mirror", &new.name, self.has_mirror(&new.name))
            }
            CatalogChange::SetMirror(next) => mirror(next.id, next.generation - 1),
            CatalogChange::DropMirror(was) => mirror(was.id, was.generation),
            CatalogChange::CreateTable { schema, .. }
                if schema.mirrored.as_ref().is_some_and(|it| !self.has_mirror(&it.mirror)) =>
            {
                Err(mirror_changed())
            }
            CatalogChange::CreateTable { name, .. } => {
                free("table", name, table(name).is_some()).and(no_view(name))
            }
            CatalogChange::CreateReplication { name, table: into, .. } => {
                free("replication", name, self.replications.iter().any(|it| it.name == *name))?;
                free("table", into, table(into).is_some()).and(no_view(into))
            }
            CatalogChange::AlterReplication(replication) => is_current(replication),
            CatalogChange::TakeOver { replication, name, replaces } => {
                is_current(replication)?;
                let owner = table(name).filter(|id| *id != replication.table);
                if replaces.is_some() && owner != *replaces {
                    return Err(Error::outdated());
                }
                free("table", name, owner != *replaces).and(no_view(name))
            }
            CatalogChange::EndReplication { replication, sources, .. } => {
                is_current(replication)?;
                match sources.iter().find(|new| self.sources.iter().any(|it| it.name == new.name)) {
                    Some(new) => Err(Error::conflict(format!("source {:?} is new", new.name))),
                    None => Ok(()),
                }
            }
            CatalogChange::RenameTables(renames) => {
                if renames.iter().any(|(id, from, _)| table(from) != Some(*id)) {
                    return Err(Error::outdated());
                }
                for (id, _, to) in renames {
                    self.check_unmirrored(*id, false)?;
                    let is_fed = || {
                        self.sources.iter().any(|it| it.table == *id)
                            || self.replications.iter().any(|it| it.table == *id)
                    };
                    if DroppedName::parse(to).is_some() && is_fed() {
                        return Err(Error::outdated());
                    }
                }
                let is_kept = |name: &str| renames.iter().all(|(_, from, _)| from != name);
                renames.iter().try_for_each(|(.., to)| {
                    free("table", to, table(to).is_some() && is_kept(to)).and(no_view(to))
                })
            }
            CatalogChange::DropTable { id, name, .. } if table(name) != Some(*id) => {
                Err(Error::outdated())
            }
            CatalogChange::DropTable { id, cascade: true, .. } => self.check_unmirrored(*id, true),
            CatalogChange::DropTable { id, .. } => {
                self.check_unmirrored(*id, true)?;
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
            CatalogChange::CreateView { name, or_replace, .. } => {
                free("table", name, table(name).is_some())?;
                if *or_replace { Ok(()) } else { no_view(name) }
            }
            CatalogChange::DropView { name } if !self.views.contains_key(name) => {
                Err(Error::not_found("view", name))
            }
            CatalogChange::CreateSource { name, table, .. } => {
                self.tables.get(*table).ok_or_else(dropped)?;
                free("source", name, self.sources.iter().any(|source| source.name == *name))
            }
            CatalogChange::AlterSource(SourceRecord { id, generation, name, .. }, _)
            | CatalogChange::RewindSource(SourceRecord { id, generation, name, .. }, _) => {
                source(*id, name, Some(*generation))
            }
            CatalogChange::DropSource { id, name } => source(*id, name, None),
            CatalogChange::SetObject { kind, name, was, next } => {
                self.check_object_change(*kind, name, was.as_ref(), next.as_ref())
            }
            CatalogChange::SetUser { name, was, next } => {
                self.check_user_change(name, was.as_ref(), next.as_ref())
            }
            CatalogChange::Reshard(step) => {
                let table = self.tables.get(step.table).ok_or_else(dropped)?;
                if table.sharding == step.was { Ok(()) } else { Err(resharded_first()) }
            }
            CatalogChange::Place(next) if next.revision != self.placement.revision + 1 => {
                Err(Error::conflict("the placement changed meanwhile"))
            }
            CatalogChange::DropView { .. }
            | CatalogChange::Place(_)
            | CatalogChange::ForgetNode(_) => Ok(()),
        }
    }
}
