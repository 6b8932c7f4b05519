//! The interface that turns a source's records into its table's events, when their columns differ.

use keelstore_core::{Column, ColumnType, Draft, Micros, Result, Violation};

use crate::Epoch;

pub trait Transform: Send + Sync {
    fn inputs(&self) -> &Inputs;
    /// The inputs that a column of the table is computed from.
    fn reads(&self, column: usize) -> &[usize];
    /// Whether the transform gives a value to this column of the table.
    fn writes(&self, column: usize) -> bool;

    /// Transforms records into events. `records` has a column for each input, and then one for each
    /// metadata item. The outcome for a record must not depend on any other record. `bare` lists,
    /// in order, the deletes that have no version.
    fn apply(&self, records: &Draft, bare: &[u32], now: Micros) -> Result<Transformed>;
}

pub struct Inputs {
    pub columns: Vec<Column>,
    /// The timestamp unit of each column, if it has its own.
    pub epochs: Vec<Option<Epoch>>,
    /// The columns that the table's key is computed from.
    pub key: Vec<usize>,
    /// The columns that WHERE or `_op` reads.
    pub deciding: Vec<usize>,
    pub metadata: Vec<Metadata>,
}

/// What a stream tells of a record besides its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metadata {
    Key,
    Timestamp,
    Partition,
    Offset,
    Topic,
    Headers,
}

impl Metadata {
    pub const ALL: [(&str, ColumnType, Self); 6] = [
        ("_key", ColumnType::Text, Self::Key),
        ("_timestamp", ColumnType::TimestampTz, Self::Timestamp),
        ("_partition", ColumnType::Int, Self::Partition),
        ("_offset", ColumnType::BigInt, Self::Offset),
        ("_topic", ColumnType::Text, Self::Topic),
        ("_headers", ColumnType::Jsonb, Self::Headers),
    ];
}

pub struct Transformed {
    /// The events, in the table's columns.
    pub draft: Draft,
    /// For each event of `draft`, in order, the record that it came from.
    pub origins: Vec<u32>,
    /// The records that failed, by record index. Records that are neither here nor in `origins`
    /// were filtered out.
    pub violations: Vec<Violation>,
}
