//! The rows that describe nodes and replicas.

use std::sync::Arc;

use keelstore_core::ColumnType::{BigInt, Boolean, Int, Text};
use keelstore_core::{Result, Value};
use keelstore_engine::{Engine, NodeState, ReplicaState, Table};

use super::{Page, table_names};
use crate::common::rows::{Columns, Rows, count, text};

pub(crate) const REBALANCE_COLUMNS: &Columns =
    &[("table_name", Text), ("shard", Int), ("from_node", Text), ("to_node", Text)];
pub(crate) const CHECK_COLUMNS: &Columns = &[
    ("shard", Int),
    ("node", Text),
    ("position", BigInt),
    ("rows", BigInt),
    ("digest", Text),
    ("ok", Boolean),
    ("error", Text),
];

pub(super) async fn node_rows(engine: Arc<Engine>) -> Result<Page> {
    let (nodes, write_format) = (engine.nodes().await?, engine.write_version().number());
    let rows = nodes.into_iter().map(|node| {
        let state = match node.state {
            NodeState::Live => "live",
            NodeState::Draining => "draining",
            NodeState::Drained => "drained",
            NodeState::Dead => "dead",
        };
        let address = if node.address.is_empty() { Value::Null } else { text(node.address) };
        vec![
            text(node.name),
            text(state),
            text(node.version),
            address,
            count(node.replicas),
            count(node.newest_format.number()),
            count(write_format),
        ]
    });
    Ok(rows.collect())
}

pub(super) async fn replica_rows(engine: Arc<Engine>) -> Result<Page> {
    let (replicas, names) = (engine.replicas().await?, table_names(&engine));
    let rows = replicas.into_iter().filter_map(|replica| {
        let state = match replica.state {
            ReplicaState::Loading => "loading",
            ReplicaState::Serving => "serving",
            ReplicaState::Dead => "dead",
        };
        Some(vec![
            names.get(&replica.table)?.clone(),
            count(replica.shard.0.into()),
            text(replica.node),
            text(state),
            replica.position.map_or(Value::Null, |position| count(position.0)),
            Value::Boolean(replica.is_leaving),
            replica.error.map_or(Value::Null, text),
        ])
    });
    Ok(rows.collect())
}

pub(crate) async fn rebalance(engine: &Engine, is_dry_run: bool) -> Result<Rows> {
    let (moves, names) = (engine.rebalance(is_dry_run).await?, table_names(engine));
    let rows = moves.into_iter().filter_map(|it| {
        let [from, to] = [it.from, it.to].map(|node| node.map_or(Value::Null, text));
        Some(vec![names.get(&it.table)?.clone(), count(it.shard.0.into()), from, to])
    });
    Rows::listed(REBALANCE_COLUMNS, &rows.collect::<Page>())
}

pub(crate) async fn check(table: &Table) -> Result<Rows> {
    let rows = table.check().await?.into_iter().map(|check| {
        let (rows, digest, problem) = match check.contents {
            Some(found) => (count(found.rows), text(found.digest), found.problem),
            None => (
                Value::Null,
                Value::Null,
                Some("it does not serve; see system.replicas".to_owned()),
            ),
        };
        vec![
            count(check.shard.0.into()),
            text(check.node),
            count(check.position.0),
            rows,
            digest,
            Value::Boolean(problem.is_none()),
            problem.map_or(Value::Null, text),
        ]
    });
    Rows::listed(CHECK_COLUMNS, &rows.collect::<Page>())
}
