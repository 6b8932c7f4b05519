//! The path of a row, from a checked event to a checkpoint and back after a restart.
//!
//! - A table is a pure function of its `log`.
//! - A progress marker commits in the same `catalog` transaction as the data that it covers.
//!
//! Writers and each `source` append to the log. One task for each table does the `fold` and
//! answers reads. A `checkpoint` writes `segment`s, after which `collect` deletes what is no longer
//! needed. In a `cluster` the shards lie on several nodes, and a `read` pins them at one position.
//! A `round` is what has changed since a position, for a `replication` or a `backup`.
//! All I/O, time and chance come from the [`World`].

mod backup;
mod batches;
mod body;
pub mod catalog;
mod checkpoint;
mod cluster;
mod collect;
mod engine;
mod figures;
mod files;
mod fold;
mod health;
pub mod local;
pub mod log;
mod memory;
mod node;
mod read;
mod replication;
mod round;
mod seal;
mod segment;
mod settings;
mod source;
mod statements;
mod table;
mod users;
mod vacuum;
pub mod world;

pub use backup::BackedUp;
pub use checkpoint::{Checkpoint, Contents, SegmentRecord};
pub use cluster::{Holder, Move, NodeRecord, Placement, Progress};
pub use engine::{
    Attempts, CopyOptions, Engine, Names, NodeState, NodeStatus, ReplicaState, ReplicaStatus,
};
pub use figures::{Counts, Figures};
pub use files::FileName;
pub use fold::{Reading, ShardReading};
pub use log::{Write, commit_together};
pub use memory::{Memory, Reservation, Use};
pub use read::{
    Answer, Ask, KeyColumns, Piece, Pinned, SegmentStatus, ShardCheck, ShardStatus, to_keys,
};
pub use replication::{
    ReplicationDefinition, ReplicationState, ReplicationStatus, Takeover, Upstream,
};
pub use round::{CarriedFiles, CarriedSource, Lineage, Round};
pub use seal::FORMAT_VERSION;
pub use settings::Settings;
pub use source::{
    InputColumn, Origin, PartitionStatus, Preview, Previewed, ResetTo, SourceDefinition,
    SourceState, SourceStatus, Start, Stop, TransformDefinition,
};
pub use statements::{RunningStatement, StatementStatus, Stopper};
pub use table::Table;
pub use users::{Role, User, Users};
pub use world::World;
