//! What the catalog stores, in the form that the rest of the program works with.
//!
//! These types can be renamed and reshaped freely. Their stored forms are in `records`.

mod checkpoint;
mod commit;
mod definitions;
mod delta;
mod files;
mod history;
mod log;
mod mirrors;
mod nodes;
mod objects;
mod placement;
mod privileges;
mod replications;
mod rights;
mod secret;
mod sharding;
mod sinks;
mod source_definition;
mod sources;
mod tables;
mod upstream;
mod users;

pub use checkpoint::{
    Checkpoint, CheckpointCommit, Reshard, RollupRecord, RunFile, SegmentRecord, TableState,
    Uncovered,
};
pub use commit::{
    Append, AppendOutcome, CatalogTransaction, Commit, CommitResult, MergeChecks, Receipt,
    TransactionOutcome, WriterCursor,
};
pub use definitions::{CatalogChange, Definitions, draft_name, draft_owner};
pub use delta::{
    DeltaSplit, ExportedFiles, ExportedSource, SnapshotDelta, SplitLocation, TableIdentity,
};
pub(crate) use files::is_recent_epoch;
pub use files::{FileKind, FileName, ReferencedFiles, TABLES_FOLDER};
pub use history::{
    ArchivedLog, HistoryBase, HistoryChange, HistoryFilter, HistoryPage, HistoryPiece,
};
pub use log::{
    CommitMark, Entry, LogAction, LogEnd, LogEntry, Payload, PayloadRange, RejectRecord,
};
pub use mirrors::{
    CopiedPart, Fallback, MirrorCommit, MirrorCursor, MirrorDefinition, MirrorProgress,
    MirrorRecord, MirrorState, MirroredTable, NamePattern, Stage, TransactionMark,
};
pub use nodes::{NodeRecord, ReplicaProgress, RowSizeStats};
pub use objects::{
    BackupRecord, CounterStep, Object, ObjectKind, Objects, PUBLIC, View, stored_name,
    temporary_owner, temporary_schema,
};
pub use placement::{Placement, ReplicaAssignment};
pub use privileges::{EVERYONE, Grant, GrantedColumn, Privilege, Privileges, Securable};
pub use replications::{
    AppliedDelta, FileLists, RemoteServer, ReplicationCursor, ReplicationDefinition,
    ReplicationRecord, ReplicationState, SourcesAtHead, Staging, Takeover, Upstream,
};
pub use rights::Rights;
pub use secret::{Password, Secret};
pub use sharding::{ShardSet, Sharding, ShardingStage};
pub use sinks::{
    IcebergTarget, KafkaTarget, RestCatalog, SinkProgress, SinkRecord, SinkState, SinkTarget,
    SinkView,
};
pub use source_definition::{
    InputColumn, Offsets, Origin, ProtoDefinition, Registry, SourceDefinition, Start, Stop,
    TopicAddress, TransformDefinition,
};
pub(crate) use sources::file_list;
pub use sources::{
    CursorReset, FileProgress, RecordMark, SourceCursor, SourceProgress, SourceRecord, SourceState,
};
pub use tables::{DroppedName, TableRecord, Tables};
pub use upstream::{
    Lsn, UpstreamColumn, UpstreamName, UpstreamPart, UpstreamTable, UpstreamTables, Visibility,
};
pub use users::{Limits, Role, Token, User, Users, authenticates, roles_of};
