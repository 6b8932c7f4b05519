//! The HTTP routes.

mod body;
mod copies;
mod failure;
mod guard;
mod rows;
mod sql;

use axum::extract::State;
use axum::handler::Handler;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router, middleware};
use keelstore_sql::Action;
use serde_json::{Value, json};

use crate::services::Services;
pub use copies::{COPY_MEDIA_TYPE, COPY_ROUTE};
use failure::Failure;

type Route = (&'static str, Option<Action>, fn() -> MethodRouter<Services>);

/// Each with what its caller must be allowed. One with `None` is open to all.
const ROUTES: [Route; 5] = [
    ("/v1/sql", Some(Action::Query), || post(sql::run)),
    ("/v1/tables/{table}/rows", Some(Action::WriteRows), || post(rows::write)),
    (COPY_ROUTE, Some(Action::Replicate), || post(copies::serve)),
    ("/health", None, || get(async || Json(json!({"status": "ok"})))),
    ("/ready", None, || get(ready)),
];

pub fn routes(services: Services) -> Router {
    let needing = |action| middleware::from_fn_with_state((services.clone(), action), guard::admit);
    let no_route = async || {
        let routes = format!("the routes are {}", ROUTES.map(|(path, ..)| path).join(", "));
        Failure::new(StatusCode::NOT_FOUND, "not_found", routes)
    };
    let wrong_method = async || {
        Failure::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this route takes another method",
        )
    };
    let mut routes = Router::new().fallback(no_route.layer(needing(Action::Query)));
    for (path, action, handler) in ROUTES {
        let handler = handler().fallback(wrong_method);
        routes =
            routes.route(path, action.into_iter().map(needing).fold(handler, MethodRouter::layer));
    }
    routes
        .layer(middleware::from_fn_with_state(services.clone(), guard::guard))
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
