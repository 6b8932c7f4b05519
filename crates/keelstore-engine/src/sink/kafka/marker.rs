//! How far a topic has come. A large round takes several transactions, each for a range of key hashes, so each range
//! has a position of its own.

use std::collections::BTreeMap;

use keelstore_catalog::records::{from_json, to_json};
use keelstore_catalog::{FormatVersion, record_structs};
use keelstore_core::{Error, HashRange, Micros, Position, Result, TableId};

#[derive(Clone, Debug)]
pub(crate) struct Marker {
    pub resyncs: u64,
    /// By the last hash of each range.
    ranges: BTreeMap<u64, Reached>,
    /// For a view, the position of each of its tables.
    pub tables: BTreeMap<TableId, Position>,
}

/// The state of a table that some keys have in the topic. At position 0, they have no row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reached {
    pub position: Position,
    /// The retention's cut-off there.
    pub retained_from: Micros,
    /// A fingerprint of what decides the bytes of a key.
    pub key_shape: u64,
}

record_structs! {
    Marker {
        resyncs: u64 = "resyncs",
        ranges: BTreeMap<u64, Reached> = "ranges",
        tables: BTreeMap<TableId, Position> = "tables",
    }
    Reached {
        position: Position = "position",
        retained_from: Micros = "retained_from",
        key_shape: u64 = "key_shape",
    }
}

impl Marker {
    pub fn new(resyncs: u64) -> Self {
        Self { resyncs, ranges: [(u64::MAX, Reached::default())].into(), tables: BTreeMap::new() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let marker =
            from_json::<Self>(text.as_bytes()).ok().filter(|it| it.ranges.contains_key(&u64::MAX));
        marker.ok_or_else(|| {
            Error::invalid("another program has changed the offsets of the sink's consumer group")
        })
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(String::from_utf8(to_json(self, FormatVersion::V2)?).expect("JSON is UTF-8"))
    }

    pub fn ranges(&self) -> Vec<(HashRange, Reached)> {
        let firsts = [0].into_iter().chain(self.ranges.keys().map(|last| last.wrapping_add(1)));
        firsts
            .zip(&self.ranges)
            .map(|(first, (&last, &reached))| (HashRange { first, last }, reached))
            .collect()
    }

    pub fn set(&mut self, hashes: HashRange, reached: Reached) {
        if let Some(before) = hashes.first.checked_sub(1) {
            let was = *self
                .ranges
                .range(before..)
                .next()
                .expect("the last range ends with the last hash")
                .1;
            self.ranges.insert(before, was);
        }
        self.ranges.retain(|last, _| !hashes.contains(*last));
        self.ranges.insert(hashes.last, reached);
        let all = Vec::from_iter(self.ranges.clone());
        for [(last, _), _] in all.array_windows().filter(|[own, next]| own.1 == next.1) {
            self.ranges.remove(last);
        }
    }
}
