//! The routes and the timing that both ends of a connection between nodes agree on.

use std::time::Duration;

use axum::http::StatusCode;

pub const ASK: &str = "/peer/v1/ask";

pub const GREET: &str = "/peer/v1/greet";

/// The status of a response whose body is rows instead of JSON.
pub const ROWS: StatusCode = StatusCode::CREATED;

pub const PING_INTERVAL: Duration = Duration::from_secs(2);

/// How long to wait for the answer to a ping. Pings are needed because a node that still sends
/// heartbeats can be cut off from this one.
pub const PING_WAIT_MAX: Duration = Duration::from_secs(20);
