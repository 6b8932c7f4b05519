//! `keelstore serve`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use keelstore_engine::Settings;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::log::LogOptions;
use crate::server;
use crate::tls::Identity;

const MEMORY_MIN: ByteSize = ByteSize::mib(16);

#[derive(Args)]
#[command(
    after_help = "KEELSTORE_ADMIN_PASSWORD creates the user admin, and turns authentication on."
)]
pub struct Serve {
    /// The folder that holds everything stored; for a cluster's node, only its cache
    #[arg(long, env = "KEELSTORE_DATA", value_name = "DIR", default_value = "./keelstore-data")]
    data: PathBuf,
    #[command(flatten)]
    options: ServerOptions,
    #[command(flatten)]
    node: Option<NodeOptions>,
}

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

#[derive(Args)]
pub struct ServerOptions {
    /// Where to listen for HTTP; beyond loopback, authentication must be on
    #[arg(long, env = "KEELSTORE_HTTP", value_name = "ADDR", default_value = "127.0.0.1:7480", value_parser = address)]
    pub http: SocketAddr,
    /// Where to listen for PostgreSQL's clients
    #[arg(long, env = "KEELSTORE_PG", value_name = "ADDR", default_value = "127.0.0.1:7432", value_parser = address)]
    pub pg: SocketAddr,
    /// Where to listen for Arrow Flight SQL
    #[arg(long, env = "KEELSTORE_FLIGHT", value_name = "ADDR", default_value = "127.0.0.1:7481", value_parser = address)]
    pub flight: SocketAddr,
    /// This server's certificate and its chain, in PEM; every port then takes only TLS
    #[arg(long, env = "KEELSTORE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM
    #[arg(long, env = "KEELSTORE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Certificates to trust besides the system's, for other nodes and replications' sources
    #[arg(long, env = "KEELSTORE_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// One budget for rows in memory, indexes and queries, like 4GiB [default: half the machine's]
    #[arg(long, env = "KEELSTORE_MEMORY", value_name = "SIZE", value_parser = memory)]
    memory: Option<ByteSize>,
    /// The only local folder that SQL may read or write [default: none]
    #[arg(long, env = "KEELSTORE_FILES", value_name = "DIR")]
    pub files: Option<PathBuf>,
    #[command(flatten)]
    pub log: LogOptions,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|addresses| addresses.min());
    found.ok_or_else(|| "write it like 127.0.0.1:7480".to_owned())
}

fn memory(text: &str) -> Result<ByteSize, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= MEMORY_MIN => Ok(size),
        Ok(_) => Err(format!("it must be at least {MEMORY_MIN}")),
        Err(_) => Err("write it like 512MiB or 4GiB".to_owned()),
    }
}

impl ServerOptions {
    pub fn beyond_loopback(&self) -> Option<SocketAddr> {
        [self.http, self.pg, self.flight].into_iter().find(|address| !address.ip().is_loopback())
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        let files = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        files.map(|(certificate, key)| Identity::read(certificate, key)).transpose()
    }

    pub fn settings(&self) -> Settings {
        let half_the_machine = || {
            let system = System::new_with_specifics(
                RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
            );
            let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
            (system.total_memory().min(container) / 2).max(MEMORY_MIN.0)
        };
        Settings {
            memory_bytes: self.memory.map_or_else(half_the_machine, |size| size.0),
            ..Settings::default()
        }
    }
}

impl Serve {
    pub fn run(self) -> Result<()> {
        server::run(&self.data, &self.options, self.node.as_ref(), None, async |_, _| Ok(()))
    }
}
