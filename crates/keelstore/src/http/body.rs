//! Reads a request's body, within its limit and the memory budget.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use bytes::Bytes;
use futures::StreamExt;
use keelstore_core::Error;
use keelstore_engine::{Engine, Reservation};
use keelstore_formats::{Compression, decompress};
use tokio::time::timeout;

use super::Failure;

/// A client that sends nothing for this long gives up its share of the budget.
const IDLE_MAX: Duration = Duration::from_secs(30);
/// The memory to reserve for a body of unknown length.
const UNKNOWN_LENGTH_BYTES: usize = 8 << 20;

pub struct Limit {
    pub bytes: usize,
    pub error: fn() -> Error,
}

/// Returns the decompressed body and its memory reservation.
pub async fn read(
    engine: &Engine,
    headers: &HeaderMap,
    body: Body,
    limit: Limit,
) -> Result<(Bytes, Reservation), Failure> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let length = text(header::CONTENT_LENGTH).and_then(|length| length.parse::<usize>().ok());
    let mut frames = body.into_data_stream();
    if length.is_some_and(|length| length > limit.bytes) {
        if !headers.contains_key(header::EXPECT) {
            drain(frames).await;
        }
        return Err((limit.error)().into());
    }
    let expected = length.unwrap_or(UNKNOWN_LENGTH_BYTES) as u64;
    let mut memory = engine.memory().admit(expected, engine.settings().write_wait_max).await?;
    let mut bytes = Vec::with_capacity(length.unwrap_or(0));
    let stalled = |_| Error::invalid("the request's body stopped arriving");
    while let Some(frame) = timeout(IDLE_MAX, frames.next()).await.map_err(stalled)? {
        let frame = frame
            .map_err(|error| Error::invalid(format!("the request's body is cut short: {error}")))?;
        if bytes.len() + frame.len() > limit.bytes {
            drain(frames).await;
            return Err((limit.error)().into());
        }
        bytes.extend_from_slice(&frame);
    }
    let compression = match text(header::CONTENT_ENCODING).map(str::to_ascii_lowercase).as_deref() {
        None | Some("identity") => None,
        Some("gzip") => Some(Compression::Gzip),
        Some("zstd") => Some(Compression::Zstd),
        Some(other) => {
            return Err(Failure::unsupported_media(format!(
                "Content-Encoding takes gzip or zstd, not {other:?}"
            )));
        }
    };
    if let Some(compression) = compression {
        let plain =
            engine.world().pool.run(move || decompress(compression, &bytes, limit.bytes)).await?;
        bytes = plain.ok_or_else(limit.error)?;
    }
    memory.resize(bytes.len() as u64);
    Ok((bytes.into(), memory))
}

/// Briefly reads and discards what a client is still sending. Most clients read no answer until
/// they have sent everything, and would otherwise see only a broken connection.
pub async fn drain(mut frames: axum::body::BodyDataStream) {
    let next_frames = async {
        while let Ok(Some(Ok(_))) = timeout(Duration::from_millis(250), frames.next()).await {}
    };
    let _ = timeout(Duration::from_secs(3), next_frames).await;
}
