//! A replication's calls to the deployment that it replicates from.

use std::sync::OnceLock;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_catalog::{Password, RemoteServer};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, Result};
use keelstore_engine::RemoteServers;
use reqwest::{Client, Url, header, redirect};

use crate::platform::tls::Trust;

pub const COPY_ROUTE: &str = "/v1/replication";

pub const REPLICATION_MEDIA_TYPE: &str = "application/vnd.keelstore.replication";

const CONNECT_WAIT_MAX: Duration = Duration::from_secs(5);
/// How long to wait for any data. The other side may itself wait half this long for memory.
const READ_WAIT_MAX: Duration = Duration::from_secs(60);
const KEEPALIVE: Duration = Duration::from_secs(5);

pub struct OtherServers {
    trust: Trust,
    /// One client for plain HTTP, and one for TLS.
    clients: [OnceLock<anyhow::Result<Client>>; 2],
}

impl OtherServers {
    pub fn new(trust: Trust) -> Self {
        Self { trust, clients: Default::default() }
    }

    fn client(&self, is_secure: bool) -> &anyhow::Result<Client> {
        self.clients[usize::from(is_secure)].get_or_init(|| {
            let mut client = Client::builder()
                .no_proxy()
                .redirect(redirect::Policy::none())
                .tls_built_in_root_certs(false)
                .connect_timeout(CONNECT_WAIT_MAX)
                .read_timeout(READ_WAIT_MAX)
                .tcp_keepalive(KEEPALIVE);
            if is_secure {
                client = client.use_preconfigured_tls(self.trust.client()?);
            }
            Ok(client.build()?)
        })
    }
}

#[async_trait]
impl RemoteServers for OtherServers {
    async fn ask(&self, server: &RemoteServer, request: Vec<u8>) -> Result<Bytes> {
        let RemoteServer { url, user, password } = server;
        let outage = |cause: &dyn std::fmt::Display| Error::unavailable(format!("{url}: {cause}"));
        let failed = |error: reqwest::Error| outage(anyhow::Error::from(error).root_cause());
        let route = Url::parse(&format!("{}{COPY_ROUTE}", url.trim_end_matches('/')));
        let route = route.map_err(|error| Error::invalid(format!("{url:?} is no URL: {error}")))?;
        let client =
            self.client(route.scheme() == "https").as_ref().map_err(|error| outage(error))?;
        let mut call =
            client.post(route).header(header::CONTENT_TYPE, REPLICATION_MEDIA_TYPE).body(request);
        if user.is_some() || password.is_some() {
            call = call.basic_auth(
                user.as_deref().unwrap_or(""),
                password.as_ref().map(Password::text).transpose()?,
            );
        }
        let mut response = call.send().await.map_err(failed)?;
        let expected = response.content_length().unwrap_or(0) as usize;
        let mut body = Vec::with_capacity(expected.min(REQUEST_BYTES_MAX));
        while let Some(piece) = response.chunk().await.map_err(failed)? {
            if body.len() + piece.len() > REQUEST_BYTES_MAX {
                return Err(outage(&"its answer is past the limit of 256 MiB"));
            }
            body.extend_from_slice(&piece);
        }
        let is_ours = response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|it| it == REPLICATION_MEDIA_TYPE);
        if response.status().is_success() && is_ours {
            return Ok(body.into());
        }
        let error: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let cause = error["error"]["message"].as_str().unwrap_or("it is not a Keelstore server");
        Err(outage(&format!(
            "it answers {}: {}",
            response.status(),
            &cause[..cause.floor_char_boundary(500)]
        )))
    }
}
