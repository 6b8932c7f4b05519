//! What a mirror knows of the PostgreSQL database that it follows.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use keelstore_core::{ColumnType, Error, Modifier};

/// A position in PostgreSQL's write-ahead log. The transactions before it are those whose commit
/// records start at a lower position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let read =
            text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        read.map(Self).ok_or_else(|| Error::unavailable(format!("{text:?} is not a log position")))
    }
}

/// The transactions that a snapshot sees. The log has only the low 32 bits of their ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Visibility {
    /// The snapshot sees no transaction from this one on.
    pub next: u32,
    /// Nor these earlier ones.
    pub running: Vec<u32>,
}

impl Visibility {
    /// Ids wrap around, so this holds only for a transaction from about the time of the snapshot.
    pub fn sees(&self, transaction: u32) -> bool {
        (transaction.wrapping_sub(self.next) as i32) < 0 && !self.running.contains(&transaction)
    }

    /// The first transaction that the snapshot does not see.
    pub fn first_unseen(&self) -> u32 {
        let oldest = self.running.iter().max_by_key(|it| self.next.wrapping_sub(**it));
        oldest.copied().unwrap_or(self.next)
    }
}

/// A table's schema and its name there.
pub type UpstreamName = (String, String);

pub type UpstreamTables = BTreeMap<UpstreamName, UpstreamTable>;

/// A table as PostgreSQL's catalog describes it. Any DDL that can change its rows also changes this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UpstreamTable {
    pub oid: u32,
    /// The mirrored columns, in the order of their numbers.
    pub columns: Vec<UpstreamColumn>,
    /// The names of the excluded and the generated columns.
    pub omitted: Vec<String>,
    /// How many columns the table has ever had.
    pub columns_ever: u32,
    /// The numbers of the columns that identify a row. With none, all columns do.
    pub key: Vec<u32>,
    /// It changes whenever the log may have lacked a change of the table, or the key may not have held.
    pub coverage: String,
    /// The relations that hold the rows, by their oids: the table itself, or its leaf partitions.
    pub parts: BTreeMap<u32, UpstreamPart>,
    /// Why the table cannot be followed, and what mends that.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamColumn {
    /// It stays through a rename, and is never used again.
    pub number: u32,
    pub name: String,
    pub ty: ColumnType,
    pub modifier: Option<Modifier>,
    /// It changes with every DDL on the column.
    pub version: u32,
    /// What the text of a stored value depends on: the type, and each label of an enum.
    pub meaning: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UpstreamPart {
    /// A rewrite, TRUNCATE and VACUUM FULL each give the relation a new file.
    pub file: u32,
    /// The relation that has its large values, if any. Only a rewrite by ALTER TABLE gives it another one.
    pub toast: Option<u32>,
    /// Whether it can be made unlogged, which PostgreSQL refuses for a relation that a publication names.
    pub may_be_unlogged: bool,
    /// The numbers of the table's columns as this partition orders them. It is empty if they ascend.
    pub order: Vec<u32>,
    /// It changes when a partition is attached again, or when it or its table moves to another schema.
    pub attachment: String,
    /// By column name, the value in the rows that are older than the column, unless that is NULL.
    pub earlier: BTreeMap<String, String>,
}

impl UpstreamTable {
    pub fn is_partitioned(&self) -> bool {
        !self.parts.contains_key(&self.oid)
    }

    pub fn column(&self, number: u32) -> Option<&UpstreamColumn> {
        self.columns.iter().find(|column| column.number == number)
    }
}
