//! Generates random arguments for catalog calls. Most match the catalog's current state, and some
//! are slightly out of date.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use keelstore_catalog::{
    Append, AppliedDelta, ArchivedLog, Catalog, CatalogChange, Checkpoint, CheckpointCommit,
    Commit, CursorReset, Definitions, Entry, ExpiryLimits, ExportedFiles, ExportedSource, FileKind,
    FileLists, FileName, FileProgress, FormatVersion, HistoryBase, HistoryChange, HistoryPiece,
    LogAction, LogEnd, MergeChecks, MirrorCommit, MirrorCursor, MirrorRecord, MirrorState,
    MirroredTable, NodeRecord, Object, Origin, Placement, RejectRecord, ReplicationCursor,
    ReplicationDefinition, ReplicationRecord, ReplicationState, Role, Secret, ShardSet,
    SourceCursor, SourceDefinition, SourceState, Stage, Staging, TableIdentity, TableState,
    Upstream, User, WriterCursor,
};
use keelstore_core::{
    Column, ColumnId, ColumnType, Micros, Position, Schema, ShardId, SourceId, TableDefinition,
    TableId,
};

use crate::catalogs::log::entry;

pub struct Calls {
    pub random: Rng,
    definitions: Option<Definitions>,
    tables: BTreeMap<TableId, TableState>,
    sources: BTreeMap<SourceId, SourceCursor>,
    replications: BTreeMap<SourceId, ReplicationCursor>,
    mirrors: BTreeMap<SourceId, MirrorCursor>,
    /// The last sequence number of each writer.
    writers: BTreeMap<(TableId, u64), u64>,
}

fn files_source() -> SourceDefinition {
    SourceDefinition::new(Origin::Files { url: "folder".to_owned(), format: None })
}

impl Calls {
    pub fn new(seed: u64) -> Self {
        let (definitions, tables, sources, replications, mirrors, writers) = Default::default();
        Self {
            random: Rng::with_seed(seed),
            definitions,
            tables,
            sources,
            replications,
            mirrors,
            writers,
        }
    }

    pub async fn observe(&mut self, definitions: Definitions, catalog: &dyn Catalog) {
        for table in definitions.tables.iter() {
            self.tables.insert(table.id, catalog.table_state(table.id).await.unwrap());
        }
        for source in &definitions.sources {
            self.sources.insert(source.id, catalog.source_cursor(source.id).await.unwrap());
        }
        for replication in &definitions.replications {
            let (cursor, _) = catalog.replication_cursor(replication.id).await.unwrap();
            self.replications.insert(replication.id, cursor);
        }
        for mirror in &definitions.mirrors {
            self.mirrors
                .insert(mirror.id, catalog.mirror_progress(mirror.id).await.unwrap().cursor);
        }
        self.definitions = Some(definitions);
    }

    fn all(&self) -> Definitions {
        self.definitions.clone().unwrap()
    }

    fn is_rare(&mut self) -> bool {
        self.random.u8(..10) == 0
    }

    /// Usually returns `right`, and occasionally a number that is off by one.
    fn near(&mut self, right: u64) -> u64 {
        if self.is_rare() { (right + self.random.u64(..3)).saturating_sub(1) } else { right }
    }

    /// Returns a name from a set so small that names collide.
    fn name(&mut self) -> String {
        self.random.char('a'..='e').to_string()
    }

    fn path(&mut self) -> String {
        format!("é'\"/{}", self.random.u64(..))
    }

    /// Usually returns a table that exists, and otherwise one that has existed.
    pub fn table(&mut self) -> TableId {
        let live = self
            .random
            .choice(Vec::from_iter(self.all().tables.iter().cloned()))
            .filter(|_| !self.is_rare());
        let past = self.random.choice(self.tables.keys().copied());
        live.map(|table| table.id).or(past).unwrap_or(TableId(0))
    }

    pub fn source(&mut self) -> SourceId {
        self.random.choice(self.sources.keys().copied()).unwrap_or(SourceId(0))
    }

    pub fn replication(&mut self) -> SourceId {
        self.random.choice(self.replications.keys().copied()).unwrap_or(SourceId(0))
    }

    pub fn key(&mut self) -> (String, u128) {
        (self.name(), u128::MAX - self.random.u128(..2))
    }

    pub fn epoch(&self, table: TableId) -> u64 {
        self.tables.get(&table).map_or(0, |state| state.epoch)
    }

    fn table_name(&mut self, id: TableId) -> String {
        let table = self.all().tables.get(id).cloned();
        table.filter(|_| !self.is_rare()).map_or_else(|| self.name(), |table| table.name)
    }

    /// The schema of a new table, which may need a newer format. The engine checks that itself
    /// before it commits an ALTER or publishes a checkpoint.
    fn schema(&mut self) -> Arc<Schema> {
        let ty = if self.is_rare() { ColumnType::Jsonb } else { ColumnType::Int };
        schema_of(ty, 0)
    }

    fn file(&mut self, table: TableId, kind: FileKind) -> FileName {
        let age = if self.is_rare() { 2 } else { self.random.u64(..2) };
        FileName {
            table,
            epoch: self.epoch(table).saturating_sub(age),
            unique: self.random.u64(..),
            kind,
        }
    }

    fn rejects(&mut self) -> Vec<RejectRecord> {
        let count = if self.is_rare() { 2 } else { 0 };
        let reject = |_| RejectRecord {
            origin: self.name(),
            at: Micros(self.random.i64(..100)),
            error: self.path(),
            record: "\0".to_owned(),
        };
        (0..count).map(reject).collect()
    }

    fn entry(&mut self, table: TableId) -> Entry {
        let file = self.random.bool().then(|| self.file(table, FileKind::Payload));
        let events = entry(self.random.u64(..), file);
        let action = match self.random.u8(..8) {
            0 => LogAction::Truncate,
            1 => LogAction::Expire { before: Micros(self.random.i64(0..200)) },
            _ => return events,
        };
        Entry { action, inline: Default::default(), ..events }
    }

    fn source_cursor(&mut self, table: TableId) -> Option<WriterCursor> {
        let source = self.all().sources.into_iter().find(|source| source.table == table)?;
        let (mut next, finished) = (self.sources[&source.id].clone(), self.random.bool());
        next.sequence = self.near(next.sequence + 1);
        next.offsets.insert(self.random.i32(0..2), self.random.i64(0..9));
        next.files += u64::from(finished);
        next.file = (!finished).then(|| FileProgress {
            path: self.path(),
            version: self.name(),
            records: 1,
        });
        let (generation, finished) = (self.near(source.generation), finished.then(|| self.path()));
        Some(WriterCursor::Source { id: source.id, generation, next: Box::new(next), finished })
    }

    fn replication_cursor(&mut self, table: TableId) -> Option<WriterCursor> {
        let record = self.all().replications.into_iter().find(|it| it.table == table)?;
        let sequence = self.near(self.replications[&record.id].sequence);
        let staging = if self.random.bool() {
            let file = self.file(table, FileKind::Payload);
            Staging::Add {
                split: self.random.u32(..3),
                entry: entry(self.random.u64(..), Some(file)),
            }
        } else {
            let source = |name: &str| ExportedSource {
                name: format!("{name}{}", record.id),
                definition: files_source(),
                cursor: SourceCursor { sequence: 3, files: 4, ..SourceCursor::default() },
                list: name.to_owned(),
            };
            let applied = AppliedDelta {
                position: Position(sequence),
                cut_offs: Default::default(),
                keys: 0,
                sources: vec![source("a"), source("b")],
                revision: 0,
                asked_at: Micros(0),
                is_last: false,
                has_row_ids: true,
                mark: None,
            };
            let next = ReplicationCursor {
                sequence: sequence + 1,
                applied: Some(applied),
                ..Default::default()
            };
            let (length, paths) = (self.random.u64(1..4), [self.path(), self.name()].into());
            let grown = vec![ExportedFiles { list: self.name(), length, paths }];
            let lists = FileLists { grown, ended: vec![self.name()] };
            Staging::Clear { next: Box::new(next), appends_them: self.random.bool(), lists }
        };
        let generation = self.near(record.generation);
        Some(WriterCursor::Replication { id: record.id, generation, sequence, staging })
    }

    /// Generates an append. `is_alone` is false in a commit to several tables, which has no cursors
    /// and alters nothing.
    fn append(&mut self, table: TableId, is_alone: bool) -> Append {
        let record = self.all().tables.get(table).cloned();
        let revision = self.near(record.map_or(0, |record| record.schema.revision));
        let mut entries: Vec<_> = (0..self.random.u8(..3)).map(|_| self.entry(table)).collect();
        if is_alone && self.is_rare() {
            let action = LogAction::Alter(schema_of(ColumnType::Int, revision + 1));
            entries.push(Entry { id: self.random.u64(..), action, inline: Default::default() });
        }
        let cursor = match self.random.u8(..6) {
            0 if is_alone => {
                Some(self.key()).map(|(key, request)| WriterCursor::Key { key, request })
            }
            1 | 2 if is_alone => self.source_cursor(table),
            3 | 4 if is_alone => self.replication_cursor(table),
            _ => None,
        };
        let name = self.random.bool().then(|| self.table_name(table));
        let (cursor, rejects) = (cursor.unwrap_or(WriterCursor::None), self.rejects());
        let head = self.tables.get(&table).map_or(0, |state| state.head.position.0);
        let checked_at = self.random.bool().then(|| Position(self.near(head)));
        let checks = MergeChecks {
            growth: u64::from(self.is_rare()),
            checked_at,
            headroom: checked_at.map(|_| self.random.u64(..3)),
        };
        Append { revision, name, entries, cursor, rejects, checks }
    }

    pub fn commit(&mut self, table: TableId, is_alone: bool) -> Commit {
        let writer = u64::MAX - self.random.u64(..2);
        let last = self.writers.get(&(table, writer)).copied().unwrap_or(0);
        let sequence =
            if self.is_rare() { last.saturating_sub(self.random.u64(..2)) } else { last + 1 };
        self.writers.insert((table, writer), last.max(sequence));
        let appends = (0..self.random.u8(1..4)).map(|_| self.append(table, is_alone)).collect();
        Commit { table, writer, sequence, now: Micros(self.random.i64(0..100)), appends }
    }

    pub fn checkpoint(&mut self, table: TableId) -> CheckpointCommit {
        let (shard, schema) = (ShardId(self.random.u32(..2)), schema_of(ColumnType::Int, 0));
        let state = self.tables.get(&table).cloned();
        let mut checkpoint = Checkpoint::empty(shard, schema);
        if let Some(state) = state {
            checkpoint.sequence = state.checkpoint(shard).sequence;
            (checkpoint.end, checkpoint.state.position) = (state.head, state.head.position);
        }
        checkpoint.sequence = self.near(checkpoint.sequence + 1);
        checkpoint.live_bitmaps = self.random.bool().then(|| self.file(table, FileKind::Live));
        let new_files = Vec::from_iter(checkpoint.live_bitmaps);
        CheckpointCommit { checkpoint, new_files, rejects: self.rejects() }
    }

    pub fn history_change(&mut self, table: TableId, last: u64) -> HistoryChange {
        let (checkpoint, through) =
            (self.checkpoint(table).checkpoint, Position(self.random.u64(..40)));
        let unchanged = Vec::from_iter(
            self.random.bool().then(|| (checkpoint.shard, checkpoint.sequence.saturating_sub(1))),
        );
        let piece = match self.random.u8(..3) {
            0 => HistoryPiece::End { at: Micros(1), cause: self.name() },
            1 => HistoryPiece::Base(HistoryBase {
                since: Micros(2),
                shards: ShardSet { first: 0, count: 1 },
                checkpoints: vec![checkpoint],
            }),
            _ => HistoryPiece::Log(ArchivedLog {
                after: through,
                end: LogEnd::default(),
                file: self.file(table, FileKind::LogArchive),
                payloads: Vec::new(),
                bytes: 3,
                schema: None,
            }),
        };
        let (add, remove_before) =
            ((!self.is_rare()).then_some(piece), self.random.u64(..last + 3));
        HistoryChange {
            table,
            last: Some(self.near(last)),
            unchanged,
            add,
            remove_before,
            trim_through: through,
        }
    }

    pub fn expiry(&mut self) -> ExpiryLimits {
        let [rejects_before, keys_before] = [(); 2].map(|()| Micros(self.random.i64(0..60)));
        ExpiryLimits { rejects_before, keys_before, keys_writes: self.random.u64(..20) }
    }

    pub fn node(&mut self) -> NodeRecord {
        let (name, heartbeat) = (self.name(), self.random.u64(..));
        NodeRecord {
            name,
            heartbeat,
            newest_format: FormatVersion::NEWEST,
            ..NodeRecord::default()
        }
    }

    fn change_of_source(&mut self) -> Option<CatalogChange> {
        let mut source = self.random.choice(self.all().sources)?;
        if self.is_rare() {
            return Some(CatalogChange::DropSource { id: source.id, name: source.name });
        }
        (source.generation, source.state) = (self.near(source.generation), SourceState::Paused);
        let reset = self.random.bool().then(|| CursorReset {
            topic_id: None,
            offsets: [(0, self.random.i64(0..9))].into(),
            forgets_files: self.random.bool(),
            may_go_back: self.random.bool(),
        });
        Some(CatalogChange::AlterSource(source, reset))
    }

    fn change_of_replication(&mut self) -> Option<CatalogChange> {
        let record = self.random.choice(self.all().replications)?;
        let mut replication =
            ReplicationRecord { generation: self.near(record.generation), ..record };
        Some(match self.random.u8(..4) {
            0 => CatalogChange::AlterReplication(replication),
            1 => {
                let other = self.table();
                let (name, replaces) =
                    (self.table_name(other), self.random.bool().then_some(other));
                CatalogChange::TakeOver { replication, name, replaces }
            }
            _ => {
                let mut next = self.replications[&replication.id].clone();
                next.sequence += self.random.u64(..4).min(1);
                let sources = next.applied.take().map(|it| it.sources).unwrap_or_default();
                replication.state = ReplicationState::Promoted;
                let (next, is_dropped) = (Box::new(next), self.random.bool());
                CatalogChange::EndReplication { replication, next, sources, is_dropped }
            }
        })
    }

    fn new_replication(&mut self) -> CatalogChange {
        let definition = ReplicationDefinition {
            upstream: Upstream::Backup { number: None, url: self.path() },
            identity: TableIdentity { catalog: 1, table: TableId(1) },
            reader: self.random.u64(..),
            takeover: None,
            stays_read_only: false,
        };
        let (name, table, schema) = (self.name(), self.name(), self.schema());
        let state = ReplicationState::Running;
        CatalogChange::CreateReplication { name, table, schema, definition, state }
    }

    fn mirror_change(&mut self) -> CatalogChange {
        let id = SourceId(self.random.u64(..2));
        match self.all().mirrors.into_iter().find(|it| it.id == id) {
            Some(was) if self.is_rare() => CatalogChange::DropMirror(was),
            Some(was) => CatalogChange::SetMirror(MirrorRecord {
                generation: self.near(was.generation + 1).max(1),
                ..was
            }),
            None => {
                let (definition, generation, resync, table_resyncs) = Default::default();
                CatalogChange::SetMirror(MirrorRecord {
                    id,
                    name: self.name(),
                    definition,
                    state: MirrorState::Running,
                    generation,
                    resync,
                    table_resyncs,
                })
            }
        }
    }

    pub fn mirror_commit(&mut self) -> Option<MirrorCommit> {
        let mirror = self.random.choice(self.all().mirrors).filter(|_| self.random.bool())?;
        let cursor = MirrorCursor {
            sequence: self.near(self.mirrors[&mirror.id].sequence + 1),
            ..MirrorCursor::default()
        };
        let (upstream, fallbacks, resyncs, resync_cause) = Default::default();
        let table = MirroredTable {
            name: self.path(),
            stage: Stage::Following,
            upstream,
            fallbacks,
            resyncs,
            resync_cause,
        };
        let tables = [(("é'".to_owned(), self.name()), (!self.is_rare()).then_some(table))].into();
        Some(MirrorCommit {
            id: mirror.id,
            generation: self.near(mirror.generation),
            cursor,
            tables,
        })
    }

    pub fn change(&mut self) -> CatalogChange {
        if self.is_rare() {
            return self.mirror_change();
        }
        let (table, other, name) = (self.table(), self.table(), self.name());
        let change = match self.random.u8(..21) {
            0..2 => Some(CatalogChange::DropTable {
                id: table,
                name: self.table_name(table),
                cascade: self.random.bool(),
            }),
            2 if table == other => {
                Some(CatalogChange::RenameTables(vec![(table, self.table_name(table), name)]))
            }
            2 => {
                let (a, b) = (self.table_name(table), self.table_name(other));
                Some(CatalogChange::RenameTables(vec![
                    (table, a.clone(), b.clone()),
                    (other, b, a),
                ]))
            }
            3 => Some(CatalogChange::CreateView {
                name,
                view: keelstore_catalog::View {
                    query: self.path(),
                    id: self.random.u64(..),
                    ..Default::default()
                },
                or_replace: self.random.bool(),
            }),
            4 | 5 => Some(CatalogChange::DropView { name }),
            6 | 7 => {
                let (definition, state, cursor) =
                    (files_source(), SourceState::Running, Default::default());
                Some(CatalogChange::CreateSource { name, table, definition, state, cursor })
            }
            8..11 => self.change_of_source(),
            11 | 12 => Some(self.new_replication()),
            13 | 14 => self.change_of_replication(),
            15 => {
                let was = self.all().users.get(&name).filter(|_| !self.is_rare()).cloned();
                let (role, verifier) =
                    (self.random.choice(Role::ALL).unwrap(), Secret(self.path()));
                let next = (!self.is_rare()).then_some(User {
                    id: 1,
                    role: Some(role),
                    verifier,
                    ..Default::default()
                });
                Some(CatalogChange::SetUser { name, was, next })
            }
            16 => {
                let revision = self.near(self.all().placement.revision + 1);
                Some(CatalogChange::Place(Placement {
                    revision,
                    draining: [name].into(),
                    ..Placement::default()
                }))
            }
            17 => Some(CatalogChange::ForgetNode(name)),
            18 => {
                let object = match self.random.u8(..3) {
                    0 => Object::Schema { comment: Some(self.path()) },
                    1 => Object::Enum { labels: vec![self.path()], comment: None },
                    _ => Object::Sequence(Default::default()),
                };
                let (kind, is_rare) = (object.kind(), self.is_rare());
                let was = self.all().objects.get(kind, &name).filter(|_| !is_rare).cloned();
                let next = (was.is_none() || self.random.bool()).then_some(object);
                Some(CatalogChange::SetObject { kind, name, was, next })
            }
            _ => None,
        };
        change.unwrap_or_else(|| CatalogChange::CreateTable {
            name: self.name(),
            schema: self.schema(),
        })
    }
}

fn schema_of(ty: ColumnType, revision: u64) -> Arc<Schema> {
    let plain = TableDefinition::new(vec![Column::new(ColumnId(1), "c", ty)]);
    Arc::new(Schema::new(TableDefinition { shards: 2, revision, ..plain }).unwrap())
}
