//! Checks the objects of a statement that is not a query or a write, for a role that is no admin.
//!
//! A name that leads nowhere passes here, and the statement itself reports it.

use keelstore_catalog::{Privilege, Securable};
use keelstore_core::{Error, Result};

use crate::client::{Access, SearchPath, TEMPORARY};
use crate::ddl::objects::find;
use crate::parser::{
    AlterTable, BackupStatement, IndexStatement, Kind, Name, ObjectStatement, Statement,
};

struct Check<'a> {
    access: &'a Access,
    path: &'a SearchPath,
}

impl Check<'_> {
    fn on(&self, name: &Name, check: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        self.path.relation(name, "").map_or(Ok(()), |stored| check(&stored))
    }

    fn owner(&self, name: &Name) -> Result<()> {
        self.on(name, |stored| self.access.require_owner(stored))
    }

    fn owner_of(&self, kind: Kind, name: &Name) -> Result<()> {
        let (word, securable): (_, fn(String) -> Securable) = match kind {
            Kind::Schema => ("schema", Securable::Schema),
            Kind::Type => ("type", Securable::Type),
            Kind::Sequence if let Some((table, _)) = self.path.serial_column(name) => {
                return self.access.require_owner(table.name());
            }
            Kind::Sequence => ("sequence", Securable::Sequence),
            _ => return self.owner(name),
        };
        let Ok(stored) = find(self.path, kind, name) else { return Ok(()) };
        let shown = format!("{word} {stored:?}");
        self.access.require_owner_of(&securable(stored), &shown)
    }

    fn new_name(&self, name: &Name) -> Result<()> {
        match self.path.place(name) {
            _ if name.schema.as_deref() == Some(TEMPORARY) => {
                self.access.require_in_database(Privilege::Temporary)
            }
            Ok(stored) => self.access.require_new_name(&stored),
            Err(_) => Ok(()),
        }
    }

    fn visible(&self, name: &Name) -> Result<()> {
        self.on(name, |stored| match self.access.can_see(stored) {
            true => self.access.require_around(stored, Privilege::Usage),
            false => self.access.require(stored, Privilege::Select),
        })
    }

    /// A schema's owner may drop what is in it.
    fn dropper(&self, kind: Kind, name: &Name) -> Result<()> {
        let objects = &self.path.defined.objects;
        let schema = find(self.path, kind, name)
            .map(|it| Securable::Schema(objects.split(&it).0.to_owned()));
        match kind != Kind::Schema
            && schema.is_ok_and(|it| self.access.rights.owns(objects.privileges(&it)))
        {
            true => Ok(()),
            false => self.owner_of(kind, name),
        }
    }

    fn alteration(&self, name: &Name, alter: &AlterTable) -> Result<()> {
        self.owner(name)?;
        self.on(name, |stored| match alter {
            AlterTable::SetSchema(to) => {
                self.new_name(&Name { schema: Some(to.clone()), own: name.own.clone() })
            }
            AlterTable::Rename(to) => {
                let own = self.path.defined.objects.split(stored).0.to_owned();
                self.new_name(&Name {
                    schema: to.schema.clone().or(Some(own)),
                    own: to.own.clone(),
                })
            }
            AlterTable::Swap(other) => self.owner(other),
            AlterTable::SetOwner(_) | AlterTable::Edits(_) => Ok(()),
        })
    }

    fn object(&self, statement: &ObjectStatement) -> Result<()> {
        use ObjectStatement as S;
        match statement {
            S::CreateSchema { name, if_not_exists: true, .. }
                if find(self.path, Kind::Schema, &Name::bare(name)).is_ok() =>
            {
                Ok(())
            }
            S::CreateSchema { .. } => self.access.require_in_database(Privilege::Create),
            S::CreateEnum { name, .. } | S::CreateSequence { name, .. } => self.new_name(name),
            S::AddLabel { name, .. } => self.owner_of(Kind::Type, name),
            S::RestartSequence { name, .. } => self.owner_of(Kind::Sequence, name),
            S::SetOwner { kind, name, .. } | S::Comment { kind, name, .. } => {
                self.owner_of(*kind, name)
            }
        }
    }
}

pub(super) fn check(access: &Access, path: &SearchPath, statement: &Statement) -> Result<()> {
    use Statement as S;
    let check = Check { access, path };
    match statement {
        // These check each object as they come to it.
        S::Query(_) | S::Cursor(_) | S::CopyOut { .. } | S::Insert(_) | S::Change(_) => Ok(()),
        S::Privilege(_) => Ok(()),
        S::Index(IndexStatement::Drop { .. }) => Ok(()),
        S::Backup(own) if matches!(**own, BackupStatement::Undrop { .. }) => Ok(()),

        S::CreateTable { create, .. } => {
            create.like.iter().try_for_each(|like| check.visible(like))?;
            match create.is_temporary {
                true => access.require_in_database(Privilege::Temporary),
                false => check.new_name(&create.name),
            }
        }
        S::CreateView { name, .. } => match path.place(name) {
            Ok(stored) if path.defined.views.contains_key(&stored) => access.require_owner(&stored),
            _ => check.new_name(name),
        },
        S::CreateMaterialized(create) => check.new_name(&create.name),
        S::AlterTable { name, alter, .. } => check.alteration(name, alter),
        S::Drop { kind, names, .. } => names.iter().try_for_each(|name| check.dropper(*kind, name)),
        S::Object(statement) => check.object(statement),
        S::Index(IndexStatement::Create(index)) => check.owner(&index.table),
        S::Policy(policy) => check.owner(&policy.table),
        S::Refresh { name, .. }
        | S::SetShards { name, .. }
        | S::Vacuum { table: name, .. }
        | S::Flush(name)
        | S::Compact(name)
        | S::Check(name) => check.owner(name),
        S::Truncate { names, .. } => names
            .iter()
            .try_for_each(|name| check.on(name, |it| access.require(it, Privilege::Truncate))),
        S::ShowCreate(Kind::Table | Kind::View | Kind::MaterializedView, name) => {
            check.visible(name)
        }
        S::ShowCreate(Kind::Schema | Kind::Type | Kind::Sequence, _) => Ok(()),
        S::Mention(_, names) => names.iter().try_for_each(|name| check.visible(name)),
        S::Backup(own) if let BackupStatement::RestorePast { table, from, .. } = &**own => {
            check.owner(from)?;
            check.on(table, |it| access.require_owner(it))?;
            let [to, from] = [table, from].map(|name| path.table(name).ok().map(|it| it.id()));
            if to == from { Ok(()) } else { check.new_name(table) }
        }
        _ => Err(Error::forbidden(format!("{} needs the role admin", statement.action().name()))),
    }
}
