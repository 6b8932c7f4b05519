//! What the catalog keeps of a mirror: its definition, and how far it and each of its tables have come.

use std::collections::BTreeMap;

use keelstore_core::{ColumnType, Micros, SourceId};

use super::secret::Password;
use super::upstream::{Lsn, UpstreamName, UpstreamTable, Visibility};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MirrorRecord {
    /// A random id. A mirror is placed on a node like a source, so it has the same kind of id.
    pub id: SourceId,
    /// The mirror's schema has this name too.
    pub name: String,
    pub definition: MirrorDefinition,
    pub state: MirrorState,
    /// Raised by every change, which fences the commits that were prepared before it.
    pub generation: u64,
    /// The generation that the last RESYNC of all tables began.
    pub resync: u64,
    /// The same for single tables, by their stored names.
    pub table_resyncs: BTreeMap<String, u64>,
}

/// A table's name, or a column's, in parts. The part `*` matches any name.
pub type NamePattern = Vec<String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MirrorDefinition {
    /// It has no password.
    pub url: String,
    pub password: Option<Password>,
    /// With none, the mirror takes the tables of `publication`, or else those of `public`.
    pub tables: Vec<NamePattern>,
    pub exclude_tables: Vec<NamePattern>,
    pub exclude_columns: Vec<NamePattern>,
    /// A publication that someone else keeps. The mirror's own one has the name of its slot.
    pub publication: Option<String>,
    pub slot: String,
    pub clamps_infinity: bool,
    pub shards: Option<u32>,
    pub replicas: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MirrorState {
    Running,
    Paused,
    /// The text has the cause, and the statement that mends it.
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MirrorCursor {
    /// Counts the mirror's commits. Each is conditional on the one before.
    pub sequence: u64,
    /// The RESYNCs up to this generation have begun.
    pub generation: u64,
    /// The following tables have every transaction before this position. `None` until there is a slot.
    pub position: Option<Lsn>,
    /// The last of those transactions.
    pub last: Option<TransactionMark>,
    /// The server's system identifier and its timeline.
    pub server: Option<(u64, u32)>,
    /// The following tables have every transaction that had committed at this time.
    pub current_at: Option<Micros>,
}

impl MirrorCursor {
    /// The cursor of a mirror that a backup has brought back, until it runs. Its slot is still the original's.
    pub fn restored() -> Self {
        Self { sequence: 1, ..Self::default() }
    }
}

/// What tells a transaction from another one that a restored server writes at the same position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransactionMark {
    pub commit: Lsn,
    pub id: u32,
    pub time: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MirroredTable {
    /// The stored name of its table here.
    pub name: String,
    pub stage: Stage,
    /// The upstream table as it was when the table here got its present columns. Both have their
    /// columns in the same order.
    pub upstream: UpstreamTable,
    /// By the column's number.
    pub fallbacks: BTreeMap<u32, Fallback>,
    /// How often the table was copied again.
    pub resyncs: u64,
    /// Why it was last copied again.
    pub resync_cause: Option<String>,
}

/// The type that a column has here because a value did not fit its usual one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    /// It holds only while the upstream table has this oid, and the column this usual type.
    pub table: u32,
    pub usual: ColumnType,
    pub ty: ColumnType,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The slot must keep the log since `from`. A first copy commits as it goes, and records that in `done`.
    Copying {
        from: Lsn,
        done: Option<CopiedPart>,
    },
    /// The table has a copy, and the transactions before `from`. `seen` are those that the copy has
    /// too, which all lie before `until`. A copy that was resumed also has parts of later ones.
    CatchingUp {
        from: Lsn,
        until: Lsn,
        seen: Visibility,
        was_resumed: bool,
    },
    Following,
    /// With `is_upstream`, it starts again by itself once the upstream table has no problem.
    Stopped {
        cause: String,
        is_upstream: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopiedPart {
    /// The snapshot that the copy began with.
    pub seen: Visibility,
    /// The number of leading blocks of each relation that have been copied.
    pub blocks: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MirrorProgress {
    pub cursor: MirrorCursor,
    pub tables: BTreeMap<UpstreamName, MirroredTable>,
}

impl MirrorProgress {
    /// The position from which some table still needs the log.
    pub fn needs_log_from(&self) -> Lsn {
        let own = self.tables.values().filter_map(|table| match table.stage {
            Stage::Copying { from, .. } | Stage::CatchingUp { from, .. } => Some(from),
            Stage::Following | Stage::Stopped { .. } => None,
        });
        own.fold(self.cursor.position.unwrap_or_default(), Lsn::min)
    }
}

/// A mirror's progress marker. It commits if the mirror has this generation, and its cursor has the
/// sequence number before this one's.
#[derive(Clone, Debug)]
pub struct MirrorCommit {
    pub id: SourceId,
    pub generation: u64,
    pub cursor: MirrorCursor,
    /// The tables that have changed. `None` forgets one.
    pub tables: BTreeMap<UpstreamName, Option<MirroredTable>>,
}
