//! What every port does: it accepts a bounded number of connections, and closes idle ones.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::Request;
use axum::serve::Listener;
use futures::FutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

const CONNECTIONS_MAX: u64 = 4096;
/// The time allowed from connecting to the first request, or to the end of the login.
pub const START_TIME_MAX: Duration = Duration::from_secs(30);
/// An HTTP connection is closed after this long without a request, or without the client reading
/// anything.
const IDLE_MAX: Duration = Duration::from_mins(10);
const KEEPALIVE: Duration = Duration::from_secs(30);
/// The first byte of a TLS handshake.
pub const HANDSHAKE: u8 = 0x16;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// The address that a request came from.
#[derive(Clone, Copy)]
pub struct Caller(pub IpAddr);

/// Lets the process open as many files as the system would allow it.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}, which {flag} sets"))
}

/// Accepts and serves connections. Returns once `stopping` is cancelled and every connection has
/// ended.
pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    mut listener: TcpListener,
    stopping: CancellationToken,
    serve: impl Fn(TcpStream, IpAddr) -> F,
) {
    // A port uses at most a fifth of the file descriptors, because the tables need some too.
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = (files / 5).min(CONNECTIONS_MAX) as usize;
    let (mut connections, mut counts, mut was_full) =
        (JoinSet::new(), HashMap::<IpAddr, usize>::new(), false);
    loop {
        let (stream, from) = tokio::select! {
            biased;
            () = stopping.cancelled() => break,
            Some(Ok(from)) = connections.join_next() => {
                if let Some(count @ 2..) = counts.remove(&from) {
                    counts.insert(from, count - 1);
                }
                continue;
            }
            // `Listener::accept` retries after every error.
            (stream, from) = Listener::accept(&mut listener) => (stream, from.ip().to_canonical()),
        };
        let is_full = connections.len() >= most || counts.get(&from) >= Some(&(most / 2));
        if !std::mem::replace(&mut was_full, is_full) && is_full {
            tracing::warn!(%from, "refusing connections: a port takes {most}, and half from one address");
        }
        if !is_full {
            *counts.entry(from).or_default() += 1;
            let _ = stream.set_nodelay(true);
            let _ =
                SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
            connections
                .spawn(AssertUnwindSafe(serve(stream, from)).catch_unwind().map(move |_| from));
        }
    }
    drop(listener);
    connections.join_all().await;
}

/// Closes a stream gently, so that a client which is still sending can read the last response.
pub async fn linger(stream: &mut dyn Io) {
    let drain = async {
        let mut unused = vec![0; 64 << 10];
        let _ = stream.shutdown().await;
        while let Ok(1..) = stream.read(&mut unused).await {}
    };
    let _ = timeout(Duration::from_secs(2), drain).await;
}

/// A port that speaks HTTP/1 and HTTP/2.
pub struct HttpPort {
    pub routes: Router,
    pub tls: Option<TlsAcceptor>,
    pub server: Builder<TokioExecutor>,
}

impl HttpPort {
    pub fn new(routes: Router, tls: Option<TlsAcceptor>) -> Self {
        let mut server = Builder::new(TokioExecutor::new());
        server.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_MAX);
        server.http2().timer(TokioTimer::new()).max_concurrent_streams(64);
        server.http2().keep_alive_interval(2 * KEEPALIVE).keep_alive_timeout(IDLE_MAX);
        Self { routes, tls, server }
    }

    pub async fn serve(self, listener: TcpListener, stopping: CancellationToken) {
        let (port, token) = (Arc::new(self), stopping.clone());
        accept(listener, token, |stream, from| {
            port.clone().connection(stream, from, stopping.clone())
        })
        .await
    }

    async fn secure(&self, mut stream: TcpStream) -> Option<Box<dyn Io>> {
        let (Some(tls), mut first) = (&self.tls, [0]) else { return Some(Box::new(stream)) };
        if stream.peek(&mut first).await.is_ok() && first == [HANDSHAKE] {
            return Some(Box::new(tls.accept(stream).await.ok()?));
        }
        let body =
            r#"{"error":{"code":"invalid","message":"this port takes only TLS; use https://"}}"#;
        let head =
            "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json";
        let answer = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(answer.as_bytes()).await.ok()?;
        linger(&mut stream).await;
        None
    }

    async fn connection(
        self: Arc<Self>,
        stream: TcpStream,
        from: IpAddr,
        stopping: CancellationToken,
    ) {
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(IDLE_MAX));
        let secured = stopping.run_until_cancelled(timeout(START_TIME_MAX, self.secure(stream)));
        let Some(Ok(Some(stream))) = secured.await else { return };
        let (requests, routes) = (Arc::new(AtomicU64::new(0)), self.routes.clone());
        let counted = requests.clone();
        let service = routes.map_request(move |mut request: Request<_>| {
            counted.fetch_add(1, Ordering::Relaxed);
            request.extensions_mut().insert(Caller(from));
            request
        });
        let service = TowerToHyperService::new(service);
        let mut connection = pin!(self.server.serve_connection(TokioIo::new(stream), service));
        let unused = async {
            let mut seen = 0;
            loop {
                sleep(if seen == 0 { START_TIME_MAX } else { IDLE_MAX }).await;
                if std::mem::replace(&mut seen, requests.load(Ordering::Relaxed)) == seen {
                    return;
                }
            }
        };
        tokio::select! {
            _ = &mut connection => return,
            _ = stopping.run_until_cancelled(unused) => {}
        }
        // Let the requests in progress finish.
        if requests.load(Ordering::Relaxed) > 0 {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}
