//! Reads tables as of one moment, on several connections.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use keelstore_catalog::{UpstreamName, UpstreamTable};
use keelstore_core::{Error, Result};
use keelstore_engine::{DatabaseSnapshot, Survey};
use parking_lot::Mutex;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::time::sleep;

use super::connection::{Connection, Copied, Failure, Row};
use super::describe::describe;
use super::survey::assess;
use super::{POLL, Pool, Source, oid_array, qualified, visibility};

/// A range's lock makes DDL wait, and with it the queries that come after that. So a range must be short.
const RANGE_BLOCKS: u32 = 4096;
/// A bad value, a table that has changed or may not be read, and a row that is too large.
const LASTING: [&str; 3] = ["22", "42", "54"];

pub struct Snapshot {
    /// Its open transaction keeps the snapshot.
    _holder: Mutex<Connection>,
    id: String,
    survey: Survey,
    pool: Arc<Pool>,
}

async fn wait_for_writers(pool: &Pool, relations: Vec<u32>) -> Result<()> {
    let writers = format!(
        "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted) \
         SELECT ARRAY(SELECT transactionid FROM locks WHERE locktype = 'transactionid' AND virtualtransaction IN ( \
             SELECT virtualtransaction FROM locks JOIN pg_database d ON d.oid = database \
             WHERE datname = current_database() AND relation = ANY ({}) AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')))",
        oid_array(relations)
    );
    let writers = escape_literal(pool.query_row(&writers).await?.text(0)?);
    let (running, mut pause) = (
        format!("SELECT FROM pg_locks WHERE granted AND transactionid = ANY ({writers}::xid[])"),
        POLL,
    );
    while !pool.query(&running).await?.is_empty() {
        sleep(pause).await;
        pause = (2 * pause).min(50 * POLL);
    }
    Ok(())
}

pub async fn take(Source { mirror, pool, .. }: &Source, relations: Vec<u32>) -> Result<Snapshot> {
    wait_for_writers(pool, relations).await?;
    let mut holder = pool.take().await?;
    let export = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_export_snapshot(), pg_current_snapshot(), pg_current_wal_flush_lsn()";
    let row = Row::last_of(holder.query(export).await?)?;
    let (tables, _) = assess(&describe(&mut holder, mirror).await?, mirror, |_| None)?;
    let survey = Survey {
        tables: Arc::new(tables),
        seen: visibility(row.text(1)?)?,
        flushed: row.parse(2)?,
    };
    Ok(Snapshot {
        _holder: Mutex::new(holder),
        id: escape_literal(row.text(0)?),
        survey,
        pool: pool.clone(),
    })
}

impl Snapshot {
    fn table(&self, name: &UpstreamName) -> Result<&UpstreamTable> {
        self.survey.tables.get(name).ok_or_else(|| Error::bug("the snapshot lacks a table"))
    }

    async fn start_copy(
        &self,
        name: &UpstreamName,
        blocks: Range<u32>,
        since: Option<u32>,
    ) -> Result<Connection> {
        let (table, mut connection) = (self.table(name)?, self.pool.take().await?);
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}; SET LOCAL enable_seqscan = off",
            self.id
        );
        connection.query(&begin).await?;
        let columns =
            Vec::from_iter(table.columns.iter().map(|it| escape_identifier(&it.name))).join(", ");
        let (only, Range { start, end }) =
            (if table.is_partitioned() { "" } else { "ONLY " }, blocks);
        let recent =
            since.map(|id| format!(" AND age(xmin) <= age('{id}'::xid)")).unwrap_or_default();
        let select = format!(
            "SELECT {columns} FROM {only}{} WHERE ctid >= '({start},0)' AND ctid < '({end},0)'{recent}",
            qualified(name)
        );
        let started =
            connection.query_without_timeout(&format!("COPY ({select}) TO STDOUT; COMMIT")).await;
        started.map(|_| connection).map_err(|failure| failure.lasting_if(&LASTING))
    }

    /// Returns the next rows, and the connection if it has more.
    async fn read_piece(
        &self,
        mut connection: Connection,
        piece_bytes: usize,
    ) -> Result<(Bytes, Option<Connection>), Failure> {
        let mut lines = BytesMut::new();
        while lines.len() < piece_bytes {
            match connection.copied()? {
                Some(Copied::Data(line)) => lines.extend_from_slice(&line),
                Some(Copied::End) => {
                    self.pool.give_back(connection);
                    return Ok((lines.freeze(), None));
                }
                None => drop(connection.receive().await?),
            }
        }
        Ok((lines.freeze(), Some(connection)))
    }
}

#[async_trait]
impl DatabaseSnapshot for Snapshot {
    fn survey(&self) -> &Survey {
        &self.survey
    }

    async fn ranges(&self, name: &UpstreamName) -> Result<Vec<Range<u32>>> {
        let parts = &self.table(name)?.parts;
        let oids = oid_array(parts.keys().copied());
        let largest = format!(
            "SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int FROM unnest({oids}) oid"
        );
        let blocks: u32 =
            Row::last_of(self.pool.take().await?.query_without_timeout(&largest).await?)?
                .parse(0)?;
        let step = (RANGE_BLOCKS / parts.len().max(1) as u32).max(RANGE_BLOCKS / 16);
        Ok((0..blocks)
            .step_by(step as usize)
            .map(|start| start..start.saturating_add(step))
            .collect())
    }

    fn read(
        &self,
        name: &UpstreamName,
        blocks: Range<u32>,
        since: Option<u32>,
        piece_bytes: usize,
    ) -> BoxStream<'_, Result<Bytes>> {
        let name = name.clone();
        let next = move |connection: Option<Connection>| async move {
            let Some(connection) = connection else { return Ok(None) };
            self.read_piece(connection, piece_bytes)
                .await
                .map(Some)
                .map_err(|failure| failure.lasting_if(&LASTING))
        };
        let started = stream::once(async move { self.start_copy(&name, blocks, since).await });
        started
            .map_ok(move |connection| stream::try_unfold(Some(connection), next))
            .try_flatten()
            .boxed()
    }
}

impl Drop for Snapshot {
    /// Closes the copy's connections, which the source would otherwise keep for as long as the mirror runs.
    fn drop(&mut self) {
        self.pool.idle.lock().clear();
    }
}
