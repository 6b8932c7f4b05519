//! A catalog file with any one bit flipped is refused, or returns an error, or reads as before.

use std::fs;
use std::sync::Arc;

use futures::FutureExt;
use keelstore_core::{
    Column, ColumnId, ColumnType, Micros, Pool, Result, Schema, ShardId, SourceId, TableDefinition,
    TableId,
};
use rusqlite::Connection;
use rusqlite::types::Value;

use super::{SqliteCatalog, *};
use crate::interface::NewCatalog;
use crate::model::{
    Append, CatalogChange, Checkpoint, CheckpointCommit, Commit, Entry, LogAction, Origin,
    RejectRecord, Role, Secret, SourceCursor, SourceDefinition, SourceState, User, WriterCursor,
};
use crate::records::{EnvelopeKind, open_envelope};

struct Inline;

impl Pool for Inline {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        job();
    }

    fn parallelism(&self) -> usize {
        1
    }
}

fn open(path: &Path) -> Result<SqliteCatalog> {
    SqliteCatalog::open(Some(path), Arc::new(Inline), NewCatalog::new(7))
}

/// Makes two tables, each with a view, a user, a source, a commit and a checkpoint.
async fn fill(catalog: SqliteCatalog) -> Result<()> {
    let columns = vec![Column::new(ColumnId(1), "c", ColumnType::Int)];
    let schema =
        Arc::new(Schema::new(TableDefinition { shards: 2, ..TableDefinition::new(columns) })?);
    for (table, name) in [(TableId(1), "b"), (TableId(3), "c")] {
        let name = || name.to_owned();
        catalog.change(CatalogChange::CreateTable { name: name(), schema: schema.clone() }).await?;
        let view = crate::View { query: name(), ..Default::default() };
        catalog
            .change(CatalogChange::CreateView { name: name() + "v", view, or_replace: false })
            .await?;
        let next = Some(User {
            id: 1,
            role: Some(Role::Admin),
            verifier: Secret(name()),
            ..Default::default()
        });
        catalog.change(CatalogChange::SetUser { name: name(), was: None, next }).await?;
        let definition = SourceDefinition::new(Origin::Files { url: name(), format: None });
        let (state, cursor) = (SourceState::Paused, SourceCursor::default());
        catalog
            .change(CatalogChange::CreateSource { name: name(), table, definition, state, cursor })
            .await?;
        let append = Append {
            revision: 0,
            name: None,
            entries: vec![Entry { id: 1, action: LogAction::Truncate, inline: Default::default() }],
            cursor: WriterCursor::Key { key: name(), request: 1 },
            rejects: vec![RejectRecord {
                origin: name(),
                at: Micros(9),
                error: name(),
                record: name(),
            }],
            checks: Default::default(),
        };
        let (id, next) =
            (SourceId(table.0 + 1), SourceCursor { sequence: 1, ..Default::default() });
        let cursor = WriterCursor::Source {
            id,
            generation: 0,
            next: Box::new(next),
            finished: Some(name()),
        };
        let file = Append {
            revision: 0,
            name: None,
            entries: Vec::new(),
            cursor,
            rejects: Vec::new(),
            checks: Default::default(),
        };
        let commit =
            Commit { table, writer: 5, sequence: 1, now: Micros(9), appends: vec![append, file] };
        catalog.commit(Arc::new(commit)).await?;
        let checkpoint =
            Checkpoint { sequence: 1, ..Checkpoint::empty(ShardId(0), schema.clone()) };
        let publish = CheckpointCommit { checkpoint, new_files: Vec::new(), rejects: Vec::new() };
        catalog.publish(table, Arc::new(publish)).await?;
    }
    Ok(())
}

/// Returns every value of every row, or `None` if a record's envelope is damaged, which its reader
/// would report.
fn contents(path: &Path) -> Option<Vec<Value>> {
    let (connection, mut values) = (Connection::open(path).unwrap(), Vec::new());
    let tables = "root tables views heads log writers idempotency_keys checkpoints sources source_files \
                  replications carried_files staged rejects users placement nodes";
    for table in tables.split(' ') {
        let mut statement = connection.prepare(&format!("SELECT * FROM {table}")).unwrap();
        let (columns, mut rows) = (statement.column_count(), statement.raw_query());
        while let Some(row) = rows.next().unwrap() {
            values.extend((0..columns).map(|column| row.get::<_, Value>(column).unwrap()));
        }
    }
    let is_broken = |value: &Value| {
        matches!(value, Value::Blob(envelope)
            if !envelope.is_empty() && open_envelope(EnvelopeKind::Record, envelope).is_err())
    };
    (!values.iter().any(is_broken)).then_some(values)
}

#[test]
fn no_flipped_bit_changes_what_the_catalog_says() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("catalog.sqlite");
    fill(open(&path).unwrap()).now_or_never().unwrap().unwrap();
    let (whole, expected) = (fs::read(&path).unwrap(), contents(&path).unwrap());

    // Most of the file is text or free space, where all bytes behave alike, so only sample those.
    let is_plain = |around: &[u8]| {
        around.iter().all(|&byte| byte == 0) || around.iter().all(|&byte| byte >= b' ')
    };
    let places = (0..whole.len()).filter(|&at| {
        at % 97 == 0 || !is_plain(&whole[at.saturating_sub(2)..whole.len().min(at + 3)])
    });
    let mut refused = 0;
    for at in places {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 3);
        fs::write(&path, &flipped).unwrap();
        match open(&path).map(drop) {
            Ok(()) => assert!(contents(&path).is_none_or(|found| found == expected), "byte {at}"),
            Err(error) => {
                assert!(error.message.contains("catalog.sqlite"), "{error}");
                assert!(fs::read(&path).unwrap() == flipped, "byte {at}: the file was changed");
                refused += 1;
            }
        }
    }
    assert!(refused > 500, "only {refused} were refused");
}
