//! A catalog file with any one bit flipped is refused, or gives an error, or reads as it did.

use std::fs;

use futures::FutureExt;
use keelstore_core::{Column, ColumnId, ColumnType, Micros, Schema, ShardId, TableDefinition};
use rusqlite::Connection;
use rusqlite::types::Value;

use super::*;
use crate::catalog::{Append, Cursor};
use crate::log::{Action, Entry};
use crate::seal::unseal_record;
use crate::world::Secret;
use crate::{Checkpoint, Origin, Role, SourceDefinition, SourceState, User};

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
    SqliteCatalog::open(Some(path), Arc::new(Inline), 7)
}

/// Makes two tables, each with a view, a user, a source, a commit and a checkpoint.
async fn fill(catalog: SqliteCatalog) -> Result<()> {
    let columns = vec![Column::new(ColumnId(1), "c", ColumnType::Int)];
    let schema =
        Arc::new(Schema::new(TableDefinition { shards: 2, ..TableDefinition::new(columns) })?);
    for (table, name) in [(TableId(1), "b"), (TableId(3), "c")] {
        let name = || name.to_owned();
        catalog.change(Change::CreateTable { name: name(), schema: schema.clone() }).await?;
        let query = name();
        catalog.change(Change::CreateView { name: name() + "v", query, or_replace: false }).await?;
        let next = Some(User { id: 1, role: Role::Admin, verifier: Secret(name()) });
        catalog.change(Change::SetUser { name: name(), was: None, next }).await?;
        let definition = SourceDefinition::new(Origin::Files { url: name(), format: None });
        let (state, cursor) = (SourceState::Paused, SourceCursor::default());
        catalog
            .change(Change::CreateSource { name: name(), table, definition, state, cursor })
            .await?;
        let append = Append {
            revision: 0,
            name: None,
            entries: vec![Entry { id: 1, action: Action::Truncate, inline: Default::default() }],
            cursor: Cursor::Key { key: name(), request: 1 },
            rejects: vec![RejectRecord {
                origin: name(),
                at: Micros(9),
                error: name(),
                record: name(),
            }],
        };
        let (id, next) =
            (SourceId(table.0 + 1), SourceCursor { sequence: 1, ..Default::default() });
        let cursor = Cursor::Source { id, generation: 0, next, finished: Some(name()) };
        let file =
            Append { revision: 0, name: None, entries: Vec::new(), cursor, rejects: Vec::new() };
        let commit =
            Commit { table, writer: 5, sequence: 1, now: Micros(9), appends: vec![append, file] };
        catalog.commit(Arc::new(commit)).await?;
        let checkpoint =
            Checkpoint { sequence: 1, ..Checkpoint::empty(ShardId(0), schema.clone()) };
        let publish = Publish { checkpoint, new_files: Vec::new(), rejects: Vec::new() };
        catalog.publish(table, Arc::new(publish)).await?;
    }
    Ok(())
}

/// Every value of every row; `None` if a record's seal is broken, which its reader would report.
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
        matches!(value, Value::Blob(sealed)
            if !sealed.is_empty() && unseal_record::<serde::de::IgnoredAny>(sealed).is_err())
    };
    (!values.iter().any(is_broken)).then_some(values)
}

#[test]
fn no_flipped_bit_changes_what_the_catalog_says() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("catalog.sqlite");
    fill(open(&path).unwrap()).now_or_never().unwrap().unwrap();
    let (whole, expected) = (fs::read(&path).unwrap(), contents(&path).unwrap());

    // Text and free space are most of the file, and all alike.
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
