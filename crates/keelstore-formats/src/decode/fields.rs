//! Matches the input's field names to columns.

use std::collections::HashMap;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Column, ColumnType, Error, Op, RESERVED_NAMES, Result, Schema};

use crate::convert::Local;
use crate::{Epoch, Raw, UnknownFields, excerpt, loose_name};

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
    pub is_for_source: bool,
}

impl Columns<'_> {
    /// Whether the column is widened for a value that does not fit.
    #[inline]
    pub fn widens(&self, column: usize) -> bool {
        self.is_for_source && self.all[column].is_inferred
    }

    #[inline]
    pub fn epoch_of(&self, column: usize) -> Option<Epoch> {
        self.epochs.get(column).copied().flatten().or(self.epoch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Column(usize),
    /// A column's former name. Its present name wins if a record has both.
    Former(usize),
    /// A field that needs a new column, by its place in [`Fields::new_names`].
    New(usize),
    Op,
    Ignored,
}

impl Target {
    /// The type for which a JSON value is read.
    #[inline]
    pub fn json_type(self, columns: &[Column]) -> &ColumnType {
        match self {
            Self::Column(column) | Self::Former(column) => &columns[column].ty,
            Self::Op | Self::New(_) => &ColumnType::Text,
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
    /// The targets of other loose names: those that columns had before, and those of new fields.
    others: HashMap<String, Target>,
    pub new_names: Vec<String>,
    /// The ignored names of the last header or schema, which every record after it has.
    pub in_header: Vec<String>,
}

impl<'a> Fields<'a> {
    pub fn new(columns: &'a [Column], unknown: UnknownFields) -> Self {
        let exact = columns.iter().map(|column| column.name.as_str()).zip(0..).collect();
        Self {
            columns,
            unknown,
            exact,
            loose: None,
            others: HashMap::new(),
            new_names: Vec::new(),
            in_header: Vec::new(),
        }
    }

    /// Lets a field feed the column that had its name, and never adds a dropped column again.
    pub fn follow_renames(&mut self, table: &Schema) {
        for (name, id) in &table.former_names {
            let renamed =
                self.columns.iter().position(|column| column.id == *id).map(Target::Former);
            let dropped = (self.unknown == UnknownFields::Add).then_some(Target::Ignored);
            self.others.extend(renamed.or(dropped).map(|target| (loose_name(name), target)));
        }
    }

    pub fn former_name(&self, column: usize) -> String {
        let names = self.others.iter().filter(|(_, target)| **target == Target::Former(column));
        names.map(|(name, _)| name).min().cloned().unwrap_or_default()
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
            None if self.others.contains_key(&loosened) => Ok(self.others[&loosened]),
            None if self.unknown == UnknownFields::Ignore => Ok(Target::Ignored),
            None if self.unknown == UnknownFields::Add && is_column_name(&loosened) => {
                let target = Target::New(self.new_names.len());
                self.new_names.push(loosened.clone());
                self.others.insert(loosened, target);
                Ok(target)
            }
            None if self.unknown == UnknownFields::Add => Err(format!(
                "field {:?} has a name that no column can have; \
                 the option unknown_fields = 'ignore' leaves it out",
                excerpt(name)
            )),
            None => Err(format!(
                "field {:?} matches no column; the option unknown_fields = 'ignore' leaves it out",
                excerpt(name)
            )),
        }
    }

    /// The targets of a header or a schema, which must name each column at most once.
    pub fn targets<'n>(&mut self, names: impl Iterator<Item = &'n str>) -> Result<Vec<Target>> {
        let found = names.map(|name| Ok((name, self.target(name).map_err(Error::invalid)?)));
        let (found, mut targets) = (found.collect::<Result<Vec<_>>>()?, Vec::new());
        self.in_header.clear();
        for &(name, mut target) in &found {
            if let Target::Former(column) = target {
                let own = Target::Column(column);
                target = if targets.contains(&own) || found.iter().any(|it| it.1 == own) {
                    Target::Ignored
                } else {
                    own
                };
            }
            if target == Target::Ignored {
                self.in_header.push(name.to_owned());
            } else if targets.contains(&target) {
                return Err(Error::invalid(format!("field {name:?} is given twice")));
            }
            targets.push(target);
        }
        if !targets.is_empty()
            && targets.iter().all(|it| matches!(it, Target::Ignored | Target::New(_)))
        {
            return Err(Error::invalid("it names none of the table's columns"));
        }
        Ok(targets)
    }
}

fn is_column_name(name: &str) -> bool {
    (1..=NAME_BYTES_MAX).contains(&name.len())
        && !RESERVED_NAMES.contains(&name)
        && !name.contains(char::is_control)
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
