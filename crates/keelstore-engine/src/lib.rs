//! The path of a row, from a checked event to a query's snapshot.
//!
//! - A table is a pure function of its log.
//! - A progress marker commits in the same catalog transaction as the data that it covers.
//!
//! The modules are layers, and each imports only from those before it:
//!
//! 1. `runtime`: settings, the memory budget, admission control, and a node's view of its cluster.
//! 2. `wal`: a write is encoded, stored, and committed to its table's write-ahead log.
//! 3. `apply`: each table's applier merges the log into its shards, and schedules checkpoints.
//! 4. `read`: a query pins a snapshot of every shard at one log position, on one or more nodes.
//! 5. `commit`: a write that depends on rows is checked against them, and then committed.
//! 6. `table`: a table under one name and schema, as writers and readers see it.
//! 7. `source`, `replication`, `mirror`, `sink`, `cluster` and `maintenance`, which do not import each other.
//! 8. `api`: the [`Engine`], which runs whatever the catalog defines, and [`local`], which builds
//!    its [`World`] on a real machine.
//!
//! All I/O, time and randomness come from the [`World`], so the simulator runs this same code.

mod api;
mod apply;
mod cluster;
mod commit;
mod history;
pub mod local;
mod maintenance;
mod mirror;
mod read;
mod replication;
mod runtime;
mod sink;
mod source;
mod table;
mod wal;

pub use api::{
    Attempts, BackupOptions, BackupStatus, DroppedTable, Engine, LiveViewOf, Names, NodeState,
    NodeStatus, ReplicaState, ReplicaStatus, ReplicationOptions, Savepoint, SinkStatus,
    TemporarySchema, Transaction, Vacuumed,
};
pub use apply::{LocalRows, NotReady, Rollup, ShardSnapshot, TableSnapshot};
pub use cluster::ReplicaMove;
pub use history::{HistoryReach, Moment};
pub use keelstore_storage::CacheMetrics;
pub use mirror::{MirrorStatus, MirroredTableStatus};
pub use read::{
    KeyColumns, NodePin, PinnedRead, ReadView, ReplicaCheck, RollupStatus, SegmentStatus,
    ShardStatus, to_keys,
};
pub use replication::{BackupSummary, CheckedBackup, KeptBackup, ReplicationStatus};
pub use runtime::{
    Archive, Database, DatabaseSnapshot, Databases, Fetched, IcebergCatalog, IcebergVersion,
    Keyring, Lineage, Listed, Location, Locations, LogPiece, LogStream, Member, Memory, MemoryUse,
    PartitionBounds, PeerReply, Peers, Pieces, Producer, RemoteServers, Reservation,
    RunningStatement, Settings, SlotStatus, StatementCanceller, StatementStatus, Streams, Survey,
    TableCounters, TableMetrics, Topic, TopicReader, TopicRecord, TopicState, Transforms, Upload,
    ViewReader, ViewState, World,
};
pub use source::{PartitionStatus, Preview, PreviewRow, ResetTo, SourceStatus};
pub use table::Table;
pub use wal::{FailedEvent, Write, decode_shard_events, decode_shard_rows};
