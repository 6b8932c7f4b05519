//! Where a replication's deltas come from: another deployment, or a backup.

use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::records::{EnvelopeKind, decode_record, encode_record};
use keelstore_catalog::{
    CommitMark, DeltaSplit, FormatVersion, RemoteServer, ReplicationDefinition, SnapshotDelta,
    SplitLocation, TableIdentity, Upstream,
};
use keelstore_core::{Chunk, Error, ErrorKind, Position, Result, Schema};
use parking_lot::Mutex;

use super::folder::Backup;
use super::manifest::Manifest;
use super::protocol::{KnownFiles, ReplicationQuery, ReplicationRequest, ReplicationResponse};
use crate::read::decode_split;
use crate::runtime::World;

pub(super) struct UpstreamClient<'a> {
    world: &'a World,
    definition: &'a ReplicationDefinition,
    /// The cached manifest of a backup. It is cleared when one of its files turns out to be gone.
    manifest: Mutex<Option<Arc<Manifest>>>,
}

/// Sends a request to another deployment. Only an `Invalid` error from that deployment fails the
/// replication. Every other failure counts as an outage.
async fn ask(
    world: &World,
    server: &RemoteServer,
    request: ReplicationRequest,
) -> Result<ReplicationResponse> {
    let envelope = world.servers.ask(server, encode_record(&request, FormatVersion::V1)?).await?;
    if EnvelopeKind::CompressedRows.is_of(&envelope) {
        return Ok(ReplicationResponse::Rows(envelope));
    }
    match decode_record(&envelope) {
        Ok(ReplicationResponse::Failed(error)) if error.kind == ErrorKind::Invalid => {
            Err(error.at(&server.url))
        }
        Ok(ReplicationResponse::Failed(error)) => {
            Err(Error::unavailable(error.message).at(&server.url))
        }
        Ok(reply) => Ok(reply),
        Err(error) => Err(unusable(server, error)),
    }
}

fn unusable(server: &RemoteServer, cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the answer of {} cannot be used: {cause}", server.url))
}

/// Returns the identity of the upstream table, and a schema from which the schemas of all its
/// deltas can be reached.
pub(crate) async fn describe(
    world: &World,
    upstream: &Upstream,
) -> Result<(TableIdentity, Arc<Schema>)> {
    match upstream {
        Upstream::Table { server, table } => {
            let request = ReplicationRequest {
                table: table.clone(),
                identity: None,
                reader: 0,
                newest_format: world.catalog.write_version(),
                query: ReplicationQuery::Table,
            };
            match ask(world, server, request).await? {
                ReplicationResponse::Table(identity, schema) => Ok((identity, schema)),
                _ => Err(unusable(server, "it is no table")),
            }
        }
        Upstream::Backup { url, number } => {
            let manifest = Backup::open(world, url)?.whole(*number).await?;
            let first = manifest
                .deltas
                .first()
                .ok_or_else(|| Error::invalid(format!("{url:?} holds no table's backup")))?;
            Ok((manifest.identity, first.schema.clone()))
        }
    }
}

impl<'a> UpstreamClient<'a> {
    pub fn new(world: &'a World, definition: &'a ReplicationDefinition) -> Self {
        Self { world, definition, manifest: Mutex::default() }
    }

    /// The minimum time from the start of one delta to the start of the next.
    pub fn interval(&self, tick: Duration) -> Duration {
        tick / if let Upstream::Table { .. } = self.definition.upstream { 4 } else { 200 }
    }

    async fn ask(
        &self,
        server: &RemoteServer,
        table: &str,
        query: ReplicationQuery,
    ) -> Result<ReplicationResponse> {
        let (identity, reader) = (Some(self.definition.identity), self.definition.reader);
        let (table, newest_format) = (table.to_owned(), self.world.catalog.write_version());
        ask(
            self.world,
            server,
            ReplicationRequest { table, identity, reader, newest_format, query },
        )
        .await
    }

    async fn manifest(&self, url: &str, number: Option<u64>) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.manifest.lock().clone() {
            return Ok(manifest);
        }
        let manifest = Backup::open(self.world, url)?.whole(number).await?;
        if manifest.identity != self.definition.identity || manifest.deltas.is_empty() {
            return Err(Error::invalid(format!("{url:?} now holds the backup of another table")));
        }
        Ok(self.manifest.lock().insert(Arc::new(manifest)).clone())
    }

    pub async fn delta(
        &self,
        (after, mark): (Position, Option<CommitMark>),
        known: KnownFiles,
        split_bytes: u64,
    ) -> Result<SnapshotDelta> {
        let asked_at = self.world.clock.now();
        let delta = match &self.definition.upstream {
            Upstream::Backup { url, number } => self.manifest(url, *number).await?.delta(after),
            Upstream::Table { server, table } => {
                match self
                    .ask(server, table, ReplicationQuery::Delta { after, mark, known, split_bytes })
                    .await?
                {
                    ReplicationResponse::Delta(delta)
                        if delta.is_whole() || delta.after == after =>
                    {
                        SnapshotDelta { is_last: false, ..*delta }
                    }
                    _ => return Err(unusable(server, "it is not the delta that was asked for")),
                }
            }
        };
        Ok(SnapshotDelta { asked_at, ..delta })
    }

    /// Fetches and decodes a split's rows. Returns `None` if the delta is no longer available.
    pub async fn rows(
        &self,
        schema: &Arc<Schema>,
        split: &DeltaSplit,
    ) -> Result<Option<Vec<Chunk>>> {
        let open_envelope = |envelope| {
            let (schema, rows) = (schema.clone(), split.rows);
            self.world.pool.run(move || Ok(decode_split(&schema, &envelope, rows)))
        };
        match &self.definition.upstream {
            Upstream::Table { server, table } => {
                match self.ask(server, table, ReplicationQuery::Split(split.place.clone())).await? {
                    ReplicationResponse::Rows(envelope) => open_envelope(envelope)
                        .await?
                        .map(Some)
                        .map_err(|error| unusable(server, error)),
                    _ => Ok(None),
                }
            }
            Upstream::Backup { url, .. } => {
                let backup = Backup::open(self.world, url)?;
                let Some(envelope) = backup.rows(&split.place).await? else {
                    *self.manifest.lock() = None;
                    return Ok(None);
                };
                open_envelope(envelope)
                    .await?
                    .map(Some)
                    .map_err(|error| backup.damaged("a file", error))
            }
        }
    }

    /// Releases export leases on the source. Errors are ignored, because the next delta replaces
    /// the leases, or they expire.
    pub async fn release(&self, leases: Vec<SplitLocation>) {
        if let Upstream::Table { server, table } = &self.definition.upstream
            && !leases.is_empty()
        {
            let _ = self.ask(server, table, ReplicationQuery::NoMore(leases)).await;
        }
    }
}
