//! Chooses the replicas that serve a read.

use keelstore_core::{Error, Result};

use super::Choice;
use super::handle::TableHandle;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplicaPreference {
    /// Prefer this node's replica, which needs no network.
    Near,
    /// Prefer the replica that writes the checkpoints, and so has them first.
    Writer,
}

/// Chooses one replica of each shard.
pub(super) fn one_each(table: &TableHandle, prefer: ReplicaPreference) -> Result<Choice> {
    let (node, shards) = (&table.node, table.shards().ids());
    let Some(cluster) = &node.cluster else {
        return Ok([(node.name().to_owned(), shards.collect())].into());
    };
    let (view, mut failures, mut choice) = (cluster.view(), cluster.failures.lock(), Choice::new());
    failures.retain(|_, at| at.elapsed() < node.settings.failure_timeout());
    for shard in shards {
        let writer = view.preferred(table.id, shard);
        let assignments = view
            .placement
            .assignments(table.id, shard)
            .iter()
            .map(|assignment| assignment.node.as_str());
        let best = assignments.min_by_key(|&assignment| {
            let (is_own, failed_at) = (assignment == node.name(), failures.get(assignment));
            let is_dead = !is_own && view.live(assignment).is_none();
            let is_far = !(is_own && prefer == ReplicaPreference::Near);
            let is_loading = !view.serves(assignment, table.id, shard);
            (is_dead, is_loading, failed_at, is_far, writer != Some(assignment))
        });
        let best =
            best.ok_or_else(|| Error::unavailable(format!("shard {shard} is on no node yet")))?;
        choice.entry(best.to_owned()).or_default().push(shard);
    }
    Ok(choice)
}

/// Chooses every replica on a live node. Unless `includes_loading` is set, it skips those that are
/// not known to be serving or have just failed. It always chooses at least one for each shard.
pub(super) fn all(table: &TableHandle, includes_loading: bool) -> Result<Choice> {
    let mut choice = one_each(table, ReplicaPreference::Near)?;
    let Some(cluster) = &table.node.cluster else { return Ok(choice) };
    let (view, failures) = (cluster.view(), cluster.failures.lock());
    let serving: Vec<_> = choice.values().flatten().copied().collect();
    for shard in serving {
        for node in
            view.placement.assignments(table.id, shard).iter().map(|assignment| &assignment.node)
        {
            let is_sure = view.serves(node, table.id, shard) && !failures.contains_key(node);
            if is_sure || includes_loading && view.live(node).is_some() {
                let shards = choice.entry(node.clone()).or_default();
                if let Err(place) = shards.binary_search(&shard) {
                    shards.insert(place, shard);
                }
            }
        }
    }
    Ok(choice)
}
