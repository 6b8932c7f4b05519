//! Counts the fields that match no column.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::excerpt;

/// Fields are counted under at most this many distinct names. Any others share one count.
const NAMES_MAX: usize = 64;

/// For each name, the records that have it. A source that stops halfway counts only those that it
/// has committed.
#[derive(Debug, Default)]
pub struct IgnoredFields(BTreeMap<String, Vec<Range<u64>>>);

impl IgnoredFields {
    pub(super) fn add(&mut self, name: &str, records: Range<u64>) {
        let name = excerpt(name);
        let name =
            if self.0.len() < NAMES_MAX || self.0.contains_key(&*name) { &name } else { "…" };
        match self.0.get_mut(name) {
            Some(all) => match all.last_mut().filter(|last| last.end == records.start) {
                Some(last) => last.end = records.end,
                None => all.push(records),
            },
            None => drop(self.0.insert(name.to_owned(), vec![records])),
        }
    }

    /// How often each field was ignored in the records before the one with this index.
    pub fn before(&self, index: u64) -> impl Iterator<Item = (&str, u64)> {
        let len = move |records: &Range<u64>| records.end.min(index).saturating_sub(records.start);
        let counts =
            self.0.iter().map(move |(name, all)| (name.as_str(), all.iter().map(len).sum()));
        counts.filter(|(_, count)| *count > 0)
    }
}
