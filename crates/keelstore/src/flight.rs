//! The port for Arrow Flight SQL.
//!
//! The server keeps no state between calls. A prepared statement's handle contains its text and its
//! parameters, and so does a query's ticket. Any other statement runs as soon as it is requested,
//! and its ticket contains the result, so fetching it twice does not run it twice.

mod batches;
mod body;
mod ingest;
mod metadata;
mod service;
mod statements;

use arrow_flight::flight_service_server::FlightServiceServer;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Version};
use axum::response::IntoResponse;
use axum::{Extension, Router};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, ErrorKind};
use keelstore_sql::Login;
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::serving::port::{Caller, HttpPort};
use crate::serving::services::Services;
use crate::serving::settings::RequestSettings;

/// The context of one Flight call.
pub struct Flight {
    pub services: Services,
    pub login: Option<Login>,
    pub settings: RequestSettings,
}

/// The HTTP/2 flow-control window. It is large, so a batch seldom waits for an acknowledgement.
const WINDOW_BYTES: u32 = 8 << 20;

pub fn port(services: Services, tls: Option<TlsAcceptor>) -> HttpPort {
    let serve = async move |Extension(Caller(from)), request: Request| {
        // A web page can send a POST here without a CORS preflight, but not with gRPC's content
        // type.
        let kind = request.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes());
        if request.version() != Version::HTTP_2
            || !kind.is_some_and(|it| it.starts_with(b"application/grpc"))
        {
            return (StatusCode::UNSUPPORTED_MEDIA_TYPE, "this port speaks Arrow Flight SQL\n")
                .into_response();
        }
        let login = match services.logins.by_header(from, request.headers()).await {
            Ok(login) => login,
            Err(error) => return status(error).into_http(),
        };
        let mut settings = RequestSettings::of(request.headers());
        let zone =
            request.headers().get("timezone").map(|zone| String::from_utf8_lossy(zone.as_bytes()));
        settings.0.extend(zone.map(|zone| ("timezone".to_owned(), zone.into_owned())));
        let request = request.map(|body| body::metered(body, services.engine.clone()));
        let server = FlightServiceServer::new(Flight { services, login, settings });
        server.max_decoding_message_size(REQUEST_BYTES_MAX).oneshot(request).await.into_response()
    };
    let mut port = HttpPort::new(Router::new().fallback(serve), tls);
    let mut http2 = port.server.http2();
    http2.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(2 * WINDOW_BYTES);
    http2.max_frame_size(1 << 20);
    port
}

fn status(error: Error) -> Status {
    use ErrorKind as K;
    let code = match error.kind {
        K::Invalid | K::TooLarge => Code::InvalidArgument,
        K::NotFound => Code::NotFound,
        K::AlreadyExists => Code::AlreadyExists,
        K::Unauthenticated => Code::Unauthenticated,
        K::Forbidden => Code::PermissionDenied,
        K::Cancelled => Code::Cancelled,
        K::Conflict | K::Outdated => Code::Aborted,
        K::Busy | K::Unavailable => Code::Unavailable,
        K::OutcomeUnknown => Code::Unknown,
        K::Exhausted => Code::ResourceExhausted,
        K::Corrupt => Code::DataLoss,
        K::Bug => Code::Internal,
    };
    // Truncate the message: it travels in a header, and clients accept only a few KiB of headers.
    let mut status = Status::new(code, &error.message[..error.message.floor_char_boundary(2000)]);
    status
        .metadata_mut()
        .insert("sqlstate", tonic::metadata::MetadataValue::from_static(error.state().code()));
    status
}
