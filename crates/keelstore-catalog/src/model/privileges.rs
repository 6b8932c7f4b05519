//! Who owns an object, and who has been granted what on it. Roles are referred to by name, and cannot be renamed.

use std::fmt;
use std::sync::{Arc, LazyLock};

use keelstore_core::{ColumnId, TableId};

/// The grantee PUBLIC.
pub const EVERYONE: &str = "";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Privilege {
    Insert,
    Select,
    Update,
    Delete,
    Truncate,
    /// This and the next allow nothing here. They are kept because `GRANT ALL` includes them.
    References,
    Trigger,
    Usage,
    Create,
    Temporary,
    Connect,
}

impl Privilege {
    pub const OF_TABLES: &[Self] = &[
        Self::Insert,
        Self::Select,
        Self::Update,
        Self::Delete,
        Self::Truncate,
        Self::References,
        Self::Trigger,
    ];
    pub const OF_COLUMNS: &[Self] = &[Self::Insert, Self::Select, Self::Update, Self::References];
    pub const OF_SCHEMAS: &[Self] = &[Self::Usage, Self::Create];
    pub const OF_THE_DATABASE: &[Self] = &[Self::Create, Self::Temporary, Self::Connect];

    pub fn named(word: &str) -> Option<Self> {
        let mut all =
            [Self::OF_TABLES, Self::OF_SCHEMAS, Self::OF_THE_DATABASE].into_iter().flatten();
        let short = word.eq_ignore_ascii_case("temp").then_some(Self::Temporary);
        all.find(|it| it.to_string().eq_ignore_ascii_case(word)).copied().or(short)
    }

    /// What stands for it in PostgreSQL's catalog.
    pub fn letter(self) -> char {
        b"arwdDxtUCTc"[self as usize].into()
    }
}

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// A table's column keeps its privileges when it is renamed. A view's has only a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GrantedColumn {
    Id(ColumnId),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub grantee: String,
    /// `None` for the owner, in whose name admins grant too.
    pub grantor: Option<String>,
    pub privilege: Privilege,
    /// `None` for the whole object.
    pub column: Option<GrantedColumn>,
    pub is_grantable: bool,
}

impl Grant {
    pub fn to(grantee: &str, privilege: Privilege) -> Self {
        let grantee = grantee.to_owned();
        Self { grantee, grantor: None, privilege, column: None, is_grantable: false }
    }

    pub fn covers(&self, privilege: Privilege, column: Option<&GrantedColumn>) -> bool {
        self.privilege == privilege && self.column.as_ref().is_none_or(|own| Some(own) == column)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Privileges {
    /// `None` for the built-in role admin.
    pub owner: Option<String>,
    pub grants: Vec<Grant>,
}

impl Privileges {
    pub fn owner_name(&self) -> &str {
        self.owner.as_deref().unwrap_or("admin")
    }

    pub fn roles(&self) -> impl Iterator<Item = &String> {
        let of_grants = self.grants.iter().flat_map(|it| it.grantor.iter().chain([&it.grantee]));
        self.owner.iter().chain(of_grants).filter(|it| *it != EVERYONE)
    }

    /// These privileges once a role is gone. The built-in role admin gets what it has owned.
    pub fn without(&self, role: &str) -> Self {
        let is_kept = |it: &&Grant| it.grantee != role && it.grantor.as_deref() != Some(role);
        let grants = self.grants.iter().filter(is_kept).cloned().collect();
        Self { owner: self.owner.clone().filter(|owner| owner != role), grants }
    }

    /// Adds a grant, or only its grant option if the grantee has the rest.
    pub fn add(&mut self, new: Grant) {
        let is_same = |it: &&mut Grant| {
            (&it.grantee, &it.grantor, it.privilege, &it.column)
                == (&new.grantee, &new.grantor, new.privilege, &new.column)
        };
        match self.grants.iter_mut().find(is_same) {
            Some(known) => known.is_grantable |= new.is_grantable,
            None => self.grants.push(new),
        }
    }
}

/// Something that has [`Privileges`]. Names are stored ones.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Securable {
    Database,
    Schema(String),
    /// A table, or a refreshed view.
    Table(TableId),
    /// A plain or a live view.
    View(String),
    Type(String),
    Sequence(String),
    /// What the tables and views get that a role creates, in one schema or in any.
    Defaults {
        role: String,
        schema: Option<String>,
    },
}

impl Securable {
    /// The name of its record in the catalog.
    pub fn key(&self) -> String {
        match self {
            Self::Database => "database".to_owned(),
            Self::Schema(name) => format!("schema {name}"),
            Self::Table(id) => format!("table {}", id.0),
            Self::View(name) => format!("view {name}"),
            Self::Type(name) => format!("type {name}"),
            Self::Sequence(name) => format!("sequence {name}"),
            // A schema's name has no dot.
            Self::Defaults { role, schema } => {
                format!("defaults {}.{role}", schema.as_deref().unwrap_or_default())
            }
        }
    }

    pub fn of_key(key: &str) -> Option<Self> {
        let (kind, name) = key.split_once(' ').unwrap_or((key, ""));
        Some(match kind {
            "database" => Self::Database,
            "schema" => Self::Schema(name.to_owned()),
            "table" => Self::Table(TableId(name.parse().ok()?)),
            "view" => Self::View(name.to_owned()),
            "type" => Self::Type(name.to_owned()),
            "sequence" => Self::Sequence(name.to_owned()),
            _ => {
                let (schema, role) = name.split_once('.').filter(|_| kind == "defaults")?;
                let schema = (!schema.is_empty()).then(|| schema.to_owned());
                Self::Defaults { role: role.to_owned(), schema }
            }
        })
    }

    /// What it has while it has no record.
    pub fn initial(&self) -> &'static Arc<Privileges> {
        static INITIAL: LazyLock<[Arc<Privileges>; 3]> = LazyLock::new(|| {
            [None, Some(Privilege::Connect), Some(Privilege::Usage)].map(|open| {
                let grants = Vec::from_iter(open.map(|it| Grant::to(EVERYONE, it)));
                Arc::new(Privileges { owner: None, grants })
            })
        });
        match self {
            Self::Database => &INITIAL[1],
            Self::Schema(name) if name == "public" => &INITIAL[2],
            _ => &INITIAL[0],
        }
    }
}
