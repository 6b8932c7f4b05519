//! The flags of every server.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use clap::builder::BoolishValueParser;
use keelstore_engine::Settings;
use keelstore_sql::LogRetention;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::log::LogOptions;
use crate::platform::address::address;
use crate::platform::identity::Identity;

const MEMORY_MIN: ByteSize = ByteSize::mib(16);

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
    tls_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM
    #[arg(long, env = "KEELSTORE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Certificates to trust besides the system's, for other nodes and replications' sources
    #[arg(long, env = "KEELSTORE_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// One budget for rows in memory, indexes and queries, like 4GiB [default: half of what the process may use]
    #[arg(long, env = "KEELSTORE_MEMORY", value_name = "SIZE", value_parser = memory)]
    memory: Option<ByteSize>,
    /// The most disk space for local copies of segments, like 100GiB [default: half of what the disk has free]
    #[arg(long, env = "KEELSTORE_CACHE", value_name = "SIZE", value_parser = size)]
    cache: Option<ByteSize>,
    /// The only local folder that SQL may read or write [default: none]
    #[arg(long, env = "KEELSTORE_FILES", value_name = "DIR")]
    pub files: Option<PathBuf>,
    /// Remove the stored passwords that the encryption key cannot open, instead of refusing to start
    #[arg(long, env = "KEELSTORE_FORGET_LOST_PASSWORDS", value_parser = BoolishValueParser::new())]
    pub forget_lost_passwords: bool,
    /// How long system.query_log keeps a statement; 0s turns it off
    #[arg(long, env = "KEELSTORE_QUERY_LOG_KEEP", value_name = "TIME", default_value = "7d", value_parser = humantime::parse_duration)]
    query_log_keep: Duration,
    /// How long system.audit_log keeps an event; 0s turns it off
    #[arg(long, env = "KEELSTORE_AUDIT_LOG_KEEP", value_name = "TIME", default_value = "90d", value_parser = humantime::parse_duration)]
    audit_log_keep: Duration,
    /// The most space for each of those two logs; past it, the oldest entries go early
    #[arg(long, env = "KEELSTORE_KEPT_LOG_SIZE", value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    kept_log_size: ByteSize,
    #[command(flatten)]
    pub log: LogOptions,
}

impl ServerOptions {
    pub fn beyond_loopback(&self) -> Option<SocketAddr> {
        [self.http, self.pg, self.flight].into_iter().find(|address| !address.ip().is_loopback())
    }

    pub fn identity(&self) -> Result<Option<std::sync::Arc<Identity>>> {
        let files = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        files.map(|(certificate, key)| Identity::read(certificate, key)).transpose()
    }

    pub fn log_retention(&self) -> LogRetention {
        LogRetention {
            queries: self.query_log_keep,
            audit: self.audit_log_keep,
            bytes: self.kept_log_size.0,
        }
    }

    pub fn settings(&self) -> Settings {
        let half_the_machine = || {
            let system = System::new_with_specifics(
                RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
            );
            let container = super::cgroup::memory_limit(Path::new("/")).unwrap_or(u64::MAX);
            (system.total_memory().min(container) / 2).max(MEMORY_MIN.0)
        };
        Settings {
            memory_bytes: self.memory.map_or_else(half_the_machine, |size| size.0),
            cache_bytes: self.cache.map(|size| size.0),
            ..Settings::default()
        }
    }
}

fn size(text: &str) -> Result<ByteSize, String> {
    text.parse().map_err(|_| "write it like 512MiB or 4GiB".to_owned())
}

fn memory(text: &str) -> Result<ByteSize, String> {
    Some(size(text)?)
        .filter(|size| *size >= MEMORY_MIN)
        .ok_or(format!("it must be at least {MEMORY_MIN}"))
}
