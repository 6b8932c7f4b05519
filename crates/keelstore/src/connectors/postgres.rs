//! PostgreSQL as the source of a mirror.

mod address;
mod check;
mod connection;
mod describe;
mod exclusions;
mod log_stream;
mod publication;
mod snapshot;
mod survey;
mod tables;
mod types;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use keelstore_catalog::{Lsn, MirrorRecord, UpstreamName, UpstreamTables, Visibility};
use keelstore_core::{Error, Result};
use keelstore_engine::{Database, DatabaseSnapshot, Databases, LogStream, SlotStatus, Survey};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use self::address::Address;
use self::connection::{Connection, Failure, Row};
use self::survey::Surveyor;
use super::files::Folder;

const POLL: Duration = Duration::from_millis(10);
/// How long a slot's reader gets to leave by itself.
const READER_GRACE: Duration = Duration::from_millis(300);

pub struct Postgres {
    /// The folder from which certificates may be read.
    pub folder: Folder,
}

#[async_trait]
impl Databases for Postgres {
    async fn connect(&self, mirror: &MirrorRecord) -> Result<Box<dyn Database>> {
        let address = Address::new(&mirror.definition, &self.folder)?;
        let idle = vec![Connection::open(&address, false).await?].into();
        let pool = Arc::new(Pool { address, idle });
        Ok(Box::new(Source { mirror: mirror.clone(), pool, surveyor: Mutex::default() }))
    }
}

/// The connections to one source. One whose statement is abandoned or fails is closed.
struct Pool {
    address: Address,
    idle: parking_lot::Mutex<Vec<Connection>>,
}

impl Pool {
    async fn take(&self) -> Result<Connection, Failure> {
        let idle = self.idle.lock().pop();
        match idle {
            Some(connection) => Ok(connection),
            None => Connection::open(&self.address, false).await,
        }
    }

    fn give_back(&self, connection: Connection) {
        self.idle.lock().push(connection);
    }

    async fn query(&self, sql: &str) -> Result<Vec<Row>, Failure> {
        let mut connection = self.take().await?;
        connection.query(sql).await.inspect(|_| self.give_back(connection))
    }

    async fn query_row(&self, sql: &str) -> Result<Row> {
        Row::last_of(self.query(sql).await?)
    }
}

struct Source {
    mirror: MirrorRecord,
    pool: Arc<Pool>,
    surveyor: Mutex<Surveyor>,
}

fn qualified((schema, name): &UpstreamName) -> String {
    format!("{}.{}", escape_identifier(schema), escape_identifier(name))
}

fn oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    format!(
        "'{{{}}}'::oid[]",
        Vec::from_iter(oids.into_iter().map(|oid| oid.to_string())).join(",")
    )
}

/// The publication that a mirror reads.
fn publication_of(mirror: &MirrorRecord) -> &str {
    mirror.definition.publication.as_ref().unwrap_or(&mirror.definition.slot)
}

/// Parses the text of `pg_current_snapshot()`.
fn visibility(text: &str) -> Result<Visibility> {
    let ids = text.split([':', ',']).skip(1).filter(|id| !id.is_empty());
    match ids
        .map(|id| id.parse::<u64>().map(|id| id as u32))
        .collect::<Result<Vec<_>, _>>()
        .as_deref()
    {
        Ok([next, running @ ..]) => Ok(Visibility { next: *next, running: running.to_vec() }),
        _ => Err(Error::unavailable(format!("{text:?} is not a snapshot"))),
    }
}

impl Source {
    /// The end of a query that selects from the mirror's slot.
    fn own_slot(&self) -> String {
        format!(
            "FROM pg_replication_slots WHERE slot_name = {}",
            escape_literal(&self.mirror.definition.slot)
        )
    }

    /// Ends the slot's reader. It may be a node that has crashed, which the source notices only after a minute.
    async fn free_slot(&self) -> Result<()> {
        let (reader, started) = (format!("{} AND active", self.own_slot()), Instant::now());
        while !self.pool.query(&format!("SELECT {reader}")).await?.is_empty() {
            if started.elapsed() >= READER_GRACE {
                self.pool
                    .query(&format!("SELECT pg_terminate_backend(active_pid, 5000) {reader}"))
                    .await?;
                break;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn drop_slot(&self) -> Result<()> {
        self.free_slot().await?;
        self.pool
            .query(&format!("SELECT pg_drop_replication_slot(slot_name) {}", self.own_slot()))
            .await?;
        Ok(())
    }
}

#[async_trait]
impl Database for Source {
    async fn check(&self) -> Result<UpstreamTables> {
        check::check(self).await
    }

    async fn survey(&self) -> Result<Survey> {
        self.surveyor.lock().await.survey(&self.pool, &self.mirror).await
    }

    async fn horizon(&self) -> Result<Lsn> {
        // Taking a transaction id writes a commit record, so even an idle log passes the position.
        let row =
            self.pool.query_row("SELECT pg_current_wal_insert_lsn(), pg_current_xact_id()").await?;
        let horizon = row.parse(0)?;
        while self.pool.query_row("SELECT pg_current_wal_flush_lsn()").await?.parse::<Lsn>(0)?
            < horizon
        {
            sleep(POLL).await;
        }
        Ok(horizon)
    }

    async fn count(&self, table: &UpstreamName, partition: u32) -> Result<(i64, Visibility)> {
        // A right to read a table does not cover its partitions. The bounds keep the other ones from being read.
        let bounds = self
            .pool
            .query_row(&format!("SELECT pg_get_partition_constraintdef({partition})"))
            .await?;
        let (table, bounds) = (qualified(table), bounds.get(0).unwrap_or("true"));
        let count = format!(
            "SELECT count(*), pg_current_snapshot() FROM {table} WHERE tableoid = {partition} AND {bounds}"
        );
        let row = Row::last_of(self.pool.take().await?.query_without_timeout(&count).await?)?;
        Ok((row.parse(0)?, visibility(row.text(1)?)?))
    }

    async fn slot(&self) -> Result<SlotStatus> {
        let sql = format!(
            "SELECT flushed, confirmed_flush_lsn, greatest(flushed - restart_lsn, 0) FROM pg_current_wal_flush_lsn() flushed \
             LEFT JOIN (SELECT * {} AND wal_status <> 'lost' AND database = current_database()) slot ON true",
            self.own_slot()
        );
        let row = self.pool.query_row(&sql).await?;
        let confirmed = row.get(1).map(str::parse).transpose()?;
        Ok(SlotStatus { flushed: row.parse(0)?, confirmed, retained_bytes: row.parse(2)? })
    }

    async fn create_slot(&self) -> Result<Lsn> {
        self.drop_slot().await?;
        let name = escape_literal(&self.mirror.definition.slot);
        // This waits for the transactions that are running.
        let create =
            format!("SELECT lsn FROM pg_create_logical_replication_slot({name}, 'pgoutput')");
        Row::last_of(self.pool.take().await?.query_without_timeout(&create).await?)?.parse(0)
    }

    async fn remove(&self) -> Result<()> {
        self.drop_slot().await?;
        let own = escape_identifier(&self.mirror.definition.slot);
        self.pool.query(&format!("DROP PUBLICATION IF EXISTS {own}")).await?;
        Ok(())
    }

    async fn stream(&self, piece_bytes: usize) -> Result<Box<dyn LogStream>> {
        self.free_slot().await?;
        Ok(Box::new(log_stream::start(self.pool.clone(), &self.mirror, piece_bytes).await?))
    }

    async fn snapshot(&self, relations: Vec<u32>) -> Result<Box<dyn DatabaseSnapshot>> {
        Ok(Box::new(snapshot::take(self, relations).await?))
    }
}
