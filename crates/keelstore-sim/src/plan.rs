//! The choices that a seed makes before its run begins: tables, settings and faults.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelstore_catalog::{Origin, SourceDefinition, TopicAddress};
use keelstore_core::{Op, Schema, TableDefinition};
use keelstore_engine::Settings;
use keelstore_formats::OnError;

use crate::faults::Faults;
use crate::workload::{pick, with_spares};
use crate::{Event, Slot, Topics, Workload};

pub(crate) struct Plan {
    pub tables: Vec<TablePlan>,
    /// Whether the run swaps its tables. They are then alike, so each accepts the other's writes.
    pub swaps: bool,
    pub settings: Settings,
    pub faults: Faults,
    pub steps: usize,
    /// How many nodes the cluster starts with. `None` for one machine.
    pub nodes: Option<u32>,
}

pub(crate) struct TablePlan {
    pub name: String,
    /// The schema that the table is created with.
    pub schema: Arc<Schema>,
    /// The fields of the table's events. If the table will be altered, there are more fields than
    /// columns.
    pub shape: Arc<Schema>,
    /// The table's source. The source, and its topic or folder, are named after the table.
    pub source: Option<SourceDefinition>,
    workload: Workload,
    partitions: usize,
}

/// Defines a source that reads JSON from the start of a topic.
pub fn source_of(topic: &str, on_error: OnError) -> SourceDefinition {
    let (messages, registry) = Default::default();
    let address = TopicAddress { topic: topic.to_owned(), ..TopicAddress::default() };
    let mut source = SourceDefinition::new(Origin::Topic { address, messages, registry });
    source.input.on_error = on_error;
    source
}

impl Plan {
    pub fn choose(random: &mut Rng, is_a_cluster: bool) -> Self {
        let nodes = is_a_cluster.then(|| pick(random, &[1, 2, 2, 3, 3, 3, 4]));
        let (mut workload, alters) = (Workload::new(random.fork()), random.bool());
        let (swaps, second) = match random.u8(..8) {
            0 => (false, Some(Workload::new(random.fork()))),
            1 | 2 => (true, Some(workload.twin())),
            _ => (false, None),
        };
        let tables = ["a", "b"].into_iter().zip([workload].into_iter().chain(second));
        Self {
            tables: tables
                .map(|(name, mut workload)| {
                    workload.definition.replicas = random.u32(1..=nodes.unwrap_or(1).min(3));
                    TablePlan::choose(random, name, workload, alters)
                })
                .collect(),
            swaps,
            nodes,
            settings: settings(random),
            faults: Faults::choose(random),
            steps: random.usize(20..80),
        }
    }

    /// Makes the plan of a follower deployment, whose only table is like this plan's first table.
    pub fn follower(&mut self, random: &mut Rng) -> Self {
        let (like, is_a_cluster) = (&mut self.tables[0], random.u8(..3) == 0);
        let definition = TableDefinition { replicas: 1, ..like.schema.definition().clone() };
        let table = TablePlan {
            name: like.name.clone(),
            schema: Arc::new(Schema::new(definition).expect("it is valid")),
            shape: like.shape.clone(),
            source: like.source.clone(),
            workload: like.workload.twin(),
            partitions: like.partitions,
        };
        Self { tables: vec![table], swaps: false, ..Self::choose(random, is_a_cluster) }
    }
}

/// Chooses settings with thresholds so low that a few hundred events reach them.
fn settings(r: &mut Rng) -> Settings {
    Settings {
        memory_bytes: pick(r, &[256 << 10, 4 << 30, 4 << 30]),
        memory_bytes_for_indexes: pick(r, &[0, 2000, u64::MAX]),
        cache_bytes: pick(r, &[Some(0), Some(100_000), Some(300_000), None]),
        mappings_max: pick(r, &[3, 1000]),
        entry_events_max: pick(r, &[7, 50, 65_536]),
        inline_bytes_max: pick(r, &[0, 4000, 1 << 20]),
        backlog_bytes_max: pick(r, &[1, 10_000, 1 << 20]),
        write_wait_max: Duration::from_secs(pick(r, &[1, 30])),
        flush_bytes: pick(r, &[20_000, 1 << 30, 1 << 30]),
        flush_log_bytes: pick(r, &[30_000, 1 << 30, 1 << 30]),
        flush_log_entries: pick(r, &[3, 10, 1000, 1000]),
        flush_log_age: Duration::from_secs(pick(r, &[2, 10])),
        chunk_rows_max: pick(r, &[7, 16, 1000]),
        segment_rows_max: pick(r, &[20, 60, 10_000]),
        small_segments_max: pick(r, &[2, 3, 8]),
        export_lease_ttl: Duration::from_secs(pick(r, &[3, 30])),
        sweep_interval: Duration::from_secs(pick(r, &[1, 5])),
        catalog_poll_interval: Duration::from_millis(pick(r, &[200, 1000, 1000])),
        read_wait_max: Duration::from_secs(pick(r, &[2, 15])),
        absence_max: Duration::from_secs(pick(r, &[4, 20])),
        // Rejects and idempotency keys are kept forever. They expire by the clock, so a clock jump
        // could otherwise remove them at any time.
        rejects_kept: Duration::MAX,
        idempotency_keys_kept: Duration::MAX,
        ..Settings::default()
    }
}

impl TablePlan {
    fn choose(random: &mut Rng, name: &str, workload: Workload, alters: bool) -> Self {
        let mut source = source_of(name, pick(random, &[OnError::Stop, OnError::Skip]));
        if random.u8(..4) == 0 {
            source.origin = Origin::Files { url: name.to_owned(), format: None };
        }
        let checked = |definition| Arc::new(Schema::new(definition).expect("it is valid"));
        let schema = checked(workload.definition.clone());
        Self {
            name: name.to_owned(),
            shape: if alters { checked(with_spares(&schema)) } else { schema.clone() },
            schema,
            source: random.bool().then_some(source),
            workload,
            partitions: random.usize(1..4),
        }
    }

    pub fn is_altered(&self) -> bool {
        self.shape.columns.len() > self.schema.columns.len()
    }

    pub fn reads_files(&self) -> bool {
        self.source.as_ref().is_some_and(|source| matches!(source.origin, Origin::Files { .. }))
    }

    pub fn events(&mut self, count: usize) -> Vec<Event> {
        (0..count).map(|_| self.workload.event(&self.shape)).collect()
    }

    /// Adds some records to the topic, or one file to the folder.
    pub fn produce(&mut self, random: &mut Rng, topics: &Topics) {
        self.partitions += usize::from(random.u8(..20) == 0);
        let file = self.reads_files().then(|| topics.state(&self.name).partitions.len());
        for mut event in self.events(random.usize(1..12)) {
            if event.op == Op::Delete {
                let unread = event.fields.iter_mut().enumerate();
                unread.filter(|(c, _)| !self.shape.identifies(*c)).for_each(|(_, f)| *f = None);
            }
            let slot = match event.op {
                Op::Upsert | Op::Delete => Slot::of(&self.shape, event),
                Op::Assign if file.is_none() => pick(random, &[Slot::Gap, Slot::Bad]),
                Op::Purge => Slot::Bad,
                _ => continue,
            };
            topics.produce(
                &self.name,
                file.unwrap_or_else(|| random.usize(..self.partitions)),
                slot,
            );
        }
    }
}
