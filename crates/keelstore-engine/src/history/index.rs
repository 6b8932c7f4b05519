//! What this node knows of one table's history, and how its log is read.

use std::collections::VecDeque;
use std::sync::Arc;

use imbl::OrdMap;
use keelstore_catalog::{
    ArchivedLog, Checkpoint, HistoryBase, HistoryFilter, HistoryPiece, LogEntry, TableState,
};
use keelstore_core::{Error, ErrorKind, Micros, Position, Result, Schema, SqlState};
use keelstore_storage::decode_log_archive;
use parking_lot::Mutex;

use crate::runtime::TableContext;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    Time(Micros),
    Position(Position),
}

/// The state that a table was in at a moment.
#[derive(Clone)]
pub(super) struct Found {
    pub moment: Moment,
    pub position: Position,
    pub schema: Arc<Schema>,
    /// The time of the next commit, which has ended the state.
    pub until: Option<Micros>,
}

#[derive(Default)]
pub(crate) struct History {
    known: Mutex<Pieces>,
    /// The latest searches, so that reading a moment again needs no log.
    pub(super) found: Mutex<VecDeque<Found>>,
    /// A revision of the schema under which the table keeps no history, and has none left.
    pub(super) idle_at: Mutex<u64>,
}

/// The pieces of a history, by their numbers.
#[derive(Clone, Default)]
pub(super) struct Pieces(pub OrdMap<u64, Arc<HistoryPiece>>);

impl History {
    pub(super) async fn refresh(&self, table: &TableContext) -> Result<Pieces> {
        let mut pieces = self.known();
        let page =
            table.node.world.catalog.history(table.id, HistoryFilter::After(pieces.last())).await?;
        while let Some(&(oldest, _)) = pieces.0.get_min().filter(|it| it.0 < page.first) {
            pieces.0.remove(&oldest);
        }
        pieces.0.extend(page.pieces.into_iter().map(|(number, piece)| (number, Arc::new(piece))));
        *self.known.lock() = pieces.clone();
        Ok(pieces)
    }

    /// Runs `read` on the history. Files and entries that it misses may have gone rightly, so it then runs again.
    pub(super) async fn read<T, F>(
        &self,
        table: &TableContext,
        read: impl Fn(Pieces, TableState) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut last = None;
        loop {
            let state = table
                .node
                .world
                .catalog
                .table_state(table.id)
                .await
                .map_err(|error| table.explain(error))?;
            let pieces = self.refresh(table).await?;
            let seen = (pieces.first(), pieces.last(), state.checkpoints.clone());
            match read(pieces, state).await {
                Err(error)
                    if (error.kind == ErrorKind::Corrupt
                        || error.state() == SqlState::SnapshotTooOld)
                        && last.as_ref() != Some(&seen) =>
                {
                    last = Some(seen)
                }
                done => return done,
            }
        }
    }

    pub(super) fn known(&self) -> Pieces {
        self.known.lock().clone()
    }
}

/// A table's present checkpoints, as a base. A replay needs no rollups.
pub(super) fn present_base(state: &TableState) -> HistoryBase {
    let shards = state.sharding.serving;
    let checkpoints = Vec::from_iter(
        shards.ids().map(|shard| Checkpoint { rollups: Vec::new(), ..state.checkpoint(shard) }),
    );
    let since = checkpoints.iter().map(|it| it.end.committed_at).max().unwrap_or_default();
    HistoryBase { since, shards, checkpoints }
}

impl Pieces {
    pub fn first(&self) -> u64 {
        self.0.get_min().map_or(0, |it| it.0)
    }

    pub fn last(&self) -> u64 {
        self.0.get_max().map_or(0, |it| it.0)
    }

    pub fn bases(&self) -> impl DoubleEndedIterator<Item = (u64, &HistoryBase)> {
        self.0.iter().filter_map(|(number, piece)| {
            if let HistoryPiece::Base(base) = &**piece { Some((*number, base)) } else { None }
        })
    }

    pub fn logs(&self) -> impl DoubleEndedIterator<Item = (u64, &ArchivedLog)> {
        self.0.iter().filter_map(|(number, piece)| {
            if let HistoryPiece::Log(log) = &**piece { Some((*number, log)) } else { None }
        })
    }

    /// When and why an earlier history ended. Only the first piece can say so.
    pub fn end(&self) -> Option<(Micros, &str)> {
        if let HistoryPiece::End { at, cause } = &*self.0.get_min()?.1 {
            Some((*at, cause))
        } else {
            None
        }
    }

    /// Returns some of the entries after a position, from the history or else from the catalog. A gap means that the
    /// history has moved on since these pieces were read.
    pub async fn log_after(
        &self,
        table: &TableContext,
        position: Position,
    ) -> Result<Vec<LogEntry>> {
        let world = &table.node.world;
        let archived = self.logs().find(|(_, log)| log.end.position > position);
        let mut entries = match archived {
            Some((_, log)) => {
                let path = log.file.to_string();
                let file = world.store.get(&path, None).await?;
                world
                    .pool
                    .run(move || decode_log_archive(&file).map_err(|error| error.at(path)))
                    .await?
            }
            None => world.catalog.read_log(table.id, position).await?,
        };
        entries.retain(|logged| logged.position > position);
        match entries.first() {
            Some(first) if first.position == position.next() => Ok(entries),
            // A node that did not know of the history yet has trimmed the log, so it will start anew.
            _ if archived.is_none() => Err(Error::unavailable(format!(
                "the history of table {:?} is starting again; try again",
                table.name()
            ))
            .with_state(SqlState::SnapshotTooOld)),
            _ => Err(Error::corrupt(format!(
                "the history of table {:?} lacks log entry {}",
                table.name(),
                position.next()
            ))),
        }
    }
}
