//! A mirror's source, as one process sees it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use keelstore_catalog::{Catalog, Lsn, MirrorRecord, UpstreamName, UpstreamTables, Visibility};
use keelstore_core::ErrorKind::Unavailable;
use keelstore_core::{Error, Result, SourceId};
use keelstore_engine::{
    Database, DatabaseSnapshot, Databases, Lineage, LogPiece, LogStream, SlotStatus, Survey,
};
use tokio::time::sleep;

use super::Process;
use crate::Call;
use crate::world::at_once;
use crate::world::database::{self, BLOCKS, Slot, TABLES};

const IDLE_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Connection {
    process: Arc<Process>,
    mirror: SourceId,
}

#[async_trait]
impl Databases for Process {
    async fn connect(&self, mirror: &MirrorRecord) -> Result<Box<dyn Database>> {
        Ok(Box::new(Connection { process: self.this(), mirror: mirror.id }))
    }
}

impl Connection {
    async fn ask<T: Send + 'static>(
        &self,
        about: &'static str,
        ask: impl FnOnce(&mut database::Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.process
            .call(Call::AskServer, Unavailable, about, |sim| ask(&mut sim.database.lock()))
            .await
    }
}

#[async_trait]
impl Database for Connection {
    async fn check(&self) -> Result<UpstreamTables> {
        Ok(UpstreamTables::new())
    }

    async fn survey(&self) -> Result<Survey> {
        self.ask("survey", |it| Ok(it.survey())).await
    }

    async fn horizon(&self) -> Result<Lsn> {
        self.ask("horizon", |it| Ok(it.flushed())).await
    }

    async fn count(&self, _: &UpstreamName, _: u32) -> Result<(i64, Visibility)> {
        unreachable!("simulated tables have no partitions")
    }

    async fn slot(&self) -> Result<SlotStatus> {
        self.ask("slot", |it| {
            Ok(SlotStatus {
                flushed: it.flushed(),
                confirmed: it.slot.as_ref().map(|it| it.confirmed),
                retained_bytes: 0,
            })
        })
        .await
    }

    async fn create_slot(&self) -> Result<Lsn> {
        self.ask("create slot", |it| {
            Ok(it
                .slot
                .insert(Slot { created_at: it.flushed(), confirmed: it.flushed(), reader: 0 })
                .confirmed)
        })
        .await
    }

    async fn remove(&self) -> Result<()> {
        self.ask("drop slot", |it| Ok(it.slot.take())).await.map(drop)
    }

    async fn stream(&self, _: usize) -> Result<Box<dyn LogStream>> {
        let start = |it: &mut database::Database| {
            let slot = it.slot.as_mut().ok_or_else(|| Error::invalid("the slot is lost"))?;
            it.readers += 1;
            slot.reader = it.readers;
            Ok((slot.reader, database::Database::first_after(slot.confirmed)))
        };
        let (reader, first) = self.ask("stream", start).await?;
        Ok(Box::new(Reader {
            connection: self.clone(),
            lineage: Lineage::default(),
            reader,
            at: (first, 0),
        }))
    }

    async fn snapshot(&self, _: Vec<u32>) -> Result<Box<dyn DatabaseSnapshot>> {
        let (transaction, survey) = self.ask("snapshot", |it| Ok((it.head(), it.survey()))).await?;
        Ok(Box::new(Snapshot { connection: self.clone(), transaction, survey }))
    }
}

struct Reader {
    connection: Connection,
    lineage: Lineage,
    reader: u32,
    at: (usize, usize),
}

#[async_trait]
impl LogStream for Reader {
    fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    async fn next(&mut self) -> Result<LogPiece> {
        let (reader, mut at) = (self.reader, self.at);
        let read = move |it: &mut database::Database| match it
            .slot
            .as_ref()
            .is_some_and(|slot| slot.reader == reader)
        {
            true => Ok((it.read_log(&mut at), at)),
            false => Err(Error::unavailable("another reader has taken the slot")),
        };
        let piece;
        (piece, self.at) = self.connection.ask("log", read).await?;
        if piece.messages.is_empty() {
            sleep(IDLE_WAIT).await;
        }
        Ok(piece)
    }

    fn confirm(&self, position: Lsn) {
        let Connection { process, mirror } = &self.connection;
        let mut database = process.sim.database.lock();
        let Some(slot) =
            database.slot.as_mut().filter(|it| it.reader == self.reader && !process.is_dead())
        else {
            return;
        };
        let progress = at_once(process.sim.catalog.mirror_progress(*mirror))
            .ok()
            .filter(|it| it.cursor.position.is_some());
        let needed = progress.map_or(position, |it| it.needs_log_from());
        assert!(
            position <= needed,
            "the slot is confirmed at {position}, and the mirror needs the log from {needed}"
        );
        slot.confirmed = position.max(slot.confirmed);
    }
}

struct Snapshot {
    connection: Connection,
    transaction: usize,
    survey: Survey,
}

#[async_trait]
impl DatabaseSnapshot for Snapshot {
    fn survey(&self) -> &Survey {
        &self.survey
    }

    async fn ranges(&self, _: &UpstreamName) -> Result<Vec<Range<u32>>> {
        Ok((0..BLOCKS).map(|block| block..block + 1).collect())
    }

    fn read(
        &self,
        (_, name): &UpstreamName,
        blocks: Range<u32>,
        since: Option<u32>,
        _: usize,
    ) -> BoxStream<'_, Result<Bytes>> {
        let (transaction, table) =
            (self.transaction, TABLES.iter().position(|it| it == name).expect("it was surveyed"));
        Box::pin(stream::once(
            self.connection.ask("copy", move |it| Ok(it.copy(transaction, table, blocks, since))),
        ))
    }
}
