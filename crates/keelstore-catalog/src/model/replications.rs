//! What the catalog keeps of a replication.

use keelstore_core::{CutOffs, Micros, Position, SourceId, TableId};

use super::delta::{ExportedFiles, ExportedSource, SnapshotDelta, TableIdentity};
use super::log::{CommitMark, Entry};
use super::secret::Password;

#[derive(Clone, Debug)]
pub struct ReplicationRecord {
    /// A replication is placed on a node like a source, so it has the same kind of id.
    pub id: SourceId,
    pub name: String,
    pub table: TableId,
    pub definition: ReplicationDefinition,
    pub state: ReplicationState,
    /// Raised by every change, which fences the commits that were prepared before it.
    pub generation: u64,
}

/// How far a replication has come.
#[derive(Clone, Debug, Default)]
pub struct ReplicationCursor {
    /// Counts the cursor's moves. Each move is conditional on the previous number.
    pub sequence: u64,
    /// The last delta that was made visible. `None` until there is one.
    pub applied: Option<AppliedDelta>,
    /// The delta whose splits are being staged.
    pub staging: Option<SnapshotDelta>,
    /// How often the whole table had to be copied again. `fresh_copy_cause` has the last reason.
    pub fresh_copies: u64,
    pub fresh_copy_cause: Option<String>,
}

/// What a replication must remember of the last delta that it made visible.
#[derive(Clone, Debug)]
pub struct AppliedDelta {
    /// The delta's position in the source's log.
    pub position: Position,
    pub mark: Option<CommitMark>,
    pub cut_offs: CutOffs,
    pub keys: u64,
    /// The source table's sources. They become the replica table's own when the replication ends.
    pub sources: Vec<ExportedSource>,
    /// The revision of the source table's schema.
    pub revision: u64,
    pub asked_at: Micros,
    pub is_last: bool,
    /// Whether every copied row has its [id](keelstore_core::RowId), so that a delete can find it.
    pub has_row_ids: bool,
}

/// What a replication's commit does besides appending its entries.
#[derive(Clone, Debug)]
pub enum Staging {
    /// Finishes a split, by recording the entry that has its rows. The cursor does not move.
    Add { split: u32, entry: Entry },
    /// Moves the cursor, and clears the staged splits. If `appends_them` is set, the commit's rows
    /// are those of the staged splits.
    Clear { next: Box<ReplicationCursor>, appends_them: bool, lists: FileLists },
}

/// How a delta changes the replicated sources' lists of files, which are stored beside the cursor.
#[derive(Clone, Debug, Default)]
pub struct FileLists {
    pub grown: Vec<ExportedFiles>,
    pub ended: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct SourcesAtHead {
    pub head: Position,
    /// The table's own sources, and those that a replication brought into it.
    pub sources: Vec<ExportedSource>,
}

impl ReplicationDefinition {
    pub fn passwords(&mut self) -> Vec<&mut Password> {
        match &mut self.upstream {
            Upstream::Table { server, .. } => server.password.iter_mut().collect(),
            Upstream::Backup { .. } => Vec::new(),
        }
    }
}

impl ReplicationRecord {
    /// The part that the catalog keeps as one record.
    pub(crate) fn stored_part(&self) -> (ReplicationDefinition, ReplicationState) {
        (self.definition.clone(), self.state.clone())
    }

    /// Whether the replication's table is still a replica table, that is, has not been promoted.
    pub fn owns_its_table(&self) -> bool {
        self.state != ReplicationState::Promoted
    }

    /// Whether `table` is this replication's replica table, or is to be replaced by it.
    pub fn claims(&self, table: TableId) -> bool {
        self.claimed().any(|id| id == table)
    }

    pub fn claimed(&self) -> impl Iterator<Item = TableId> {
        let replaces = self.definition.takeover.as_ref().and_then(|takeover| takeover.replaces);
        [self.table].into_iter().chain(replaces).filter(|_| self.owns_its_table())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicationDefinition {
    pub upstream: Upstream,
    pub identity: TableIdentity,
    /// A random id for this replication. The source keeps the rows of one delta for each reader.
    pub reader: u64,
    /// The pending rename of the replica table. `None` once the table has its final name.
    pub takeover: Option<Takeover>,
    /// Whether the replication must not make its table writable: either a restore asked for a
    /// read-only table, or PROMOTE has already made it writable once.
    pub stays_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Upstream {
    Table {
        server: RemoteServer,
        table: String,
    },
    /// Without a number, it is the folder's latest backup.
    Backup {
        url: String,
        number: Option<u64>,
    },
}

/// The name that a replica table gets once it is complete, and the table that is then dropped if it
/// still has that name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Takeover {
    pub name: String,
    pub replaces: Option<TableId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicationState {
    Running,
    Paused,
    Failed(String),
    Promoted,
}

/// Another deployment's URL, and the credentials to use there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteServer {
    pub url: String,
    pub user: Option<String>,
    pub password: Option<Password>,
}
