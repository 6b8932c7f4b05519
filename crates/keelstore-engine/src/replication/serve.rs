//! Answers the requests of another deployment's replication.

use std::sync::Arc;

use bytes::Bytes;
use keelstore_catalog::FormatVersion;
use keelstore_catalog::records::{decode_record, encode_record};
use keelstore_core::{Error, ErrorKind, Result, Schema, TableDefinition};

use super::export::export_delta;
use super::protocol::{ReplicationQuery, ReplicationRequest, ReplicationResponse};
use crate::read::cut_with_sources;
use crate::read::{fetch_split, withdraw_leases};
use crate::table::Table;
use std::time::Duration;

/// Fails only for a request that cannot be read, or is not allowed. Any other error travels in the response.
pub(crate) async fn serve_request(
    write_version: FormatVersion,
    request: &[u8],
    table_named: impl Fn(&str) -> Result<Arc<Table>>,
    authorize: impl FnOnce(&Table) -> Result<()>,
) -> Result<Bytes> {
    let request: ReplicationRequest = decode_record(request)
        .map_err(|error| Error::invalid(error.message).at("the replication's request"))?;
    let (version, table) = (request.newest_format.min(write_version), table_named(&request.table));
    table.as_deref().map_or(Ok(()), authorize)?;
    let encoded = match reply(table, request, version).await {
        Ok(ReplicationResponse::Rows(rows)) => return Ok(rows),
        Ok(response) => encode_record(&response, version).map_err(|error| {
            error.at("the deployment that replicates this table is too old for it")
        }),
        Err(error) => Err(error),
    };
    encoded
        .or_else(|error| encode_record(&ReplicationResponse::Failed(error), version))
        .map(Bytes::from)
}

/// A replica table in format 1 does without a history.
fn for_version(schema: Arc<Schema>, version: FormatVersion) -> Result<Arc<Schema>> {
    match version {
        FormatVersion::V1 => {
            Schema::new(TableDefinition { history: Duration::ZERO, ..schema.definition().clone() })
                .map(Arc::new)
        }
        _ => Ok(schema),
    }
}

async fn reply(
    table: Result<Arc<Table>>,
    request: ReplicationRequest,
    version: FormatVersion,
) -> Result<ReplicationResponse> {
    let ReplicationRequest { table: name, identity, reader, query, .. } = request;
    let table = table.map_err(|error| match error.kind {
        ErrorKind::NotFound if identity.is_some() => {
            Error::invalid(format!("table {name:?} was dropped or renamed"))
        }
        ErrorKind::NotFound => Error::invalid(error.message),
        _ => error,
    })?;
    let handle = &table.handle;
    if identity.is_some_and(|identity| identity != handle.identity()) {
        return Err(Error::invalid(format!(
            "table {name:?} is not the one that was copied: that was dropped, or has another name"
        )));
    }
    Ok(match query {
        ReplicationQuery::Table => ReplicationResponse::Table(
            handle.identity(),
            for_version(table.schema.clone(), version)?,
        ),
        ReplicationQuery::Delta { after, mark, known, split_bytes } => {
            table.check_filled().await?;
            let pinned = cut_with_sources(std::slice::from_ref(handle)).await?.remove(0);
            let mut delta =
                export_delta(handle, &pinned, reader, (after, mark), &known, split_bytes).await?;
            delta.schema = for_version(delta.schema, version)?;
            ReplicationResponse::Delta(Box::new(delta))
        }
        ReplicationQuery::Split(place) => fetch_split(handle, reader, &place, version)
            .await?
            .map_or(ReplicationResponse::Nothing, ReplicationResponse::Rows),
        ReplicationQuery::NoMore(leases) => {
            withdraw_leases(handle, reader, &leases).await;
            ReplicationResponse::Nothing
        }
    })
}
