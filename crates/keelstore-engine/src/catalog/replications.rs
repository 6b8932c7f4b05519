//! What the catalog keeps of a replication.

use keelstore_core::{CutOffs, Micros, Position, SourceId, TableId};
use serde::{Deserialize, Serialize};

use crate::log::Entry;
use crate::{CarriedFiles, CarriedSource, ReplicationDefinition, ReplicationState, Round};

#[derive(Clone, Debug)]
pub struct ReplicationRecord {
    /// It is placed as a source is, and has an id of the same kind.
    pub id: SourceId,
    pub name: String,
    pub table: TableId,
    pub definition: ReplicationDefinition,
    pub state: ReplicationState,
    /// Raised by every change, which fences the commits that were prepared before it.
    pub generation: u64,
}

/// How far a replication has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicationCursor {
    /// Counts its moves; each is conditional on the one before.
    pub sequence: u64,
    /// `None` until the first round is visible.
    pub shown: Option<Shown>,
    /// The round whose splits are being staged.
    pub staging: Option<Round>,
    /// How often it has had to copy the whole table again, and why it last did.
    pub fresh_copies: u64,
    pub fresh_copy_cause: Option<String>,
}

/// What must be remembered of the last round that is visible.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shown {
    /// In the source's log.
    pub position: Position,
    pub(crate) cut_offs: CutOffs,
    pub(crate) keys: u64,
    /// They become the table's own when the replication ends.
    pub sources: Vec<CarriedSource>,
    /// Of the source's schema.
    pub(crate) revision: u64,
    pub(crate) asked_at: Micros,
    pub(crate) is_last: bool,
}

/// What a replication's commit does besides appending its entries.
#[derive(Clone, Debug)]
pub enum Staging {
    /// Finishes a split, by recording the entry that has its rows. The cursor stays.
    Add { split: u32, entry: Entry },
    /// Moves the cursor, and forgets the staged splits. If `appends_them`, the commit's rows are
    /// theirs.
    Clear { next: Box<ReplicationCursor>, appends_them: bool, lists: FileLists },
}

/// How a round changes the carried sources' lists of files, which lie beside the cursor.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FileLists {
    pub grown: Vec<CarriedFiles>,
    pub ended: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Carried {
    pub head: Position,
    /// Its own, and those that came with a replication into it.
    pub sources: Vec<CarriedSource>,
}

impl ReplicationRecord {
    /// Whether its table is still a copy.
    pub fn owns_its_table(&self) -> bool {
        self.state != ReplicationState::Promoted
    }

    /// Whether this table is its copy, or is to be replaced by that.
    pub(crate) fn claims(&self, table: TableId) -> bool {
        let replaces = self.definition.takeover.as_ref().and_then(|takeover| takeover.replaces);
        self.owns_its_table() && (self.table == table || replaces == Some(table))
    }
}
