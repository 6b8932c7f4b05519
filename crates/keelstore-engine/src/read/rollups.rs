//! Brings a view's rollups up to a read's snapshots, on each node that has pinned some.

use futures::future::try_join_all;
use keelstore_core::{KeyRange, Result};

use super::protocol::{PeerResponse, TableRequest};
use super::{NodePin, PinnedRead, TableHandle, ask};
use crate::apply::{NotReady, Readiness, ShardSnapshot};

impl PinnedRead {
    /// If this succeeds, [`ShardSnapshot::rollup`] does for each pinned shard. It returns about how many entries
    /// those rollups have in some ranges.
    pub async fn catch_up(
        &self,
        fingerprint: u64,
        ranges: Vec<KeyRange>,
    ) -> Result<Readiness<u64>> {
        let on_node = async |NodePin { node, .. }: &NodePin| {
            let request = TableRequest::CatchUp { fingerprint, ranges: ranges.clone() };
            ask(&self.table, node, self.pin, request).await?.caught_up()
        };
        Ok(try_join_all(self.nodes.iter().map(on_node)).await?.into_iter().sum())
    }
}

pub(super) async fn respond(
    table: &TableHandle,
    pin: u64,
    fingerprint: u64,
    ranges: &[KeyRange],
) -> Result<PeerResponse> {
    let of_shard = async |shard: &ShardSnapshot| -> Result<Readiness<u64>> {
        Ok(shard.catch_up(&table.node, fingerprint).await?.and_then(|runs| {
            runs.iter()
                .try_for_each(|run| run.check_unchanged())
                .map_err(|_| NotReady::Building)?;
            Ok(runs.iter().map(|run| run.entries_in(ranges)).sum())
        }))
    };
    let snapshot = table.pins.get(pin)?;
    Ok(match try_join_all(snapshot.shards.iter().map(of_shard)).await?.into_iter().sum() {
        Ok(entries) => PeerResponse::CaughtUp(entries),
        Err(why) => PeerResponse::NotCaughtUp(why),
    })
}
