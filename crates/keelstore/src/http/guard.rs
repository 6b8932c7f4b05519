//! What every request passes through.
//!
//! Listening on loopback keeps other machines out, but not a web page open in the user's browser.
//! Such a page either calls us across origins, which `Origin` shows, or points a name of its own
//! at 127.0.0.1, which `Host` shows.

use std::net::IpAddr;
use std::panic::AssertUnwindSafe;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use keelstore_core::Error;

use super::Failure;

pub async fn guard(request: Request, next: Next) -> Response {
    let mut response = match check(request.headers()) {
        Err(cause) => Failure::new(StatusCode::FORBIDDEN, "forbidden", cause).into_response(),
        Ok(()) => AssertUnwindSafe(next.run(request))
            .catch_unwind()
            .await
            .unwrap_or_else(|panic| Failure::from(Error::from_panic(&*panic)).into_response()),
    };
    // Results hold users' text, which no browser may take for a page.
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn check(headers: &HeaderMap) -> Result<(), &'static str> {
    let host = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok())
        .filter(|host| is_loopback(host));
    let host = host.ok_or("the Host header must name localhost or a loopback address")?;
    let is_own = |origin: &HeaderValue| {
        origin.as_bytes().eq_ignore_ascii_case(format!("http://{host}").as_bytes())
    };
    if !headers.get_all(header::ORIGIN).iter().all(is_own) {
        return Err("the Origin header names another site");
    }
    Ok(())
}

fn is_loopback(host: &str) -> bool {
    let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
        return false;
    };
    let name = authority.host();
    name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
