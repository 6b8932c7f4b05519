//! `POST /v1/replication`: the requests of a follower deployment. The engine decodes the body.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use keelstore_core::Error;
use keelstore_engine::Table;
use keelstore_sql::{Action, Client};

use super::body::{self, Limit};
use super::{Failure, Services, content_type};
use crate::connectors::deployments::REPLICATION_MEDIA_TYPE;

pub async fn serve(
    State(services): State<Services>,
    Extension(client): Extension<Arc<Client>>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse, Failure> {
    let error = || Error::too_large("a replication's request is past the limit of 1 MiB");
    // Release the body's reservation at once, because the answer may have to wait for memory.
    let (request, _) =
        body::read(&services.engine, &headers, body, Limit { bytes: 1 << 20, error }).await?;
    if content_type(&headers) != REPLICATION_MEDIA_TYPE {
        return Err(Failure::unsupported_media(
            "this route is for CREATE REPLICATION on another server",
        ));
    }
    let authorize = |table: &Table| {
        let allowed = services.sql.authorize_replication(&client, table);
        allowed.inspect_err(|error| client.note_refusal(Action::Replicate.name(), error))
    };
    Ok((
        [(header::CONTENT_TYPE, REPLICATION_MEDIA_TYPE)],
        services.engine.serve_replication(&request, authorize).await?,
    ))
}
