//! A table's data model, with no I/O: schemas, events, merge rules, the key index and shard state.
//!
//! [`Events`] are checked against a [`Schema`], split by key hash, and applied to a [`Shard`]. A
//! shard keeps its rows in immutable [`Chunk`]s and hands out [`Snapshot`]s of them. The chunks of
//! a [`Segment`] are loaded through that trait, which the storage layer implements.

mod bucket;
mod builder;
mod changed_rows;
mod chunk;
mod chunk_ref;
mod dictionary;
mod difference;
mod digest;
mod encoding;
mod environment;
mod error;
mod events;
mod export;
mod gather;
mod growth;
mod ids;
mod index;
mod key;
pub mod limits;
mod row_search;

mod index_search;
mod merge;
mod modifier;
mod overlay;
mod probe;
mod recut;
mod retype;
mod rewrite;
mod rollup;
mod schema;
mod secondary;
mod segment;
mod shard;
mod shard_state;
mod size;
mod sketch;
mod snapshot;
mod types;
mod value;
mod widen;

pub use bucket::{Grain, PartitionBy};
pub use builder::ColumnBuilder;
pub use changed_rows::{ChangedRows, Extent};
pub use chunk::{Chunk, Layout, RowId, Zone};
pub use chunk_ref::{ChunkRef, Columns, StoredChunk};
pub use dictionary::DictionaryText;
pub use difference::Difference;
pub use digest::Digest;
pub use encoding::{is_encoding_of, plain};
pub use environment::{Clock, Pool, Random};
pub use error::{Error, ErrorKind, Result, SqlState, TextPosition, Violation};
pub use events::{Draft, Events, Given, Op, ShardEvents};
pub use export::{Split, check_rows, route_rows};
pub use growth::{FULL, Growth};
pub use ids::{ColumnId, Micros, Position, SegmentId, ShardId, SourceId, TableId};
pub use index::INDEX_BYTES_PER_KEY;
pub use key::{HashRange, Keys};

pub use index_search::{Hits, IndexCondition, IndexOrder, IndexSearch, IndexedParts};
pub use merge::CommittedBatch;
pub use modifier::{CHAR_LENGTH_MAX, EnumType, Modifier};
pub use overlay::Overlay;
pub use probe::Probe;
pub use recut::ShardRows;
pub use retype::{Conversion, Retyping};
pub use rewrite::Rewrite;
pub use rollup::{
    Amount, Family, Merge, Pages, Progress, Run, RunPiece, Summarizers, Summing, Tally,
    read_amounts, write_amount,
};
pub use row_search::RowSearch;
pub use schema::{
    Column, ColumnDefault, Constraint, Identity, Late, MergeRule, RESERVED_NAMES, ROW_ID, Schema,
    Sequence, TableDefinition, Upsert, WriteTime,
};
pub use schema::{Command, Condition, Policy, RowSecurity};
pub use schema::{IndexDefinition, IndexExpression, IndexExpressions, IndexPart, IndexSource};
pub use schema::{JoinedTable, LiveView, Materialization, Mirrored, MirroredState};
pub use secondary::{IndexKey, KeyRange};
pub use segment::{Reader, Segment, Summary, SummaryBuilder};
pub use shard::{Rejected, Shard, ShardSizes};
pub use shard_state::{CutOffs, Lifted, ShardState};
pub use sketch::Sketch;
pub use snapshot::{Part, Snapshot, check_segments, segments_of};
pub use types::{ColumnType, DAYS_RANGE, MICROS_PER_DAY, MICROS_RANGE};
pub use value::Value;
