//! CHECK TABLE: every replica's digest, from its rows, at one position.

use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Position, Result, ShardId};
use tokio::time::Instant;

use super::ask::Question;
use super::{Piece, ask, choose, persist, pin_on};
use crate::Contents;
use crate::body::Body;

#[derive(Clone, Debug)]
pub struct ShardCheck {
    pub shard: ShardId,
    pub node: String,
    pub position: Position,
    /// `None` for a replica that is placed, but does not serve.
    pub contents: Option<Contents>,
}

/// By shard and node. A replica that differs from the others is rebuilt.
pub(crate) async fn check(table: &Arc<Body>) -> Result<Vec<ShardCheck>> {
    let (head, started) = (table.head().await?, Instant::now());
    let attempt = || async {
        let choice = choose::all(table, started.elapsed() < table.node.settings.lease())?;
        let pinned = pin_on(table, choice, head, None, true).await?;
        let (pin, position) = (pinned.pin, pinned.position);
        let check = async |Piece { node, shards, .. }: &Piece| -> Result<Vec<_>> {
            let found = ask(table, node, pin, Question::Check).await?.checked()?;
            let check = |(&shard, contents)| ShardCheck {
                shard,
                node: node.clone(),
                position,
                contents: Some(contents),
            };
            Ok(shards.iter().zip(found).map(check).collect())
        };
        Ok(try_join_all(pinned.pieces.iter().map(check)).await?.concat())
    };
    let mut checks = persist(table, attempt).await?;
    checks.sort_by_key(|check| check.shard);
    for (node, cause) in
        checks.chunk_by_mut(|a, b| a.shard == b.shard).flat_map(compare).collect::<Vec<_>>()
    {
        tracing::error!(table = table.name(), node, cause, "a replica differs");
        // If it cannot be told, the next check finds it again.
        let _ = ask(table, &node, 0, Question::Rebuild { cause }).await;
    }

    if let Some(view) = table.node.view() {
        let position = checks[0].position;
        for shard in (0..table.shards).map(ShardId) {
            for node in view.placement.holders(table.id, shard).iter().map(|h| h.node.clone()) {
                if !checks.iter().any(|check| check.shard == shard && check.node == node) {
                    checks.push(ShardCheck { shard, node, position, contents: None });
                }
            }
        }
    }
    checks.sort_by(|a, b| (a.shard, &a.node).cmp(&(b.shard, &b.node)));
    Ok(checks)
}

/// Marks the replicas of one shard that differ, and gives their nodes with the cause. Those with no
/// problem of their own vote. With no majority nobody can be trusted, and all are rebuilt from the
/// checkpoint and the log.
fn compare(checks: &mut [ShardCheck]) -> Vec<(String, String)> {
    let all = || checks.iter().flat_map(|check| &check.contents);
    if all().all(|a| all().all(|b| a.digest == b.digest)) {
        return Vec::new();
    }
    let votes: Vec<_> =
        all().filter(|found| found.problem.is_none()).map(|found| found.digest).collect();
    let mut differing = Vec::new();
    for ShardCheck { shard, node, contents, .. } in checks {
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

    /// The nodes to rebuild, of replicas that have these digests and perhaps a problem.
    fn rebuilt(replicas: &[(u64, bool)]) -> String {
        let check = |(nth, &(digest, is_damaged)): (usize, &(u64, bool))| {
            let digest = serde_json::from_value(digest.into()).unwrap();
            let contents = Contents { rows: 1, digest, problem: is_damaged.then(String::new) };
            let (shard, position) = Default::default();
            ShardCheck { shard, node: nth.to_string(), position, contents: Some(contents) }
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
