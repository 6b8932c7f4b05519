//! A Kafka sink. Each transaction has records, and the `marker` that says how far they go.
//!
//! `table` delivers a table's changes, and `view` those of a live view. Both compare the present with the state that
//! was last delivered. They keep that state between rounds, and get it from the history after a restart.

mod marker;
mod table;
mod view;

use std::collections::BTreeMap;

use keelstore_catalog::KafkaTarget;
use keelstore_core::{ErrorKind, Position, Result};
use keelstore_formats::{Envelope, Records, RowChanges};
use tokio::time::Instant;

use super::{Delivered, Sink};
use crate::runtime::{MemoryUse, Producer};
use marker::Marker;

/// Kafka forgets a marker that has not been committed for a while, by default for 7 days.
const TICKS_BETWEEN_MARKERS_MAX: u32 = 600;

pub(super) struct Writer<'a> {
    output: Output<'a>,
    encoder: Encoder<'a>,
    table: Option<table::Baseline>,
    view: Option<view::Baseline>,
}

/// The topic, and its last marker.
struct Output<'a> {
    sink: &'a Sink,
    producer: Box<dyn Producer>,
    marker: Marker,
    committed_at: Option<Instant>,
}

struct Encoder<'a> {
    sink: &'a Sink,
    target: &'a KafkaTarget,
    /// The registry's id for each subject and schema.
    schema_ids: BTreeMap<(String, String), u32>,
}

impl<'a> Writer<'a> {
    pub async fn open(sink: &'a Sink, target: &'a KafkaTarget) -> Result<Self> {
        let (name, resyncs) =
            (format!("keelstore-sink-{:x}", sink.record.id.0), sink.record.resyncs);
        let mut producer = sink.node.world.streams.producer(&target.address, &name).await?;
        let marker = producer.marker().await?.map(|text| Marker::parse(&text)).transpose();
        let has_delivered = sink.report(None).progress.is_some_and(|it| it.resyncs == resyncs);
        let marker =
            marker.or_else(
                |error| if has_delivered { Err(sink.needs_resync(error)) } else { Ok(None) },
            )?;
        let marker = match marker {
            Some(marker) if marker.resyncs == resyncs => marker,
            Some(marker) if marker.resyncs > resyncs => return Err(sink.needs_resync("the topic is ahead of the sink's definition")),
            _ if has_delivered => return Err(sink.needs_resync("Kafka no longer has the sink's position: the topic was deleted, or its consumer group has expired")),
            earlier => earlier.unwrap_or_else(|| Marker::new(resyncs)),
        };
        let (output, encoder) = (
            Output { sink, producer, marker, committed_at: None },
            Encoder { sink, target, schema_ids: BTreeMap::new() },
        );
        Ok(Self { output, encoder, table: None, view: None })
    }

    async fn deliver(&mut self) -> Result<Position> {
        let Self { output, encoder, table, view } = self;
        match &output.sink.record.view {
            Some(own) => view::deliver(output, encoder, own, view).await,
            None => table::deliver(output, encoder, table).await,
        }
    }

    pub async fn round(&mut self) -> Result<Delivered> {
        let sink = self.encoder.sink;
        if self.output.marker.resyncs < sink.record.resyncs {
            // A RESYNC first sends the deletes since the last round, if they can still be told.
            match self.deliver().await {
                Err(error) if error.kind != ErrorKind::Invalid => return Err(error),
                _ => {
                    (self.output.marker, self.output.committed_at, self.table, self.view) =
                        (Marker::new(sink.record.resyncs), None, None, None)
                }
            }
        }
        let (position, output) = (self.deliver().await?, &mut self.output);
        if output
            .committed_at
            .is_none_or(|at| at.elapsed() > sink.node.settings.tick * TICKS_BETWEEN_MARKERS_MAX)
        {
            output.commit().await?;
        }
        Ok(Delivered { position, metadata_location: None })
    }
}

impl Output<'_> {
    async fn send(&mut self, records: Records) -> Result<()> {
        let mut memory = self.sink.node.memory.reservation(MemoryUse::Queries);
        memory.resize(2 * records.memory_bytes());
        self.producer.send(records).await
    }

    async fn commit(&mut self) -> Result<()> {
        self.producer.commit(self.marker.to_text()?).await?;
        self.committed_at = Some(Instant::now());
        Ok(())
    }
}

impl Encoder<'_> {
    async fn encode(
        &mut self,
        changes: RowChanges,
        (table, position): (&str, Position),
        knows_before: bool,
    ) -> Result<Records> {
        let (world, target, mut ids) = (&self.sink.node.world, self.target, None);
        if changes.is_empty() {
            return Ok(Records::default());
        } else if target.is_avro {
            let [key, value] = changes.avro_schemas(target.is_debezium);
            ids = Some([self.schema_id("key", key).await?, self.schema_id("value", value).await?]);
        }
        let envelope = target.is_debezium.then(|| Envelope {
            table: table.to_owned(),
            position,
            at: world.clock.now(),
            knows_before,
        });
        world.pool.run(move || changes.encode(ids, envelope.as_ref())).await
    }

    async fn schema_id(&mut self, part: &str, schema: String) -> Result<u32> {
        let named = (format!("{}-{part}", self.target.address.topic), schema);
        if let Some(&id) = self.schema_ids.get(&named) {
            return Ok(id);
        }
        let id = self
            .sink
            .node
            .world
            .streams
            .register(&self.target.registry, &named.0, &named.1)
            .await?;
        Ok(*self.schema_ids.entry(named).or_insert(id))
    }
}
