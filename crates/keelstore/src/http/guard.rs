//! The checks that every HTTP request passes through.
//!
//! Listening on loopback keeps other machines out, but not a web page open in the user's browser.
//! Such a page either makes a cross-origin request, which `Origin` reveals, or points its own host
//! name at 127.0.0.1 (DNS rebinding), which `Host` reveals. With authentication on, the second kind
//! of page has no password to send.

use std::net::IpAddr;
use std::panic::AssertUnwindSafe;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use keelstore_core::Error;
use keelstore_sql::Action;

use super::{Failure, Services, body};
use crate::serving::port::Caller;
use crate::serving::settings::RequestSettings;

/// Lets a request through if its user may perform `action`, and attaches that user's client to it.
pub async fn admit(
    State((services, action)): State<(Services, Action)>,
    Extension(Caller(from)): Extension<Caller>,
    mut request: Request,
    next: Next,
) -> Response {
    let (engine, headers) = (&services.engine, request.headers());
    let admitted = async {
        let client = services.sql.client(services.logins.by_header(from, headers).await?, false);
        let settings = RequestSettings::of(headers);
        let check = || settings.apply_to(&client).and_then(|()| client.authorize(action));
        // Refresh before refusing, because another node may just have given the user a role.
        if check().is_err() {
            engine.refresh().await?;
            check().inspect_err(|error| client.note_refusal(action.name(), error))?;
        }
        Ok::<_, Error>(client)
    };
    match admitted.await {
        Ok(client) => {
            request.extensions_mut().insert(client);
            next.run(request).await
        }
        Err(error) => {
            if !request.headers().contains_key(header::EXPECT) {
                body::drain(request.into_body().into_data_stream()).await;
            }
            Failure::from(error).into_response()
        }
    }
}

pub async fn guard(State(services): State<Services>, request: Request, next: Next) -> Response {
    let mut response = match check(request.headers(), services.logins.is_needed()) {
        Err(cause) => Failure::new(StatusCode::FORBIDDEN, "forbidden", cause).into_response(),
        Ok(()) => AssertUnwindSafe(next.run(request))
            .catch_unwind()
            .await
            .unwrap_or_else(|panic| Failure::from(Error::from_panic(&*panic)).into_response()),
    };
    // Results contain users' text, which a browser must never interpret as a page.
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn check(headers: &HeaderMap, takes_any_host: bool) -> Result<(), &'static str> {
    let host = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok())
        .filter(|host| takes_any_host || is_loopback(host));
    let host = host.ok_or("the Host header must name localhost or a loopback address")?;
    let is_own = |origin: &HeaderValue| {
        let own = ["http", "https"].map(|scheme| format!("{scheme}://{host}"));
        own.iter().any(|own| origin.as_bytes().eq_ignore_ascii_case(own.as_bytes()))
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
