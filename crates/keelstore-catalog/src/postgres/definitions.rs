//! The definitions and the placement. A change is validated on this node, and then written only if
//! the revision has not changed since.

use std::sync::Arc;

use keelstore_core::{Error, Result, Schema, SourceId, TableId};
use tokio_postgres::types::ToSql;

use super::connections::Access;
use super::migrate::tagged;
use super::{PostgresCatalog, checkpoints, column, number, record, transactions};
use crate::interface::Catalog;
use crate::model::{
    CatalogChange, CatalogTransaction, CursorReset, Definitions, ReplicationRecord, Sharding,
    SourceRecord, TableRecord, TransactionOutcome,
};

/// The most attempts at one change. Each failed attempt means that another node's change committed.
const ATTEMPTS_MAX: u32 = 100;

pub async fn read(catalog: &PostgresCatalog, known: Option<u64>) -> Result<Option<Definitions>> {
    let sql = "SELECT root.revision, root.format_version, every.* FROM keelstore.root, LATERAL (
            SELECT 'table' AS kind, id, name, epoch AS count, 0 AS table_id, schema AS record
            FROM keelstore.tables
            UNION ALL SELECT 'source', id, name, generation, table_id, record FROM keelstore.sources
            UNION ALL SELECT 'replication', id, name, generation, table_id, record
            FROM keelstore.replications
            UNION ALL SELECT 'sharding', table_id, '', 0, 0, record FROM keelstore.shardings_TAG(NULL)
            UNION ALL SELECT 'view', 0, name, 0, 0, record FROM keelstore.views
            UNION ALL SELECT 'object', 0, name, 0, 0, record FROM keelstore.objects_TAG()
            UNION ALL SELECT 'mirror', id, '', 0, 0, record FROM keelstore.mirrors_TAG()
            UNION ALL SELECT 'user', 0, name, 0, 0, record FROM keelstore.users
            UNION ALL SELECT 'placement', 0, '', 0, 0, record FROM keelstore.placement
            UNION ALL SELECT 'root', 0, '', 0, 0, ''
        ) every WHERE (SELECT revision FROM keelstore.root) IS DISTINCT FROM $1::BIGINT ORDER BY id, kind DESC";
    let rows = catalog
        .connections
        .run(Access::Read, &tagged(sql), &[&known.map(|known| known as i64)])
        .await?;
    let Some(first) = rows.first() else { return Ok(None) };
    catalog.observe_write_version(first)?;
    let mut all = Definitions { revision: number(first, "revision")?, ..Definitions::default() };
    for row in &rows {
        let (id, name, count) = (number(row, "id")?, column(row, "name")?, number(row, "count")?);
        match column(row, "kind")? {
            "table" => {
                let schema: Arc<Schema> = record(row, "record")?;
                let sharding = Sharding::new(schema.shards);
                all.tables.insert(TableRecord {
                    id: TableId(id),
                    name,
                    schema,
                    sharding,
                    epoch: count,
                });
            }
            // It follows its table's row.
            "sharding" => {
                let sharding = record(row, "record")?;
                all.tables.update(TableId(id), |table| table.sharding = sharding);
            }
            "source" => {
                let (id, table) = (SourceId(id), TableId(number(row, "table_id")?));
                let ((definition, state), generation) = (record(row, "record")?, count);
                all.sources.push(SourceRecord { id, name, table, definition, state, generation });
            }
            "replication" => {
                let (id, table) = (SourceId(id), TableId(number(row, "table_id")?));
                let ((definition, state), generation) = (record(row, "record")?, count);
                let record = ReplicationRecord { id, name, table, definition, state, generation };
                all.replications.push(record);
            }
            "view" => drop(all.views.insert(name, record(row, "record")?)),
            "object" => all.objects.insert(name, record(row, "record")?),
            "mirror" => all.mirrors.push(record(row, "record")?),
            "user" => drop(all.users.insert(name, record(row, "record")?)),
            "placement" => all.placement = Arc::new(record(row, "record")?),
            _ => {}
        }
    }
    Ok(Some(all))
}

/// Calls `write` with the current definitions, until it finds them unchanged and returns a value.
async fn on_current<T, F>(catalog: &PostgresCatalog, write: impl Fn(Definitions) -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    for _ in 0..ATTEMPTS_MAX {
        let now = read(catalog, None).await?;
        let now = now.ok_or_else(|| Error::corrupt("the catalog has no root"))?;
        if let Some(done) = write(now).await? {
            return Ok(done);
        }
    }
    Err(Error::unavailable("other changes to the catalog kept coming first; try again"))
}

pub async fn change(catalog: &PostgresCatalog, change: &CatalogChange) -> Result<()> {
    let write = |now: Definitions| async move {
        now.check_change(change)?;
        let conditional = Conditional { catalog, revision: now.revision as i64 };
        Ok(conditional.write(change).await?.then_some(()))
    };
    on_current(catalog, write).await
}

pub async fn transact(
    catalog: &PostgresCatalog,
    transaction: &CatalogTransaction,
) -> Result<TransactionOutcome> {
    let changes = &transaction.changes;
    if changes.is_empty() {
        let outcome = transactions::send(catalog, None, transaction).await?;
        return outcome.ok_or_else(|| Error::corrupt("the catalog has no root"));
    }
    let write = |mut now: Definitions| async move {
        changes.iter().try_for_each(|change| now.apply(change))?;
        transactions::send(catalog, Some(now.revision), transaction).await
    };
    on_current(catalog, write).await
}

pub(super) struct Conditional<'a> {
    pub catalog: &'a PostgresCatalog,
    revision: i64,
}

impl Conditional<'_> {
    /// Runs `sql` after the CTE `won`, which has a row only if the revision is unchanged. It
    /// allocates `ids` new ids, of which `new_id` is the last. The parameters of `sql` start at
    /// `$2`. Returns whether the statement returned a row.
    pub async fn run(&self, ids: usize, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<bool> {
        let sql = format!(
            "WITH won AS (
                UPDATE keelstore.root SET revision = revision + 1, last_id = last_id + {ids}
                WHERE revision = $1 RETURNING last_id AS new_id
            ), {sql}"
        );
        let sql = tagged(&sql);
        let params = [&[&self.revision as _], params].concat();
        Ok(!self.catalog.connections.run(Access::Bulk, &sql, &params).await?.is_empty())
    }

    async fn then(&self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<bool> {
        let ids = usize::from(sql.contains("new_id"));
        self.run(ids, &format!("done AS ({sql}) SELECT FROM won"), params).await
    }

    async fn write(&self, change: &CatalogChange) -> Result<bool> {
        match change {
            CatalogChange::CreateTable { name, schema } => {
                let sql = "INSERT INTO keelstore.tables
                    SELECT new_id, keelstore.free_name_TAG($2), $3, $4, $5, $5 FROM won";
                let (shards, revision) = (i64::from(schema.shards), schema.revision as i64);
                self.then(sql, &[name, &shards, &revision, &self.catalog.encode(schema)?]).await
            }
            CatalogChange::AlterSource(source, Some(reset)) => self.reset(source, reset).await,
            CatalogChange::CreateReplication { name, table, schema, definition, state } => {
                self.create_replication(
                    name,
                    table,
                    schema,
                    self.catalog.encode(&(definition.clone(), state.clone()))?,
                )
                .await
            }
            CatalogChange::AlterReplication(replication) => {
                self.alter_replication(replication, None, None).await
            }
            CatalogChange::TakeOver { replication, name, replaces } => {
                self.alter_replication(replication, Some(name), *replaces).await
            }
            CatalogChange::EndReplication { replication, next, sources, is_dropped } => {
                self.end_replication(replication, next, sources, *is_dropped).await
            }
            CatalogChange::Reshard(step) => {
                checkpoints::reshard(self.catalog, self.revision, step).await
            }
            CatalogChange::Place(placement) => {
                let sql = "INSERT INTO keelstore.placement SELECT true, $2 FROM won
                    ON CONFLICT (one) DO UPDATE SET record = excluded.record";
                self.then(sql, &[&self.catalog.encode(placement)?]).await
            }
            CatalogChange::ForgetNode(name) => {
                self.then("DELETE FROM keelstore.nodes USING won WHERE name = $2", &[name]).await
            }
            _ => {
                let only =
                    CatalogTransaction { changes: vec![change.clone()], ..Default::default() };
                Ok(transactions::send(self.catalog, Some(self.revision as u64), &only)
                    .await?
                    .is_some())
            }
        }
    }

    /// Resets a source's cursor. The write is also conditional on the cursor, because a commit
    /// moves the cursor without changing the revision.
    async fn reset(&self, source: &SourceRecord, reset: &CursorReset) -> Result<bool> {
        let mut cursor = self.catalog.source_cursor(source.id).await?;
        let sequence = cursor.sequence as i64;
        let passed = cursor.reset(reset.clone())?;
        let sql = "done AS (
                UPDATE keelstore.sources
                SET record = $3, generation = generation + 1, cursor = $4, sequence = sequence + 1
                FROM won WHERE id = $2 AND sequence = $5 RETURNING id
            ),
            forgotten AS (DELETE FROM keelstore.source_files USING done WHERE source_id = id AND $6),
            passed AS (
                INSERT INTO keelstore.source_files SELECT id, $7, $8 FROM done WHERE $7::TEXT IS NOT NULL
            ) SELECT FROM done";
        let (id, record) = (source.id.0 as i64, self.catalog.encode(&source.stored_part())?);
        let (files, cursor) = (cursor.files as i64, self.catalog.encode(&cursor)?);
        self.run(0, sql, &[&id, &record, &cursor, &sequence, &reset.forgets_files, &passed, &files])
            .await
    }
}
