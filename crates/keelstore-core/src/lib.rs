//! What a table holds, with no I/O: schemas, events, merge rules, the key index and shard state.
//!
//! [`Events`] are checked against a [`Schema`], split by key hash, and folded into a [`Shard`].
//! A shard keeps its rows in immutable [`Chunk`]s and hands out [`Snapshot`]s of them.

mod bucket;
mod builder;
mod chunk;
mod coded;
mod copy;
mod digest;
mod error;
mod events;
mod form;
mod gather;
mod ids;
mod index;
mod key;
pub mod limits;
mod merge;
mod rewrite;
mod schema;
mod shard;
mod size;
mod sketch;
mod snapshot;
mod sql_state;
mod types;
mod value;
mod versions;

pub use bucket::{Grain, PartitionBy};
pub use builder::ColumnBuilder;
pub use chunk::{Chunk, Layout};
pub use coded::Coded;
pub use copy::{Split, check_rows, route_rows};
pub use digest::Digest;
pub use error::{Error, ErrorKind, Result, TextPosition};
pub use events::{Draft, Events, Given, Numbered, Op, Violation};
pub use form::plain;
pub use ids::{ColumnId, Micros, Position, SegmentId, ShardId, SourceId, TableId};
pub use index::INDEX_BYTES_PER_KEY;
pub use key::{HashRange, Keys};
pub use merge::Stamped;
pub use rewrite::Rewrite;
pub use schema::{
    Column, ColumnDefault, Late, MergeRule, Schema, TableDefinition, Upsert, WriteTime,
};
pub use shard::{CutOffs, Lifted, Rejected, Shard, ShardState};
pub use sketch::Sketch;
pub use snapshot::{Home, Part, Snapshot};
pub use sql_state::SqlState;
pub use types::{ColumnType, DAYS_RANGE, MICROS_PER_DAY, MICROS_RANGE};
pub use value::Value;
