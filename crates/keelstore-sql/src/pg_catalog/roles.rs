//! The roles that a client can see in the catalog, and the answers to questions about their rights.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use keelstore_catalog::{
    EVERYONE, GrantedColumn, Privilege, Privileges, Rights, Securable, roles_of, temporary_owner,
};
use keelstore_core::{Error, Result};

use super::Catalog;
use super::objects::{Entry, What};
use crate::client::is_member;
use crate::common::action::Action;
use crate::postgres_semantics::functions::catalog::Asked;

const ADMIN: i64 = 10;
const FIRST_ROLE_OID: i64 = 1 << 29;

impl Catalog {
    /// The OIDs by name. Unless it is an admin, a client sees only its own roles, owners, and the roles of policies.
    pub(super) fn roles(&self) -> &BTreeMap<String, i64> {
        self.roles.get_or_init(|| {
            let (users, defined) = (self.client.engine.users(), &self.path.defined);
            let mut names =
                Vec::from_iter(users.keys().filter(|_| self.client.may(Action::ReadUsers)));
            for own in [self.client.session_user(), &self.client.rights().name] {
                names.extend(roles_of(&users, own, false).into_iter().map(|it| it.0));
            }
            names.extend(defined.objects.all_privileges().filter_map(|it| it.1.owner.as_ref()));
            let policies =
                defined.tables.values().flat_map(|it| &it.schema().row_security.policies);
            names.extend(policies.flat_map(|it| &it.roles).filter(|it| *it != EVERYONE));
            let (mut all, mut taken) =
                (BTreeMap::from([("admin".to_owned(), ADMIN)]), HashSet::new());
            for name in names {
                let first = FIRST_ROLE_OID
                    + (BuildHasherDefault::<DefaultHasher>::new().hash_one(name) >> 36) as i64;
                all.entry(name.clone())
                    .or_insert_with(|| (first..).find(|oid| taken.insert(*oid)).unwrap_or(first));
            }
            all
        })
    }

    /// PUBLIC has the OID 0.
    pub(super) fn role_oid(&self, name: &str) -> i64 {
        self.roles().get(name).copied().unwrap_or(0)
    }

    pub(super) fn role_of_oid(&self, oid: i64) -> Option<&String> {
        self.roles().iter().find(|it| *it.1 == oid).map(|it| it.0)
    }

    /// An index or a serial column's sequence has its table's.
    fn securable(&self, entry: &Entry) -> Option<Securable> {
        let stored = || {
            Some(keelstore_catalog::stored_name(
                &self.objects().get(entry.schema)?.name,
                &entry.name,
            ))
        };
        Some(match &entry.what {
            What::Schema => Securable::Schema(entry.name.clone()),
            What::Table(table) | What::Index(table) | What::Secondary(table, _) => {
                Securable::Table(table.id())
            }
            What::Sequence(_, Some((table, _))) => Securable::Table(table.id()),
            What::Sequence(_, None) => Securable::Sequence(stored()?),
            What::View(stored) => Securable::View(stored.clone()),
            What::Enum(own) => Securable::Type(own.name.clone()),
            What::Array(element) => self.securable(self.objects().get(*element)?)?,
            _ => return None,
        })
    }

    pub(super) fn privileges(&self, entry: &Entry) -> &Arc<Privileges> {
        let none = || Securable::Type(String::new());
        self.path.defined.objects.privileges(&self.securable(entry).unwrap_or_else(none))
    }

    pub(super) fn owner_oid(&self, entry: &Entry) -> i64 {
        self.privileges(entry).owner.as_ref().map_or(ADMIN, |owner| self.role_oid(owner))
    }

    /// Without a name, they are the current role's.
    fn rights_of(&self, role: Option<&str>) -> Result<Arc<Rights>> {
        let Some(name) = role else { return Ok(self.client.rights()) };
        if name == "public" {
            return Ok(Arc::new(Rights::none(name)));
        } else if !self.roles().contains_key(name) {
            self.client.authorize(Action::ReadUsers)?;
        }
        let rights = Rights::of(&self.client.engine.users(), name);
        rights.map(Arc::new).ok_or_else(|| Error::not_found("role", name))
    }

    /// It is `None` for a number that no column has.
    fn granted_column(
        &self,
        entry: &Entry,
        column: &Result<&str, i64>,
    ) -> Result<Option<GrantedColumn>> {
        let relation = || self.relations().iter().find(|it| self.oid_of(it) == Some(entry.oid));
        let names = match &entry.what {
            What::Table(table) => Vec::from_iter(table.schema().columns.iter().map(|it| &it.name)),
            _ => relation().iter().flat_map(|it| it.columns.fields()).map(|it| it.name()).collect(),
        };
        let place = (1..)
            .zip(&names)
            .position(|(number, own)| column.map_or_else(|it| it == number, |it| it == *own));
        let Some(place) = place else {
            return column.map_or(Ok(None), |name| Err(Error::not_found("column", name)));
        };
        Ok(Some(match &entry.what {
            What::Table(table) => GrantedColumn::Id(table.schema().columns[place].id),
            _ => GrantedColumn::Name(names[place].clone()),
        }))
    }

    /// It is `None` for an OID that nothing has.
    pub(super) fn holds(
        &self,
        role: Option<&str>,
        asked: &Asked,
        (privilege, with_option): (Privilege, bool),
    ) -> Result<Option<bool>> {
        let (rights, database) =
            (self.rights_of(role)?, self.path.defined.objects.privileges(&Securable::Database));
        let (Asked::Whole(oid) | Asked::AnyColumn(oid) | Asked::Column(oid, _)) = asked else {
            return Ok(Some(if with_option {
                rights.grantor(database, privilege, None).is_some()
            } else {
                rights.has(database, privilege, None)
            }));
        };
        let Some(entry) = self.objects().get(*oid) else { return Ok(None) };
        let column = match asked {
            Asked::Column(_, column) => match self.granted_column(entry, column)? {
                None => return Ok(None),
                found => found,
            },
            _ => None,
        };
        let own = self.privileges(entry);
        Ok(Some(match (&entry.what, privilege) {
            _ if with_option => rights.grantor(own, privilege, column.as_ref()).is_some(),
            (What::BuiltIn, Privilege::Select) => true,
            (What::Schema, Privilege::Usage)
                if crate::client::BUILT_IN_SCHEMAS.contains(&&*entry.name) =>
            {
                true
            }
            (What::Table(table), _)
                if role.is_none() && temporary_owner(table.name()).is_some() =>
            {
                true
            }
            (What::Sequence(..), Privilege::Usage) => {
                rights.has_on_some_column(own, Privilege::Insert)
            }
            _ if matches!(asked, Asked::AnyColumn(_)) => rights.has_on_some_column(own, privilege),
            _ => rights.has(own, privilege, column.as_ref()),
        }))
    }

    /// `inherited` asks whether the member has the role's rights without SET ROLE.
    pub(super) fn is_in_role(
        &self,
        member: Option<&str>,
        role: &str,
        inherited: bool,
    ) -> Result<bool> {
        let rights = self.rights_of(member)?;
        Ok(rights.is_admin()
            || if inherited {
                rights.holds(role)
            } else {
                is_member(&self.client.engine.users(), &rights.name, role)
            })
    }
}
