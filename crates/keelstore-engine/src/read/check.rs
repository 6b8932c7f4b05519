//! CHECK TABLE: computes every replica's digest from its rows, at one position.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Position, Result, ShardId};
use keelstore_storage::checkpoint::CheckResult;
use tokio::time::Instant;

use super::handle::TableHandle;
use super::protocol::TableRequest;
use super::{NodePin, ask, choose, pin_on, with_retries};

#[derive(Clone, Debug)]
pub struct ReplicaCheck {
    pub shard: ShardId,
    pub node: String,
    pub position: Position,
    /// `None` for a replica that is placed, but does not serve.
    pub contents: Option<CheckResult>,
}

/// Checks every replica, and returns the results sorted by shard and node. A replica that differs
/// from the others is rebuilt.
pub(crate) async fn check(table: &Arc<TableHandle>) -> Result<Vec<ReplicaCheck>> {
    let (head, started) = (table.head().await?, Instant::now());
    let attempt = || async {
        let choice = choose::all(table, started.elapsed() < table.node.settings.failure_timeout())?;
        let pinned = pin_on(table, choice, head, None, true).await?;
        let (pin, position) = (pinned.pin, pinned.position);
        let check = async |NodePin { node, shards, .. }: &NodePin| -> Result<Vec<_>> {
            let found = ask(table, node, pin, TableRequest::Check).await?.checked()?;
            let check = |(&shard, contents)| ReplicaCheck {
                shard,
                node: node.clone(),
                position,
                contents: Some(contents),
            };
            Ok(shards.iter().zip(found).map(check).collect())
        };
        Ok(try_join_all(pinned.nodes.iter().map(check)).await?.concat())
    };
    let mut checks = with_retries(table, attempt).await?;
    checks.sort_by_key(|check| check.shard);
    for (node, cause) in
        checks.chunk_by_mut(|a, b| a.shard == b.shard).flat_map(compare).collect::<Vec<_>>()
    {
        tracing::error!(table = table.name(), node, cause, "a replica differs");
        // If the request fails, the next check finds the difference again.
        let _ = ask(table, &node, 0, TableRequest::Rebuild { cause }).await;
    }

    if let Some(view) = table.node.view() {
        let position = checks[0].position;
        for shard in checks.iter().map(|check| check.shard).collect::<BTreeSet<_>>() {
            for node in view.placement.assignments(table.id, shard).iter().map(|h| h.node.clone()) {
                if !checks.iter().any(|check| check.shard == shard && check.node == node) {
                    checks.push(ReplicaCheck { shard, node, position, contents: None });
                }
            }
        }
    }
    checks.sort_by(|a, b| (a.shard, &a.node).cmp(&(b.shard, &b.node)));
    // Users see a shard's number in its set, and not its id.
    let first = checks[0].shard.0;
    checks.iter_mut().for_each(|check| check.shard.0 -= first);
    Ok(checks)
}

/// Marks the replicas of one shard that differ, and returns their nodes with the cause. Replicas
/// that passed their own checks vote on the digest. Without a majority none can be trusted, and all
/// are rebuilt from the checkpoint and the log.
fn compare(checks: &mut [ReplicaCheck]) -> Vec<(String, String)> {
    let all = || checks.iter().flat_map(|check| &check.contents);
    if all().all(|a| all().all(|b| a.digest == b.digest)) {
        return Vec::new();
    }
    let votes: Vec<_> =
        all().filter(|found| found.problem.is_none()).map(|found| found.digest).collect();
    let mut differing = Vec::new();
    for ReplicaCheck { shard, node, contents, .. } in checks {
        let Some(found) = contents else { continue };
        if 2 * votes.iter().filter(|vote| **vote == found.digest).count() <= votes.len() {
            let cause = format!("shard {shard} differs from another replica, and is being rebuilt");
            differing.push((node.clone(), found.problem.get_or_insert(cause).clone()));
        }
    }
    differing
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the nodes to rebuild, given each replica's digest and whether it is damaged.
    fn rebuilt(replicas: &[(u64, bool)]) -> String {
        let check = |(nth, &(digest, is_damaged)): (usize, &(u64, bool))| {
            let digest = keelstore_core::Digest(digest);
            let contents = CheckResult { rows: 1, digest, problem: is_damaged.then(String::new) };
            let (shard, position) = Default::default();
            ReplicaCheck { shard, node: nth.to_string(), position, contents: Some(contents) }
        };
        let mut checks: Vec<_> = replicas.iter().enumerate().map(check).collect();
        compare(&mut checks).into_iter().map(|(node, _)| node).collect()
    }

    #[test]
    fn the_damaged_the_outvoted_or_all_are_rebuilt() {
        assert_eq!(rebuilt(&[(7, false), (7, true)]), "");
        assert_eq!(rebuilt(&[(7, false), (8, true)]), "1");
        assert_eq!(rebuilt(&[(8, false), (7, false), (7, false)]), "0");
        assert_eq!(rebuilt(&[(7, false), (8, false)]), "01");
    }
}
