//! Decodes a source's records in the pool, with its transform and the schemas that they name.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use keelstore_catalog::Origin;
use keelstore_core::{Error, ErrorKind, Events, Micros, Result, WriteTime};
use keelstore_formats::{
    AvroSchema, AvroSchemas, Decoder, InputOptions, Message, OnError, Piece, Report, Transform,
};

use super::Source;
use crate::runtime::{Fetched, TopicRecord};

/// The most Avro schemas to cache. Beyond this, the cache is cleared and they are fetched again.
const SCHEMAS_KEPT_MAX: usize = 1024;
/// A piece of a file can have more bad records than one transaction should take.
const REJECTS_PER_COMMIT: usize = 50_000;

#[derive(Default)]
pub(super) struct Decoded {
    pub batches: Vec<Events>,
    pub report: Report,
    pub now: Micros,
}

pub(super) struct Decoding<'a> {
    source: &'a Source,
    options: InputOptions,
    transform: Option<Arc<dyn Transform>>,
    schemas: AvroSchemas,
    is_preview: bool,
}

fn messages(fetched: &Fetched) -> impl Iterator<Item = Message<'_>> {
    let bytes = |range: &Option<Range<usize>>| Some(&fetched.bytes[range.clone()?]);
    fetched.records.iter().map(move |TopicRecord { partition, offset, timestamp, key, value }| {
        Message {
            key: bytes(key),
            value: bytes(value),
            partition: *partition,
            offset: *offset,
            timestamp: *timestamp,
        }
    })
}

impl<'a> Decoding<'a> {
    pub async fn new(source: &'a Source) -> Result<Self> {
        let (definition, mut transform) = (&source.record.definition, None);
        if definition.transform.is_some() {
            let compiled = source.node().world.transforms.compile(definition, &source.table.schema);
            transform = Some(compiled.await.map_err(|error| {
                let alter = source.alter();
                Error::invalid(format!(
                    "its transform no longer suits the table: {error}. To go on with another: \
                     {alter} AS SELECT …; {alter} RESUME"
                ))
            })?);
        }
        // A file's pieces have already been converted to UTF-8.
        let options = InputOptions { encoding: None, ..definition.input.clone() };
        Ok(Self { source, options, transform, schemas: AvroSchemas::new(), is_preview: false })
    }

    /// Makes the decoder continue past bad records, and report which record each event came from.
    pub fn for_preview(mut self) -> Self {
        (self.options.on_error, self.is_preview) = (OnError::Skip, true);
        self
    }

    /// Runs `decode` in the pool. The job starts at once, before the future is polled.
    fn run<T, F>(&self, decode: F) -> impl Future<Output = Result<(T, Decoded)>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(Decoder) -> Result<(T, Report)> + Send + 'static,
    {
        let (world, schema) = (&self.source.node().world, self.source.table.schema.clone());
        let (options, transform) = (self.options.clone(), self.transform.clone());
        let (now, is_preview) = (world.clock.now(), self.is_preview);
        world.pool.run(move || {
            let mut batches = Vec::new();
            let mut sink = |events| {
                batches.push(events);
                Ok(())
            };
            let decoder = Decoder::with_transform(
                &schema,
                transform.as_deref(),
                &options,
                WriteTime::utc(now),
                &mut sink,
            );
            let (kept, report) = decode(decoder.with_origins(is_preview))?;
            Ok((kept, Decoded { batches, report, now }))
        })
    }

    /// Decodes a topic's records. Also returns the records themselves, without their bytes.
    pub async fn messages(&mut self, mut fetched: Fetched) -> Result<(Fetched, Decoded)> {
        let Origin::Topic { messages: options, registry, .. } =
            &self.source.record.definition.origin
        else {
            unreachable!("only a topic has messages")
        };
        let (options, mut ids) = (*options, BTreeSet::new());
        if options.needs_registry() {
            messages(&fetched).for_each(|message| ids.extend(options.schema_ids(message)));
        }
        if self.schemas.len() > SCHEMAS_KEPT_MAX {
            self.schemas.clear();
        }
        // Forget failed lookups: a schema that was missing may have been registered since.
        self.schemas.retain(|_, schema| schema.is_ok());
        ids.retain(|id| !self.schemas.contains_key(id));
        for id in ids {
            let schema = match self.source.node().world.streams.avro_schema(registry, id).await {
                Ok(text) => AvroSchema::parse(id, &text).map(Arc::new),
                Err(error) if error.kind == ErrorKind::Invalid => Err(error.message),
                Err(outage) => return Err(outage),
            };
            self.schemas.insert(id, schema);
        }
        let schemas = self.schemas.clone();
        self.run(move |decoder| {
            let all: Vec<_> = messages(&fetched).collect();
            let report = decoder.decode_messages(&all, options, &schemas)?;
            fetched.bytes = Vec::new();
            Ok((fetched, report))
        })
        .await
    }

    /// Decodes a piece of a file. The first `skipped` records produce neither events nor rejects.
    pub async fn piece(&self, piece: Piece, skipped: u64) -> Result<Decoded> {
        let decode = move |decoder: Decoder| {
            let decoder = decoder.skipping(skipped).with_rejects_max(REJECTS_PER_COMMIT);
            Ok(((), decoder.decode(piece.format, &piece.bytes.into())?))
        };
        Ok(self.run(decode).await?.1)
    }
}
