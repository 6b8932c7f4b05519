//! The flags that make a server a node of a cluster.

use clap::Args;

use crate::platform::address::address;

#[derive(Args)]
#[command(next_help_heading = "A cluster's node (all four, and KEELSTORE_CLUSTER_SECRET)")]
#[group(requires_all = ["catalog", "store", "node", "peer"])]
pub struct NodeOptions {
    /// The cluster's PostgreSQL, like postgres://user@host/database
    #[arg(
        long,
        env = "KEELSTORE_CATALOG",
        value_name = "URL",
        hide_env_values = true,
        required = false
    )]
    pub catalog: String,
    /// The cluster's bytes, like s3://bucket/prefix; also gs:// and az://
    #[arg(long, env = "KEELSTORE_STORE", value_name = "URL", required = false)]
    pub store: String,
    /// This node's name
    #[arg(long, env = "KEELSTORE_NODE", value_name = "NAME", value_parser = node_name, required = false)]
    pub node: String,
    /// Where to listen for the other nodes, as they reach it, like 10.0.0.5:7490
    #[arg(long, env = "KEELSTORE_PEER", value_name = "ADDR", value_parser = peer, required = false)]
    pub peer: String,
}

fn node_name(text: &str) -> Result<String, String> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.');
    match (1..=63).contains(&text.len()) && text.bytes().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => {
            Err("it has 1 to 63 lower-case letters, digits, dots, dashes and underscores"
                .to_owned())
        }
    }
}

fn peer(text: &str) -> Result<String, String> {
    match address(text)?.ip().is_unspecified() {
        true => Err("give the address at which the other nodes reach this one".to_owned()),
        false => Ok(text.to_owned()),
    }
}
