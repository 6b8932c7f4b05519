//! Where a replication's rounds come from: another deployment, or a backup.

use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{Chunk, Error, ErrorKind, Position, Result, Schema};
use parking_lot::Mutex;

use super::{ReplicationDefinition, Upstream};
use crate::backup::{Backup, Manifest};
use crate::round::{KnownFiles, Lineage, Place, Reply, Request, Round, Split, Want, unseal_split};
use crate::seal::{Kind, seal_record, unseal_record};
use crate::world::{Server, World};

pub(super) struct Link<'a> {
    world: &'a World,
    definition: &'a ReplicationDefinition,
    /// Of a backup, until one of its files is found to be gone.
    manifest: Mutex<Option<Arc<Manifest>>>,
}

/// Only the other side's word that it cannot be done fails a replication. All else is an outage.
async fn ask(world: &World, server: &Server, request: Request) -> Result<Reply> {
    let sealed = world.servers.ask(server, seal_record(&request)?).await?;
    if Kind::CompressedRows.is_of(&sealed) {
        return Ok(Reply::Rows(sealed));
    }
    match unseal_record(&sealed) {
        Ok(Reply::Failed(error)) if error.kind == ErrorKind::Invalid => Err(error.at(&server.url)),
        Ok(Reply::Failed(error)) => Err(Error::unavailable(error.message).at(&server.url)),
        Ok(reply) => Ok(reply),
        Err(error) => Err(unusable(server, error)),
    }
}

fn unusable(server: &Server, cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the answer of {} cannot be used: {cause}", server.url))
}

/// Which table is there now, and a schema that leads to those of all its rounds.
pub(crate) async fn describe(world: &World, upstream: &Upstream) -> Result<(Lineage, Arc<Schema>)> {
    match upstream {
        Upstream::Table { server, table } => {
            let request =
                Request { table: table.clone(), lineage: None, reader: 0, want: Want::Table };
            match ask(world, server, request).await? {
                Reply::Table(lineage, schema) => Ok((lineage, schema)),
                _ => Err(unusable(server, "it is no table")),
            }
        }
        Upstream::Backup { url } => {
            let manifest = Backup::open(world, url)?.whole().await?;
            Ok((manifest.lineage, manifest.rounds[0].schema.clone()))
        }
    }
}

impl<'a> Link<'a> {
    pub fn new(world: &'a World, definition: &'a ReplicationDefinition) -> Self {
        Self { world, definition, manifest: Mutex::default() }
    }

    /// From the start of one round to that of the next, at least.
    pub fn interval(&self, tick: Duration) -> Duration {
        tick / if let Upstream::Table { .. } = self.definition.upstream { 4 } else { 200 }
    }

    async fn ask(&self, server: &Server, table: &str, want: Want) -> Result<Reply> {
        let (lineage, reader) = (Some(self.definition.lineage), self.definition.reader);
        ask(self.world, server, Request { table: table.to_owned(), lineage, reader, want }).await
    }

    async fn manifest(&self, url: &str) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.manifest.lock().clone() {
            return Ok(manifest);
        }
        let manifest = Backup::open(self.world, url)?.whole().await?;
        if manifest.lineage != self.definition.lineage {
            return Err(Error::invalid(format!("{url:?} now holds the backup of another table")));
        }
        Ok(self.manifest.lock().insert(Arc::new(manifest)).clone())
    }

    pub async fn round(
        &self,
        after: Position,
        known: KnownFiles,
        split_bytes: u64,
    ) -> Result<Round> {
        let asked_at = self.world.clock.now();
        let round = match &self.definition.upstream {
            Upstream::Backup { url } => self.manifest(url).await?.round(after),
            Upstream::Table { server, table } => {
                match self.ask(server, table, Want::Round { after, known, split_bytes }).await? {
                    Reply::Round(round) if round.is_whole() || round.after == after => {
                        Round { is_last: false, ..*round }
                    }
                    _ => return Err(unusable(server, "it is not the round that was asked for")),
                }
            }
        };
        Ok(Round { asked_at, ..round })
    }

    /// `None` if the round can no longer be had.
    pub async fn rows(&self, schema: &Arc<Schema>, split: &Split) -> Result<Option<Vec<Chunk>>> {
        let unseal = |sealed| {
            let (schema, rows) = (schema.clone(), split.rows);
            self.world.pool.run(move || Ok(unseal_split(&schema, &sealed, rows)))
        };
        match &self.definition.upstream {
            Upstream::Table { server, table } => {
                match self.ask(server, table, Want::Split(split.place.clone())).await? {
                    Reply::Rows(sealed) => {
                        unseal(sealed).await?.map(Some).map_err(|error| unusable(server, error))
                    }
                    _ => Ok(None),
                }
            }
            Upstream::Backup { url } => {
                let backup = Backup::open(self.world, url)?;
                let Some(sealed) = backup.rows(&split.place).await? else {
                    *self.manifest.lock() = None;
                    return Ok(None);
                };
                unseal(sealed).await?.map(Some).map_err(|error| backup.damaged("a file", error))
            }
        }
    }

    /// If that fails, the next round replaces them, or they expire.
    pub async fn release(&self, offers: Vec<Place>) {
        if let Upstream::Table { server, table } = &self.definition.upstream
            && !offers.is_empty()
        {
            let _ = self.ask(server, table, Want::NoMore(offers)).await;
        }
    }
}
