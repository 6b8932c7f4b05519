//! Calls to other nodes. The engine's requests have their own connections, so that they never wait
//! behind a query's rows.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::{self, HeaderMap, StatusCode};
use bytes::Bytes;
use hyper_util::rt::TokioIo;
use keelstore_core::{Error, Result};
use keelstore_engine::{PeerReply, Peers};
use keelstore_sql::{BoxCloneSyncChannel, Channels};
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use tower::{ServiceExt, service_fn};

use super::proof::{Secret, Side};
use super::protocol::{ASK, GREET, PING_INTERVAL, PING_WAIT_MAX, ROWS};

const CONNECT_WAIT_MAX: Duration = Duration::from_secs(2);
/// The HTTP/2 flow-control window of one stream. The connection's window is much larger, so that
/// unread rows on one stream cannot block another.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;

const STRANGER: &str = "what answers at its address does not share the cluster's secret";

pub struct Dialler {
    secret: Secret,
    client: reqwest::Client,
    /// The TLS connector for the gRPC channels.
    tls: Option<TlsConnector>,
    channels: Mutex<HashMap<String, Channel>>,
}

pub enum Greeting {
    /// A node of this cluster answered, with this name.
    From(String),
    Refused,
    /// The other node and this one cannot agree on TLS, for this reason.
    Insecure(String),
    Silence,
}

fn failed(error: impl Into<anyhow::Error>) -> Error {
    Error::unavailable(format!("it cannot be reached: {}", error.into().root_cause()))
}

async fn connect_securely(
    tls: TlsConnector,
    address: String,
) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
    let host = address.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
    let host = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let stream = TcpStream::connect(&address).await?;
    stream.set_nodelay(true)?;
    tls.connect(host, stream).await.map(TokioIo::new)
}

impl Dialler {
    pub fn new(secret: Secret, tls: Option<ClientConfig>) -> reqwest::Result<Self> {
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_built_in_root_certs(false)
            .connect_timeout(CONNECT_WAIT_MAX)
            .tcp_keepalive(PING_INTERVAL);
        if let Some(config) = &tls {
            client = client.use_preconfigured_tls(config.clone());
        }
        let tls = tls.map(|config| Arc::new(config).into());
        Ok(Self { secret, client: client.build()?, tls, channels: Mutex::default() })
    }

    /// Posts to a node. Returns the response's status, and its body only if the response proves
    /// that the node knows the secret.
    async fn post(
        &self,
        address: &str,
        route: &str,
        body: Vec<u8>,
    ) -> Result<(StatusCode, Option<Bytes>)> {
        let (exchange, mut headers) = (self.secret.call(address), HeaderMap::new());
        exchange.prove(Side::Request, &mut headers);
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let request = self.client.post(format!("{scheme}://{address}{route}")).headers(headers);
        let response = request.body(body).send().await.map_err(failed)?;
        if !exchange.is_proven(Side::Response, response.headers()) {
            return Ok((response.status(), None));
        }
        Ok((response.status(), Some(response.bytes().await.map_err(failed)?)))
    }

    pub async fn greet(&self, address: &str) -> Greeting {
        match timeout(CONNECT_WAIT_MAX, self.post(address, GREET, Vec::new())).await {
            Ok(Ok((_, Some(name)))) => Greeting::From(String::from_utf8_lossy(&name).into_owned()),
            Ok(Ok((StatusCode::UNAUTHORIZED, None))) => Greeting::Refused,
            Ok(Ok((StatusCode::BAD_REQUEST, None))) if self.tls.is_none() => {
                Greeting::Insecure("it takes only TLS".to_owned())
            }
            Ok(Err(error))
                if ["certificate", "corrupt message"]
                    .iter()
                    .any(|it| error.message.contains(it)) =>
            {
                Greeting::Insecure(error.message)
            }
            _ => Greeting::Silence,
        }
    }

    fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .map_err(failed)?
            .connect_timeout(CONNECT_WAIT_MAX)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_WAIT_MAX)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        let channel = match self.tls.clone() {
            None => endpoint.connect_lazy(),
            Some(tls) => {
                let address = address.to_owned();
                let connect = move |_| connect_securely(tls.clone(), address.clone());
                endpoint.connect_with_connector_lazy(service_fn(connect))
            }
        };
        Ok(channels.entry(address.to_owned()).or_insert(channel).clone())
    }
}

impl Channels for Dialler {
    fn to(&self, address: &str) -> Result<BoxCloneSyncChannel> {
        let (channel, secret, address) =
            (self.channel(address)?, self.secret.clone(), address.to_owned());
        Ok(BoxCloneSyncChannel::new(service_fn(move |mut request: http::Request<_>| {
            let (channel, exchange) = (channel.clone(), secret.call(&address));
            exchange.prove(Side::Request, request.headers_mut());
            async move {
                let response = channel.oneshot(request).await?;
                let is_proven = exchange.is_proven(Side::Response, response.headers());
                Ok(if is_proven { response } else { Status::unavailable(STRANGER).into_http() })
            }
        })))
    }
}

#[async_trait]
impl Peers for Dialler {
    async fn ask(&self, address: &str, request: Vec<u8>) -> Result<PeerReply> {
        let (status, body) = self.post(address, ASK, request).await?;
        let body = body.ok_or_else(|| Error::unavailable(STRANGER))?;
        match status {
            ROWS => Ok(PeerReply::Rows(body)),
            StatusCode::OK => Ok(PeerReply::Json(body)),
            _ => Err(Error::unavailable(format!(
                "it answers {status}: {}",
                String::from_utf8_lossy(&body)
            ))),
        }
    }
}
