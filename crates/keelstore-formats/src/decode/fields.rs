//! Matches the input's field names to columns.

use std::collections::{BTreeMap, HashMap};

use keelstore_core::{Column, ColumnType, Error, Op, Result};

use crate::convert::Local;
use crate::{Epoch, Raw, UnknownFields, excerpt, loose_name};

/// Ignored fields are counted under at most this many distinct names. Any others share one count.
const IGNORED_NAMES_MAX: usize = 64;

/// The columns that records are read into.
#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    pub all: &'a [Column],
    /// Each column's own timestamp unit; the slice may be empty. Columns without one use `epoch`.
    pub epochs: &'a [Option<Epoch>],
    pub epoch: Option<Epoch>,
    pub local: Local,
    /// The key columns, which a delete must provide.
    pub key: &'a [usize],
}

impl Columns<'_> {
    #[inline]
    pub fn epoch_of(&self, column: usize) -> Option<Epoch> {
        self.epochs.get(column).copied().flatten().or(self.epoch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Column(usize),
    Op,
    Ignored,
}

impl Target {
    /// The type for which a JSON value is read.
    #[inline]
    pub fn json_type(self, columns: &[Column]) -> &ColumnType {
        match self {
            Self::Column(column) => &columns[column].ty,
            Self::Op => &ColumnType::Text,
            Self::Ignored => &ColumnType::Json,
        }
    }
}

pub(super) struct Fields<'a> {
    columns: &'a [Column],
    unknown: UnknownFields,
    exact: HashMap<&'a str, usize>,
    /// Column indexes by [`loose_name`]. The value is `None` if several columns have the same loose
    /// name.
    loose: Option<HashMap<String, Option<usize>>>,
    ignored: BTreeMap<String, u64>,
    /// The ignored names of the last header or schema, which every record after it has.
    in_header: Vec<String>,
}

impl<'a> Fields<'a> {
    pub fn new(columns: &'a [Column], unknown: UnknownFields) -> Self {
        let exact = columns.iter().map(|column| column.name.as_str()).zip(0..).collect();
        Self {
            columns,
            unknown,
            exact,
            loose: None,
            ignored: BTreeMap::new(),
            in_header: Vec::new(),
        }
    }

    pub fn target(&mut self, name: &str) -> Result<Target, String> {
        if let Some(&column) = self.exact.get(name) {
            return Ok(Target::Column(column));
        }
        let loose = self.loose.get_or_insert_with(|| {
            let mut loose = HashMap::new();
            for (index, column) in self.columns.iter().enumerate() {
                loose
                    .entry(loose_name(&column.name))
                    .and_modify(|one| *one = None)
                    .or_insert(Some(index));
            }
            loose
        });
        let loosened = loose_name(name);
        match loose.get(&loosened) {
            Some(Some(column)) => Ok(Target::Column(*column)),
            Some(None) => Err(format!("field {name:?} matches several columns; spell it exactly")),
            None if loosened == "_op" => Ok(Target::Op),
            None if self.unknown == UnknownFields::Ignore => Ok(Target::Ignored),
            None => Err(format!(
                "field {:?} matches no column; the option unknown_fields = 'ignore' leaves it out",
                excerpt(name)
            )),
        }
    }

    /// The targets of a header or a schema, which must name each column at most once.
    pub fn targets<'n>(&mut self, names: impl Iterator<Item = &'n str>) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        self.in_header.clear();
        for name in names {
            let target = self.target(name).map_err(Error::invalid)?;
            if target == Target::Ignored {
                self.in_header.push(name.to_owned());
            } else if targets.contains(&target) {
                return Err(Error::invalid(format!("field {name:?} is given twice")));
            }
            targets.push(target);
        }
        if !targets.is_empty() && self.in_header.len() == targets.len() {
            return Err(Error::invalid("it names none of the table's columns"));
        }
        Ok(targets)
    }

    pub fn count_ignored(&mut self, name: &str) {
        count(&mut self.ignored, name, 1);
    }

    pub fn count_header(&mut self, records: u64) {
        for name in self.in_header.iter().filter(|_| records > 0) {
            count(&mut self.ignored, name, records);
        }
    }

    pub fn into_ignored(self) -> BTreeMap<String, u64> {
        self.ignored
    }
}

fn count(ignored: &mut BTreeMap<String, u64>, name: &str, times: u64) {
    let name = excerpt(name);
    if let Some(count) = ignored.get_mut(name.as_ref()) {
        *count += times;
    } else {
        let name = if ignored.len() < IGNORED_NAMES_MAX { &name } else { "…" };
        *ignored.entry(name.to_owned()).or_default() += times;
    }
}

/// Parses the value of the `_op` field.
pub fn op_named(raw: &Raw) -> Result<Op, String> {
    match raw {
        Raw::Null => Ok(Op::Upsert),
        Raw::Text(text) if text.eq_ignore_ascii_case("upsert") => Ok(Op::Upsert),
        Raw::Text(text) if text.eq_ignore_ascii_case("delete") => Ok(Op::Delete),
        _ => Err(format!("field \"_op\": {raw} is neither \"upsert\" nor \"delete\"")),
    }
}
