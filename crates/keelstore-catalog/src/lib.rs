//! The catalog: the one place that decides order. It stores each table's log, its checkpoints, the
//! cursors of its writers, and all definitions.
//!
//! From the bottom up:
//!
//! - `version` numbers the stored formats.
//! - `model` has what the catalog stores, as the rest of the program uses it.
//! - [`records`] has the stored form of each of those types, and the envelope around stored bytes.
//! - `interface` is the [`Catalog`] trait.
//! - `rules` has the decisions that both implementations share.
//! - `sqlite` serves one machine, and `postgres` a cluster. Each has its own migrations.

mod interface;
mod model;
mod postgres;
pub mod records;
mod rules;
mod sqlite;
mod version;

pub use interface::{Catalog, CatalogHeads, ExpiryLimits, NewCatalog, TableHead, until_settled};
pub use model::{
    Append, AppendOutcome, AppliedDelta, CatalogChange, CatalogTransaction, Checkpoint,
    CheckpointCommit, Commit, CommitMark, CommitResult, CounterStep, CursorReset, Definitions,
    DeltaSplit, Entry, ExportedFiles, ExportedSource, FileKind, FileLists, FileName, FileProgress,
    InputColumn, LogAction, LogEnd, LogEntry, MergeChecks, NodeRecord, Object, ObjectKind, Objects,
    Offsets, Origin, PUBLIC, Password, Payload, PayloadRange, Placement, Receipt, RecordMark,
    ReferencedFiles, Registry, RejectRecord, RemoteServer, ReplicaAssignment, ReplicaProgress,
    ReplicationCursor, ReplicationDefinition, ReplicationRecord, ReplicationState, Reshard, Role,
    RollupRecord, RowSizeStats, RunFile, Secret, SegmentRecord, ShardSet, Sharding, ShardingStage,
    SnapshotDelta, SourceCursor, SourceDefinition, SourceRecord, SourceState, SourcesAtHead,
    SplitLocation, Staging, Start, Stop, TABLES_FOLDER, TableIdentity, TableRecord, TableState,
    Takeover, TopicAddress, TransactionOutcome, TransformDefinition, Uncovered, Upstream, User,
    Users, View, WriterCursor, draft_name, draft_owner, stored_name, temporary_owner,
    temporary_schema,
};
pub use postgres::PostgresCatalog;
pub use sqlite::SqliteCatalog;
pub use version::FormatVersion;
