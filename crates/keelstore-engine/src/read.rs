//! A read: one replica of every shard, all at one position, wherever they are.
//!
//! The position ends a commit, and is no older than any write acknowledged before the read began.
//! Each node that takes part keeps its snapshots under the read's **pin**, until the reader
//! releases it or dies. If a node fails, the read starts again and skips that node, so a read is
//! never partial.
//!
//! A `cut` pins several tables together, and an `overlay` adds entries that are not committed. A
//! statement's `view` combines the two.
//!
//! `protocol` defines the requests between nodes, and `respond` answers them. Besides pins, a node
//! keeps export `leases` for the replications, backups and sinks that read a table over a longer time.

mod check;
mod choose;
mod cut;
mod erase;
mod examine;
mod find;
mod handle;
mod leased;
mod leases;
mod look_up;
mod overlay;
mod pins;
mod protocol;
mod respond;
mod rollups;
mod selection;
mod stored_rows;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Error, ErrorKind, Position, Result, ShardId, ShardState};
use tokio::time::{Instant, sleep, timeout};

pub use check::ReplicaCheck;
pub(crate) use check::check;
pub(crate) use choose::ReplicaPreference;
pub(crate) use cut::{PinnedExport, cut_with_sources};
pub(crate) use erase::wait_for;
pub(crate) use examine::conflict;
pub(crate) use handle::{NodeRegistries, TableHandle};
pub(crate) use leased::{Leased, decode_split, fetch_split, lease, withdraw_leases};
pub(crate) use leases::check_deletes;
pub(crate) use look_up::look_up;
pub(crate) use pins::Pins;
pub(crate) use protocol::{
    Examination, MergeFailure, NodeRequest, PeerRequest, PeerResponse, RequestTarget, Selection,
    SinkReport, TableRequest,
};
pub use protocol::{KeyColumns, RollupStatus, SegmentStatus, ShardStatus, to_keys};
pub(crate) use respond::respond;
pub(crate) use selection::VisibleRows;
pub(crate) use stored_rows::StoredRows;
pub use view::ReadView;
pub(crate) use view::{FirstReads, PinnedTables, point_of};

use crate::apply::TableSnapshot;
use protocol::SnapshotTaken;

/// The shards to ask each node for.
type Choice = BTreeMap<String, Vec<ShardId>>;

/// A table pinned at one position. Dropping it releases the snapshots.
pub struct PinnedRead {
    pub pin: u64,
    pub position: Position,
    /// The revision of the table's schema at `position`.
    pub(crate) revision: u64,
    /// The state that all shards have in common, with the highest of their horizons.
    pub(crate) state: ShardState,
    pub nodes: Vec<NodePin>,
    table: Arc<TableHandle>,
}

/// What one node has pinned.
#[derive(Clone, Debug)]
pub struct NodePin {
    pub node: String,
    pub address: String,
    pub shards: Vec<ShardId>,
    /// The number of visible rows. `None` on the reader's own node, where they are not counted.
    pub rows: Option<u64>,
    /// How many of the keys that were looked up were found, tombstones included.
    pub found: u64,
}

impl PinnedRead {
    /// Returns the snapshots that this node has pinned for the read, if any.
    pub fn own(&self) -> Option<Arc<TableSnapshot>> {
        self.table.pins.get(self.pin).ok()
    }

    /// The mean size of a row's long values: texts, byte strings and arrays.
    pub fn long_bytes_per_row(&self) -> u64 {
        let sizes = self.table.row_sizes();
        (sizes.bytes / sizes.rows.max(1)).saturating_sub(sizes.fixed_row_bytes)
    }

    pub fn own_node(&self) -> &str {
        self.table.node.name()
    }

    pub fn horizon(&self) -> Position {
        self.state.horizon
    }

    /// The sizes and the segments of each shard.
    pub async fn describe(&self) -> Result<Vec<ShardStatus>> {
        let describe = async |node_pin: &NodePin| {
            ask(&self.table, &node_pin.node, self.pin, TableRequest::Describe).await?.described()
        };
        let mut shards = try_join_all(self.nodes.iter().map(describe)).await?.concat();
        shards.sort_by_key(|status| status.shard);
        // Users see a shard's number in its set, and not its id.
        (0..).zip(&mut shards).for_each(|(number, status)| status.shard = ShardId(number));
        Ok(shards)
    }
}

impl Drop for PinnedRead {
    fn drop(&mut self) {
        let others = self.nodes.drain(..).filter(|pin| pin.node != self.table.node.name());
        release_everywhere(&self.table, self.pin, others.map(|pin| (pin.node, pin.address)));
    }
}

/// Releases whatever is kept under a pin: here at once, and soon on the `others`, which are given by
/// name and address.
pub(crate) fn release_everywhere(
    table: &TableHandle,
    pin: u64,
    others: impl Iterator<Item = (String, String)>,
) {
    respond::release(table, pin);
    let release = |(node, address)| {
        let target = RequestTarget::Table {
            table: table.id,
            revision: 0,
            pin,
            request: TableRequest::Release,
        };
        (address, PeerRequest { node, target })
    };
    table.pins.close(pin, others.map(release));
}

/// Sends a request to one node, and gives up if that node is considered dead. After a failure,
/// reads choose that node last for a while.
pub(crate) async fn ask(
    table: &TableHandle,
    node: &str,
    pin: u64,
    request: TableRequest,
) -> Result<PeerResponse> {
    let Some(cluster) = &table.node.cluster else { return respond(table, pin, request).await };
    let (view, settings) = (cluster.view(), &table.node.settings);
    let wait_max = match request {
        TableRequest::Pause { .. } | TableRequest::Withdraw { .. } => settings.tick,
        TableRequest::Read { .. }
        | TableRequest::LookUp { .. }
        | TableRequest::Describe
        | TableRequest::Lease { .. } => settings.read_wait_max,
        _ => std::time::Duration::MAX,
    };
    let asked = async {
        if node == table.node.name() {
            return respond(table, pin, request).await;
        }
        let seen = view.nodes.get(node).ok_or_else(|| Error::unavailable("it is not known yet"))?;
        let target =
            RequestTarget::Table { table: table.id, revision: view.revision, pin, request };
        PeerRequest { node: node.to_owned(), target }
            .send(&*cluster.member.peers, &seen.record.address)
            .await
    };
    let nodes = [node.to_owned()].into();
    let answer = tokio::select! {
        biased;
        answer = timeout(wait_max, asked) => {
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

/// Runs `attempt`. In a cluster, retries it for up to `read_wait_max`, because another replica may
/// succeed, or one may finish loading by then. On one machine, only new shards are a reason to.
pub(crate) async fn with_retries<T, F>(
    table: &TableHandle,
    mut attempt: impl FnMut() -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (started, settings) = (Instant::now(), &table.node.settings);
    loop {
        let shards = table.shards();
        match attempt().await {
            Err(error)
                if (table.node.cluster.is_some() || table.shards() != shards)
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

/// Pins one replica of every shard at one position. With `keys`, each node also looks those keys
/// up.
pub(crate) async fn pin(
    table: &Arc<TableHandle>,
    prefer: ReplicaPreference,
    keys: Option<KeyColumns>,
) -> Result<PinnedRead> {
    let head = table.head().await?;
    let attempt = || async {
        pin_on(table, choose::one_each(table, prefer)?, head, keys.clone(), false).await
    };
    with_retries(table, attempt).await
}

/// Pins the table as it was at a position of its history. This node has all its shards then.
pub(crate) async fn pin_past(table: &Arc<TableHandle>, position: Position) -> Result<PinnedRead> {
    let snapshot = table.pasts.get(&table.applier, &table.history, position).await?;
    let shards = snapshot.shards.iter().map(|it| it.checkpoint.shard).collect();
    let mut pinned = open(table, [(table.node.name().to_owned(), shards)].into(), position)?;
    let states = snapshot.shards.iter().map(|it| it.snapshot.state);
    (pinned.revision, pinned.state) =
        (snapshot.schema.revision, states.reduce(ShardState::with_highest_of).unwrap_or_default());
    table.pins.insert(pinned.pin, TableSnapshot::clone(&snapshot));
    Ok(pinned)
}

async fn pin_on(
    table: &Arc<TableHandle>,
    choice: Choice,
    head: Position,
    keys: Option<KeyColumns>,
    check_index: bool,
) -> Result<PinnedRead> {
    let mut pinned = open(table, choice, head)?;
    let is_exact = pinned.nodes.iter().any(|node_pin| node_pin.node != table.node.name());
    if is_exact {
        pause(&mut pinned).await?;
        if pinned.position > head {
            tracing::debug!("a replica is ahead of a read");
        }
    }
    take(pinned, is_exact, keys, check_index).await
}

fn open(table: &Arc<TableHandle>, choice: Choice, position: Position) -> Result<PinnedRead> {
    let (node, view) = (&table.node, table.node.view());
    let node_pin = |(name, shards): (String, _)| {
        let address = match view.as_ref().map(|view| view.nodes.get(&name)) {
            None => String::new(),
            Some(Some(seen)) => seen.record.address.clone(),
            // A placement can arrive before the record of a node that has just joined.
            Some(None) => {
                return Err(Error::unavailable(format!("node {name:?} is not known yet")));
            }
        };
        Ok(NodePin { node: name, address, shards, rows: None, found: 0 })
    };
    let (pin, nodes) = (node.world.random.next(), choice.into_iter().map(node_pin));
    let nodes = nodes.collect::<Result<_>>()?;
    table.pins.open(pin);
    let (revision, state) = Default::default();
    Ok(PinnedRead { pin, position, revision, state, nodes, table: table.clone() })
}

/// Pauses each node's applier, and moves the read's position to the furthest of their positions.
async fn pause(pinned: &mut PinnedRead) -> Result<()> {
    let (table, pin, head) = (&pinned.table, pinned.pin, pinned.position);
    let pause = async |node_pin: &NodePin| {
        let shards = node_pin.shards.clone();
        ask(table, &node_pin.node, pin, TableRequest::Pause { shards, head }).await?.paused()
    };
    let paused = try_join_all(pinned.nodes.iter().map(pause)).await?;
    pinned.position = paused.into_iter().fold(head, Position::max);
    Ok(())
}

/// Asks each node to take its snapshots.
async fn take(
    mut pinned: PinnedRead,
    is_exact: bool,
    keys: Option<KeyColumns>,
    check_index: bool,
) -> Result<PinnedRead> {
    let (table, pin, position) = (&pinned.table, pinned.pin, pinned.position);
    let read = async |node_pin: &NodePin| {
        let (shards, keys, counts_rows) =
            (node_pin.shards.clone(), keys.clone(), node_pin.node != table.node.name());
        let request =
            TableRequest::Read { shards, position, is_exact, keys, check_index, counts_rows };
        ask(table, &node_pin.node, pin, request).await?.read()
    };
    let answers = try_join_all(pinned.nodes.iter().map(read)).await?;
    for (node_pin, SnapshotTaken { state, revision, rows, found }) in
        pinned.nodes.iter_mut().zip(answers)
    {
        (pinned.position, pinned.revision, node_pin.rows, node_pin.found) =
            (state.position, revision, rows, found);
        pinned.state = state.with_highest_of(pinned.state);
    }
    Ok(pinned)
}

/// Returns once every write acknowledged before this call is in a checkpoint.
pub(crate) async fn checkpoint(table: &Arc<TableHandle>, compact: bool) -> Result<()> {
    let head = table.head().await?;
    let on_node = async |(node, shards): (String, _)| {
        ask(table, &node, 0, TableRequest::Checkpoint { shards, head, compact }).await
    };
    let attempt = || async {
        try_join_all(choose::one_each(table, ReplicaPreference::Writer)?.into_iter().map(on_node))
            .await
    };
    with_retries(table, attempt).await.map(drop)
}
