//! The catalog on PostgreSQL, in the schema `keelstore`.
//!
//! Every statement commits by itself, so a node that stalls or dies holds no lock. Data that must
//! be read consistently is read in one statement. A write that depends on a check is either a
//! function in the server, or is conditional on what the check read.

mod checkpoints;
mod connections;
mod definitions;
mod history;
mod log;
mod migrate;
mod mirrors;
mod replications;
mod scrub;
mod tls;
mod transactions;

pub use tls::{server_end_point, take_tls_options};

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use keelstore_core::{ColumnId, Error, ErrorKind, Position, Result, SourceId, TableId};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_postgres::Row;
use tokio_postgres::types::FromSql;

use crate::interface::{Catalog, CatalogHeads, ExpiryLimits, NewCatalog, TableHead};
use crate::model::{
    AppendOutcome, CatalogChange, CatalogTransaction, CheckpointCommit, Commit, CommitMark,
    CommitResult, CounterStep, Definitions, Entry, FileName, HistoryChange, HistoryFilter,
    HistoryPage, LogEntry, MirrorProgress, NodeRecord, ReferencedFiles, RejectRecord,
    ReplicationCursor, SourceCursor, SourcesAtHead, TableState, TransactionOutcome,
};
use crate::records::{Record, decode_record, encode_record};
use crate::rules::{dropped, source_dropped};
use crate::version::FormatVersion;
use connections::{Access, Connections};
use migrate::tagged;

pub struct PostgresCatalog {
    connections: Connections,
    identity: u64,
    write_version: Mutex<FormatVersion>,
}

fn column<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<T> {
    row.try_get(name).map_err(|error| Error::corrupt(format!("the catalog is damaged: {error}")))
}

fn number(row: &Row, name: &str) -> Result<u64> {
    column::<i64>(row, name).map(|number| number as u64)
}

fn record<T: Record>(row: &Row, name: &str) -> Result<T> {
    decode_record(column(row, name)?).map_err(|error| error.at("a record of the catalog"))
}

/// Parses the JSON that one of the catalog's functions returned in the column `answer`.
fn answer<T: DeserializeOwned>(rows: &[Row]) -> Result<Option<T>> {
    let text = rows.first().map(|row| column::<Option<&str>>(row, "answer")).transpose()?;
    text.flatten().map(serde_json::from_str).transpose().map_err(|e| Error::bug(e.to_string()))
}

impl PostgresCatalog {
    /// Connects, and creates the catalog if the database has none.
    pub async fn open(url: &str, new: NewCatalog) -> Result<Self> {
        let connections = Connections::new(url)?;
        migrate::create(&connections, new.identity, new.version).await?;
        let root = connections.run(Access::Read, "SELECT * FROM keelstore.root", &[]).await?;
        let root = root.first().ok_or_else(|| Error::corrupt("the catalog has no root"))?;
        let identity = number(root, "identity")?;
        connections.require_identity(identity);
        let catalog = Self { connections, identity, write_version: Mutex::default() };
        catalog.observe_write_version(root)?;
        migrate::install_functions(&catalog.connections).await?;
        Ok(catalog)
    }

    fn observe_write_version(&self, root: &Row) -> Result<()> {
        let found = FormatVersion::of_number(number(root, "format_version")?);
        let (found, mut known) =
            (found.map_err(|error| error.at(self.name()))?, self.write_version.lock());
        *known = found.max(*known);
        Ok(())
    }

    fn encode(&self, record: &impl Record) -> Result<Vec<u8>> {
        encode_record(record, self.write_version())
    }

    /// Returns every node that has sent a heartbeat and is not forgotten yet. A node calls this
    /// before it joins.
    pub async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        let rows =
            self.connections.run(Access::Read, "SELECT record FROM keelstore.nodes", &[]).await?;
        rows.iter().map(|row| record(row, "record")).collect()
    }

    /// Returns the error for a table that has no row. A dropped table's files are deleted, so a
    /// catalog that never had the table must report corruption, not a drop.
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

    fn write_version(&self) -> FormatVersion {
        *self.write_version.lock()
    }

    async fn upgrade(&self, to: FormatVersion) -> Result<()> {
        for version in self.write_version().later_up_to(to) {
            migrate::upgrade(&self.connections, version).await?;
        }
        self.definitions(None).await.map(drop)
    }

    async fn definitions(&self, known: Option<u64>) -> Result<Option<Definitions>> {
        definitions::read(self, known).await
    }

    async fn change(&self, change: CatalogChange) -> Result<()> {
        definitions::change(self, &change).await
    }

    async fn commit(&self, commit: Arc<Commit>) -> Result<CommitResult> {
        log::commit(self, &commit).await
    }

    async fn transact(&self, transaction: Arc<CatalogTransaction>) -> Result<TransactionOutcome> {
        definitions::transact(self, &transaction).await
    }

    async fn head(&self, table: TableId) -> Result<Position> {
        Ok(self.heads_of(&[table]).await?[0])
    }

    async fn heads_of(&self, tables: &[TableId]) -> Result<Vec<Position>> {
        let sql =
            "SELECT id, position, current_setting('transaction_read_only') = 'on' AS is_demoted
            FROM keelstore.tables WHERE id = ANY ($1)";
        let ids: Vec<_> = tables.iter().map(|table| table.0 as i64).collect();
        let (mut found, mut heads) = (BTreeMap::new(), Vec::new());
        for row in &self.connections.run(Access::Read, sql, &[&ids]).await? {
            // A former primary would answer with positions that lack acknowledged writes.
            if column(row, "is_demoted")? {
                self.connections.discard_all();
                return Err(Error::unavailable("it has become read-only").at(self.name()));
            }
            found.insert(TableId(number(row, "id")?), Position(number(row, "position")?));
        }
        for &table in tables {
            let Some(&head) = found.get(&table) else { return Err(self.missing(table).await) };
            heads.push(head);
        }
        Ok(heads)
    }

    async fn last_commits(&self, table: TableId) -> Result<Vec<(CommitMark, Position)>> {
        log::last_commits(&self.connections, table).await
    }

    async fn heads(&self) -> Result<CatalogHeads> {
        let sql = "SELECT root.revision, id, position, epoch, checkpoints, flushed
            FROM keelstore.root LEFT JOIN keelstore.tables ON true";
        let mut heads = CatalogHeads { revision: 0, tables: Default::default() };
        for row in &self.connections.run(Access::Read, sql, &[]).await? {
            heads.revision = number(row, "revision")?;
            if let Some(id) = column::<Option<i64>>(row, "id")? {
                let table = TableHead {
                    head: Position(number(row, "position")?),
                    epoch: number(row, "epoch")?,
                    checkpoints: number(row, "checkpoints")?,
                    flushed: Position(number(row, "flushed")?),
                };
                heads.tables.insert(TableId(id as u64), table);
            }
        }
        Ok(heads)
    }

    async fn read_log(&self, table: TableId, after: Position) -> Result<Vec<LogEntry>> {
        log::read(&self.connections, table, after).await
    }

    async fn idempotent_outcome(
        &self,
        table: TableId,
        key: String,
        request: Option<u128>,
    ) -> Result<Option<AppendOutcome>> {
        let sql = &tagged(
            "SELECT keelstore.known_key_TAG(
                $1, (SELECT name FROM keelstore.tables WHERE id = $1), $2, $3
            )::TEXT AS answer",
        );
        let (table, request) = (table.0 as i64, request.map(|it| it.to_string()));
        let rows = self.connections.run(Access::Read, sql, &[&table, &key, &request]).await?;
        Record::from_stored(answer(&rows)?)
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

    async fn exported_sources(&self, tables: &[TableId]) -> Result<Vec<SourcesAtHead>> {
        replications::exported_sources(self, tables).await
    }

    async fn exported_files(
        &self,
        table: TableId,
        list: &str,
        from: u64,
        to: u64,
    ) -> Result<BTreeSet<String>> {
        replications::exported_files(self, table, list, from, to).await
    }

    async fn replication_cursor(&self, replication: SourceId) -> Result<(ReplicationCursor, u64)> {
        replications::cursor(&self.connections, replication).await
    }

    async fn staged(&self, replication: SourceId) -> Result<BTreeMap<u32, Entry>> {
        replications::staged(&self.connections, replication).await
    }

    async fn mirror_progress(&self, mirror: SourceId) -> Result<MirrorProgress> {
        mirrors::progress(&self.connections, mirror).await
    }

    async fn step_counter(
        &self,
        table: TableId,
        column: ColumnId,
        step: CounterStep,
    ) -> Result<i64> {
        let sql = "INSERT INTO keelstore.counters AS own
            SELECT id, $2, least($3::BIGINT::NUMERIC + $5::BIGINT, $6::BIGINT) FROM keelstore.tables WHERE id = $1
            ON CONFLICT (table_id, column_id) DO UPDATE SET last = CASE
                WHEN $4 OR own.last < $3 THEN excluded.last ELSE least(own.last::NUMERIC + $5, $6) END
            RETURNING last";
        let (id, of, CounterStep { floor, resets, by }) =
            (table.0 as i64, i64::from(column.0), step);
        match &self
            .connections
            .run(Access::Write, sql, &[&id, &of, &floor, &resets, &by, &i64::MAX])
            .await?[..]
        {
            [row] => self::column(row, "last"),
            _ => Err(self.missing(table).await),
        }
    }

    async fn table_state(&self, table: TableId) -> Result<TableState> {
        checkpoints::table_state(self, table).await
    }

    async fn publish(&self, table: TableId, publish: Arc<CheckpointCommit>) -> Result<Position> {
        checkpoints::publish(self, table, &publish).await
    }

    async fn trim_log(&self, table: TableId, through: Position) -> Result<Vec<FileName>> {
        checkpoints::trim_log(self, table, through).await
    }

    async fn history(&self, table: TableId, filter: HistoryFilter) -> Result<HistoryPage> {
        history::read(self, table, filter).await
    }

    async fn change_history(&self, change: Arc<HistoryChange>) -> Result<()> {
        history::change(self, &change).await
    }

    async fn raise_epoch(&self, table: TableId, epoch: u64) -> Result<ReferencedFiles> {
        checkpoints::raise_epoch(self, table, epoch).await
    }

    async fn expire(&self, expire: ExpiryLimits) -> Result<()> {
        let sql = "WITH rejects AS (DELETE FROM keelstore.rejects WHERE at < $1)
            DELETE FROM keelstore.idempotency_keys
            WHERE at < $2 OR write < (SELECT writes FROM keelstore.tables WHERE id = table_id) - $3";
        let ExpiryLimits { rejects_before, keys_before, keys_writes } = expire;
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

    async fn scrub_passwords(&self, is_forced: bool) -> Result<()> {
        scrub::scrub_passwords(&self.connections, is_forced).await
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

    async fn heartbeat(&self, node: Arc<NodeRecord>) -> Result<Vec<NodeRecord>> {
        let sql = "WITH own AS (
                INSERT INTO keelstore.nodes VALUES ($1, $2)
                ON CONFLICT (name) DO UPDATE SET record = excluded.record RETURNING record
            ) SELECT record FROM own UNION ALL SELECT record FROM keelstore.nodes WHERE name <> $1";
        let rows =
            self.connections.run(Access::Write, sql, &[&node.name, &self.encode(&node)?]).await?;
        let mut nodes: Vec<NodeRecord> =
            rows.iter().map(|row| record(row, "record")).collect::<Result<_>>()?;
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(nodes)
    }
}
