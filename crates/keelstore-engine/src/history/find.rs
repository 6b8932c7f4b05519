//! Finds the position and the schema that a table had at a moment, and says how far back it can be read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::{LogAction, LogEnd, SourceProgress, TableState};
use keelstore_core::{Error, ErrorKind, Micros, Position, Result, Schema, SourceId, SqlState};
use keelstore_formats::postgres::timestamp_text;

use super::index::{Found, History, Moment, Pieces};
use super::keep::{begin, earliest};
use crate::runtime::TableContext;

const FOUND_MAX: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct HistoryReach {
    /// The first time that can be read, if the table keeps a history.
    pub since: Option<Micros>,
    /// The size of the files that only the history needs.
    pub bytes: u64,
}

fn shown(time: Micros) -> String {
    timestamp_text(time.0).unwrap_or_default() + "+00"
}

/// A reader may come before the leader has begun a new history.
async fn begun(table: &TableContext, history: &History, schema: &Schema) -> Result<Pieces> {
    loop {
        let pieces = history.refresh(table).await?;
        if schema.history.is_zero() || pieces.bases().next().is_some() {
            return Ok(pieces);
        }
        match begin(table, history, &pieces).await {
            Err(error) if error.kind == ErrorKind::OutcomeUnknown => {
                return Err(Error::unavailable(error.message));
            }
            Err(error) if error.kind != ErrorKind::Conflict => return Err(table.explain(error)),
            _ => {}
        }
    }
}

pub(crate) async fn reach(
    table: &TableContext,
    history: &History,
    schema: &Schema,
) -> Result<HistoryReach> {
    if schema.history.is_zero() {
        return Ok(HistoryReach { since: None, bytes: 0 });
    }
    let (pieces, state) = (
        begun(table, history, schema).await?,
        table.node.world.catalog.table_state(table.id).await?,
    );
    let segments = pieces.bases().flat_map(|it| &it.1.checkpoints).flat_map(|it| &it.segments);
    let mut sizes = BTreeMap::from_iter(segments.map(|it| (it.file, it.bytes)));
    state.checkpoints.iter().flat_map(|it| &it.segments).for_each(|it| _ = sizes.remove(&it.file));
    let bytes = pieces.logs().map(|it| it.1.bytes).chain(sizes.into_values()).sum();
    Ok(HistoryReach { since: earliest(table, &pieces, schema), bytes })
}

pub(super) fn too_early(table: &TableContext, pieces: &Pieces, since: Option<Micros>) -> Error {
    let ended = pieces
        .end()
        .map(|(at, cause)| format!(". An earlier history ended at {}, because {cause}", shown(at)));
    let reach = since.map_or("does not go back that far".to_owned(), |since| {
        format!("goes back only to {}", shown(since))
    });
    SqlState::ObjectNotInPrerequisiteState.error(format!(
        "the history of table {:?} {reach}{}",
        table.name(),
        ended.unwrap_or_default()
    ))
}

/// Returns the end of the last commit at or before a moment, with the schema there. `schema` is the present one, and
/// `head` is where the log ended when the statement began.
pub(crate) async fn find(
    table: &TableContext,
    history: &History,
    (schema, head): (&Schema, Position),
    moment: Moment,
) -> Result<(Position, Arc<Schema>)> {
    let name = table.name();
    let pieces = match moment {
        _ if schema.history.is_zero() => {
            return Err(SqlState::ObjectNotInPrerequisiteState.error(format!(
                "table {name:?} keeps no history; ALTER TABLE … SET (history = '1 day') starts one"
            )));
        }
        Moment::Time(time) if time > table.node.world.clock.now() => {
            return Err(Error::invalid(format!("{} is in the future", shown(time))));
        }
        Moment::Position(position) if position > head => {
            return Err(Error::invalid(format!("table {name:?} is only at position {head}")));
        }
        _ => begun(table, history, schema).await?,
    };
    let known =
        history.found.lock().iter().find(|it| it.moment == moment && it.position <= head).cloned();
    if let Some(found) = known {
        return found.if_kept(table, &pieces, schema);
    }
    let search = |pieces: Pieces, _| async move {
        let (found, is_final) = search(table, &pieces, (schema, head), moment).await?;
        if is_final {
            let mut all = history.found.lock();
            all.push_front(found.clone());
            all.truncate(FOUND_MAX);
        }
        found.if_kept(table, &pieces, schema)
    };
    history.read(table, search).await
}

impl Found {
    fn if_kept(
        self,
        table: &TableContext,
        pieces: &Pieces,
        present: &Schema,
    ) -> Result<(Position, Arc<Schema>)> {
        let since = earliest(table, pieces, present);
        let is_kept = since.is_some_and(|since| match self.moment {
            Moment::Time(time) => time >= since,
            Moment::Position(wanted) => {
                wanted >= self.position && self.until.is_none_or(|until| until >= since)
            }
        });
        match is_kept
            && pieces.bases().next().is_some_and(|it| self.position >= it.1.last_position())
        {
            true => Ok((self.position, self.schema)),
            false => Err(too_early(table, pieces, since)),
        }
    }
}

/// Also returns whether a later search would find the same.
async fn search(
    table: &TableContext,
    pieces: &Pieces,
    (schema, head): (&Schema, Position),
    moment: Moment,
) -> Result<(Found, bool)> {
    let refusal = || too_early(table, pieces, earliest(table, pieces, schema));
    let (_, base) = pieces.bases().next().ok_or_else(refusal)?;
    let is_reached = |position, time| {
        position <= head
            && match moment {
                Moment::Time(wanted) => time <= wanted,
                Moment::Position(wanted) => position <= wanted,
            }
    };
    let oldest = base.checkpoints.iter().min_by_key(|it| it.end.position).ok_or_else(refusal)?;
    if oldest.end.position > head {
        let cause = format!(
            "the history of table {:?} no longer goes back to where this read began; try again",
            table.name()
        );
        return Err(Error::new(ErrorKind::Outdated, cause));
    }
    let (mut at, mut current) = (oldest.end.position, oldest.schema.clone());
    for (_, log) in
        pieces.logs().take_while(|(_, log)| is_reached(log.end.position, log.end.committed_at))
    {
        if log.end.position > at {
            (at, current) = (log.end.position, log.schema.clone().unwrap_or(current));
        }
    }
    let (mut found, mut until, mut first_time) = ((at, current.clone()), None, None);
    while until.is_none() && at < head {
        for logged in pieces.log_after(table, at).await? {
            first_time.get_or_insert(logged.committed_at);
            if !is_reached(logged.position, logged.committed_at) {
                until = Some((logged.committed_at, logged.position));
                break;
            } else if let LogAction::Alter(next) = logged.entry.action {
                current = next;
            }
            at = logged.position;
            found = if logged.ends_commit { (at, current.clone()) } else { found };
        }
    }
    // A checkpoint can lie within a commit, and the entries of one commit have the same time.
    let LogEnd { position: start, committed_at, .. } = oldest.end;
    if found.0 == start && start > Position(0) && first_time == Some(committed_at) {
        return Err(refusal());
    }
    let is_final = until.is_some_and(|(_, next)| next <= head);
    Ok((
        Found { moment, position: found.0, schema: found.1, until: until.map(|it| it.0) },
        is_final,
    ))
}

/// Says how far each of these sources had read at a position, if it has written to the table or gone back since. Each
/// comes with the fewest files that it has had on its list since.
pub(crate) async fn sources_before(
    table: &TableContext,
    history: &History,
    position: Position,
    sources: BTreeSet<SourceId>,
) -> Result<BTreeMap<SourceId, (SourceProgress, u64)>> {
    let sources = &sources;
    let search = |pieces: Pieces, state: TableState| async move {
        let (mut at, mut found) = (position, BTreeMap::new());
        while at < state.head.position && !sources.is_empty() {
            for logged in pieces.log_after(table, at).await? {
                at = logged.position;
                let noted = logged.entry.payload().and_then(|it| it.source.as_deref());
                if let Some((id, before)) = noted.filter(|it| sources.contains(&it.0)) {
                    let (_, fewest) =
                        found.entry(*id).or_insert_with(|| (before.clone(), u64::MAX));
                    *fewest = before.files.min(*fewest);
                }
            }
        }
        Ok(found)
    };
    history.read(table, search).await
}
