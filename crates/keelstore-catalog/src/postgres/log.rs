//! The log: builds the arguments of the server's commit functions, and reads entries back.

use bytes::Bytes;
use keelstore_core::{Micros, Position, Result, TableId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connections::{Access, Connections};
use super::migrate::tagged;
use super::{PostgresCatalog, answer, column, number, record};
use crate::interface::Catalog;
use crate::model::{
    Append, AppendOutcome, Commit, CommitMark, CommitResult, Entry, LogEnd, LogEntry, RejectRecord,
    Staging, WriterCursor,
};
use crate::records::{Record, encode_record};
use crate::rules::{AppendSummary, overtaken};
use crate::version::FormatVersion;

/// The byte strings that a server function's JSON argument refers to by index.
pub struct Blobs {
    all: Vec<Bytes>,
    write_version: FormatVersion,
}

impl Blobs {
    pub fn new(catalog: &PostgresCatalog) -> Self {
        Self { all: Vec::new(), write_version: catalog.write_version() }
    }

    pub fn add_record(&mut self, record: &impl Record) -> Result<usize> {
        Ok(self.add(encode_record(record, self.write_version)?))
    }

    /// Adds a byte string, and returns its 1-based index.
    fn add(&mut self, bytes: impl Into<Bytes>) -> usize {
        self.all.push(bytes.into());
        self.all.len()
    }

    pub fn rejects(&mut self, rejects: &[RejectRecord]) -> Result<Value> {
        let one = |reject: &RejectRecord| {
            Ok(json!({"at": reject.at, "record": self.add_record(reject)?}))
        };
        rejects.iter().map(one).collect()
    }

    /// Chooses the longer timeout for a large commit, which could otherwise time out and be sent
    /// again forever.
    pub fn access(&self) -> Access {
        let bytes: usize = self.all.iter().map(|bytes| bytes.len() + 256).sum();
        if bytes > 4 << 20 { Access::Bulk } else { Access::Write }
    }

    pub fn slices(&self) -> Vec<&[u8]> {
        self.all.iter().map(|bytes| &bytes[..]).collect()
    }
}

pub fn describe(append: &Append, blobs: &mut Blobs) -> Result<Value> {
    let entry = |entry: &Entry| {
        Ok(json!({
            "id": entry.id as i64,
            "bytes": entry.payload_bytes(),
            "record": blobs.add_record(entry)?,
            "payload": blobs.add(entry.inline.clone()),
        }))
    };
    let entries = append.entries.iter().map(entry).collect::<Result<Value>>()?;
    let summary = AppendSummary::of(append);
    let mut described = json!({
        "revision": append.revision,
        "name": append.name,
        "epoch": summary.oldest_epoch,
        "rows": summary.rows,
        "growth": append.checks.growth,
        "checked_at": append.checks.checked_at,
        "headroom": append.checks.headroom,
        "voids_headroom": summary.voids_headroom,
        "entries": entries,
        "rejects": blobs.rejects(&append.rejects)?,
    });
    if let Some(schema) = summary.new_schema {
        described["schema"] = blobs.add_record(schema)?.into();
        described["next_revision"] = schema.revision.into();
    }
    match &append.cursor {
        WriterCursor::None => {}
        WriterCursor::Key { key, request } => {
            (described["key"], described["request"]) = (json!(key), json!(request.to_string()));
        }
        WriterCursor::Replication { id, generation, sequence, staging } => {
            (described["replication"], described["generation"]) = (json!(id), json!(generation));
            described["sequence"] = json!(sequence);
            match staging {
                Staging::Add { split, entry } => {
                    described["split"] = json!(split);
                    described["staged"] = blobs.add_record(entry)?.into();
                }
                Staging::Clear { next, lists, .. } => {
                    described["cursor"] = blobs.add_record(next)?.into();
                    let grown = lists.grown.iter().map(|files| json!({"list": files.list, "length": files.length, "paths": files.paths}));
                    described["lists"] =
                        json!({"grown": grown.collect::<Value>(), "ended": lists.ended});
                }
            }
        }
        WriterCursor::Source { id, generation, next, finished } => {
            (described["source"], described["generation"]) = (json!(id), json!(generation));
            (described["sequence"], described["finished"]) =
                (json!(next.sequence), json!(finished));
            described["files"] = json!(next.files);
            described["cursor"] = blobs.add_record(next)?.into();
        }
    }
    Ok(described)
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Committed {
        outcomes: <Vec<AppendOutcome> as Record>::Stored,
        epoch: u64,
        position: Position,
        entry_id: i64,
        committed_at: Micros,
    },
    Overtaken,
}

impl Answer {
    pub fn committed(self) -> Result<CommitResult> {
        let Self::Committed { outcomes, epoch, position, entry_id, committed_at } = self else {
            return Err(overtaken());
        };
        let before = LogEnd { position, id: entry_id as u64, committed_at };
        Ok(CommitResult { outcomes: Record::from_stored(outcomes)?, before, epoch })
    }
}

pub async fn commit(catalog: &PostgresCatalog, commit: &Commit) -> Result<CommitResult> {
    let mut blobs = Blobs::new(catalog);
    let appends = commit.appends.iter().map(|append| describe(append, &mut blobs));
    let appends = appends.collect::<Result<Vec<_>>>()?;
    let alters = appends.iter().any(|append| append.get("schema").is_some());
    let [table, writer, sequence] =
        [commit.table.0, commit.writer, commit.sequence].map(|n| n as i64);
    let sql = &tagged(
        "SELECT keelstore.commit_TAG($1, $2, $3, $4, $5, $6::TEXT::JSONB, $7)::TEXT AS answer",
    );
    let access = blobs.access();
    let (appends, blobs) = (Value::Array(appends).to_string(), blobs.slices());
    let rows = catalog
        .connections
        .run(access, sql, &[&table, &writer, &sequence, &commit.now.0, &alters, &appends, &blobs])
        .await?;
    match answer::<Answer>(&rows)? {
        Some(answer) => answer.committed(),
        None => Err(catalog.missing(commit.table).await),
    }
}

pub async fn last_commits(
    connections: &Connections,
    table: TableId,
) -> Result<Vec<(CommitMark, Position)>> {
    let sql = "SELECT writer, sequence, answer::TEXT FROM keelstore.writers WHERE table_id = $1
        ORDER BY writer";
    let last = |row| {
        let mark =
            CommitMark { writer: number(row, "writer")?, sequence: number(row, "sequence")? };
        let answer = answer::<Answer>(std::slice::from_ref(row))?.ok_or_else(overtaken)?;
        Ok((mark, answer.committed()?.end()))
    };
    connections.run(Access::Read, sql, &[&(table.0 as i64)]).await?.iter().map(last).collect()
}

pub async fn read(
    connections: &Connections,
    table: TableId,
    after: Position,
) -> Result<Vec<LogEntry>> {
    let sql = "SELECT * FROM (
            SELECT *, sum(payload_bytes) OVER (ORDER BY position) - payload_bytes AS earlier FROM (
                SELECT * FROM keelstore.log WHERE table_id = $1 AND position > $2
                ORDER BY position LIMIT 4096
            ) next
        ) page WHERE earlier < 16 << 20 ORDER BY position";
    let rows = connections.run(Access::Read, sql, &[&(table.0 as i64), &(after.0 as i64)]).await?;
    let logged = |row| {
        let inline = Bytes::copy_from_slice(column(row, "payload")?);
        let logged = LogEntry::new(
            Position(number(row, "position")?),
            number(row, "previous_id")?,
            Micros(column(row, "committed_at")?),
            Entry { inline, ..record(row, "record")? },
        );
        Ok(LogEntry { ends_commit: column(row, "ends_commit")?, ..logged })
    };
    rows.iter().map(logged).collect()
}
