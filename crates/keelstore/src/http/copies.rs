//! `POST /v1/replication`: what another deployment's replication asks. The engine reads the bytes.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use keelstore_core::Error;

use super::body::{self, Limit};
use super::{Failure, Services, content_type};

pub const COPY_ROUTE: &str = "/v1/replication";
pub const COPY_MEDIA_TYPE: &str = "application/vnd.keelstore.replication";

pub async fn serve(
    State(services): State<Services>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse, Failure> {
    let error = || Error::too_large("a replication's request is past the limit of 1 MiB");
    // Its memory is given back at once, since the answer may wait for some.
    let (request, _) =
        body::read(&services.engine, &headers, body, Limit { bytes: 1 << 20, error }).await?;
    if content_type(&headers) != COPY_MEDIA_TYPE {
        return Err(Failure::unsupported_media(
            "this route is for CREATE REPLICATION on another server",
        ));
    }
    Ok(([(header::CONTENT_TYPE, COPY_MEDIA_TYPE)], services.engine.serve_copy(&request).await?))
}
