//! An Iceberg sink. Each of the table's segments becomes a data file, and the segment's bitmap says which of that
//! file's rows are deleted. So a round costs what has changed, and needs no memory of the table's past.
//!
//! - A file's name has the sequence number of the snapshot that it was written for. Once that number has committed,
//!   no other attempt can refer to the file. That makes deleting safe, even for a node that was frozen.
//! - A file is in every snapshot from the one that adds it to the one that removes it. So of the older files, only
//!   those of the oldest snapshot are still needed.
//!
//! `snapshot` writes a snapshot's files, and `folder` stands in for a catalog where none is named.

mod folder;
mod snapshot;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use keelstore_catalog::{IcebergTarget, SinkRecord};
use keelstore_core::{Error, Position, Result};
use keelstore_formats::iceberg::{
    Commit, Contents, FileNames, Metadata, NewSnapshot, Origin, RowSet, Snapshot, Stamp,
};

use super::{Delivered, Sink};
use crate::read::{PinnedRead, ReplicaPreference, VisibleRows};
use crate::runtime::{Archive, IcebergCatalog, IcebergVersion, World};
use crate::table::Table;
use folder::FolderCatalog;
use snapshot::Draft;

/// The properties that each of a sink's snapshots has.
const SINK: &str = "keelstore.sink";
const RESYNCS: &str = "keelstore.resyncs";
const POSITION: &str = "keelstore.position";
const DELETES_AT_ONCE: usize = 8;
const MEMORY_ROWS_MAX: u64 = 32_768;

pub(super) struct Writer<'a> {
    sink: &'a Sink,
    target: &'a IcebergTarget,
    catalog: Box<dyn IcebergCatalog>,
    /// The rows that readers see of each data file in a snapshot. With them, the next needs only the new deletes.
    visible: Option<(i64, BTreeMap<Origin, RowSet>)>,
    is_tidy: bool,
}

/// A table's folders.
struct Folders {
    location: String,
    data: Arc<dyn Archive>,
    metadata: Arc<dyn Archive>,
}

impl Folders {
    fn open(world: &World, url: &str) -> Result<Self> {
        let inner =
            |name| world.locations.archive(&format!("{}/{name}", url.trim_end_matches('/')), false);
        Ok(Self {
            location: world.locations.archive(url, false)?.url()?,
            data: inner("data")?,
            metadata: inner("metadata")?,
        })
    }

    async fn contents(&self, snapshot: Snapshot<'_>) -> Result<Contents> {
        let name = snapshot.manifest_list();
        let file = self.metadata.get(name).await?.ok_or_else(|| Error::corrupt("it is missing"));
        file.and_then(|file| Contents::of_manifest_list(&file))
            .map_err(|error| error.at(format_args!("{}/metadata/{name}", self.location)))
    }

    /// Deletes the files that no snapshot needs or ever will.
    async fn tidy(&self, table: &Metadata) -> Result<()> {
        let Some((oldest, newest)) = table.snapshots().first().copied().zip(table.current()) else {
            return Ok(());
        };
        let mut known = Vec::new();
        for (snapshot, from) in [(oldest, 0), (newest, newest.sequence)] {
            if snapshot.property(SINK).is_some() {
                match self.contents(snapshot).await {
                    // Its files stay until it has expired.
                    Err(error) if error.kind == keelstore_core::ErrorKind::Corrupt => {}
                    contents => known.push((from..=snapshot.sequence, contents?)),
                }
            }
        }
        let known =
            Vec::from_iter(known.iter().map(|(sequences, contents)| (sequences, contents.names())));
        let is_unused = |name: &String| {
            let sequence = FileNames::sequence_of(name);
            known.iter().any(|(own, names)| {
                sequence.is_some_and(|it| own.contains(&it)) && !names.contains(name.as_str())
            })
        };
        for folder in [&self.data, &self.metadata] {
            let unused = Vec::from_iter(folder.list().await?.into_keys().filter(is_unused));
            let deletes = Vec::from_iter(unused.iter().map(|name| folder.delete(name)));
            stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(())
    }
}

fn open_catalog(world: &World, target: &IcebergTarget) -> Result<Box<dyn IcebergCatalog>> {
    let folders = target.url.as_deref().map(|url| Folders::open(world, url)).transpose()?;
    match (&target.catalog, folders) {
        (Some(catalog), folders) => world.locations.iceberg_catalog(
            catalog,
            folders.map(|it| it.location),
            target.format_version,
        ),
        (None, Some(folders)) => {
            Ok(Box::new(FolderCatalog::new(world, folders, target.format_version)))
        }
        (None, None) => Err(Error::invalid("an Iceberg sink needs the option url or catalog")),
    }
}

/// Whether a sink may replace the rows that another writer has left in its target.
fn may_take_over(record: &SinkRecord, progress: Option<u64>) -> bool {
    record.resyncs > progress.unwrap_or(0)
}

/// Fails unless a new sink can write to its target.
pub(crate) async fn check(
    world: &World,
    record: &SinkRecord,
    target: &IcebergTarget,
) -> Result<()> {
    let Some(IcebergVersion { metadata, .. }) = open_catalog(world, target)?.load().await? else {
        return Ok(());
    };
    if metadata.current().is_some() && !may_take_over(record, None) {
        return Err(Error::invalid(
            "the Iceberg table has snapshots already; add overwrite = true to replace its rows",
        ));
    }
    check_version(&metadata, target)
}

fn check_version(table: &Metadata, target: &IcebergTarget) -> Result<()> {
    match table.version() {
        version if version == target.format_version => Ok(()),
        version => Err(Error::invalid(format!(
            "the Iceberg table is in format {version}, and the sink's format_version is {}",
            target.format_version
        ))),
    }
}

impl<'a> Writer<'a> {
    pub fn open(sink: &'a Sink, target: &'a IcebergTarget) -> Result<Self> {
        Ok(Self {
            sink,
            target,
            catalog: open_catalog(&sink.node.world, target)?,
            visible: None,
            is_tidy: false,
        })
    }

    /// The position and the files of the current snapshot, unless all rows are to be written.
    async fn last_delivered(
        &self,
        table: &Metadata,
        folders: &Folders,
    ) -> Result<Option<(Position, Contents)>> {
        let (sink, Some(current)) = (self.sink, table.current()) else { return Ok(None) };
        let resyncs =
            current.property(RESYNCS).filter(|_| current.property(SINK) == Some(sink.record.id.0));
        match resyncs {
            Some(resyncs) if resyncs == sink.record.resyncs => {
                let contents = folders.contents(current).await;
                // It is not for good if a successor has only just expired the snapshot.
                let contents = contents.map_err(|error| {
                    if error.is_retryable() {
                        error
                    } else {
                        Error::unavailable(sink.needs_resync(error).message)
                    }
                })?;
                Ok(Some((Position(current.property(POSITION).unwrap_or(0)), contents)))
            }
            Some(resyncs) if resyncs < sink.record.resyncs => Ok(None),
            None if may_take_over(
                &sink.record,
                sink.report(None).progress.map(|it| it.resyncs),
            ) =>
            {
                Ok(None)
            }
            _ => {
                Err(sink
                    .needs_resync("another writer has made the Iceberg table's current snapshot"))
            }
        }
    }

    /// Rows in memory are written again in each round, and those of a segment only once. So many are flushed first.
    /// A few are not, because a flush reads each chunk in which it finds a row newly replaced.
    async fn pin(&self) -> Result<(Arc<Table>, PinnedRead, BTreeMap<Origin, VisibleRows>)> {
        let mut may_flush = true;
        loop {
            let (table, pinned) = self.sink.pin(ReplicaPreference::Writer).await?;
            let rows = pinned.visible_by_origin().await?;
            let in_memory = rows.iter().filter(|it| it.0.segment.is_none()).map(|it| it.1.count);
            if !std::mem::take(&mut may_flush) || in_memory.sum::<u64>() <= MEMORY_ROWS_MAX {
                return Ok((table, pinned, rows));
            }
            drop((pinned, rows));
            // A full disk must not stop the sink.
            let _ = table.flush().await;
        }
    }

    pub async fn round(&mut self) -> Result<Delivered> {
        let (sink, world) = (self.sink, &self.sink.node.world);
        let table = sink.table().await?;
        let mut version = match self.catalog.load().await? {
            Some(version) => version,
            None => self.catalog.create(&table.schema).await?,
        };
        let metadata = &version.metadata;
        check_version(metadata, self.target)?;
        let url = self.target.url.as_deref().filter(|_| self.target.catalog.is_none());
        let folders = Folders::open(world, url.unwrap_or(metadata.location()))?;
        let last = self.last_delivered(metadata, &folders).await?;
        let (table, pinned, rows) = self.pin().await?;
        let (position, has_moved) =
            (pinned.position, last.as_ref().is_none_or(|it| it.0 != pinned.position));
        let (last_position, before) = last.unwrap_or_else(|| (Position(0), Contents::default()));
        sink.check_not_behind(position, last_position)?;

        let stamp = Stamp {
            snapshot: (world.random.next() >> 1).max(1) as i64,
            sequence: metadata.last_sequence() + 1,
        };
        let names = FileNames { location: folders.location.clone(), stamp };
        let current = metadata.current().map(|it| it.id);
        let seen = self.visible.take().filter(|it| Some(it.0) == current).map(|it| it.1);
        let mut draft = Draft {
            table: &table,
            pinned,
            metadata,
            folders: &folders,
            names: &names,
            created: Vec::new(),
        };
        let written = draft.write(&before, (seen, rows), has_moved).await;
        let (contents, visible) = draft.finish(written).await?;
        let (mut commit, now) = (Commit::default(), world.clock.now());
        self.visible =
            if contents.is_some() { Some(stamp.snapshot) } else { current }.map(|id| (id, visible));
        if let Some(mut contents) = contents {
            let properties =
                [(SINK, sink.record.id.0), (RESYNCS, sink.record.resyncs), (POSITION, position.0)];
            let properties =
                properties.map(|(name, value)| (name.to_owned(), value.to_string())).into();
            let files =
                NewSnapshot { table: metadata, names: &names, before: &before, now, properties }
                    .write(&mut contents, &mut commit);
            let writes = Vec::from_iter(
                files
                    .iter()
                    .map(|(name, bytes)| folders.metadata.create(name, bytes.clone().into())),
            );
            futures::future::try_join_all(writes).await?;
        }
        commit.expire(metadata, self.target.keep, now);
        if !commit.is_empty() {
            self.is_tidy = false;
            version = self.catalog.commit(metadata, &commit).await?;
        }
        if !self.is_tidy {
            folders.tidy(&version.metadata).await?;
            self.is_tidy = true;
        }
        Ok(Delivered { position, metadata_location: version.location })
    }
}
