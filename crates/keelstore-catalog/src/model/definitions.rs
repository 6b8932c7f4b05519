//! The definitions of tables, views, sources, replications, mirrors and users, and the changes to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Schema, SourceId, TableId};

use super::checkpoint::Reshard;
use super::delta::ExportedSource;
use super::objects::{Object, ObjectKind, Objects, View};
use super::placement::Placement;
use super::privileges::{Privileges, Securable};
use super::replications::{
    ReplicationCursor, ReplicationDefinition, ReplicationRecord, ReplicationState,
};
use super::secret::Password;

use super::mirrors::MirrorRecord;
use super::sinks::SinkRecord;
use super::source_definition::SourceDefinition;
use super::sources::{CursorReset, SourceCursor, SourceRecord, SourceState};
use super::tables::Tables;
use super::users::{User, Users};

#[derive(Clone, Debug, Default)]
pub struct Definitions {
    pub revision: u64,
    pub tables: Tables,
    pub views: BTreeMap<String, View>,
    pub objects: Objects,
    pub sources: Vec<SourceRecord>,
    pub replications: Vec<ReplicationRecord>,
    pub mirrors: Vec<MirrorRecord>,
    pub users: Users,
    pub placement: Arc<Placement>,
}

impl Definitions {
    /// The change that gives an object these privileges, unless it has them.
    pub fn privileges_change(&self, object: &Securable, next: Privileges) -> Option<CatalogChange> {
        let (kind, name) = (ObjectKind::Privileges, object.key());
        let next = (next != **object.initial()).then(|| Object::Privileges(Arc::new(next)));
        let was = self.objects.get(kind, &name).cloned();
        (was != next).then_some(CatalogChange::SetObject { kind, name, was, next })
    }
}

/// Longer than any name that a user can give.
const DRAFT_NAME_BYTES: usize = NAME_BYTES_MAX + 2;

/// The name of a **draft**: a table that a transaction has created and not committed. The commit
/// renames it. `owner` is a pin that stays open for as long as the transaction.
pub fn draft_name(owner: u64) -> String {
    format!("{owner:0DRAFT_NAME_BYTES$}")
}

/// The inverse of [`draft_name`]. Returns `None` for the name of any other table.
pub fn draft_owner(name: &str) -> Option<u64> {
    name.parse().ok().filter(|_| name.len() == DRAFT_NAME_BYTES)
}

#[derive(Clone, Debug)]
pub enum CatalogChange {
    CreateTable {
        name: String,
        schema: Arc<Schema>,
    },
    /// Renames tables atomically. Each item is a table, the name that it must still have, and its
    /// new name.
    RenameTables(Vec<(TableId, String, String)>),
    /// Drops a table, which must still have this name. Without `cascade`, a table that has sources
    /// or is a replica table is refused.
    DropTable {
        id: TableId,
        name: String,
        cascade: bool,
    },
    CreateView {
        name: String,
        view: View,
        or_replace: bool,
    },
    DropView {
        name: String,
    },
    /// Creates, alters or drops an object, if it still equals `was`. `None` means no such object. With
    /// `next` equal to `was`, it makes sure that a transaction's schema or type is still there.
    SetObject {
        kind: ObjectKind,
        name: String,
        was: Option<Object>,
        next: Option<Object>,
    },
    CreateSource {
        name: String,
        table: TableId,
        definition: SourceDefinition,
        state: SourceState,
        cursor: SourceCursor,
    },
    /// Alters a source, if its generation is still that of the record.
    AlterSource(SourceRecord, Option<CursorReset>),
    /// Alters a source likewise, and gives it an earlier cursor.
    RewindSource(SourceRecord, Box<SourceCursor>),
    DropSource {
        id: SourceId,
        name: String,
    },
    /// Creates a replication together with its table.
    CreateReplication {
        name: String,
        table: String,
        schema: Arc<Schema>,
        definition: ReplicationDefinition,
        state: ReplicationState,
    },
    /// Alters a replication, if its generation is still that of the record. `TakeOver` and
    /// `EndReplication` have the same condition.
    AlterReplication(ReplicationRecord),
    /// Renames the replication's table to `name`. The table that it `replaces` is dropped, and must
    /// still have that name.
    TakeOver {
        replication: ReplicationRecord,
        name: String,
        replaces: Option<TableId>,
    },
    /// Ends a replication, if its cursor is at the sequence number before `next`'s. It moves the
    /// cursor, discards the staged splits, and creates these sources on the table, paused.
    EndReplication {
        replication: ReplicationRecord,
        next: Box<ReplicationCursor>,
        sources: Vec<ExportedSource>,
        is_dropped: bool,
    },
    /// Creates a mirror if the record's generation is 0. Otherwise it replaces the generation before.
    SetMirror(MirrorRecord),
    /// Drops a mirror, if its generation is still that of the record.
    DropMirror(MirrorRecord),
    /// Creates, alters or drops a user, if the user still equals `was`. `None` means no such user.
    SetUser {
        name: String,
        was: Option<User>,
        next: Option<User>,
    },
    Reshard(Arc<Reshard>),
    /// Replaces the placement, if the new revision is one more than the current one.
    Place(Placement),
    ForgetNode(String),
}

impl CatalogChange {
    pub fn set_sink(name: &str, was: Option<SinkRecord>, next: Option<SinkRecord>) -> Self {
        let [was, next] = [was, next].map(|sink| sink.map(|it| Object::Sink(Box::new(it))));
        Self::SetObject { kind: ObjectKind::Sink, name: name.to_owned(), was, next }
    }

    /// Whether the change can be part of a [`CatalogTransaction`](super::CatalogTransaction).
    pub fn is_transactional(&self) -> bool {
        matches!(
            self,
            Self::RenameTables(_)
                | Self::DropTable { .. }
                | Self::CreateView { .. }
                | Self::DropView { .. }
                | Self::SetObject { .. }
                | Self::CreateSource { .. }
                | Self::AlterSource(_, None)
                | Self::RewindSource(..)
                | Self::DropSource { .. }
                | Self::SetMirror(_)
                | Self::DropMirror(_)
                | Self::SetUser { .. }
        )
    }

    /// The passwords that the change stores.
    pub fn passwords(&mut self) -> Vec<&mut Password> {
        match self {
            Self::CreateSource { definition, .. }
            | Self::AlterSource(SourceRecord { definition, .. }, _)
            | Self::RewindSource(SourceRecord { definition, .. }, _) => definition.passwords(),
            Self::CreateReplication { definition, .. }
            | Self::AlterReplication(ReplicationRecord { definition, .. })
            | Self::TakeOver { replication: ReplicationRecord { definition, .. }, .. }
            | Self::EndReplication { replication: ReplicationRecord { definition, .. }, .. } => {
                definition.passwords()
            }
            Self::SetMirror(mirror) => mirror.definition.password.iter_mut().collect(),
            Self::SetObject { next: Some(Object::Sink(sink)), .. } => sink.target.passwords(),
            _ => Vec::new(),
        }
    }
}
