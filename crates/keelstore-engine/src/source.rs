//! Sources: streams that feed a table.
//!
//! A source's offsets commit with its rows, conditional on the offsets before. So each record is
//! applied exactly once, however often the reader dies, and even if two read at a time.

mod consume;
mod topic;

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{Micros, Result};
use keelstore_formats::{InputOptions, KeyFormat};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

pub(crate) use topic::first_cursor;

use crate::Table;
use crate::catalog::SourceRecord;
use crate::world::{Topic, TopicAddress};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceDefinition {
    pub address: TopicAddress,
    pub start: Start,
    pub input: InputOptions,
    pub key_format: KeyFormat,
    /// Whether a record with no value deletes its key's row, or is passed over.
    pub applies_deletes: bool,
}

/// Where a source begins in the partitions that its topic has at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    Earliest,
    Latest,
    At(Micros),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceState {
    Running,
    Paused,
    /// With the cause. It stays so until it is resumed.
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub name: String,
    pub table: String,
    pub state: SourceState,
    /// What a running source is waiting out.
    pub outage: Option<String>,
    pub unknown_fields: BTreeMap<String, u64>,
    pub partitions: Vec<PartitionStatus>,
}

#[derive(Clone, Copy, Debug)]
pub struct PartitionStatus {
    pub partition: i32,
    pub next_offset: i64,
    /// `None` while the broker does not answer.
    pub lag: Option<i64>,
}

/// One generation of a source.
pub(crate) struct Source {
    pub record: SourceRecord,
    table: Arc<Table>,
    topic: Arc<dyn Topic>,
    outage: Mutex<Option<String>>,
}

impl Source {
    /// Starts reading, if the source is running. That ends when the set is dropped.
    pub fn start(record: SourceRecord, table: Arc<Table>) -> (Arc<Self>, JoinSet<()>) {
        let topic = table.node.world.streams.topic(&record.definition.address);
        let source = Arc::new(Self { record, table, topic, outage: Mutex::default() });
        let mut tasks = JoinSet::new();
        if source.record.state == SourceState::Running {
            tasks.spawn(consume::run(source.clone()));
        }
        (source, tasks)
    }

    /// Asks the broker afresh, so that a lag of 0 means that everything produced so far is in.
    pub async fn status(&self) -> Result<SourceStatus> {
        let node = &self.table.node;
        let cursor = node.world.catalog.source_cursor(self.record.id).await?;
        let outage = self.outage.lock().clone();
        let asked = tokio::time::timeout(node.settings.tick * 2, self.topic.state());
        let topic = if outage.is_none() { asked.await.ok().and_then(Result::ok) } else { None };
        let topic = topic.filter(|topic| !topic::was_recreated(&cursor, &topic.id));
        let bounds = topic.map(|topic| topic.partitions).unwrap_or_default();
        let mut offsets: BTreeMap<_, _> =
            bounds.iter().map(|(&p, bounds)| (p, bounds.earliest)).collect();
        offsets.extend(cursor.offsets);
        let status = |(partition, next_offset): (i32, i64)| {
            let lag = bounds.get(&partition).map(|bounds| (bounds.end - next_offset).max(0));
            PartitionStatus { partition, next_offset, lag }
        };
        Ok(SourceStatus {
            name: self.record.name.clone(),
            table: self.table.name().to_owned(),
            state: self.record.state.clone(),
            outage,
            unknown_fields: cursor.unknown_fields,
            partitions: offsets.into_iter().map(status).collect(),
        })
    }
}
