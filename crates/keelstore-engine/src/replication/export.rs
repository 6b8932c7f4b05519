//! Makes snapshot deltas of a table, for replications and backups.
//!
//! - A delta is read at one position, with the schema and the sources' cursors of that position.
//! - Its rows are whole stored rows, so a replica table installs them and never merges again.
//! - It has only the rows that changed, unless the table can no longer tell which those are.
//!
//! The nodes that keep the rows grant export leases on them, so any node can serve any split.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_catalog::{CommitMark, ExportedFiles, ExportedSource, SnapshotDelta};
use keelstore_core::{Error, Position, Result, Schema, ShardState, TableDefinition};

use super::protocol::KnownFiles;
use crate::read::{Leased, PinnedExport, TableHandle, lease};

/// Returns the reason why a replica table at position `after` needs the whole table, or `None` if
/// the changed rows are enough.
fn why_whole(state: &ShardState, is_keyed: bool, after: Position) -> Option<String> {
    // In a table without a key, rows never change. A row that retention has removed either never
    // reached the replica table, or is removed there by the same cut-off.
    let horizon = if is_keyed { state.horizon } else { state.expired_through };
    if horizon > after {
        Some(format!("position {after} is behind the source's horizon, {horizon}"))
    } else if state.lifted.is_some_and(|lifted| lifted.higher_at > after) {
        Some(format!("the source's retention was raised more than once after position {after}"))
    } else {
        None
    }
}

async fn new_files(
    table: &TableHandle,
    sources: &[ExportedSource],
    known: &KnownFiles,
) -> Result<Vec<ExportedFiles>> {
    let mut files = Vec::new();
    for ExportedSource { name, cursor, list, .. } in sources {
        let (had, length) = (known.get(list).copied().unwrap_or(0), cursor.files);
        if had < length {
            let paths =
                table.node.world.catalog.exported_files(table.id, list, had, length).await?;
            if paths.len() as u64 != length - had {
                return Err(Error::unavailable(format!("source {name:?} has just been changed")));
            }
            files.push(ExportedFiles { list: list.clone(), length, paths });
        }
    }
    Ok(files)
}

/// Makes a delta of the changes after a position, which comes with its delta's mark. The nodes keep
/// the rows under export leases for `reader`.
pub(crate) async fn export_delta(
    table: &TableHandle,
    PinnedExport { pinned, sources, asked_at }: &PinnedExport,
    reader: u64,
    (mut after, last_mark): (Position, Option<CommitMark>),
    known: &KnownFiles,
    split_bytes: u64,
) -> Result<SnapshotDelta> {
    let (asked_at, mut sources) = (*asked_at, sources.clone());
    let (state, position) = (pinned.state, pinned.position);
    let commits = table.node.world.catalog.last_commits(table.id).await?;
    // A process never writes under an earlier one's id, so a commit that a restore has undone is
    // never made up for, however far the log grows again.
    let is_kept = |last: CommitMark| {
        commits.iter().any(|(now, _)| now.writer == last.writer && now.sequence >= last.sequence)
    };
    if position < after || !last_mark.is_none_or(is_kept) {
        // A table that has just been dropped has no commits either.
        table.head().await?;
        return Err(Error::invalid(format!(
            "the table has lost commits that it had at position {after}, as if it was restored from \
             an older copy, so its copy or backup must be made anew"
        )));
    }
    let mark = commits.iter().max_by_key(|(_, end)| *end).map(|(mark, _)| *mark);
    let files = new_files(table, &sources, known).await?;
    let is_truncated = state.truncated_at > after;
    let cause = why_whole(&state, table.is_keyed.load(Ordering::SeqCst), after)
        .filter(|_| after.0 > 0 && !is_truncated);
    if is_truncated || cause.is_some() {
        after = Position(0);
    }
    let Leased { schema, keys, splits } = lease(table, pinned, reader, after, split_bytes).await?;

    // A copy starts with as many shards as the table has now, and belongs to no mirror.
    let definition = TableDefinition {
        shards: table.sharding().wanted,
        mirrored: None,
        ..schema.definition().clone()
    };
    let schema = Arc::new(Schema::new(definition)?);
    sources.iter_mut().for_each(|source| source.definition.forget_passwords());
    let lifted = state.lifted.filter(|lifted| lifted.at > after && after.0 > 0);
    Ok(SnapshotDelta {
        after,
        position,
        mark,
        cause,
        schema,
        lifted: lifted.map(|lifted| lifted.retained_from),
        cut_offs: state.cut_offs,
        keys,
        sources,
        files,
        splits,
        asked_at,
        is_last: false,
        keeps_row_ids: false,
    })
}
