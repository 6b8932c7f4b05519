//! What makes a server a node of a cluster: the catalog, the store, and a port for its peers.
//!
//! `dial` calls the other nodes, and `listen` answers them. Both use `proof` to show that they know
//! the cluster's secret.

mod dial;
mod listen;
pub mod options;
mod proof;
mod protocol;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use keelstore_catalog::{Catalog, NewCatalog, PostgresCatalog};
use keelstore_engine::Member;
use keelstore_engine::local::Shared;
use keelstore_sql::Channels;

use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::connectors::bucket::Bucket;
use crate::platform::identity::Identity;
use crate::platform::tls::Trust;
use crate::serving::services::Services;
use dial::{Dialler, Greeting};
use options::NodeOptions;
use proof::Secret;

pub const SECRET: &str = "KEELSTORE_CLUSTER_SECRET";

/// A node that is ready to join, but that the other nodes do not know about yet.
pub struct Joining {
    catalog: Arc<PostgresCatalog>,
    store: Arc<Bucket>,
    member: Member,
    dialler: Arc<Dialler>,
    secret: Secret,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
}

pub async fn prepare(
    options: &NodeOptions,
    identity: Option<&Arc<Identity>>,
    trust: &Trust,
) -> Result<Joining> {
    let secret =
        std::env::var_os(SECRET).filter(|secret| !secret.is_empty()).with_context(|| {
            format!("a cluster's node needs {SECRET}: one long random text, the same on every node")
        })?;
    let store = Arc::new(Bucket::open(&options.store).map_err(|error| error.at("--store"))?);
    let (name, peer) = (options.node.clone(), &options.peer);
    let listener =
        TcpListener::bind(peer).await.with_context(|| format!("cannot listen on {peer}"))?;
    let (host, _) = peer.rsplit_once(':').expect("it has a port");
    let address = format!("{host}:{}", listener.local_addr()?.port());

    let new = NewCatalog::new(fastrand::u64(..));
    let catalog = Arc::new(PostgresCatalog::open(&options.catalog, new).await?);
    let secret = Secret::new(secret.as_encoded_bytes(), catalog.identity());
    let dialler =
        Arc::new(Dialler::new(secret.clone(), identity.map(|_| trust.client()).transpose()?)?);
    let mut others = catalog.nodes().await?;
    let markers = store.list_patiently("catalog").await?;
    // The first node wrote a marker file to the store. Refuse a store without it, or the cluster's
    // files would end up in two places.
    if !others.is_empty() && markers.is_empty() {
        bail!(
            "{} belongs to another store: {} lacks the file catalog/{:016x}",
            catalog.name(),
            options.store,
            catalog.identity()
        );
    }
    others.retain(|other| other.address != address);
    let greetings = join_all(others.iter().map(|other| dialler.greet(&other.address))).await;
    let is_welcome = greetings.iter().any(|greeting| matches!(greeting, Greeting::From(_)));
    for (other, greeting) in others.iter().zip(greetings) {
        match greeting {
            // A refusal matters only if no node accepted us. Otherwise it comes from a node of
            // another cluster, which has taken over a dead node's address.
            Greeting::Refused if !is_welcome => {
                bail!("node {:?} at {} has another {SECRET}", other.name, other.address)
            }
            Greeting::Insecure(cause) if !is_welcome => bail!(
                "node {:?} at {} does not agree on TLS: {cause}; all nodes need --tls-cert, or \
                 none, and each must trust the others by --tls-ca",
                other.name,
                other.address
            ),
            Greeting::From(running) if running == name => {
                bail!("a node named {name:?} is running already, at {}", other.address)
            }
            _ => {}
        }
    }
    let member = Member { name, address, peers: dialler.clone() };
    let tls = identity.map(|identity| identity.acceptor(&["h2", "http/1.1"]));
    Ok(Joining { catalog, store, member, dialler, secret, listener, tls })
}

impl Joining {
    pub fn shared(&self) -> Shared {
        Shared {
            catalog: self.catalog.clone(),
            store: self.store.clone(),
            member: self.member.clone(),
        }
    }

    pub fn channels(&self) -> Arc<dyn Channels> {
        self.dialler.clone()
    }

    /// Answers the other nodes until the process ends.
    pub fn serve(self, services: Services) {
        let Member { name, address, .. } = self.member;
        tracing::info!("node {name} is in the cluster, and reached at {address}");
        let port = listen::port(self.secret, name, address, services, self.tls);
        tokio::spawn(port.serve(self.listener, CancellationToken::new()));
    }
}
