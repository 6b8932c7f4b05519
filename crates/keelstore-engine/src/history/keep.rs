//! The leader's upkeep of a history: it archives the log, adds bases, and drops what is no longer wanted.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{
    ArchivedLog, Checkpoint, FileKind, HistoryBase, HistoryChange, HistoryPiece, LogAction,
    LogEntry, ShardSet,
};
use keelstore_core::{Micros, Position, Result, Schema};
use keelstore_storage::encode_log_archive;

use super::index::{History, Pieces, present_base};
use crate::runtime::TableContext;

fn unchanged(table: &TableContext, pieces: &Pieces) -> HistoryChange {
    HistoryChange {
        table: table.id,
        last: Some(pieces.last()),
        unchanged: Vec::new(),
        add: None,
        remove_before: 0,
        trim_through: Position(0),
    }
}

/// Makes a change, and returns the pieces after it.
async fn change(
    table: &TableContext,
    history: &History,
    before: &Pieces,
    change: HistoryChange,
) -> Result<Pieces> {
    let removed = before.0.range(..change.remove_before);
    let files = Vec::from_iter(removed.flat_map(|(_, piece)| piece.files()));
    table.node.world.catalog.change_history(Arc::new(change)).await?;
    table.node.storage.discard(files);
    history.refresh(table).await
}

fn ending(table: &TableContext, pieces: &Pieces, cause: &str) -> HistoryChange {
    let end = HistoryPiece::End { at: table.node.world.clock.now(), cause: cause.to_owned() };
    HistoryChange { add: Some(end), remove_before: u64::MAX, ..unchanged(table, pieces) }
}

/// Ends a history, and removes the log up to a position in the same step, so that no new history can start from
/// that log. Returns whether there was any. The caller deletes the files.
pub(crate) async fn end(
    table: &TableContext,
    history: &History,
    trim_through: Position,
    cause: &str,
) -> Result<bool> {
    let pieces = history.refresh(table).await?;
    let ending =
        Arc::new(HistoryChange { last: None, trim_through, ..ending(table, &pieces, cause) });
    table.node.until_settled(|| table.node.world.catalog.change_history(ending.clone())).await?;
    Ok(pieces.bases().next().is_some())
}

/// Stores the first base: the empty table if the catalog still has the whole log, or else the present checkpoints.
pub(super) async fn begin(
    table: &TableContext,
    history: &History,
    pieces: &Pieces,
) -> Result<Pieces> {
    let (catalog, now) = (&table.node.world.catalog, table.node.world.clock.now());
    let (state, log) =
        (catalog.table_state(table.id).await?, catalog.read_log(table.id, Position(0)).await?);
    let mut begin = unchanged(table, pieces);
    let base =
        match log.first().filter(|first| first.position == Position(1) && pieces.end().is_none()) {
            Some(first) => {
                let shards = ShardSet { first: 0, count: state.first_schema.shards };
                let checkpoints = shards
                    .ids()
                    .map(|shard| Checkpoint::empty(shard, state.first_schema.clone()))
                    .collect();
                HistoryBase { since: first.committed_at.min(now), shards, checkpoints }
            }
            None => {
                let base = present_base(&state);
                begin.unchanged = sequences(&base);
                let ended = pieces
                    .end()
                    .map(|it| it.0)
                    .or((base.last_position() == Position(0)).then_some(now));
                HistoryBase { since: base.since.max(ended.unwrap_or_default()), ..base }
            }
        };
    change(table, history, pieces, HistoryChange { add: Some(HistoryPiece::Base(base)), ..begin })
        .await
}

fn sequences(base: &HistoryBase) -> Vec<(keelstore_core::ShardId, u64)> {
    base.checkpoints.iter().map(|it| (it.shard, it.sequence)).collect()
}

/// The position up to which the history has the log.
fn archived_through(pieces: &Pieces) -> Position {
    let first = || pieces.bases().next().map(|(_, base)| base.first_position());
    pieces.logs().next_back().map(|(_, log)| log.end.position).or_else(first).unwrap_or_default()
}

/// Returns whole commits after a position and up to `through`, or `None` if the catalog no longer has them.
async fn next_commits(
    table: &TableContext,
    after: Position,
    through: Position,
) -> Result<Option<Vec<LogEntry>>> {
    let (mut entries, mut whole, mut bytes) = (Vec::<LogEntry>::new(), 0, 0);
    while let at = entries.last().map_or(after, |it| it.position)
        && at < through
        && (whole == 0 || bytes < table.node.settings.entry_bytes_max())
    {
        let page = table.node.world.catalog.read_log(table.id, at).await?;
        if page.first().is_none_or(|first| first.position != at.next()) {
            return Ok(None);
        }
        for logged in page.into_iter().take_while(|it| it.position <= through) {
            bytes += (size_of::<LogEntry>() + logged.entry.inline.len()) as u64;
            whole = if logged.ends_commit { entries.len() + 1 } else { whole };
            entries.push(logged);
        }
    }
    entries.truncate(whole);
    Ok(Some(entries))
}

async fn archive(
    table: &TableContext,
    history: &History,
    pieces: &Pieces,
    entries: Vec<LogEntry>,
) -> Result<Pieces> {
    let (world, version, mut files) =
        (&table.node.world, table.node.write_version(), table.storage.new_files());
    let stored = entries
        .iter()
        .filter_map(|it| it.entry.payload())
        .filter_map(|it| Some((it.file?, it.ranges.last()?.bytes.end)));
    let (payloads, sizes): (Vec<_>, Vec<_>) = stored.unzip();
    let altered = |logged: &LogEntry| {
        if let LogAction::Alter(schema) = &logged.entry.action {
            Some(schema.clone())
        } else {
            None
        }
    };
    let (schema, end) = (entries.iter().rev().find_map(altered), entries[entries.len() - 1].end());
    let (file, encoded) = (
        files.name(FileKind::LogArchive),
        world.pool.run(move || encode_log_archive(&entries, version)).await?,
    );
    let bytes = encoded.len() as u64 + sizes.iter().sum::<u64>();
    world.store.put(&file.to_string(), vec![encoded]).await?;
    // If the catalog does not take the file, a sweep finds it.
    files.release();
    let log = HistoryPiece::Log(ArchivedLog {
        after: archived_through(pieces),
        end,
        file,
        payloads,
        bytes,
        schema,
    });
    change(
        table,
        history,
        pieces,
        HistoryChange { add: Some(log), trim_through: end.position, ..unchanged(table, pieces) },
    )
    .await
}

/// A base is due once replaying the log since the last one costs as much as that one takes. A quiet table gets one
/// too, or its oldest pieces could never go.
fn is_base_due(table: &TableContext, pieces: &Pieces, kept: Duration) -> bool {
    let Some((number, base)) = pieces.bases().next_back() else { return false };
    let log =
        pieces.logs().rev().take_while(|it| it.0 > number).map(|(_, log)| log.bytes).sum::<u64>();
    let size =
        base.checkpoints.iter().flat_map(|it| &it.segments).map(|it| it.cache_bytes).sum::<u64>();
    let is_old = base.since < table.node.world.clock.now().before(kept / 2)
        && archived_through(pieces) > base.last_position();
    log >= size.max(table.node.settings.flush_bytes) || is_old
}

/// Removes what is left of a history whose length was set to zero.
pub(crate) async fn turn_off(table: &TableContext, history: &History) -> Result<()> {
    let pieces = history.refresh(table).await?;
    if pieces.bases().next().is_some() {
        change(table, history, &pieces, ending(table, &pieces, "it was turned off")).await?;
    }
    Ok(())
}

/// Does what is due. The log up to `through` may leave the catalog. Returns the position up to which the
/// history does not need it.
pub(crate) async fn keep(
    table: &TableContext,
    history: &History,
    schema: &Schema,
    through: Position,
) -> Result<Position> {
    let unneeded = |pieces: &Pieces| {
        let first = pieces.bases().next().map(|(_, base)| base.first_position());
        first.unwrap_or_default().min(archived_through(pieces)).min(through)
    };
    if schema.history.is_zero() {
        if *history.idle_at.lock() != schema.revision {
            turn_off(table, history).await?;
            *history.idle_at.lock() = schema.revision;
        }
        return Ok(through);
    }
    let oldest_wanted = table.node.world.clock.now().before(schema.history);
    let first_wanted = |pieces: &Pieces| {
        pieces.bases().take_while(|it| it.1.since <= oldest_wanted).last().map(|it| it.0)
    };
    let has_expired =
        |pieces: &Pieces| first_wanted(pieces).filter(|number| *number > pieces.first());
    let known = history.known();
    if known.bases().next().is_some()
        && archived_through(&known) >= through
        && has_expired(&known).is_none()
        && !is_base_due(table, &known, schema.history)
    {
        return Ok(unneeded(&known));
    }
    let mut pieces = history.refresh(table).await?;
    if pieces.bases().next().is_none() {
        pieces = begin(table, history, &pieces).await?;
    }
    while pieces.bases().next().is_some() {
        match next_commits(table, archived_through(&pieces), through).await? {
            Some(entries) if entries.is_empty() => break,
            Some(entries) => pieces = archive(table, history, &pieces, entries).await?,
            // A node that did not know of the history yet has trimmed the log.
            None => {
                pieces = change(
                    table,
                    history,
                    &pieces,
                    ending(table, &pieces, "it had not begun on every node"),
                )
                .await?
            }
        }
    }
    if is_base_due(table, &pieces, schema.history) {
        let base = present_base(&table.node.world.catalog.table_state(table.id).await?);
        let add = HistoryChange {
            unchanged: sequences(&base),
            add: Some(HistoryPiece::Base(base)),
            ..unchanged(table, &pieces)
        };
        pieces = change(table, history, &pieces, add).await?;
    }
    if let Some(remove_before) = has_expired(&pieces) {
        tracing::debug!(table = table.name(), "old history is dropped");
        change(
            table,
            history,
            &pieces,
            HistoryChange { remove_before, ..unchanged(table, &pieces) },
        )
        .await?;
    }
    Ok(unneeded(&pieces))
}

/// Drops the oldest part of the largest history, if all together take more of the disk than is left for writes.
pub(crate) async fn give_way<'a>(
    tables: impl Iterator<Item = (&'a TableContext, &'a History)>,
) -> Result<()> {
    let bytes = |pieces: &Pieces| {
        let old_segments = pieces
            .bases()
            .rev()
            .skip(1)
            .flat_map(|it| &it.1.checkpoints)
            .flat_map(|it| &it.segments);
        pieces.logs().map(|it| it.1.bytes).chain(old_segments.map(|it| it.bytes)).sum::<u64>()
    };
    let sized = Vec::from_iter(
        tables
            .map(|(table, history)| (bytes(&history.known()), table, history))
            .filter(|it| it.0 > 0),
    );
    let Some(&(_, table, history)) = sized.iter().max_by_key(|it| it.0) else { return Ok(()) };
    if sized.iter().map(|it| it.0).sum::<u64>() <= table.node.storage.spare_disk_bytes() {
        return Ok(());
    }
    tracing::warn!(table = table.name(), "history is dropped, because the disk is short of space");
    let pieces = history.refresh(table).await?;
    let shorter = match pieces.bases().nth(1) {
        Some((remove_before, _)) => HistoryChange { remove_before, ..unchanged(table, &pieces) },
        None => ending(table, &pieces, "the disk was short of space"),
    };
    change(table, history, &pieces, shorter).await.map(drop)
}

/// The first time that can be read.
pub(super) fn earliest(table: &TableContext, pieces: &Pieces, schema: &Schema) -> Option<Micros> {
    let (_, first) = pieces.bases().next().filter(|_| !schema.history.is_zero())?;
    Some(first.since.max(table.node.world.clock.now().before(schema.history)))
}
