//! A simulated user of one node. It reports each request to the oracle, which checks the answer.

pub(crate) mod mirror;
mod past;
mod rollups;
mod stored_rows;
mod transaction;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_catalog::{Catalog, Receipt, RejectRecord, WriterCursor};
use keelstore_core::{
    ChunkRef, Error, ErrorKind, HashRange, Part, Position, Reader, Result, Schema, TableDefinition,
    TableId, Value, plain,
};
use keelstore_engine::{BackupOptions, Engine, PinnedRead, TableSnapshot};
use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::time::timeout;

use crate::oracle::History;
use crate::run::{note, reach, reach_if};
use crate::world::at_once;
use crate::{Event, Process, Rare, Row, to_events};

const REFUSALS: [&str; 14] = [
    "is read-only",
    "is promoted",
    "has been promoted",
    "is not whole yet",
    "feeds table",
    "does not exist",
    "already exists",
    "is too old for it",
    "keeps no history",
    "goes back only to",
    "does not go back",
    "is in the future",
    "see system.mirror_tables",
    "needs an empty schema",
];

#[derive(Clone, Debug)]
pub struct Request {
    pub table: String,
    pub events: Vec<Event>,
    /// The schema that the events' fields follow, if it is not the table's own.
    pub shape: Option<Arc<Schema>>,
    /// How many events the request's decoder returns in each batch.
    pub batch_events: usize,
    /// An idempotency key, and the request's hash.
    pub key: Option<(String, u128)>,
    /// How many records the writer skipped.
    pub rejects: u64,
    /// Whether an event that cannot be merged is skipped. Otherwise it refuses the write.
    pub skips: bool,
}

impl Request {
    /// The request with its events in the columns of `table`.
    fn onto(&self, table: &Schema) -> Self {
        let shape = self.shape.as_deref().unwrap_or(table);
        Self {
            events: self.events.iter().map(|event| event.onto(shape, table)).collect(),
            shape: None,
            ..self.clone()
        }
    }
}

#[derive(Clone)]
pub struct Client {
    pub engine: Arc<Engine>,
    pub(crate) process: Arc<Process>,
}

pub fn rows_of<'a>(schema: &Schema, parts: impl Iterator<Item = &'a Part>) -> Vec<Row> {
    let mut rows = Vec::new();
    for part in parts {
        let chunk = part.chunk.in_memory().expect("a client loads what it reads");
        let columns = schema.columns.iter().enumerate();
        let columns: Vec<_> =
            columns.map(|(nth, it)| plain(chunk.column(nth), &it.ty.arrow())).collect();
        for row in part.visible().set_indices() {
            rows.push(columns.iter().map(|column| Value::at(column, row).into_owned()).collect());
        }
    }
    rows
}

pub async fn load(part: &Part) -> Result<Part> {
    let chunk = part.chunk.load(&Reader::FOREGROUND).await?;
    Ok(Part::new(ChunkRef::Memory(chunk), part.live.clone()))
}

impl Client {
    fn history(&self, table: TableId) -> MappedMutexGuard<'_, History> {
        MutexGuard::map(self.process.sim.oracle.lock(), |oracle| oracle.table(table))
    }

    /// Traces an answer, and panics on an error that should be impossible: no fault damages a
    /// durable file, and no client sends an invalid request. Some refusals are allowed, because a
    /// client cannot know how many nodes count as live, or whether a table is currently read-only
    /// or a replica table.
    pub(crate) fn told<T>(&self, what: &str, answer: Result<T>) -> Result<T> {
        note(|| format!("p{} answers {what}: {:?}", self.process.id, answer.as_ref().err()));
        if let Err(error) = &answer {
            use ErrorKind::{Bug, Busy, Corrupt, Exhausted, Invalid, TooLarge};
            let lacks_nodes = ["need as many live nodes", "nodes that are needed"];
            let lacks_nodes = lacks_nodes.iter().any(|cause| error.message.contains(cause));
            reach_if(lacks_nodes, Rare::RefusedForWantOfNodes);
            let is_refused = REFUSALS.iter().any(|cause| error.message.contains(cause));
            reach_if(error.message.contains(REFUSALS[0]), Rare::RefusedAsReadOnly);
            let is_wrong = matches!(error.kind, Bug | Corrupt | Invalid | TooLarge)
                && !lacks_nodes
                && !is_refused;
            assert!(!is_wrong, "{what} fails as {:?}: {error}", error.kind);
            reach_if(error.kind == Busy, Rare::WriterTurnedAway);
            reach_if(error.kind == Exhausted, Rare::UpsertRefusedForCapacity);
        }
        answer
    }

    /// Writes a request with the same steps as the HTTP route.
    pub async fn write(&self, request: Arc<Request>) -> Result<Receipt> {
        let mut attempts = self.engine.attempts();
        loop {
            match self.attempt(&request).await {
                Err(error) if self.engine.should_redo(&error, &mut attempts).await => {}
                answer => return answer,
            }
        }
    }

    async fn attempt(&self, request: &Request) -> Result<Receipt> {
        let (table, sim) = (self.engine.table(&request.table)?, &self.process.sim);
        let request = Arc::new(request.onto(table.schema()));
        let tag = sim.oracle.lock().write_sent(&table, request.clone(), None);
        note(|| format!("p{} gets write {tag}: {request:?}", self.process.id));
        let stage = async {
            let mut write = table.begin().await?;
            if request.skips {
                write.skip_failed_events(|event| event.to_string());
            }
            for batch in request.events.chunks(request.batch_events) {
                write.push(vec![to_events(table.schema(), batch, tag)]).await?;
            }
            Ok(write)
        };
        let (origin, error, record) = Default::default();
        let reject = RejectRecord { origin, at: self.engine.now(), error, record };
        let rejects = vec![reject; request.rejects as usize];
        let answer = match (stage.await, request.key.clone()) {
            (Ok(write), None) => {
                sim.oracle.lock().write_queued(self.process.id, tag);
                write.try_commit(WriterCursor::None, rejects).await
            }
            (Ok(write), Some((key, request))) => {
                write.try_commit(WriterCursor::Key { key, request }, rejects).await
            }
            (Err(error), None) => Err(error),
            (Err(error), Some((key, request))) => {
                table.first_answer(&key, Some(request)).await.and_then(|first| {
                    first
                        .inspect(|_| reach(Rare::FirstAnswerLookedUp))
                        .unwrap_or(Err(error))
                        .map(Ok)
                })
            }
        };
        let answer = self.told(&format!("write {tag}"), answer).and_then(|merged| {
            reach_if(merged.is_err(), Rare::EventRefusedItsWrite);
            merged.map_err(|failed| failed.error)
        });
        sim.oracle.lock().write_answered(tag, &answer);
        answer
    }

    /// Reads the whole table, and looks up the keys of `probes`. The key columns come first in a
    /// table, and keep their positions when it is altered.
    pub async fn read(&self, table: &str, probes: &[Event]) -> Result<TableSnapshot> {
        let table = self.engine.table(table)?;
        let (schema, promised) = (table.schema(), self.history(table.id()).promised());
        let probes = if schema.is_keyed() { probes } else { &[] };
        let key_column = |&column: &usize| {
            let values = probes.iter().map(|probe| probe.fields[column].clone().expect("a key"));
            (schema.columns[column].ty.clone(), values.collect())
        };
        let keys =
            (!probes.is_empty()).then(|| schema.key_columns().iter().map(key_column).collect());
        let pinned = self.told("a read", table.read(keys).await)?;
        let (snapshot, processes) = self.gather(&pinned).await?;
        reach_if(self.process.was_frozen(), Rare::ReadOnANodeThatWoke);
        reach_if(pinned.nodes.len() > 1, Rare::ReadAcrossNodes);
        self.history(table.id()).judge(&snapshot, promised, probes, &processes);
        self.check_rollups(&pinned, &snapshot).await?;
        Ok(snapshot)
    }

    /// Returns the snapshot that a query would scan, with all its chunks loaded, and the process that holds
    /// each of its shards.
    pub async fn gather(&self, pinned: &PinnedRead) -> Result<(TableSnapshot, Vec<u32>)> {
        let (mut shards, mut found, mut schemas) = (Vec::new(), Vec::new(), Vec::new());
        for piece in &pinned.nodes {
            let (process, engine) = match &self.process.name {
                Some(name) if *name != piece.node => self.process.sim.dial(&piece.address)?,
                _ => (self.process.clone(), self.engine.clone()),
            };
            let snapshot = engine.pinned(pinned.pin)?;
            let rows = snapshot.parts().map(|part| part.visible_rows() as u64).sum();
            assert_eq!(piece.rows.unwrap_or(rows), rows, "a node miscounts its rows");
            shards.extend(snapshot.shards.iter().map(|shard| (shard.clone(), process.id)));
            found.extend_from_slice(&snapshot.found);
            schemas.push(snapshot.schema.clone());
        }
        schemas.dedup();
        let [schema] = schemas.try_into().expect("the nodes read under one schema");
        shards.sort_by_key(|(shard, _)| shard.checkpoint.shard);
        let (count, ranges) = (shards.len() as u32, shards.iter().map(|it| it.0.snapshot.hashes));
        let is_whole = ranges.eq((0..count).map(|index| HashRange::nth(index, count)));
        assert!(is_whole, "a read does not have each shard once");
        for (shard, _) in &mut shards {
            let loads = shard.snapshot.parts.iter().map(load);
            // A process that has died never answers.
            let loads = timeout(self.engine.settings().read_wait_max, try_join_all(loads)).await;
            let loads = loads.unwrap_or_else(|_| Err(Error::unavailable("a scan has timed out")));
            shard.snapshot.parts = self.told("a scan", loads)?.into();
        }
        let (shards, processes) = shards.into_iter().unzip();
        Ok((
            TableSnapshot {
                position: pinned.position,
                schema,
                shards,
                found,
                overlay_memory: None,
            },
            processes,
        ))
    }

    pub async fn flush(&self, table: &str, compact: bool) -> Result<()> {
        let table = self.engine.table(table)?;
        let promised = self.history(table.id()).promised();
        self.told("a flush", if compact { table.compact().await } else { table.flush().await })?;
        let flushed = self.history(table.id()).flushed();
        assert!(
            flushed >= promised,
            "a flush ends at {flushed}, after {promised} was acknowledged"
        );
        Ok(())
    }

    /// Runs VACUUM, and checks that it erased the files of the log so far and the segments that had
    /// dead rows.
    pub async fn vacuum(&self, table: &str) -> Result<()> {
        let (table, sim) = (self.engine.table(table)?, &self.process.sim);
        let state = at_once(sim.catalog.table_state(table.id()))?;
        let segments = state.checkpoints.iter().flat_map(|checkpoint| &checkpoint.segments);
        let segments = segments.filter(|it| it.live_rows < it.rows).map(|segment| segment.file);
        let log = at_once(sim.catalog.read_log(table.id(), Position(0)))?;
        let doomed: Vec<_> = segments.chain(log.iter().filter_map(|it| it.entry.file())).collect();
        self.told("VACUUM", self.engine.vacuum(&table, false).await)?;
        reach_if(!doomed.is_empty(), Rare::VacuumErasedFiles);
        for file in doomed {
            assert!(!sim.store.lock().contains_key(&file.to_string()), "VACUUM leaves {file}");
            let is_cached = self.process.cache.lock().contains_key(&format!("{file}.cache"));
            assert!(
                !is_cached || !self.process.has_its_address(),
                "VACUUM leaves {file} in a cache"
            );
        }
        let log = at_once(sim.catalog.read_log(table.id(), Position(0)))?;
        assert!(log.iter().all(|it| it.position > state.head.position), "VACUUM leaves the log");
        Ok(())
    }

    /// Backs a table up to a location named after the table's name and id.
    pub async fn back_up(&self, name: &str) -> Result<()> {
        let table = self.engine.table(name)?;
        let (promised, url) =
            (self.history(table.id()).promised(), format!("{name}-{}", table.id()));
        let has_format_2 = self.engine.write_version() > keelstore_catalog::FormatVersion::V1;
        let keep = has_format_2.then(|| std::time::Duration::from_secs(promised.0 % 3 * 5));
        let done = self.told(
            "BACKUP",
            self.engine.back_up(&table, &url, BackupOptions { keep, schedule: None }).await,
        )?;
        assert!(done.position >= promised, "a backup lacks {promised}, which was acknowledged");
        let files = self.process.sim.backups.list(&url);
        let numbers = files.iter().filter_map(|path| Some(path.split_once('.')?.0));
        reach_if(numbers.clone().min() < numbers.max(), Rare::BackupAddedToAnother);
        Ok(())
    }

    pub async fn truncate(&self, table: &str) -> Result<()> {
        let table = self.engine.table(table)?;
        let after = self.history(table.id()).truncate_sent();
        self.told("TRUNCATE", self.engine.transact(async |it| it.truncate(&table).await).await)?;
        self.history(table.id()).truncate_acknowledged(after);
        Ok(())
    }

    pub async fn alter(
        &self,
        table: &str,
        edit: impl FnOnce(&Schema) -> TableDefinition,
    ) -> Result<()> {
        let table = self.engine.table(table)?;
        let definition = edit(table.schema());
        note(|| format!("p{} alters {}: {definition:?}", self.process.id, table.name()));
        self.told(
            "ALTER TABLE",
            self.engine.transact(async |it| it.alter_table(&table, definition.clone()).await).await,
        )?;
        self.history(table.id()).alteration_acknowledged(definition);
        Ok(())
    }

    pub async fn check(&self, table: &str) -> Result<()> {
        let table = self.engine.table(table)?;
        let (checks, mut digests) =
            (self.told("CHECK TABLE", table.check().await)?, BTreeMap::new());
        for (shard, found) in checks.iter().filter_map(|it| Some((it.shard, it.contents.as_ref()?)))
        {
            assert_eq!(found.problem, None, "CHECK TABLE finds a problem");
            digests.insert(shard, found.digest);
        }
        self.history(table.id()).agree(checks[0].position, None, digests.into_values().sum(), None);
        Ok(())
    }

    pub async fn set_shards(&self, table: &str, count: u32) -> Result<()> {
        let table = self.engine.table(table)?;
        note(|| format!("p{} gives {} {count} shards", self.process.id, table.name()));
        // Under faults the change may take long. It goes on without the statement.
        match timeout(self.engine.settings().write_wait_max, self.engine.set_shards(&table, count))
            .await
        {
            Ok(Err(error)) if error.kind == ErrorKind::Cancelled => Err(error),
            Ok(answer) => self.told("ALTER TABLE", answer),
            Err(_) => Err(Error::unavailable("the shards are still changing")),
        }
    }

    /// Reads a source's status. Once a client has seen a source's offsets, every later read must
    /// include the records below them.
    pub async fn look_at_source(&self, name: &str) -> Result<()> {
        let named = || self.process.sim.oracle.lock().source_named(name);
        let before = named();
        let sources = self.told("the sources", self.engine.sources().await)?;
        if let Some((id, table)) = named().filter(|now| before == Some(*now)) {
            let source =
                sources.iter().find(|source| source.name == name).expect("a source is missing");
            let sum = source.partitions.iter().map(|partition| partition.next_offset).sum();
            let mut history = self.history(table);
            let feed =
                history.feeds.iter().find(|feed| feed.source == id).expect("it was just found");
            let position = feed.position_of(sum);
            history.promise(position);
        }
        Ok(())
    }
}
