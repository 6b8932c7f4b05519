//! The port for other nodes: the engine's questions as JSON, and queries' tasks over gRPC.

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::Listener;
use axum::{Json, Router};
use bytes::Bytes;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use keelstore_core::Error;
use keelstore_engine::Answer;
use tokio::net::TcpListener;
use tonic::Status;
use tower::ServiceExt;

use super::dial::{PING_INTERVAL, PING_WAIT_MAX};
use super::proof::{Secret, Side};
use crate::server::Services;

pub const ASK: &str = "/peer/v1/ask";
pub const GREET: &str = "/peer/v1/greet";
/// Marks an answer that is rows, and not JSON.
pub const ROWS: StatusCode = StatusCode::CREATED;

pub async fn serve(
    mut listener: TcpListener,
    secret: Secret,
    name: String,
    address: String,
    services: Services,
) {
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
    let mut server = Builder::new(TokioExecutor::new());
    // Each stage of a query holds a stream while it opens more, so any limit could be a deadlock.
    let mut http2 = server.http2();
    http2.max_concurrent_streams(None).timer(TokioTimer::new());
    http2.keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_WAIT_MAX);
    loop {
        // It waits out every error.
        let (connection, _) = Listener::accept(&mut listener).await;
        let _ = connection.set_nodelay(true);
        let service = TowerToHyperService::new(routes.clone());
        tokio::spawn(server.serve_connection(TokioIo::new(connection), service).into_owned());
    }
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
    let answer = match serde_json::from_slice(&ask) {
        Ok(ask) => services.engine.answer(ask).await,
        Err(error) => Err(Error::unavailable(format!("it does not know the question: {error}"))),
    };
    match answer {
        Ok(Answer::Rows(rows)) => (ROWS, rows).into_response(),
        answer => Json(answer).into_response(),
    }
}
