//! Shows what a source's next records would become, and commits nothing.

use std::sync::Arc;

use keelstore_core::{Error, Events, Result, Schema};
use tokio::time::timeout;

use super::Source;
use super::consume::Ends;
use super::decode::{Decoded, Decoding};
use super::files::unread;
use super::topic::{advance, follow};
use crate::runtime::Topic;

/// After this many ticks, a preview returns the rows that it has so far.
const PATIENCE_TICKS: u32 = 20;

pub struct Preview {
    pub schema: Arc<Schema>,
    pub rows: Vec<PreviewRow>,
}

pub struct PreviewRow {
    pub origin: String,
    /// One event, or the reason why the record was rejected.
    pub event: Result<Events, String>,
}

/// Adds the rows of decoded records. If they need other columns, it returns the schema that has
/// them instead.
fn add(
    rows: &mut Vec<PreviewRow>,
    limit: usize,
    (schema, decoded): (&Schema, Decoded),
    place: impl Fn(u64) -> String,
) -> Result<Option<Arc<Schema>>> {
    if let Some(definition) = decoded.report.changes.apply_to(schema)? {
        return Schema::new(definition).map(|schema| Some(Arc::new(schema)));
    }
    let events =
        decoded.batches.iter().flat_map(|all| (0..all.len()).map(|nth| all.slice(nth..nth + 1)));
    let mut all: Vec<_> =
        decoded.report.origins.into_iter().zip(events.map(Ok)).take(limit).collect();
    all.extend(decoded.report.rejects.into_iter().map(|reject| (reject.index, Err(reject.error))));
    all.sort_by_key(|(index, _)| *index);
    all.truncate(limit - rows.len());
    rows.extend(all.into_iter().map(|(index, event)| PreviewRow { origin: place(index), event }));
    Ok(None)
}

impl Source {
    pub(crate) async fn preview(&self, limit: usize) -> Result<Preview> {
        let (mut decoding, mut rows) = (Decoding::new(self).await?.for_preview(), Vec::new());
        let read = async {
            while let Some(schema) = match &self.topic {
                Some(topic) => {
                    self.preview_topic(&**topic, &mut decoding, &mut rows, limit).await?
                }
                None => self.preview_files(&mut decoding, &mut rows, limit).await?,
            } {
                decoding.schema = schema;
                rows.clear();
            }
            Ok(())
        };
        timeout(self.node().settings.tick * PATIENCE_TICKS, read)
            .await
            .unwrap_or(Ok::<_, Error>(()))?;
        Ok(Preview { schema: decoding.schema, rows })
    }

    async fn preview_topic(
        &self,
        topic: &dyn Topic,
        decoding: &mut Decoding<'_>,
        rows: &mut Vec<PreviewRow>,
        limit: usize,
    ) -> Result<Option<Arc<Schema>>> {
        let (cursor, state) = (self.cursor().await?, topic.state().await?);
        decoding.conventions = cursor.conventions.clone();
        let mut at = follow(self, &cursor, &state)?.offsets;
        let (mut ends, mut reader) =
            (Ends::new(self, topic, &at).await?, topic.read(&at, decoding.reads_headers()).await?);
        while rows.len() < limit
            && !ends.are_reached(&at)
            && state.partitions.iter().any(|(partition, bounds)| at[partition] < bounds.end)
        {
            let mut fetched = reader.fetch().await?;
            ends.trim(&mut fetched);
            advance(&mut at, &fetched.offsets);
            let (fetched, decoded) = decoding.messages(fetched, at.len()).await?;
            let place = |index| self.place()(&fetched.records[index as usize]);
            if let Some(schema) = add(rows, limit, (&decoding.schema, decoded), place)? {
                return Ok(Some(schema));
            }
        }
        Ok(None)
    }

    async fn preview_files(
        &self,
        decoding: &mut Decoding<'_>,
        rows: &mut Vec<PreviewRow>,
        limit: usize,
    ) -> Result<Option<Arc<Schema>>> {
        let (begun, (folder, mut files)) = (self.cursor().await?.file, unread(self).await?);
        let applied = |path: &str| {
            begun.as_ref().filter(|file| file.path == path).map_or(0, |file| file.records)
        };
        files.sort_by_key(|file| applied(&file.path) == 0);
        for file in files {
            let (name, mut first) = (folder.name(&file.path), 0);
            decoding.conventions = Default::default();
            let mut pieces = folder.location.read(&file, &folder.cutting).await?;
            while let Some(piece) = pieces.next().await.map_err(|error| error.at(&name))? {
                let decoded = decoding
                    .piece(
                        folder.whole_path(&file.path),
                        piece,
                        applied(&file.path).saturating_sub(first),
                    )
                    .await;
                let decoded = decoded.map_err(|error| error.at(&name))?;
                let len = decoded.report.records;
                let place = |index| format!("{name}, record {}", first + index + 1);
                let schema = add(rows, limit, (&decoding.schema, decoded), place)?;
                if schema.is_some() || rows.len() == limit {
                    return Ok(schema);
                }
                first += len;
            }
        }
        Ok(None)
    }
}
