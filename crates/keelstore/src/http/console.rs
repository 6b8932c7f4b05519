//! Serves the console's files, which are embedded in the binary. They are public, and contain no
//! user data.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::{Failure, Services};

macro_rules! files {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_bytes!(concat!("../../console/", $name)))),+]
    };
}

const FILES: &[(&str, &[u8])] = files![
    "axis.js",
    "base.css",
    "chart.js",
    "controls.js",
    "create.css",
    "create.js",
    "dialogs.js",
    "dom.js",
    "download.js",
    "editor.js",
    "format.js",
    "from-file.js",
    "from-postgres.js",
    "from-topic.js",
    "grid.js",
    "guess.js",
    "history.js",
    "icon.svg",
    "index.html",
    "infer.js",
    "ingest.js",
    "keys.js",
    "language.js",
    "libraries.js",
    "libraries.txt",
    "login.js",
    "main.js",
    "mirrors.js",
    "new-table.js",
    "pages.css",
    "parse-file.js",
    "parts.js",
    "past.js",
    "plan.css",
    "plan.js",
    "poll.js",
    "query.css",
    "query.js",
    "rejects.js",
    "replications.js",
    "result.js",
    "router.js",
    "running.js",
    "secrets.js",
    "series.js",
    "server.js",
    "shards.js",
    "sinks.js",
    "sources.js",
    "statements.js",
    "storage.js",
    "tables.js",
    "theme.js",
    "views.js"
];

/// The Content Security Policy. If stored text ever reaches a page as markup, it still cannot run a
/// script or send anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; \
                      img-src 'self' data:; connect-src 'self'; base-uri 'none'; \
                      form-action 'none'; frame-ancestors 'none'";

pub async fn serve(State(services): State<Services>, uri: Uri) -> Result<Response, Failure> {
    let name = uri.path().strip_prefix("/console/").unwrap_or("index.html");
    let fresh = (header::CACHE_CONTROL, "no-cache");
    if name == "start.json" {
        let start = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "login": services.logins.is_needed(),
            "demo": services.demo_query.map(|sql| json!({"sql": sql})),
        });
        return Ok(([fresh], Json(start)).into_response());
    }
    let missing =
        || Failure::new(StatusCode::NOT_FOUND, "not_found", "the console has no such file");
    let (_, bytes) = FILES.iter().find(|(known, _)| *known == name).ok_or_else(missing)?;
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let headers =
        [(header::CONTENT_TYPE, media_type), (header::CONTENT_SECURITY_POLICY, POLICY), fresh];
    Ok((headers, *bytes).into_response())
}
