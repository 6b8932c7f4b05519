//! Sources: topics and folders that feed a table.
//!
//! A source's cursor commits with its rows, conditional on the cursor before. So each record is
//! applied exactly once, however often the reader dies, and even if two read at a time.
//!
//! `consume` reads a topic and `files` a folder. Both `decode` records and then `commit` them.

mod commit;
mod consume;
mod continuity;
mod decode;
mod files;
mod position;
mod preview;
mod topic;

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_catalog::{
    CatalogChange, ExportedSource, Origin, SourceCursor, SourceRecord, SourceState, Stop,
    TopicAddress,
};
use keelstore_core::{ErrorKind, Result};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub use position::ResetTo;
pub(crate) use position::{first_cursor, prepare, reset};
pub use preview::{Preview, PreviewRow};

use crate::runtime::{NodeContext, Topic, TopicRecord};
use crate::table::Table;

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub name: String,
    pub table: String,
    pub state: SourceState,
    /// The node that runs the source.
    pub node: Option<String>,
    /// The error that a running source is retrying, if any.
    pub outage: Option<String>,
    pub unknown_fields: BTreeMap<String, u64>,
    pub partitions: Vec<PartitionStatus>,
}

/// A source's progress in one partition. A source of files has one status, with no partition, that
/// counts files instead of records.
#[derive(Clone, Debug)]
pub struct PartitionStatus {
    pub partition: Option<i32>,
    pub topic: Option<String>,
    pub next_offset: i64,
    /// The number of unread records or files. `None` while the broker or the store does not answer.
    pub lag: Option<i64>,
}

/// One generation of a source, under one schema of its table.
pub(crate) struct Source {
    pub record: SourceRecord,
    pub table: Arc<Table>,
    /// The node that runs the source. `None` unless it is running and has been placed.
    runs_on: Option<String>,
    /// The topic to read. `None` for a source of files.
    topic: Option<Arc<dyn Topic>>,
    outage: Mutex<Option<String>>,
}

impl SourceStatus {
    /// Returns the status of a source that a replica table keeps until it is promoted. No broker is
    /// contacted.
    pub(crate) fn of_carried(source: ExportedSource, table: String) -> Self {
        let ExportedSource { name, definition, cursor, .. } = source;
        let partitions = match &definition.origin {
            Origin::Topic { address, .. } => topic::statuses(address, &cursor, None, &Stop::Never),
            Origin::Files { .. } => vec![PartitionStatus::of_files(&cursor, None)],
        };
        let (state, unknown_fields) = (SourceState::Paused, cursor.unknown_fields);
        Self { name, table, state, node: None, outage: None, unknown_fields, partitions }
    }
}

impl PartitionStatus {
    fn of_files(cursor: &SourceCursor, lag: Option<i64>) -> Self {
        Self { partition: None, topic: None, next_offset: cursor.files as i64, lag }
    }
}

impl Source {
    /// Starts reading, if the source is placed on this node. The task ends when the returned set is
    /// dropped.
    pub fn start(
        record: SourceRecord,
        table: Arc<Table>,
        node: Option<String>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let topic = topic::open_topic(&table.handle.node.world, &record.definition);
        let source =
            Arc::new(Self { record, table, runs_on: node, topic, outage: Mutex::default() });
        let mut tasks = JoinSet::new();
        if let Err(error) = source.table.check_writable() {
            *source.outage.lock() = Some(error.message);
        } else if source.runs_on.as_deref() == Some(source.node().name()) {
            tasks.spawn(source.clone().run());
        }
        (source, tasks)
    }

    pub fn is_as(&self, record: &SourceRecord, table: &Table, node: &Option<String>) -> bool {
        self.record.generation == record.generation
            && self.table.schema == table.schema
            && self.runs_on == *node
    }

    /// The error that the source is retrying on this node, if any.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    fn node(&self) -> &NodeContext {
        &self.table.handle.node
    }

    fn address(&self) -> Option<&TopicAddress> {
        if let Origin::Topic { address, .. } = &self.record.definition.origin {
            Some(address)
        } else {
            None
        }
    }

    /// Says where a record is in its topic.
    fn place(&self) -> impl Fn(&TopicRecord) -> String + use<> {
        let address = self.address().cloned().unwrap_or_default();
        move |record| {
            let (topic, partition) = address.partition(record.partition);
            let topic =
                if address.matched.is_some() { format!("topic {topic}, ") } else { String::new() };
            format!("{topic}partition {partition}, offset {}", record.offset)
        }
    }

    async fn cursor(&self) -> Result<SourceCursor> {
        self.node().world.catalog.source_cursor(self.record.id).await
    }

    /// Returns `ALTER SOURCE "name"`, for the advice in error messages.
    fn alter(&self) -> String {
        format!("ALTER SOURCE \"{}\"", self.record.name.replace('"', "\"\""))
    }

    /// Runs the source. After an error it restarts from the catalog's cursor and keeps no other
    /// state, so no error can skip a record.
    async fn run(self: Arc<Self>) {
        let name = &self.record.name;
        loop {
            let ended = match &self.topic {
                Some(topic) => consume::consume(&self, &**topic).await,
                None => files::read_all(&self).await,
            };
            let state = match ended {
                Ok(()) => Some(SourceState::Finished),
                Err(error) => match error.kind {
                    // The source or its table has changed, or an earlier commit of ours succeeded.
                    ErrorKind::Conflict | ErrorKind::Outdated | ErrorKind::NotFound => None,
                    ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Bug => {
                        tracing::error!(
                            source = name,
                            error = error.message,
                            "a source has failed"
                        );
                        Some(SourceState::Failed(self.with_advice(error.message)))
                    }
                    _ => {
                        if self.outage.lock().replace(error.message.clone()).is_none() {
                            tracing::warn!(
                                source = name,
                                error = error.message,
                                "a source is retrying"
                            );
                        }
                        None
                    }
                },
            };
            // If this change of state is lost, the next attempt ends in the same way and repeats
            // it.
            if let Some(state) = state {
                let ended =
                    CatalogChange::AlterSource(SourceRecord { state, ..self.record.clone() }, None);
                if self.node().change(ended).await.is_ok() {
                    return;
                }
            }
            sleep(self.node().settings.tick).await;
        }
    }

    fn with_advice(&self, cause: String) -> String {
        let alter = self.alter();
        if cause.contains(&alter) {
            cause
        } else {
            format!("{cause}. Once that is fixed: {alter} RESUME")
        }
    }

    /// Returns the source's status. It queries the broker or the store each time, so a lag of 0
    /// means that everything produced so far is committed.
    pub async fn status(&self) -> Result<SourceStatus> {
        let elsewhere = || {
            let node = self.runs_on.as_ref().filter(|node| *node != self.node().name())?;
            self.node().view()?.live(node)?.outages.get(&self.record.id).cloned()
        };
        let (cursor, outage) = (self.cursor().await?, self.outage().or_else(elsewhere));
        // During an outage, do not wait: the answer would not come.
        let wait_max = self.node().settings.tick * if outage.is_some() { 0 } else { 2 };
        let partitions = match self.topic.as_ref().zip(self.address()) {
            Some((topic, address)) => {
                let state = timeout(wait_max, topic.state()).await.ok().and_then(Result::ok);
                let stop = match self.record.state {
                    SourceState::Finished => &Stop::Offsets(cursor.offsets.clone()),
                    _ => &self.record.definition.stop,
                };
                topic::statuses(address, &cursor, state, stop)
            }
            None => {
                let unread = timeout(wait_max, files::unread(self)).await.ok().and_then(Result::ok);
                vec![PartitionStatus::of_files(
                    &cursor,
                    unread.map(|(_, files)| files.len() as i64),
                )]
            }
        };
        Ok(SourceStatus {
            name: self.record.name.clone(),
            table: self.table.handle.name(),
            state: self.record.state.clone(),
            node: self.runs_on.clone(),
            outage,
            unknown_fields: cursor.unknown_fields,
            partitions,
        })
    }
}
