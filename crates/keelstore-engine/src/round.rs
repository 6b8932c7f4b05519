//! A round: what it takes to bring a copy of a table from one position of its log to a later one.
//!
//! - It is read at one position, with the schema and the sources' cursors of that position.
//! - Its rows are whole stored states, so a copy installs them and never merges a second time.
//! - It has only the rows that changed, unless the table can no longer tell which those are.
//!
//! The nodes that hold the rows keep them as `offers`, so any node can hand out any split. `serve`
//! does that for other deployments; a backup asks here directly.

mod offers;
mod serve;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use keelstore_core::{
    Chunk, CutOffs, Error, Micros, Position, Result, Schema, ShardState, TableId, check_rows,
};
use keelstore_formats::catching;
use serde::{Deserialize, Serialize};

pub(crate) use offers::{Offered, Offers};
pub(crate) use serve::{Reply, Request, Want, serve};

use crate::batches::{Author, ROWS, decode_chunk, unseal_batches};
use crate::body::Body;
use crate::catalog::SourceCursor;
use crate::read::{self, Question};
use crate::{Answer, Piece, SourceDefinition};

/// Tells a table from every other, in any deployment and under any name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    pub catalog: u64,
    pub table: TableId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Round {
    /// 0 if it has the whole table, which replaces whatever the copy holds.
    pub after: Position,
    pub position: Position,
    /// Why it has the whole table, if that is neither what was asked for nor due to a TRUNCATE.
    pub(crate) cause: Option<String>,
    pub(crate) schema: Arc<Schema>,
    /// A cut-off of retention that has removed rows since `after`, and no longer holds.
    pub(crate) lifted: Option<Micros>,
    pub(crate) cut_offs: CutOffs,
    /// How many rows the whole table has, tombstones included.
    pub(crate) keys: u64,
    pub(crate) sources: Vec<CarriedSource>,
    /// Those that the copy does not have yet.
    pub(crate) files: Vec<CarriedFiles>,
    pub(crate) splits: Vec<Split>,
    /// By the clock of whoever asked. It has all that was acknowledged before then.
    pub(crate) asked_at: Micros,
    /// Of a backup: no other follows it.
    pub(crate) is_last: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Split {
    pub rows: u64,
    /// About what they take in memory.
    pub bytes: u64,
    pub place: Place,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Place {
    Offer { node: String, pin: u64, index: u32 },
    File { name: String, size: u64, checksum: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CarriedSource {
    pub name: String,
    pub definition: SourceDefinition,
    pub cursor: SourceCursor,
    /// Names the list of the files that it has read to their ends, in any deployment. A list only
    /// grows, and the cursor has its length.
    pub list: String,
}

/// A part of a source's list of files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedFiles {
    pub list: String,
    /// Of the list, with these.
    pub length: u64,
    pub paths: BTreeSet<String>,
}

/// How long each list of files is at a copy.
pub(crate) type KnownFiles = BTreeMap<String, u64>;

impl Lineage {
    pub(crate) fn of(table: &Body) -> Self {
        Self { catalog: table.node.world.catalog.identity(), table: table.id }
    }
}

impl Round {
    pub(crate) fn is_whole(&self) -> bool {
        self.after == Position(0)
    }

    pub(crate) fn rows(&self) -> u64 {
        self.splits.iter().map(|split| split.rows).fold(0, u64::saturating_add)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.splits.iter().map(|split| split.bytes).fold(0, u64::saturating_add)
    }

    /// The place of each node's first split.
    pub(crate) fn offers(&self) -> Vec<Place> {
        let places = self.splits.iter().map(|split| &split.place);
        places.filter(|place| matches!(place, Place::Offer { index: 0, .. })).cloned().collect()
    }
}

/// Why the rows that changed after a position are not enough for a copy at that position.
fn why_whole(state: &ShardState, is_keyed: bool, after: Position) -> Option<String> {
    // Without a key no row changes, so one that was removed is either unknown to the copy, or goes
    // there by the same cut-off.
    if is_keyed && state.horizon > after {
        Some(format!("position {after} is behind the source's horizon, {}", state.horizon))
    } else if state.lifted.is_some_and(|lifted| lifted.higher_at > after) {
        Some(format!("the source's retention was raised more than once after position {after}"))
    } else {
        None
    }
}

async fn new_files(
    table: &Body,
    sources: &[CarriedSource],
    known: &KnownFiles,
) -> Result<Vec<CarriedFiles>> {
    let mut files = Vec::new();
    for CarriedSource { name, cursor, list, .. } in sources {
        let (had, length) = (known.get(list).copied().unwrap_or(0), cursor.files);
        if had < length {
            let paths = table.node.world.catalog.carried_files(table.id, list, had, length).await?;
            if paths.len() as u64 != length - had {
                return Err(Error::unavailable(format!("source {name:?} has just been changed")));
            }
            files.push(CarriedFiles { list: list.clone(), length, paths });
        }
    }
    Ok(files)
}

/// Has the nodes keep, for `reader`, what has changed after a position.
pub(crate) async fn offer(
    table: &Arc<Body>,
    reader: u64,
    mut after: Position,
    known: &KnownFiles,
    split_bytes: u64,
) -> Result<Round> {
    let asked_at = table.node.world.clock.now();
    let (pinned, mut sources) = read::pin_with_sources(table).await?;
    let (state, position, pin) = (pinned.state, pinned.position, pinned.pin);
    if position < after {
        return Err(Error::invalid(format!(
            "the table is at position {position}, and was at {after} before: it has lost commits, \
             so its copy or backup must be made anew"
        )));
    }
    let files = new_files(table, &sources, known).await?;
    let is_truncated = state.truncated_at > after;
    let cause = why_whole(&state, table.is_keyed, after).filter(|_| after.0 > 0 && !is_truncated);
    if is_truncated || cause.is_some() {
        after = Position(0);
    }
    let offer = async |piece: &Piece| {
        let question = Question::Offer { reader, after, split_bytes };
        read::ask(table, &piece.node, pin, question).await?.offered()
    };
    let offered = try_join_all(pinned.pieces.iter().map(offer)).await?;

    let mut splits = Vec::new();
    for (piece, offered) in pinned.pieces.iter().zip(&offered) {
        splits.extend((0..).zip(&offered.splits).map(|(index, &(rows, bytes))| {
            (
                index,
                Split { rows, bytes, place: Place::Offer { node: piece.node.clone(), pin, index } },
            )
        }));
    }
    // The nodes take turns, so that all are at work and none lets its offer go.
    splits.sort_by_key(|(index, _)| *index);
    sources.iter_mut().for_each(|source| source.definition.forget_passwords());
    let lifted = state.lifted.filter(|lifted| lifted.at > after && after.0 > 0);
    Ok(Round {
        after,
        position,
        cause,
        schema: offered[0].schema.clone(),
        lifted: lifted.map(|lifted| lifted.retained_from),
        cut_offs: state.cut_offs,
        keys: offered.iter().map(|offered| offered.keys).sum(),
        sources,
        files,
        splits: splits.into_iter().map(|(_, split)| split).collect(),
        asked_at,
        is_last: false,
    })
}

/// A split's rows, sealed. `None` if they are no longer kept.
pub(crate) async fn fetch(table: &Body, reader: u64, place: &Place) -> Result<Option<Bytes>> {
    let &Place::Offer { ref node, pin, index } = place else { return Ok(None) };
    if table.node.view().is_some_and(|view| view.live(node).is_none()) {
        return Ok(None);
    }
    match read::ask(table, node, pin, Question::Split { reader, index }).await? {
        Answer::Rows(rows) => Ok(Some(rows)),
        _ => Ok(None),
    }
}

/// If that fails, the offers expire.
pub(crate) async fn withdraw(table: &Body, reader: u64, offers: &[Place]) {
    let withdraw = async |place: &Place| {
        if let Place::Offer { node, pin, .. } = place {
            let _ = read::ask(table, node, *pin, Question::Withdraw { reader }).await;
        }
    };
    join_all(offers.iter().map(withdraw)).await;
}

/// Reads a split that was sealed elsewhere, and trusts nothing in it.
pub(crate) fn unseal_split(schema: &Schema, sealed: &Bytes, rows: u64) -> Result<Vec<Chunk>> {
    let read = || {
        let batches = unseal_batches(ROWS, sealed, Author::Foreign)?.into_iter();
        let chunks =
            batches.map(|batch| decode_chunk(schema, batch)).collect::<Result<Vec<_>>>()?;
        if chunks.iter().map(|chunk| chunk.rows() as u64).sum::<u64>() != rows {
            return Err(Error::corrupt("it has another number of rows than it should"));
        }
        check_rows(schema, &chunks).map(|()| chunks)
    };
    catching(read).map_err(Error::corrupt)?
}
