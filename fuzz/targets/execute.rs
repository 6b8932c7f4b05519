//! Scripts, run on a real engine in a temporary folder. A table that a script makes must come out
//! the same when its SHOW CREATE TABLE is run.

#![no_main]

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use keelstore_catalog::{MirrorRecord, Offsets, Registry, RemoteServer, RestCatalog, TopicAddress};
use keelstore_core::{Error, ErrorKind, Micros, Result};
use keelstore_engine::{
    Archive, Database, Databases, Engine, IcebergCatalog, Keyring, Location, Locations, Producer,
    RemoteServers, Settings, Streams, Table, Topic, TopicReader, TopicState, local,
};
use keelstore_formats::{Encoder, OutputFormat, ProtoFiles, RegisteredSchema};
use keelstore_sql::{LogRetention, Params, Sql, SqlTransforms, split};
use tokio::runtime::Runtime;

use std::time::Duration;

/// A stub for every external service. A script can name any broker, file or server, and must not
/// reach any of them.
struct Nowhere;

#[async_trait]
impl Streams for Nowhere {
    fn check(&self, _: &TopicAddress, _: &Registry) -> Result<()> {
        Ok(())
    }

    async fn proto_files(&self, _: &str) -> Result<ProtoFiles> {
        down()
    }

    async fn schema(&self, _: &Registry, _: &str, _: u32) -> Result<RegisteredSchema> {
        down()
    }

    async fn producer(&self, _: &TopicAddress, _: &str) -> Result<Box<dyn Producer>> {
        down()
    }

    async fn register(&self, _: &Registry, _: &str, _: &str) -> Result<u32> {
        down()
    }

    fn topic(&self, _: &TopicAddress) -> Arc<dyn Topic> {
        Arc::new(Self)
    }
}

impl Locations for Nowhere {
    fn open(&self, _: &str) -> Result<Arc<dyn Location>> {
        down()
    }

    fn iceberg_catalog(
        &self,
        _: &RestCatalog,
        _: Option<String>,
        _: u8,
    ) -> Result<Box<dyn IcebergCatalog>> {
        down()
    }

    fn archive(&self, _: &str, _: bool) -> Result<Arc<dyn Archive>> {
        down()
    }
}

#[async_trait]
impl RemoteServers for Nowhere {
    async fn ask(&self, _: &RemoteServer, _: Vec<u8>) -> Result<Bytes> {
        down()
    }
}

#[async_trait]
impl Databases for Nowhere {
    async fn connect(&self, _: &MirrorRecord) -> Result<Box<dyn Database>> {
        down()
    }
}

fn down<T>() -> Result<T> {
    Err(Error::unavailable("nothing can be reached"))
}

#[async_trait]
impl Topic for Nowhere {
    async fn id(&self) -> Result<Option<String>> {
        down()
    }

    async fn state(&self) -> Result<TopicState> {
        down()
    }

    async fn tombstone_retention(&self) -> Result<Option<Duration>> {
        Ok(None)
    }

    async fn offsets_at(&self, _: Micros) -> Result<Offsets> {
        down()
    }

    async fn report(&self, _: &Offsets) -> Result<()> {
        down()
    }

    async fn read(&self, _: &Offsets, _: bool) -> Result<Box<dyn TopicReader>> {
        down()
    }
}

static SERVER: LazyLock<(Runtime, Arc<Engine>, Sql)> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().build().expect("a runtime");
    let folder = tempfile::tempdir().expect("a folder").keep();
    let (nowhere, transforms) = (Arc::new(Nowhere), Arc::new(SqlTransforms::default()));
    let (world, _lock) = local::open(
        &folder,
        None,
        || Ok(Keyring::new(b"fuzz", None)),
        local::Connectors {
            streams: nowhere.clone(),
            databases: nowhere.clone(),
            locations: nowhere.clone(),
            servers: nowhere,
        },
        transforms,
    )
    .expect("a world");
    let settings = Settings { memory_bytes: 256 << 20, ..Settings::default() };
    let engine = Arc::new(runtime.block_on(Engine::open(world, settings)).expect("an engine"));
    let kept = Duration::from_secs(60);
    let logs = LogRetention { queries: kept, audit: kept, bytes: 1 << 20 };
    let sql = Sql::new(engine.clone(), &folder, None, logs).expect("a session");
    (runtime, engine, sql)
});

/// Runs a statement, and returns its first rows as JSON.
async fn run(sql: &Sql, statement: &str) -> Result<Vec<u8>> {
    let client = sql.client(None, false);
    let rows = sql.execute(&client, statement, Params::NONE).await?.into_rows()?;
    let mut encoder = Encoder::new(OutputFormat::Json, rows.schema.clone())?;
    for batch in rows.batches.take(2).try_collect::<Vec<_>>().await? {
        encoder.write_some(&batch)?;
    }
    encoder.finish()
}

/// Describes a table's definition for comparison. Column ids are omitted because alterations change
/// them. The result is text because NaN does not equal itself.
fn declared(table: &Table) -> String {
    let schema = table.schema();
    let columns = schema.columns.iter().map(|c| (&c.name, &c.ty, c.not_null, &c.default, c.merge));
    let places = (
        schema.key_columns(),
        schema.version_column(),
        schema.time_column(),
        schema.sort_columns(),
    );
    let (grain, nulls) = (schema.partition_by.map(|by| by.grain), schema.nulls_not_distinct);
    let options =
        (schema.upsert, schema.late, schema.shards, schema.tombstone_ttl, schema.retention);
    format!("{:?}", (columns.collect::<Vec<_>>(), places, grain, nulls, options))
}

async fn run_script(engine: &Engine, sql: &Sql, script: &str) {
    let script = split(script);
    for statement in script.statements.into_iter().chain(script.rest) {
        let ran = tokio::time::timeout(Duration::from_secs(1), run(sql, statement)).await;
        if let Ok(Err(error)) = ran {
            assert!(!matches!(error.kind, ErrorKind::Bug | ErrorKind::Corrupt), "{error:?}");
        }
    }
    let names = engine.names();
    for view in names.views.keys() {
        engine.transact(async |it| it.drop_view(view)).await.expect("a view can be dropped");
    }
    for table in names.tables.values() {
        let show = format!("SHOW CREATE TABLE \"{}\"", table.name().replace('"', "\"\""));
        let shown = run(sql, &show).await.expect("a table can be shown");
        let shown: serde_json::Value = serde_json::from_slice(&shown).expect("it is JSON");
        let create = shown["rows"][0][0].as_str().expect("it is one text");
        engine
            .transact(async |it| it.drop_table(table.name(), true))
            .await
            .expect("a table can be dropped");
        run(sql, create).await.unwrap_or_else(|error| panic!("{create}: {error}"));
        let again = engine.table(table.name()).expect("it has its name");
        assert_eq!(declared(&again), declared(table), "{create}");
        engine
            .transact(async |it| it.drop_table(table.name(), true))
            .await
            .expect("a table can be dropped");
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (runtime, engine, sql) = &*SERVER;
    runtime.block_on(run_script(engine, sql, &String::from_utf8_lossy(data)));
});
