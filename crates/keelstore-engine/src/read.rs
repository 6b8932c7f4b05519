//! A read: one replica of every shard, all at one position, wherever they are.
//!
//! The position ends a commit, and is no older than any write acknowledged before the read began.
//! Each node that takes part keeps its snapshots under the read's **pin**, until the reader lets go
//! or dies. A node that fails is passed over and the read starts again, so none is ever partial.
//!
//! `ask` is what nodes say to each other, and `answer` what they do about it.

mod answer;
mod ask;
mod check;
mod choose;
mod pins;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Error, ErrorKind, Position, Result, ShardId, ShardState};
use tokio::time::{Instant, sleep, timeout};

pub(crate) use answer::answer;
pub use answer::to_keys;
pub use ask::{Answer, Ask, KeyColumns, SegmentStatus, ShardStatus};
pub use check::ShardCheck;
pub(crate) use check::check;
pub(crate) use choose::Prefer;
pub(crate) use pins::Pins;

use crate::body::Body;
use crate::{CarriedSource, Reading};
use ask::Taken;
pub(crate) use ask::{About, NodeQuestion, Question};

/// The shards to ask each node for.
type Choice = BTreeMap<String, Vec<ShardId>>;

/// A table at one position. Dropping it lets go of the snapshots.
pub struct Pinned {
    pub pin: u64,
    pub position: Position,
    /// Of the table's schema at that position.
    pub(crate) revision: u64,
    /// What all the shards have alike, and the highest of their horizons.
    pub(crate) state: ShardState,
    pub pieces: Vec<Piece>,
    table: Arc<Body>,
}

/// What one node has pinned.
#[derive(Clone, Debug)]
pub struct Piece {
    pub node: String,
    pub address: String,
    pub shards: Vec<ShardId>,
    /// The visible ones. Not counted on the reader's own node.
    pub rows: Option<u64>,
    /// Of the keys that were looked up, tombstones included.
    pub found: u64,
}

impl Pinned {
    /// This node's piece, if it has one.
    pub fn own(&self) -> Option<Arc<Reading>> {
        self.table.node.pins.get(self.pin).ok()
    }

    pub fn horizon(&self) -> Position {
        self.state.horizon
    }

    /// The sizes and the segments of each shard.
    pub async fn describe(&self) -> Result<Vec<ShardStatus>> {
        let describe = async |piece: &Piece| {
            ask(&self.table, &piece.node, self.pin, Question::Describe).await?.described()
        };
        let mut shards = try_join_all(self.pieces.iter().map(describe)).await?.concat();
        shards.sort_by_key(|status| status.shard);
        Ok(shards)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let node = &self.table.node;
        answer::release(&self.table, self.pin);
        let others = self.pieces.iter().filter(|piece| piece.node != node.name());
        let release = |piece: &Piece| {
            let (node, table, pin) = (piece.node.clone(), self.table.id, self.pin);
            let about = About::Table { table, revision: 0, pin, question: Question::Release };
            (piece.address.clone(), Ask { node, about })
        };
        node.pins.close(self.pin, others.map(release));
    }
}

/// Gives up when the node is taken for dead. A node that fails is the last choice for a while.
pub(crate) async fn ask(table: &Body, node: &str, pin: u64, question: Question) -> Result<Answer> {
    let Some(cluster) = &table.node.cluster else { return answer(table, pin, question).await };
    let (view, settings) = (cluster.view(), &table.node.settings);
    let patience = match question {
        Question::Hold { .. } | Question::Withdraw { .. } => settings.tick,
        Question::Read { .. } | Question::Describe | Question::Offer { .. } => {
            settings.read_wait_max
        }
        _ => std::time::Duration::MAX,
    };
    let asked = async {
        if node == table.node.name() {
            return answer(table, pin, question).await;
        }
        let seen = view.nodes.get(node).ok_or_else(|| Error::unavailable("it is not known yet"))?;
        let about = About::Table { table: table.id, revision: view.revision, pin, question };
        cluster.member.peers.ask(&seen.record.address, Ask { node: node.to_owned(), about }).await
    };
    let nodes = [node.to_owned()].into();
    let answer = tokio::select! {
        biased;
        answer = timeout(patience, asked) => {
            let answer = answer.unwrap_or_else(|_| Err(Error::unavailable("it does not answer in time")));
            answer.map_err(|error| error.at(format_args!("node {node:?}")))
        }
        error = cluster.lost(&nodes) => Err(error),
        () = cluster.cut_off_for(settings.read_wait_max) => Err(table.node.catalog_is_silent()),
    };
    if answer.is_err() {
        cluster.failures.lock().insert(node.to_owned(), Instant::now());
    }
    answer
}

/// In a cluster, tries again for a while: another replica, or one that has loaded by then.
pub(crate) async fn persist<T, F>(table: &Body, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (started, settings) = (Instant::now(), &table.node.settings);
    loop {
        match attempt().await {
            Err(error)
                if table.node.cluster.is_some()
                    && (error.is_retryable() || error.kind == ErrorKind::Corrupt) =>
            {
                if started.elapsed() >= settings.read_wait_max {
                    return Err(error.at(format_args!("table {:?}", table.name())));
                }
                tracing::debug!(cause = error.message, "a read starts again");
                sleep((started.elapsed() / 4).clamp(settings.tick / 500, settings.tick / 5)).await;
            }
            done => return done,
        }
    }
}

/// With `keys`, each node also looks those up.
pub(crate) async fn pin(
    table: &Arc<Body>,
    prefer: Prefer,
    keys: Option<KeyColumns>,
) -> Result<Pinned> {
    let head = table.head().await?;
    let attempt = || async {
        pin_on(table, choose::one_each(table, prefer)?, head, keys.clone(), false).await
    };
    persist(table, attempt).await
}

/// A read together with how far the table's sources had read at its position. The catalog knows
/// that only of the log's end, so the folds are held back while it is asked.
pub(crate) async fn pin_with_sources(table: &Arc<Body>) -> Result<(Pinned, Vec<CarriedSource>)> {
    table.wait_until_loaded().await?;
    let attempt = || async {
        let mut pinned = open(table, choose::one_each(table, Prefer::Near)?, Position(0))?;
        hold(&mut pinned).await?;
        let carried = table.node.world.catalog.carried(table.id).await;
        let carried = carried.map_err(|error| table.explain(error))?;
        pinned.position = carried.head;
        Ok((take(pinned, true, None, false).await?, carried.sources))
    };
    persist(table, attempt).await
}

async fn pin_on(
    table: &Arc<Body>,
    choice: Choice,
    head: Position,
    keys: Option<KeyColumns>,
    check_index: bool,
) -> Result<Pinned> {
    let mut pinned = open(table, choice, head)?;
    let is_exact = pinned.pieces.iter().any(|piece| piece.node != table.node.name());
    if is_exact {
        hold(&mut pinned).await?;
        if pinned.position > head {
            tracing::debug!("a replica is ahead of a read");
        }
    }
    take(pinned, is_exact, keys, check_index).await
}

fn open(table: &Arc<Body>, choice: Choice, position: Position) -> Result<Pinned> {
    let (node, view) = (&table.node, table.node.view());
    let piece = |(name, shards): (String, _)| {
        let address = match view.as_ref().map(|view| view.nodes.get(&name)) {
            None => String::new(),
            Some(Some(seen)) => seen.record.address.clone(),
            // A placement can arrive before the record of a node that has just joined.
            Some(None) => {
                return Err(Error::unavailable(format!("node {name:?} is not known yet")));
            }
        };
        Ok(Piece { node: name, address, shards, rows: None, found: 0 })
    };
    let (pin, pieces) = (node.world.random.next(), choice.into_iter().map(piece));
    let pieces = pieces.collect::<Result<_>>()?;
    node.pins.open(pin);
    let (revision, state) = Default::default();
    Ok(Pinned { pin, position, revision, state, pieces, table: table.clone() })
}

/// Stops each node's fold, and moves the read's position to the furthest.
async fn hold(pinned: &mut Pinned) -> Result<()> {
    let (table, pin, head) = (&pinned.table, pinned.pin, pinned.position);
    let hold = async |piece: &Piece| {
        let shards = piece.shards.clone();
        ask(table, &piece.node, pin, Question::Hold { shards, head }).await?.held()
    };
    let held = try_join_all(pinned.pieces.iter().map(hold)).await?;
    pinned.position = held.into_iter().fold(head, Position::max);
    Ok(())
}

/// Has each node take its snapshots.
async fn take(
    mut pinned: Pinned,
    is_exact: bool,
    keys: Option<KeyColumns>,
    check_index: bool,
) -> Result<Pinned> {
    let (table, pin, position) = (&pinned.table, pinned.pin, pinned.position);
    let read = async |piece: &Piece| {
        let (shards, keys, counts) =
            (piece.shards.clone(), keys.clone(), piece.node != table.node.name());
        let question = Question::Read { shards, position, is_exact, keys, check_index, counts };
        ask(table, &piece.node, pin, question).await?.read()
    };
    let answers = try_join_all(pinned.pieces.iter().map(read)).await?;
    for (piece, Taken { state, revision, rows, found }) in pinned.pieces.iter_mut().zip(answers) {
        (pinned.position, pinned.revision, piece.rows, piece.found) =
            (state.position, revision, rows, found);
        pinned.state = ShardState { horizon: state.horizon.max(pinned.state.horizon), ..state };
    }
    Ok(pinned)
}

/// Returns once every write acknowledged before this call is in a checkpoint.
pub(crate) async fn checkpoint(table: &Arc<Body>, compact: bool) -> Result<()> {
    let head = table.head().await?;
    let on_node = async |(node, shards): (String, _)| {
        ask(table, &node, 0, Question::Checkpoint { shards, head, compact }).await
    };
    let attempt = || async {
        try_join_all(choose::one_each(table, Prefer::Writer)?.into_iter().map(on_node)).await
    };
    persist(table, attempt).await.map(drop)
}
