//! What a write has read of its own table. It may commit only if that has not changed.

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
    /// Makes any change of the table after `point` a conflict.
    pub fn add_whole_table(&mut self, point: ReadPoint) {
        self.first =
            Some(self.first.filter(|first| first.position < point.position).unwrap_or(point));
        (self.is_whole_table, self.keys) = (true, Vec::new());
    }

    pub fn add(&mut self, point: ReadPoint, hashes: Vec<u64>, keys_max: usize) {
        self.first.get_or_insert(point);
        self.is_whole_table |= self.keys.len() + hashes.len() > keys_max;
        if self.is_whole_table {
            self.keys = Vec::new();
        } else {
            self.keys.extend(hashes.into_iter().map(|hash| (hash, point.position)));
        }
    }
}
