//! The HTTP routes.

mod body;
mod copies;
mod failure;
mod guard;
mod rows;
mod sql;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

use crate::server::Services;
pub use copies::{COPY_MEDIA_TYPE, COPY_ROUTE};
use failure::Failure;

pub fn routes(services: Services) -> Router {
    let no_route = async || {
        let routes =
            "the routes are /v1/sql, /v1/tables/{table}/rows, /v1/replication, /health and /ready";
        Failure::new(StatusCode::NOT_FOUND, "not_found", routes)
    };
    let wrong_method = async || {
        Failure::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this route takes another method",
        )
    };
    Router::new()
        .route("/v1/sql", post(sql::run))
        .route("/v1/tables/{table}/rows", post(rows::write))
        .route(COPY_ROUTE, post(copies::serve))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(guard::guard))
        .with_state(services)
}

async fn ready(State(services): State<Services>) -> Result<Json<Value>, Failure> {
    services.engine.check_ready()?;
    Ok(Json(json!({"status": "ready"})))
}

/// A media type without its parameters, in lower case.
fn media_type(value: &str) -> String {
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

fn content_type(headers: &HeaderMap) -> String {
    media_type(
        headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default(),
    )
}
