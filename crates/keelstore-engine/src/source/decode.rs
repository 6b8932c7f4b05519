//! Decodes a source's records in the pool, with its transform and the schemas that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use keelstore_catalog::{Origin, Registry, SourceDefinition};
use keelstore_core::{Error, ErrorKind, Events, MergeRule, Micros, Result, Schema, WriteTime};
use keelstore_formats::{
    Conventions, Decoder, Header, InputOptions, Message, Metadata, OnError, Piece, Report,
    SchemaId, Transform, UnknownFields, WriterSchemas,
};
use tokio::time::{Instant, sleep};

use super::Source;
use crate::runtime::{Fetched, TopicRecord, World};

/// The most schemas to cache. Beyond this, the cache is cleared and they are fetched again.
const SCHEMAS_KEPT_MAX: usize = 1024;
/// A registry's replica can lag behind the producer, so a missing schema is asked for this many
/// times, a tick apart. It is then taken to be missing for `MISSING_TICKS`.
const SCHEMA_TRIES: u32 = 5;
const MISSING_TICKS: u32 = 30;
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
    /// The table's schema. A preview replaces it with the one that the records would lead to.
    pub schema: Arc<Schema>,
    options: InputOptions,
    transform: Option<Arc<dyn Transform>>,
    schemas: WriterSchemas,
    /// When each schema that could not be had may be asked for again.
    missing_until: BTreeMap<SchemaId, Instant>,
    /// What the records so far have shown, which the next ones must agree with.
    pub conventions: Conventions,
}

/// Returns a record as a message, still without its topic and its headers.
fn message<'a>(fetched: &'a Fetched, record: &TopicRecord) -> Message<'a> {
    let bytes = |range: &Option<Range<usize>>| Some(&fetched.bytes[range.clone()?]);
    let TopicRecord { partition, offset, timestamp, .. } = *record;
    Message {
        key: bytes(&record.key),
        value: bytes(&record.value),
        partition,
        offset,
        timestamp,
        ..Message::default()
    }
}

fn headers<'a>(fetched: &'a Fetched, record: &TopicRecord) -> Vec<Header<'a>> {
    let bytes = |range: &Range<usize>| &fetched.bytes[range.clone()];
    record.headers.iter().map(|(name, value)| (bytes(name), value.as_ref().map(bytes))).collect()
}

pub(super) fn declared_schemas(source: &SourceDefinition) -> Result<WriterSchemas> {
    let declared = source
        .proto
        .as_ref()
        .and_then(|it| Some(it.files.as_ref()?.message(it.message.as_deref())));
    Ok(WriterSchemas { declared: declared.transpose()?, ..WriterSchemas::default() })
}

/// Checks that a source suits its table, and compiles its transform if it has one.
pub(super) async fn compile(
    world: &World,
    source: &SourceDefinition,
    table: &Arc<Schema>,
) -> Result<Option<Arc<dyn Transform>>> {
    let mut transform = None;
    if source.transform.is_some() {
        if source.input.unknown_fields == UnknownFields::Add {
            return Err(Error::invalid(
                "unknown_fields = 'add' does not work with a column list or a transform",
            ));
        }
        transform = Some(world.transforms.compile(source, table).await?);
    }
    if let Origin::Topic { messages, .. } = &source.origin
        && messages.is_debezium
        && !messages.ignores_deletes
    {
        // Without a transform, the table has the key of the original, so each row stands for one.
        let is_rollup = |index: usize, rule: MergeRule| match (&transform, rule) {
            (_, MergeRule::Last | MergeRule::LastNonNull | MergeRule::First) => false,
            (Some(transform), _) => transform.writes(index),
            (None, _) => rule.counts_repeats(),
        };
        for (index, column) in table.columns.iter().enumerate() {
            if let Some(rule) = column.merge.filter(|rule| is_rollup(index, *rule)) {
                return Err(Error::invalid(format!(
                    "column {:?} has MERGE {rule}, which cannot follow Debezium's changes: an update \
                     would count twice, and a delete would erase the whole total. Mirror the rows \
                     and aggregate them in a view, or give deletes = 'ignore' to count every event",
                    column.name
                )));
            }
        }
    }
    Ok(transform)
}

impl<'a> Decoding<'a> {
    pub async fn new(source: &'a Source) -> Result<Self> {
        let (definition, schema) = (&source.record.definition, source.table.schema.clone());
        let transform =
            compile(&source.node().world, definition, &schema).await.map_err(|error| {
                let alter = source.alter();
                match definition.transform {
                    None => error,
                    Some(_) => Error::invalid(format!(
                        "its transform no longer suits the table: {error}. To go on with another: \
                     {alter} AS SELECT …; {alter} RESUME"
                    )),
                }
            })?;
        // A file's pieces have already been converted to UTF-8.
        let options = InputOptions { encoding: None, ..definition.input.clone() };
        let (schemas, (missing_until, conventions)) =
            (declared_schemas(definition)?, Default::default());
        Ok(Self { source, schema, options, transform, schemas, missing_until, conventions })
    }

    pub fn reads_headers(&self) -> bool {
        self.transform.as_ref().is_some_and(|it| it.inputs().metadata.contains(&Metadata::Headers))
    }

    /// Makes the decoder continue past bad records.
    pub fn for_preview(mut self) -> Self {
        self.options.on_error = OnError::Skip;
        self
    }

    /// Runs `decode` in the pool. The job starts at once, before the future is polled.
    fn run<T, F>(&self, decode: F) -> impl Future<Output = Result<(T, Decoded)>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(Decoder) -> Result<(T, Report)> + Send + 'static,
    {
        let (world, schema) = (&self.source.node().world, self.schema.clone());
        let (options, transform) = (self.options.clone(), self.transform.clone());
        let (now, conventions) = (world.clock.now(), self.conventions.clone());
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
            let (kept, report) = decode(decoder.for_source(conventions))?;
            Ok((kept, Decoded { batches, report, now }))
        })
    }

    /// Fetches the schemas that are not known yet.
    async fn fetch_schemas(
        &mut self,
        registry: &Registry,
        topic: &str,
        mut ids: BTreeSet<SchemaId>,
    ) -> Result<()> {
        let (streams, tick) = (&self.source.node().world.streams, self.source.node().settings.tick);
        if self.schemas.by_id.len() > SCHEMAS_KEPT_MAX {
            self.schemas.by_id.clear();
        }
        for (id, _) in self.missing_until.extract_if(.., |_, until| *until <= Instant::now()) {
            self.schemas.by_id.remove(&id);
        }
        ids.retain(|id| !self.schemas.by_id.contains_key(id));
        for tries in 1..=SCHEMA_TRIES {
            for id in std::mem::take(&mut ids) {
                let subject = format!("{topic}-{}", if id.is_key { "key" } else { "value" });
                let schema = match streams.schema(registry, &subject, id.number).await {
                    Ok(registered) => registered.parse(id.number),
                    Err(error) if error.kind == ErrorKind::NotFound && tries < SCHEMA_TRIES => {
                        ids.insert(id);
                        continue;
                    }
                    Err(error)
                        if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid) =>
                    {
                        self.missing_until.insert(id, Instant::now() + tick * MISSING_TICKS);
                        Err(error.message)
                    }
                    Err(outage) => return Err(outage),
                };
                self.schemas.by_id.insert(id, schema);
            }
            if ids.is_empty() {
                break;
            }
            sleep(tick).await;
        }
        Ok(())
    }

    /// Decodes the records of a topic with this many partitions. Also returns the records
    /// themselves, without their bytes.
    pub async fn messages(
        &mut self,
        mut fetched: Fetched,
        partitions: usize,
    ) -> Result<(Fetched, Decoded)> {
        let Origin::Topic { messages: options, registry, address } =
            &self.source.record.definition.origin
        else {
            unreachable!("only a topic has messages")
        };
        if options.needs_schemas() && registry.url.is_some() {
            let transform = self.transform.as_deref();
            let ids = fetched
                .records
                .iter()
                .map(|it| message(&fetched, it))
                .flat_map(|it| options.schema_ids(it, transform))
                .collect();
            self.fetch_schemas(registry, address.partition(0).0, ids).await?;
        }
        let (options, schemas, address) = (*options, self.schemas.clone(), address.clone());
        let decode = move |decoder: Decoder| {
            let headers = Vec::from_iter(fetched.records.iter().map(|it| headers(&fetched, it)));
            let whole = |(record, headers): (&TopicRecord, _)| {
                let (topic, partition) = address.partition(record.partition);
                Message { topic, partition, headers, ..message(&fetched, record) }
            };
            let all = Vec::from_iter(
                fetched.records.iter().zip(headers.iter().map(Vec::as_slice)).map(whole),
            );
            let report = decoder.decode_messages(
                &all,
                partitions > 1 || address.matched.is_some(),
                options,
                &schemas,
            )?;
            fetched.bytes = Vec::new();
            Ok((fetched, report))
        };
        let (fetched, decoded) = self.run(decode).await?;
        self.conventions = decoded.report.conventions.clone();
        Ok((fetched, decoded))
    }

    /// Decodes a piece of the file at `path`. The first `skipped` records produce neither events nor
    /// rejects.
    pub async fn piece(&mut self, path: String, piece: Piece, skipped: u64) -> Result<Decoded> {
        let decode = move |decoder: Decoder| {
            let decoder =
                decoder.in_folders(&path).skipping(skipped).with_rejects_max(REJECTS_PER_COMMIT);
            Ok(((), decoder.decode(piece.format, &piece.bytes.into())?))
        };
        let (_, decoded) = self.run(decode).await?;
        self.conventions = decoded.report.conventions.clone();
        Ok(decoded)
    }
}
