//! The port for other nodes. It serves the engine's requests as JSON, and query tasks over gRPC.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::Bytes;
use keelstore_engine::PeerReply;
use tokio_rustls::TlsAcceptor;
use tonic::Status;
use tower::ServiceExt;

use super::proof::{Secret, Side};
use super::protocol::{ASK, GREET, PING_INTERVAL, PING_WAIT_MAX, ROWS};
use crate::serving::port::HttpPort;
use crate::serving::services::Services;

pub fn port(
    secret: Secret,
    name: String,
    address: String,
    services: Services,
    tls: Option<TlsAcceptor>,
) -> HttpPort {
    let worker = services.sql.worker().expect("a node has one").into_worker_server();
    let run_task = async move |State(services): State<Services>, request: Request| {
        let started = services.compute(async { Ok(worker.oneshot(request).await.into_response()) });
        started.await.unwrap_or_else(|error| Status::unavailable(error.message).into_http())
    };
    let routes = Router::new()
        .route(ASK, post(answer))
        .route(GREET, post(async move || name))
        .fallback(run_task)
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state((secret, address), authenticate))
        .with_state(services);
    let mut port = HttpPort::new(routes, tls);
    // Each stage of a query keeps a stream open while it opens more, so any limit on streams could
    // cause a deadlock.
    let mut http2 = port.server.http2();
    http2.max_concurrent_streams(None);
    http2.keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_WAIT_MAX);
    port
}

async fn authenticate(
    State((secret, address)): State<(Secret, String)>,
    request: Request,
    next: Next,
) -> Response {
    let Some(exchange) = secret.accept(&address, request.headers()) else {
        return (StatusCode::UNAUTHORIZED, "this port is for the nodes of one cluster\n")
            .into_response();
    };
    let mut response = next.run(request).await;
    exchange.prove(Side::Response, response.headers_mut());
    response
}

async fn answer(State(services): State<Services>, ask: Bytes) -> Response {
    match services.engine.serve_peer(&ask).await {
        PeerReply::Rows(rows) => (ROWS, rows).into_response(),
        PeerReply::Json(json) => ([(CONTENT_TYPE, "application/json")], json).into_response(),
    }
}
