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
    Append, AppendOutcome, AppliedDelta, ArchivedLog, BackupRecord, CatalogChange,
    CatalogTransaction, Checkpoint, CheckpointCommit, Commit, CommitMark, CommitResult, CopiedPart,
    CounterStep, CursorReset, Definitions, DeltaSplit, DroppedName, EVERYONE, Entry, ExportedFiles,
    ExportedSource, Fallback, FileKind, FileLists, FileName, FileProgress, Grant, GrantedColumn,
    HistoryBase, HistoryChange, HistoryFilter, HistoryPage, HistoryPiece, IcebergTarget,
    InputColumn, KafkaTarget, Limits, LogAction, LogEnd, LogEntry, Lsn, MergeChecks, MirrorCommit,
    MirrorCursor, MirrorDefinition, MirrorProgress, MirrorRecord, MirrorState, MirroredTable,
    NamePattern, NodeRecord, Object, ObjectKind, Objects, Offsets, Origin, PUBLIC, Password,
    Payload, PayloadRange, Placement, Privilege, Privileges, ProtoDefinition, Receipt, RecordMark,
    ReferencedFiles, Registry, RejectRecord, RemoteServer, ReplicaAssignment, ReplicaProgress,
    ReplicationCursor, ReplicationDefinition, ReplicationRecord, ReplicationState, Reshard,
    RestCatalog, Rights, Role, RollupRecord, RowSizeStats, RunFile, Secret, Securable,
    SegmentRecord, ShardSet, Sharding, ShardingStage, SinkProgress, SinkRecord, SinkState,
    SinkTarget, SinkView, SnapshotDelta, SourceCursor, SourceDefinition, SourceProgress,
    SourceRecord, SourceState, SourcesAtHead, SplitLocation, Stage, Staging, Start, Stop,
    TABLES_FOLDER, TableIdentity, TableRecord, TableState, Takeover, Token, TopicAddress,
    TransactionMark, TransactionOutcome, TransformDefinition, Uncovered, Upstream, UpstreamColumn,
    UpstreamName, UpstreamPart, UpstreamTable, UpstreamTables, User, Users, View, Visibility,
    WriterCursor, authenticates, draft_name, draft_owner, roles_of, stored_name, temporary_owner,
    temporary_schema,
};
pub use postgres::{PostgresCatalog, server_end_point, take_tls_options};
pub use sqlite::SqliteCatalog;
pub use version::FormatVersion;
