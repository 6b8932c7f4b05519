//! The HTTP routes.

mod body;
mod console;
mod failure;
mod guard;
mod metrics;
mod openapi;
mod replication;
mod rows;
mod sql;

pub use rows::{LOAD_HEADER, REPLAYED_HEADER, WriteResponse, from_load_header, load_header};

use axum::extract::State;
use axum::handler::Handler;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::routing::{MethodFilter, MethodRouter, on};
use axum::{Json, Router, middleware};
use keelstore_sql::Action;
use serde_json::{Value, json};

use crate::connectors::deployments::COPY_ROUTE;
use crate::serving::services::Services;
use failure::Failure;

struct Route {
    method: Method,
    path: &'static str,
    /// The route's OpenAPI `operationId`, by which clients generated from `/openapi.json` call it.
    name: &'static str,
    /// The action that the caller must be allowed to perform. `None` makes the route public.
    needs: Option<Action>,
    handle: fn(MethodFilter) -> MethodRouter<Services>,
    describe: fn() -> Value,
}

static ROUTES: [Route; 9] = [
    Route {
        method: Method::POST,
        path: "/v1/sql",
        name: "sql",
        needs: Some(Action::Query),
        handle: |method| on(method, sql::run),
        describe: openapi::sql,
    },
    Route {
        method: Method::POST,
        path: "/v1/tables/{table}/rows",
        name: "write",
        needs: Some(Action::WriteRows),
        handle: |method| on(method, rows::write),
        describe: openapi::rows,
    },
    Route {
        method: Method::POST,
        path: COPY_ROUTE,
        name: "replication",
        needs: Some(Action::Replicate),
        handle: |method| on(method, replication::serve),
        describe: openapi::replication,
    },
    Route {
        method: Method::GET,
        path: "/health",
        name: "health",
        needs: None,
        handle: |method| on(method, async || Json(json!({"status": "ok"}))),
        describe: || openapi::status("Whether the process is alive"),
    },
    Route {
        method: Method::GET,
        path: "/ready",
        name: "ready",
        needs: None,
        handle: |method| on(method, ready),
        describe: || openapi::status("Whether it is able to serve"),
    },
    Route {
        method: Method::GET,
        path: "/metrics",
        name: "metrics",
        needs: Some(Action::ReadMetrics),
        handle: |method| on(method, metrics::serve),
        describe: || openapi::document("Metrics for Prometheus", "text/plain"),
    },
    Route {
        method: Method::GET,
        path: "/openapi.json",
        name: "openapi",
        needs: Some(Action::Query),
        handle: |method| on(method, openapi::serve),
        describe: || openapi::document("This description", "application/json"),
    },
    Route {
        method: Method::GET,
        path: "/",
        name: "console",
        needs: None,
        handle: |method| on(method, console::serve),
        describe: || openapi::document("The console", "text/html"),
    },
    Route {
        method: Method::GET,
        path: "/console/{file}",
        name: "console_file",
        needs: None,
        handle: |method| on(method, console::serve),
        describe: openapi::console_file,
    },
];

pub fn routes(services: Services) -> Router {
    let needing = |action| middleware::from_fn_with_state((services.clone(), action), guard::admit);
    let no_route = async || {
        let paths = ROUTES.each_ref().map(|route| route.path).join(", ");
        Failure::new(StatusCode::NOT_FOUND, "not_found", format!("the routes are {paths}"))
    };
    let wrong_method = async || {
        Failure::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this route takes another method",
        )
    };
    let mut routes = Router::new().fallback(no_route.layer(needing(Action::Query)));
    for Route { method, path, needs, handle, .. } in &ROUTES {
        let method = MethodFilter::try_from(method.clone()).expect("it is a standard one");
        let handler = handle(method).fallback(wrong_method);
        routes = routes
            .route(path, needs.iter().copied().map(needing).fold(handler, MethodRouter::layer));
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
