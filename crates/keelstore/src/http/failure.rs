//! Errors as responses: `{"error": {"code", "message"}}`.

use std::sync::LazyLock;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use keelstore_core::{Error, ErrorKind};
use prometheus::{CounterVec, Opts};
use serde_json::{Map, Value, json};

pub struct Failure {
    status: StatusCode,
    code: &'static str,
    message: String,
    details: Map<String, Value>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), details: Map::new() }
    }

    /// Adds a field to the error, if there is a value for it.
    pub fn with(mut self, name: &str, value: Option<u64>) -> Self {
        self.details.extend(value.map(|value| (name.to_owned(), json!(value))));
        self
    }

    pub fn unsupported_media(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "invalid"),
            ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            ErrorKind::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            ErrorKind::AlreadyExists => (StatusCode::CONFLICT, "already_exists"),
            ErrorKind::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            ErrorKind::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            ErrorKind::Cancelled => (StatusCode::BAD_REQUEST, "cancelled"),
            ErrorKind::Conflict => (StatusCode::CONFLICT, "conflict"),
            ErrorKind::Busy => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            ErrorKind::Unavailable | ErrorKind::Outdated => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
            }
            ErrorKind::OutcomeUnknown => (StatusCode::SERVICE_UNAVAILABLE, "outcome_unknown"),
            ErrorKind::Exhausted => (StatusCode::SERVICE_UNAVAILABLE, "exhausted"),
            ErrorKind::Corrupt => (StatusCode::INTERNAL_SERVER_ERROR, "corrupt"),
            ErrorKind::Bug => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        let mut details = Map::from_iter([("sqlstate".to_owned(), json!(error.state().code()))]);
        details.extend(error.position.map(|position| ("position".to_owned(), json!(position))));
        Self { details, ..Self::new(status, code, error.message) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        ERRORS.with_label_values(&[self.code]).inc();
        let mut error = Map::from_iter([
            ("code".to_owned(), json!(self.code)),
            ("message".to_owned(), json!(self.message)),
        ]);
        error.extend(self.details);
        let body = Json(json!({"error": error}));
        let mut response = (self.status, body).into_response();
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if self.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static(r#"Basic realm="Keelstore", charset="UTF-8""#);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

pub static ERRORS: LazyLock<CounterVec> = LazyLock::new(|| {
    let options = Opts::new("keelstore_http_errors_total", "Error answers, by their code");
    CounterVec::new(options, &["code"]).expect("it is valid")
});
