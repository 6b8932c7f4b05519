//! An engine with one table, `t`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelstore_core::{
    Column, ColumnId, ColumnType, Digest, Late, MergeRule, Op, Part, Result, TableDefinition,
    Upsert, Value,
};
use keelstore_engine::catalog::{Cursor, Receipt};
use keelstore_engine::{Engine, Settings, Table, World};
use keelstore_sim::{Event, MemoryWorld, Row, to_events};

pub struct Harness {
    pub engine: Engine,
    pub table: Arc<Table>,
    pub memory: Arc<MemoryWorld>,
    pub world: World,
}

pub fn quick() -> Settings {
    Settings {
        tick: Duration::from_millis(2),
        sweep_interval: Duration::from_millis(10),
        ..Settings::default()
    }
}

/// `k BIGINT PRIMARY KEY, n BIGINT MERGE SUM, notes TEXT[] MERGE APPEND`, in one shard.
pub fn counters() -> TableDefinition {
    let column = |id, name: &str, ty, merge| Column {
        id: ColumnId(id),
        name: name.to_owned(),
        ty,
        not_null: false,
        default: None,
        merge,
    };
    TableDefinition {
        columns: vec![
            column(1, "k", ColumnType::BigInt, None),
            column(2, "n", ColumnType::BigInt, Some(MergeRule::Sum)),
            column(
                3,
                "notes",
                ColumnType::Array(Box::new(ColumnType::Text)),
                Some(MergeRule::Append),
            ),
        ],
        key: vec![ColumnId(1)],
        version: None,
        upsert: Upsert::Partial,
        late: Late::Merge,
        shards: 1,
        tombstone_ttl: Duration::from_hours(1),
    }
}

/// Adds 1 to a key of [`counters`].
pub fn bump(key: i64) -> Event {
    Event { op: Op::Upsert, fields: vec![Some(Value::Integer(key)), Some(Value::Integer(1)), None] }
}

pub fn rows_of<'a>(table: &Table, parts: impl Iterator<Item = &'a Part>) -> Vec<Row> {
    let mut rows = Vec::new();
    for part in parts {
        for row in part.visible().set_indices() {
            let cell = |column| Value::at(part.chunk.column(column), row).into_owned();
            rows.push((0..table.schema().columns.len()).map(cell).collect());
        }
    }
    rows
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds().await {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

impl Harness {
    pub async fn new(seed: u64, definition: TableDefinition, settings: Settings) -> Self {
        let (world, memory) = MemoryWorld::create(seed);
        let engine = Engine::open(world.clone(), settings).await.unwrap();
        engine.create_table("t", definition).await.unwrap();
        Self { table: engine.table("t").unwrap(), engine, memory, world }
    }

    /// Stops every task wherever it is, as a crash would, and recovers.
    pub async fn restart(&mut self) {
        self.engine.stop().await;
        self.engine =
            Engine::open(self.world.clone(), self.engine.settings().clone()).await.unwrap();
        self.table = self.engine.table("t").unwrap();
    }

    pub async fn write(&self, events: &[Event]) -> Result<Receipt> {
        self.write_with(events, Cursor::None).await
    }

    pub async fn write_with(&self, events: &[Event], cursor: Cursor) -> Result<Receipt> {
        let mut write = self.table.begin().await?;
        write.push(to_events(self.table.schema(), events, self.engine.now())).await?;
        write.commit(cursor, Vec::new()).await
    }

    pub async fn rows(&self) -> Result<Vec<Row>> {
        Ok(rows_of(&self.table, self.table.read(None).await?.parts()))
    }

    /// The table's digest, once every shard has passed its check.
    pub async fn digest(&self) -> Digest {
        let checks = self.table.check().await.unwrap();
        checks.iter().for_each(|check| assert_eq!(check.problem, None));
        checks.iter().map(|check| check.digest).sum()
    }

    /// Flushes, then waits until the store and the cache hold the checkpoints' files and no other.
    pub async fn expect_no_garbage(&self) {
        self.table.flush().await.unwrap();
        eventually("only the checkpoints' files are left", async || {
            let named = self.world.catalog.raise_epoch(self.table.id(), 0).await.unwrap().files;
            let named: BTreeSet<_> = named.iter().map(ToString::to_string).collect();
            let stored = self
                .memory
                .stored
                .lock()
                .keys()
                .filter(|path| path.starts_with("tables/"))
                .eq(&named);
            let is_named = |path: &String| named.contains(path.trim_end_matches(".cache"));
            stored && self.memory.cached.lock().keys().all(is_named)
        })
        .await;
    }
}
