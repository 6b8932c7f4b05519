//! Notices that Debezium's rows have lost a field. Debezium sends every column in every row, so the
//! column was renamed or dropped upstream. Going on would turn it to NULL, a row at a time.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::Column;

#[derive(Default)]
pub(super) struct Supplied {
    /// For each partition, the columns that its rows have had. Each partition meets a change of
    /// schema at its own time.
    known: BTreeMap<i32, Vec<bool>>,
    /// The columns of the row that is being read.
    in_row: Vec<bool>,
}

impl Supplied {
    pub fn new(columns: &[Column], names: &BTreeMap<i32, BTreeSet<String>>) -> Self {
        let flags =
            |names: &BTreeSet<String>| columns.iter().map(|it| names.contains(&it.name)).collect();
        let known = names.iter().map(|(partition, names)| (*partition, flags(names))).collect();
        Self { known, in_row: vec![false; columns.len()] }
    }

    pub fn names(&self, columns: &[Column]) -> BTreeMap<i32, BTreeSet<String>> {
        let names = |flags: &Vec<bool>| {
            columns
                .iter()
                .zip(flags)
                .filter(|(_, has)| **has)
                .map(|(it, _)| it.name.clone())
                .collect()
        };
        self.known.iter().map(|(partition, flags)| (*partition, names(flags))).collect()
    }

    pub fn start_row(&mut self) {
        self.in_row.fill(false);
    }

    #[inline]
    pub fn see(&mut self, column: usize) {
        if let Some(has) = self.in_row.get_mut(column) {
            *has = true;
        }
    }

    /// Returns a column that the partition's earlier rows had, and that this row lacks.
    pub fn end_row(&mut self, partition: i32) -> Option<usize> {
        let known = self.known.entry(partition).or_default();
        // A delete has no row, and leaves every flag unset.
        if *known == self.in_row || !self.in_row.contains(&true) {
            return None;
        }
        let lost = known.iter().zip(&self.in_row).position(|(had, has)| *had && !has);
        if lost.is_none() {
            known.clone_from(&self.in_row);
        }
        lost
    }
}

pub(super) fn lost_field(name: &str, has_transform: bool) -> String {
    let advice = match has_transform {
        true => "Give the source a column list and a transform for the fields that it has now",
        false => {
            "If it was renamed, rename it here with ALTER TABLE … RENAME COLUMN, after dropping any \
             column that has the new name. If it was dropped, drop it here"
        }
    };
    format!("column {name:?}: earlier rows had this field, and this row does not. {advice}")
}
