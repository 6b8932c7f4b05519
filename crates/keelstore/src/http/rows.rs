//! `POST /v1/tables/{table}/rows`

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::{Extension, Json};
use keelstore_catalog::Receipt;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, ErrorKind, Position, Result};
use keelstore_formats::{Format, InputOptions, request_too_large};
use keelstore_sql::Client;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::body::{self, Limit};
use super::{Failure, Services, content_type};
use crate::serving::ingest::Ingest;

const IDEMPOTENCY_KEY_BYTES_MAX: usize = 255;

/// Marks the answer to a write that was applied earlier.
pub const REPLAYED_HEADER: &str = "idempotent-replayed";
/// In a request of `keelstore load`, an [`OfALoad`](crate::serving::ingest::OfALoad). In its answer, the
/// conventions for the next piece.
pub const LOAD_HEADER: &str = "keelstore-load";

pub fn load_header(value: &impl Serialize) -> HeaderValue {
    let json = serde_json::to_string(value).expect("it is JSON");
    utf8_percent_encode(&json, NON_ALPHANUMERIC).to_string().try_into().expect("it is ASCII")
}

pub fn from_load_header<T: DeserializeOwned>(header: &HeaderValue) -> Result<T> {
    let json: Vec<_> = percent_decode(header.as_bytes()).collect();
    serde_json::from_slice(&json).map_err(|error| Error::invalid(format!("{LOAD_HEADER}: {error}")))
}

/// The body of the answer to a write.
#[derive(Serialize, Deserialize)]
pub struct WriteResponse {
    pub position: Position,
    pub rows: u64,
    pub rejected: u64,
}

pub async fn write(
    State(services): State<Services>,
    Extension(client): Extension<Arc<Client>>,
    table: Result<Path<String>, PathRejection>,
    parameters: Result<Query<Vec<(String, String)>>, QueryRejection>,
    headers: HeaderMap,
    body: Body,
) -> Result<(HeaderMap, Json<WriteResponse>), Failure> {
    // Read the body first: a client that is still sending would not see an early error.
    let limit = Limit { bytes: REQUEST_BYTES_MAX, error: request_too_large };
    let (body, _memory) = body::read(&services.engine, &headers, body, limit).await?;
    let table = table.map_err(|error| Error::invalid(error.body_text()))?;
    let mut ingest = Ingest {
        format: format(&headers)?,
        body,
        options: InputOptions::default(),
        idempotency_key: idempotency_key(&headers)?,
        first_record: 1,
        of_a_load: headers.get(LOAD_HEADER).map(from_load_header).transpose()?,
    };
    if let Some(charset) = charset(&headers) {
        ingest.options.set("encoding", charset)?;
    }
    for (name, value) in parameters.map_err(|error| Error::invalid(error.body_text()))?.iter() {
        if name == "first_record" {
            let not_a_number =
                |_| Error::invalid(format!("first_record takes a number, not {value:?}"));
            ingest.first_record = value.parse().map_err(not_a_number)?;
        } else if !ingest.options.set(name, value)? {
            let known = InputOptions::ALL.map(|option| option.name).join(", ");
            return Err(Error::invalid(format!(
                "there is no option {name:?}; the options are {known}, first_record"
            ))
            .into());
        }
    }
    let (key, is_of_a_load) = (ingest.idempotency_key.clone(), ingest.of_a_load.is_some());
    let (Receipt { position, rows, rejected, is_repeat }, conventions) =
        match (ingest.run(&services, &client, &table).await, key) {
            (Err(error), Some(key)) if error.kind == ErrorKind::Conflict => {
                let first =
                    services.engine.table(&table)?.first_answer(&key, None).await?.transpose()?;
                return Err(Failure::from(error)
                    .with("first_records", first.map(|it| it.rows + it.rejected)));
            }
            (written, _) => written?,
        };
    let mut headers = HeaderMap::new();
    if is_repeat {
        headers.insert(REPLAYED_HEADER, HeaderValue::from_static("true"));
    }
    if is_of_a_load {
        headers.insert(LOAD_HEADER, load_header(&conventions));
    }
    Ok((headers, Json(WriteResponse { position, rows, rejected })))
}

fn format(headers: &HeaderMap) -> Result<Format, Failure> {
    let (given, formats) = (content_type(headers), Format::BY_NAME.map(|(_, format)| format));
    let given = if given == "text/tab-separated-values" { "text/csv" } else { &given };
    formats.into_iter().find(|format| format.content_type() == given).ok_or_else(|| {
        let known = formats.map(Format::content_type).join(", ");
        Failure::unsupported_media(format!("Content-Type is {given:?}; it must be one of {known}"))
    })
}

fn charset(headers: &HeaderMap) -> Option<&str> {
    let parameters = headers.get(header::CONTENT_TYPE)?.to_str().ok()?.split(';');
    let mut parameters = parameters.filter_map(|parameter| parameter.trim().split_once('='));
    let (_, value) = parameters.find(|(name, _)| name.eq_ignore_ascii_case("charset"))?;
    // Ignore `charset=binary`, which some clients send for anything that is not text.
    Some(value.trim_matches('"')).filter(|value| *value != "binary")
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    match key.to_str() {
        Ok(key) if (1..=IDEMPOTENCY_KEY_BYTES_MAX).contains(&key.len()) => Ok(Some(key.to_owned())),
        _ => Err(Error::invalid(format!(
            "an Idempotency-Key has 1 to {IDEMPOTENCY_KEY_BYTES_MAX} ASCII characters"
        ))),
    }
}
