//! Replications, their cursors and their staged splits.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Position, Result, Schema, SourceId, TableId};

use super::connections::{Access, Connections};
use super::definitions::Conditional;
use super::{PostgresCatalog, column, number, record};
use crate::interface::Catalog;
use crate::model::{
    Entry, ExportedSource, ReplicationCursor, ReplicationRecord, SourceState, SourcesAtHead,
    file_list,
};
use crate::rules::{cursor_moved, replication_dropped};

pub async fn cursor(connections: &Connections, id: SourceId) -> Result<(ReplicationCursor, u64)> {
    let sql = "SELECT cursor, splits FROM keelstore.replications WHERE id = $1";
    let rows = connections.run(Access::Read, sql, &[&(id.0 as i64)]).await?;
    let row = rows.first().ok_or_else(replication_dropped)?;
    Ok((record(row, "cursor")?, number(row, "splits")?))
}

pub async fn staged(connections: &Connections, id: SourceId) -> Result<BTreeMap<u32, Entry>> {
    let sql = "SELECT split, record FROM keelstore.staged WHERE replication_id = $1";
    let rows = connections.run(Access::Read, sql, &[&(id.0 as i64)]).await?;
    rows.iter().map(|row| Ok((number(row, "split")? as u32, record(row, "record")?))).collect()
}

pub async fn exported_sources(
    catalog: &PostgresCatalog,
    tables: &[TableId],
) -> Result<Vec<SourcesAtHead>> {
    let sql = "SELECT 0 AS kind, id AS table_id, position AS id, name, NULL::BYTEA AS record,
            NULL::BYTEA AS cursor, NULL::BIGINT AS generation FROM keelstore.tables WHERE id = ANY ($1)
        UNION ALL SELECT 1, table_id, id, name, record, cursor, generation
        FROM keelstore.sources WHERE table_id = ANY ($1)
        UNION ALL SELECT 2, table_id, id, name, NULL, cursor, NULL
        FROM keelstore.replications WHERE table_id = ANY ($1)
        ORDER BY kind, id";
    let (ids, mut all) = (Vec::from_iter(tables.iter().map(|it| it.0 as i64)), BTreeMap::new());
    for row in &catalog.connections.run(Access::Read, sql, &[&ids]).await? {
        let own: &mut SourcesAtHead = all.entry(TableId(number(row, "table_id")?)).or_default();
        match column::<i32>(row, "kind")? {
            0 => own.head = Position(number(row, "id")?),
            1 => {
                let (definition, _): (_, SourceState) = record(row, "record")?;
                let (name, cursor) = (column(row, "name")?, record(row, "cursor")?);
                let list =
                    file_list(catalog.identity(), number(row, "id")?, number(row, "generation")?);
                own.sources.push(ExportedSource { name, definition, cursor, list });
            }
            _ => own.sources.extend(
                record::<ReplicationCursor>(row, "cursor")?
                    .applied
                    .into_iter()
                    .flat_map(|it| it.sources),
            ),
        }
    }
    match tables.iter().find(|it| !all.contains_key(it)) {
        Some(&table) => Err(catalog.missing(table).await),
        None => Ok(tables.iter().map(|it| all[it].clone()).collect()),
    }
}

pub async fn exported_files(
    catalog: &PostgresCatalog,
    table: TableId,
    list: &str,
    from: u64,
    to: u64,
) -> Result<BTreeSet<String>> {
    let sql = "SELECT path FROM keelstore.sources JOIN keelstore.source_files ON source_id = id
        WHERE table_id = $1 AND concat_ws('-', $5::TEXT, id, generation) = $2
            AND length > $3 AND length <= $4
        UNION ALL SELECT path FROM keelstore.replications JOIN keelstore.carried_files ON replication_id = id
        WHERE table_id = $1 AND list = $2 AND length > $3 AND length <= $4";
    let ([table, from, to], own) =
        ([table.0, from, to].map(|it| it as i64), catalog.identity().to_string());
    let rows =
        catalog.connections.run(Access::Bulk, sql, &[&table, &list, &from, &to, &own]).await?;
    rows.iter().map(|row| column(row, "path")).collect()
}

impl Conditional<'_> {
    pub async fn create_replication(
        &self,
        name: &str,
        table: &str,
        schema: &Schema,
        record: Vec<u8>,
    ) -> Result<bool> {
        let sql = "created AS (
                INSERT INTO keelstore.tables
            SELECT new_id - 1, keelstore.free_name_TAG($2), $3, $4, $5, $5 FROM won
            ) INSERT INTO keelstore.replications SELECT new_id, $6, new_id - 1, $7, $8 FROM won
            RETURNING id";
        let (shards, revision) = (i64::from(schema.shards), schema.revision as i64);
        let (schema, cursor) =
            (self.catalog.encode(schema)?, self.catalog.encode(&ReplicationCursor::default())?);
        self.run(2, sql, &[&table, &shards, &revision, &schema, &name, &record, &cursor]).await
    }

    /// Updates a replication's record. It can also rename the replication's table, and drop another
    /// table.
    pub async fn alter_replication(
        &self,
        to: &ReplicationRecord,
        name: Option<&str>,
        drops: Option<TableId>,
    ) -> Result<bool> {
        let sql = "renamed AS (
                UPDATE keelstore.tables SET name = $5 FROM won WHERE id = $4 AND $5::TEXT IS NOT NULL
            ),
            dropped AS (DELETE FROM keelstore.tables USING won WHERE id = $6::BIGINT)
            UPDATE keelstore.replications SET record = $3, generation = generation + 1
            FROM won WHERE id = $2 RETURNING id";
        let (id, table, drops) = (to.id.0 as i64, to.table.0 as i64, drops.map(|id| id.0 as i64));
        let record = self.catalog.encode(&to.stored_part())?;
        self.run(0, sql, &[&id, &record, &table, &name, &drops]).await
    }

    /// Ends a replication. The write is also conditional on the cursor, and on no split having been
    /// staged that the statement's snapshot cannot see.
    pub async fn end_replication(
        &self,
        to: &ReplicationRecord,
        next: &ReplicationCursor,
        sources: &[ExportedSource],
        is_dropped: bool,
    ) -> Result<bool> {
        if cursor(&self.catalog.connections, to.id).await?.0.sequence + 1 != next.sequence {
            return Err(cursor_moved());
        }
        let sql = "kept AS (
                UPDATE keelstore.replications
                SET record = $5, generation = generation + 1, cursor = $6, sequence = $3, splits = 0
                FROM won WHERE id = $2 AND sequence + 1 = $3 AND NOT $4
                    AND splits = (SELECT splits FROM keelstore.replications WHERE id = $2)
                RETURNING table_id, new_id
            ),
            dropped AS (
                DELETE FROM keelstore.replications USING won WHERE id = $2 AND sequence + 1 = $3 AND $4
                RETURNING table_id, new_id
            ),
            done AS (SELECT * FROM kept UNION ALL SELECT * FROM dropped),
            discarded AS (DELETE FROM keelstore.staged USING kept WHERE replication_id = $2),
            sources AS (
                INSERT INTO keelstore.sources
                SELECT new_id - cardinality($7) + nth, name, table_id, 0, record, sequence, cursor
                FROM done, unnest($7::TEXT[], $8::BYTEA[], $9::BIGINT[], $10::BYTEA[])
                    WITH ORDINALITY AS each (name, record, sequence, cursor, nth)
            ),
            files AS (
                INSERT INTO keelstore.source_files SELECT new_id - cardinality($7) + nth, path, length
                FROM done, unnest($11::TEXT[]) WITH ORDINALITY AS each (list, nth)
                    JOIN keelstore.carried_files USING (list)
                WHERE replication_id = $2
            ),
            moved AS (DELETE FROM keelstore.carried_files USING kept WHERE replication_id = $2)
            SELECT FROM done";
        let (mut names, mut records, mut sequences, mut cursors) = (vec![], vec![], vec![], vec![]);
        let lists: Vec<_> = sources.iter().map(|source| &source.list).collect();
        for source in sources {
            names.push(&source.name);
            records.push(self.catalog.encode(&(source.definition.clone(), SourceState::Paused))?);
            sequences.push(source.cursor.sequence as i64);
            cursors.push(self.catalog.encode(&source.cursor)?);
        }
        let (id, sequence) = (to.id.0 as i64, next.sequence as i64);
        let (record, next) = (self.catalog.encode(&to.stored_part())?, self.catalog.encode(next)?);
        self.run(
            sources.len(),
            sql,
            &[
                &id,
                &sequence,
                &is_dropped,
                &record,
                &next,
                &names,
                &records,
                &sequences,
                &cursors,
                &lists,
            ],
        )
        .await
    }
}
