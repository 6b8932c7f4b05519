//! Starts the nodes of a cluster, on a real PostgreSQL and a real S3 server.

use serde_json::{Value, json};

use super::postgresql::PostgreSQL;
use super::s3::{KEY, SECRET, Store};
use super::server::{Server, eventually};

/// The settings that a cluster's nodes are started with.
#[derive(Clone)]
pub struct Cluster {
    pub catalog: String,
    pub store: String,
    pub endpoint: String,
    pub secret: &'static str,
    pub peer: &'static str,
    /// Extra environment variables, each like `NAME=value`.
    pub variables: Vec<String>,
}

impl Cluster {
    pub fn new(database: &PostgreSQL, store: &Store) -> Self {
        let name = format!("c{}", fastrand::u64(..));
        Self {
            catalog: database.database(&name),
            store: format!("s3://lake/{name}"),
            endpoint: store.address.clone(),
            secret: "the tests' own",
            peer: "127.0.0.1:0",
            variables: Vec::new(),
        }
    }

    /// Starts a node. It gets only the environment variables set here, so that none of the user's
    /// can lead it to a real cloud.
    pub fn try_node(&self, name: &str) -> Result<Server, String> {
        let launcher = [
            "env",
            "-i",
            &format!("AWS_ENDPOINT=http://{}", self.endpoint),
            &format!("AWS_ACCESS_KEY_ID={KEY}"),
            &format!("AWS_SECRET_ACCESS_KEY={SECRET}"),
            "AWS_ALLOW_HTTP=true",
            &format!("KEELSTORE_CLUSTER_SECRET={}", self.secret),
        ];
        let launcher: Vec<_> =
            launcher.into_iter().chain(self.variables.iter().map(String::as_str)).collect();
        let Self { catalog, store, peer, .. } = self;
        let serve = format!(
            "serve --data data --catalog {catalog} --store {store} --node {name} --peer {peer}"
        );
        Server::try_under(&launcher, &serve.split(' ').collect::<Vec<_>>())
    }

    pub fn nodes<const N: usize>(&self, names: [&str; N]) -> [Server; N] {
        names.map(|name| self.try_node(name).unwrap())
    }
}

/// Like `Server::wait_for`, but also waits through errors that ask for a retry.
#[track_caller]
pub fn wait_out(node: &Server, sql: &str, expected: Value) {
    eventually(&format!("{sql} gives {expected}"), || {
        let answer = node.try_sql(sql, json!([]));
        (answer.status != 503 && answer.ok()["rows"] == expected).then_some(())
    });
}

/// Waits until no replica is loading or leaving, and no rebalancing is left to do.
#[track_caller]
pub fn settle(node: &Server) {
    wait_out(
        node,
        "SELECT count(*) FROM system.replicas WHERE state <> 'serving' OR leaving",
        json!([[0]]),
    );
    wait_out(node, "REBALANCE DRY RUN", json!([]));
}
