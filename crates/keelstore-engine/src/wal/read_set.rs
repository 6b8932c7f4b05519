//! What a write has read of its own table. It may commit only if that has not changed.

use std::collections::HashSet;

use keelstore_core::{Micros, Position};

/// The state of a table in which a statement read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadPoint {
    pub(crate) position: Position,
    pub(crate) retained_from: Micros,
}

#[derive(Default)]
pub(crate) struct ReadSet {
    /// The earliest read. `None` for a blind write.
    pub first: Option<ReadPoint>,
    /// The hash of each key that was read and is written, with the position of that read.
    pub keys: Vec<(u64, Position)>,
    /// Whether there were too many keys to list, so that any change of the table is a conflict.
    pub is_whole_table: bool,
}

impl ReadSet {
    /// One statement can read in several views, and report the later read first.
    fn note(&mut self, point: ReadPoint) {
        self.first =
            Some(self.first.filter(|first| first.position < point.position).unwrap_or(point));
    }

    /// Whether a write of this many events has no key but those listed. Each listed key has an event, but a statement
    /// may have listed it twice.
    pub fn covers(&self, events: u64) -> bool {
        self.keys.iter().map(|(hash, _)| hash).collect::<HashSet<_>>().len() as u64 == events
    }

    /// Makes any change of the table after `point` a conflict.
    pub fn add_whole_table(&mut self, point: ReadPoint) {
        self.note(point);
        (self.is_whole_table, self.keys) = (true, Vec::new());
    }

    pub fn add(&mut self, point: ReadPoint, hashes: Vec<u64>, keys_max: usize) {
        self.note(point);
        self.is_whole_table |= self.keys.len() + hashes.len() > keys_max;
        if self.is_whole_table {
            self.keys = Vec::new();
        } else {
            self.keys.extend(hashes.into_iter().map(|hash| (hash, point.position)));
        }
    }
}

/// The written keys that a transaction must not read once another write has changed them:
///
/// - Those whose stored rows have passed a role's policies. The transaction's events could make the
///   new row visible, although it is hidden.
/// - The ids of the rows that it has replaced in a table without a key. It would see both successors.
#[derive(Clone)]
pub(crate) struct GuardedKeys {
    /// Where the first of them was checked.
    pub first: Position,
    /// Where each was checked, by its hash. `None` if there are too many to list.
    pub keys: Option<imbl::HashMap<u64, Position>>,
}

impl GuardedKeys {
    pub fn new(first: Position) -> Self {
        Self { first, keys: Some(imbl::HashMap::new()) }
    }

    pub fn add(&mut self, position: Position, hashes: Vec<u64>, keys_max: usize) {
        self.keys.take_if(|keys| keys.len() + hashes.len() > keys_max);
        let Some(keys) = &mut self.keys else { return };
        for hash in hashes {
            keys.entry(hash).or_insert(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_read_twice_counts_once_and_from_the_earlier_read() {
        let at = |position| ReadPoint { position: Position(position), retained_from: Micros(0) };
        let mut reads = ReadSet::default();
        reads.add(at(9), vec![1], 10);
        reads.add(at(8), vec![1], 10);
        assert_eq!(reads.first, Some(at(8)));
        assert!(reads.covers(1) && !reads.covers(2));
    }
}
