//! `POST /v1/sql`
//!
//! A result that fails part-way must never look complete. A small result is buffered until it is
//! complete. A large one is sent in chunks, and an error breaks the connection before the last
//! chunk.

use std::sync::Arc;

use arrow::array::RecordBatch;
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::limits::{REQUEST_BYTES_MAX, STATEMENT_BYTES_MAX};
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::Engine;
use keelstore_formats::{Encoder, OutputFormat};
use keelstore_sql::{Client, Params, Presentation, Rows, Sql};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::{self, Limit};
use super::{Failure, Services, content_type, media_type};
use crate::serving::services::planning;

const CHUNK_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request<'a> {
    sql: String,
    #[serde(borrow, default)]
    params: Option<Vec<&'a RawValue>>,
    statement_timeout: Option<serde_json::Value>,
    timezone: Option<String>,
    search_path: Option<String>,
    use_materialized_views: Option<serde_json::Value>,
    settings: Option<serde_json::Map<String, serde_json::Value>>,
}

pub async fn run(
    State(services): State<Services>,
    Extension(client): Extension<Arc<Client>>,
    version: Version,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    // JSON's escapes can make the body several times as long as its statement.
    let too_large = || Error::too_large("the statement is past the limit of 16 MiB");
    let limit = Limit { bytes: 4 * STATEMENT_BYTES_MAX, error: too_large };
    let (body, memory) = body::read(&services.engine, &headers, body, limit).await?;
    if content_type(&headers) != "application/json" {
        return Err(Failure::unsupported_media("Content-Type must be application/json"));
    }
    if headers.contains_key("idempotency-key") {
        let cause = "only POST /v1/tables/{table}/rows takes an Idempotency-Key; a statement that \
                     is sent again runs again";
        return Err(Error::invalid(cause).into());
    }
    let format = accepted(&headers)?;
    let accept =
        headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if format == OutputFormat::Arrow
        && !accept.split([';', ',']).any(|part| part.trim() == "numeric=text")
    {
        client.present_as(Presentation::Arrow);
    }
    // HTTP/1.0 has no chunks, so a broken connection would look like the end of the result.
    let is_chunked = version > Version::HTTP_10;
    let (engine, sql) = (services.engine.clone(), services.sql.clone());
    let start = async move {
        let rows = execute((&engine, &sql), &client, &body).await?;
        drop((body, memory));
        let result =
            Chunks { encoder: Encoder::new(format, rows.schema.clone())?, rows, begun: None };
        result.next(if is_chunked { CHUNK_BYTES } else { REQUEST_BYTES_MAX }).await
    };
    let body = match services.compute(start).await? {
        (whole, None) => Body::from(whole),
        _ if !is_chunked => {
            return Err(Error::too_large("a result past 256 MiB needs HTTP/1.1").into());
        }
        (first, rest) => {
            let next = move |rest: Option<Chunks>| {
                let services = services.clone();
                async move {
                    let Some(rest) = rest else { return Ok(None) };
                    services.compute(rest.next(CHUNK_BYTES)).await.map(Some)
                }
            };
            let chunks = stream::iter([Ok(first)]).chain(stream::try_unfold(rest, next));
            Body::from_stream(chunks.inspect_err(log_failure))
        }
    };
    Ok(([(header::CONTENT_TYPE, format.content_type())], body).into_response())
}

/// Logs an error that occurred after the first rows were sent. The client sees only a broken
/// connection, so even errors that it caused are logged.
fn log_failure(error: &Error) {
    use ErrorKind::{Cancelled, Forbidden, Invalid, NotFound, TooLarge, Unauthenticated};
    if matches!(error.kind, Invalid | TooLarge | NotFound | Unauthenticated | Forbidden | Cancelled)
    {
        tracing::info!(error = error.message, "a query failed after its first rows were sent");
    } else {
        tracing::warn!(error = error.message, "a query failed after its first rows were sent");
    }
}

async fn execute(
    (engine, sql): (&Engine, &Sql),
    client: &Arc<Client>,
    body: &[u8],
) -> Result<Rows> {
    let request: Request = serde_json::from_slice(body).map_err(|error| {
        // The parser's message quotes a misplaced string. Remove the quote, because it may be a
        // statement with a password.
        let error = error.to_string();
        let error = match error.split_once("string \"").zip(error.rsplit_once("\", expected")) {
            Some(((start, _), (_, end))) => format!("{start}string, expected{end}"),
            None => error,
        };
        Error::invalid(format!(
            "the body must be like {{\"sql\": \"…\", \"params\": […]}}: {error}"
        ))
    })?;
    let params = request.params.unwrap_or_default();
    let named = [
        ("statement_timeout", &request.statement_timeout),
        ("use_materialized_views", &request.use_materialized_views),
    ];
    let others = request.settings.iter().flatten().map(|(name, value)| (name.as_str(), value));
    for (name, value) in
        named.into_iter().filter_map(|it| Some((it.0, it.1.as_ref()?))).chain(others)
    {
        if value.is_null() {
            return Err(Error::invalid(format!(
                "the setting {name:?} cannot be null; leave it out"
            )));
        }
        let set = || client.set(name, value.as_str().unwrap_or(&value.to_string()));
        // Another node may just have created the role, or granted it.
        if set().is_err() {
            engine.refresh().await?;
            set().inspect_err(|error| client.note_refusal("SET ROLE", error))?;
        }
    }
    request.timezone.map_or(Ok(()), |zone| client.set("timezone", &zone))?;
    request.search_path.map_or(Ok(()), |path| client.set("search_path", &path))?;
    planning(body.len(), sql.execute(client, &request.sql, Params::Json(&params)))
        .await?
        .into_rows()
}

struct Chunks {
    rows: Rows,
    encoder: Encoder,
    /// The rest of a batch that is partly written.
    begun: Option<RecordBatch>,
}

impl Chunks {
    /// Encodes at least `bytes` more of the result, or all that is left. Also returns `self` unless
    /// the result has ended.
    async fn next(mut self, bytes: usize) -> Result<(Vec<u8>, Option<Self>)> {
        while let Some(batch) = match self.begun.take() {
            None => self.rows.batches.try_next().await?,
            begun => begun,
        } {
            self.begun = Some(self.encoder.write_some(&batch)?).filter(|rest| rest.num_rows() > 0);
            if self.encoder.pending_bytes() >= bytes {
                return Ok((self.encoder.take(), Some(self)));
            }
        }
        Ok((self.encoder.finish()?, None))
    }
}

/// Returns the format with the highest weight in `Accept`. On a tie, the first one wins.
fn accepted(headers: &HeaderMap) -> Result<OutputFormat, Failure> {
    let accept = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or("*/*");
    let offer = |range: &str| {
        let weight = range
            .split(';')
            .find_map(|part| part.trim().strip_prefix("q=")?.parse().ok())
            .unwrap_or(1.0_f32);
        let format = match media_type(range).as_str() {
            "" | "*/*" | "application/*" => Some(OutputFormat::Json),
            named => OutputFormat::ALL.into_iter().find(|format| format.content_type() == named),
        };
        format.filter(|_| weight > 0.0).map(|format| (format, weight))
    };
    let best = accept.rsplit(',').filter_map(offer).max_by(|a, b| a.1.total_cmp(&b.1));
    best.map(|(format, _)| format).ok_or_else(|| {
        let known = OutputFormat::ALL.map(OutputFormat::content_type).join(", ");
        Failure::new(
            StatusCode::NOT_ACCEPTABLE,
            "not_acceptable",
            format!("Accept must allow one of {known}"),
        )
    })
}
