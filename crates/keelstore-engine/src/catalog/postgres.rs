//! The catalog on PostgreSQL, in the schema `keelstore`.
//!
//! Every statement commits by itself, so a node that stalls or dies holds no lock. What must be
//! read at one moment is one statement. What must decide before it writes is a function in the
//! server, or is conditional on what it read.

mod checkpoints;
mod connections;
mod definitions;
mod log;
mod replications;
mod scrub;
mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::{Error, ErrorKind, Position, Result, SourceId, TableId};
use serde::de::DeserializeOwned;
use tokio_postgres::Row;
use tokio_postgres::types::FromSql;

use super::{
    Carried, Catalog, Change, Commit, Committed, Definitions, Entry, Forget, LogEntry, NamedFiles,
    Outcome, Publish, Pulse, RejectRecord, ReplicationCursor, SourceCursor, TablePulse, TableState,
    dropped, source_dropped,
};
use crate::seal::{FORMAT_VERSION, check_version, seal_record, unseal_record};
use crate::{FileName, NodeRecord};
use connections::{Access, Connections};

pub struct PostgresCatalog {
    connections: Connections,
    identity: u64,
}

fn column<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<T> {
    row.try_get(name).map_err(|error| Error::corrupt(format!("the catalog is damaged: {error}")))
}

fn number(row: &Row, name: &str) -> Result<u64> {
    column::<i64>(row, name).map(|number| number as u64)
}

fn record<T: DeserializeOwned>(row: &Row, name: &str) -> Result<T> {
    unseal_record(column(row, name)?).map_err(|error| error.at("a record of the catalog"))
}

/// What one of the catalog's functions gave, as the column `answer`.
fn answer<T: DeserializeOwned>(rows: &[Row]) -> Result<Option<T>> {
    let text = rows.first().map(|row| column::<Option<&str>>(row, "answer")).transpose()?;
    text.flatten().map(serde_json::from_str).transpose().map_err(|e| Error::bug(e.to_string()))
}

impl PostgresCatalog {
    /// Connects, and creates the catalog if the database has none. A new one gets `new_identity`.
    pub async fn open(url: &str, new_identity: u64) -> Result<Self> {
        let connections = Connections::new(url)?;
        let exists = async || {
            let sql = "SELECT FROM pg_tables WHERE schemaname = 'keelstore' AND tablename = 'root'";
            Ok::<_, Error>(!connections.run(Access::Read, sql, &[]).await?.is_empty())
        };
        if !exists().await? {
            let script = format!(
                "{}{}INSERT INTO keelstore.root VALUES ({}, {FORMAT_VERSION})",
                include_str!("postgres/tables.sql"),
                include_str!("postgres/functions.sql"),
                new_identity as i64,
            );
            // Of several nodes that start together, one succeeds.
            if let Err(error) = connections.script(&script).await
                && !exists().await?
            {
                return Err(error);
            }
        }
        let root = connections.run(Access::Read, "SELECT * FROM keelstore.root", &[]).await?;
        let root = root.first().ok_or_else(|| Error::corrupt("the catalog has no root"))?;
        check_version(number(root, "format_version")?).map_err(|e| e.at(connections.name()))?;
        let identity = number(root, "identity")?;
        connections.insist_on(identity);
        Ok(Self { connections, identity })
    }

    /// The nodes that have ever beaten and are not forgotten yet, for one that is about to join.
    pub async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        let rows =
            self.connections.run(Access::Read, "SELECT record FROM keelstore.nodes", &[]).await?;
        rows.iter().map(|row| record(row, "record")).collect()
    }

    /// Why a table has no row. Its files are deleted if it was dropped, so a catalog that has never
    /// heard of it must not pass for that.
    async fn missing(&self, table: TableId) -> Error {
        let sql = "SELECT FROM keelstore.root WHERE identity = $1 AND last_id >= $2";
        let (identity, id) = (self.identity as i64, table.0 as i64);
        match self.connections.run(Access::Read, sql, &[&identity, &id]).await {
            Ok(rows) if rows.is_empty() => {
                let cause = "it was replaced, or has lost commits";
                Error::new(ErrorKind::Corrupt, cause).at(self.name())
            }
            Ok(_) => dropped(),
            Err(error) => error,
        }
    }
}

#[async_trait]
impl Catalog for PostgresCatalog {
    fn identity(&self) -> u64 {
        self.identity
    }

    fn name(&self) -> &str {
        self.connections.name()
    }

    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>> {
        definitions::read(&self.connections, known).await
    }

    async fn change(&self, change: Change) -> Result<()> {
        definitions::change(self, &change).await
    }

    async fn commit(&self, commit: Arc<Commit>) -> Result<Committed> {
        log::commit(self, &commit).await
    }

    async fn commit_together(&self, commits: Arc<[Commit]>) -> Result<Vec<Committed>> {
        log::commit_together(&self.connections, &commits).await
    }

    async fn head(&self, table: TableId) -> Result<Position> {
        let sql = "SELECT position FROM keelstore.tables WHERE id = $1";
        match self.connections.run(Access::Read, sql, &[&(table.0 as i64)]).await?.first() {
            Some(row) => number(row, "position").map(Position),
            None => Err(self.missing(table).await),
        }
    }

    async fn pulse(&self) -> Result<Pulse> {
        let sql = "SELECT root.revision, id, position, epoch, checkpoints, flushed
            FROM keelstore.root LEFT JOIN keelstore.tables ON true";
        let mut pulse = Pulse { revision: 0, tables: Default::default() };
        for row in &self.connections.run(Access::Read, sql, &[]).await? {
            pulse.revision = number(row, "revision")?;
            if let Some(id) = column::<Option<i64>>(row, "id")? {
                let table = TablePulse {
                    head: Position(number(row, "position")?),
                    epoch: number(row, "epoch")?,
                    checkpoints: number(row, "checkpoints")?,
                    flushed: Position(number(row, "flushed")?),
                };
                pulse.tables.insert(TableId(id as u64), table);
            }
        }
        Ok(pulse)
    }

    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
        log::read(&self.connections, table, after).await
    }

    async fn known_key(
        &self,
        table: TableId,
        key: String,
        request: u128,
    ) -> Result<Option<Outcome>> {
        let sql = "SELECT keelstore.known_key($1, $2, $3)::TEXT AS answer";
        let (table, request) = (table.0 as i64, request.to_string());
        answer(&self.connections.run(Access::Read, sql, &[&table, &key, &request]).await?)
    }

    async fn source_cursor(&self, source: SourceId) -> Result<SourceCursor> {
        let sql = "SELECT cursor FROM keelstore.sources WHERE id = $1";
        let rows = self.connections.run(Access::Read, sql, &[&(source.0 as i64)]).await?;
        record(rows.first().ok_or_else(source_dropped)?, "cursor")
    }

    async fn source_files(&self, source: SourceId) -> Result<BTreeSet<String>> {
        let sql = "SELECT path FROM keelstore.source_files WHERE source_id = $1";
        let rows = self.connections.run(Access::Read, sql, &[&(source.0 as i64)]).await?;
        rows.iter().map(|row| column(row, "path")).collect()
    }

    async fn carried(&self, table: TableId) -> Result<Carried> {
        replications::carried(self, table).await
    }

    async fn carried_files(
        &self,
        table: TableId,
        list: &str,
        from: u64,
        to: u64,
    ) -> Result<BTreeSet<String>> {
        replications::carried_files(self, table, list, from, to).await
    }

    async fn replication_cursor(&self, replication: SourceId) -> Result<(ReplicationCursor, u64)> {
        replications::cursor(&self.connections, replication).await
    }

    async fn staged(&self, replication: SourceId) -> Result<BTreeMap<u32, Entry>> {
        replications::staged(&self.connections, replication).await
    }

    async fn table_state(&self, table: TableId) -> Result<TableState> {
        checkpoints::table_state(self, table).await
    }

    async fn publish(&self, table: TableId, publish: Arc<Publish>) -> Result<Position> {
        checkpoints::publish(self, table, &publish).await
    }

    async fn trim_log(&self, table: TableId, through: Position) -> Result<Vec<FileName>> {
        checkpoints::trim_log(&self.connections, table, through).await
    }

    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<NamedFiles> {
        checkpoints::raise_epoch(self, table, epoch).await
    }

    async fn forget(&self, forget: Forget) -> Result<()> {
        let sql = "WITH rejects AS (DELETE FROM keelstore.rejects WHERE at < $1)
            DELETE FROM keelstore.idempotency_keys USING keelstore.tables
            WHERE id = table_id AND (at < $2 OR write < writes - $3)";
        let Forget { rejects_before, keys_before, keys_writes } = forget;
        let writes = i64::try_from(keys_writes).unwrap_or(i64::MAX);
        let done = self
            .connections
            .run(Access::Bulk, sql, &[&rejects_before.0, &keys_before.0, &writes])
            .await;
        done.map(drop)
    }

    async fn scrub(&self, rejects_of: Option<TableId>) -> Result<()> {
        scrub::scrub(&self.connections, rejects_of).await
    }

    async fn rejects(&self, after: u64) -> Result<Vec<(u64, TableId, RejectRecord)>> {
        let sql = "SELECT number, table_id, record FROM (
                SELECT *, sum(length(record)) OVER (ORDER BY number) - length(record) AS earlier
                FROM (SELECT * FROM keelstore.rejects WHERE number > $1 ORDER BY number LIMIT 8192) r
            ) page WHERE earlier < 16 << 20 ORDER BY number";
        let rows = self.connections.run(Access::Read, sql, &[&(after as i64)]).await?;
        let reject = |row| {
            Ok((number(row, "number")?, TableId(number(row, "table_id")?), record(row, "record")?))
        };
        rows.iter().map(reject).collect()
    }

    async fn beat(&self, node: Arc<NodeRecord>) -> Result<Vec<NodeRecord>> {
        let sql = "WITH own AS (
                INSERT INTO keelstore.nodes VALUES ($1, $2)
                ON CONFLICT (name) DO UPDATE SET record = excluded.record RETURNING record
            ) SELECT record FROM own UNION ALL SELECT record FROM keelstore.nodes WHERE name <> $1";
        let rows =
            self.connections.run(Access::Write, sql, &[&node.name, &seal_record(&node)?]).await?;
        let mut nodes: Vec<NodeRecord> =
            rows.iter().map(|row| record(row, "record")).collect::<Result<_>>()?;
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(nodes)
    }
}
