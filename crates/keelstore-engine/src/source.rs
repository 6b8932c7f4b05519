//! Sources: topics and folders that feed a table.
//!
//! A source's cursor commits with its rows, conditional on the cursor before. So each record is
//! applied exactly once, however often the reader dies, and even if two read at a time.
//!
//! `consume` reads a topic and `files` a folder. Both `decode` records and then `commit` them.

mod commit;
mod consume;
mod decode;
mod definition;
mod files;
mod position;
mod preview;
mod topic;

use std::collections::BTreeMap;
use std::sync::Arc;

use keelstore_core::{ErrorKind, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub use definition::{InputColumn, Origin, SourceDefinition, Start, Stop, TransformDefinition};
pub use position::ResetTo;
pub(crate) use position::{first_cursor, prepare, reset};
pub use preview::{Preview, Previewed};

use crate::catalog::{Change, SourceCursor, SourceRecord};
use crate::node::Node;
use crate::world::Topic;
use crate::{CarriedSource, Table};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceState {
    Running,
    Paused,
    /// With the cause, and the statement that resumes it.
    Failed(String),
    /// It has reached its `stop`.
    Finished,
}

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub name: String,
    pub table: String,
    pub state: SourceState,
    /// Where it is running.
    pub node: Option<String>,
    /// What a running source is waiting out.
    pub outage: Option<String>,
    pub unknown_fields: BTreeMap<String, u64>,
    pub partitions: Vec<PartitionStatus>,
}

/// A source of files has one of these, with no partition, and counts files.
#[derive(Clone, Copy, Debug)]
pub struct PartitionStatus {
    pub partition: Option<i32>,
    pub next_offset: i64,
    /// `None` while the broker or the store does not answer.
    pub lag: Option<i64>,
}

/// One generation of a source, under one schema of its table.
pub(crate) struct Source {
    pub record: SourceRecord,
    pub table: Arc<Table>,
    /// `None` unless it is running, and has been placed.
    runs_on: Option<String>,
    /// `None` for files.
    topic: Option<Arc<dyn Topic>>,
    outage: Mutex<Option<String>>,
}

impl SourceStatus {
    /// Of one that a copy holds for the day that it is promoted. No broker is asked.
    pub(crate) fn of_carried(source: CarriedSource, table: String) -> Self {
        let CarriedSource { name, definition, cursor, .. } = source;
        let partitions = match definition.origin {
            Origin::Topic { .. } => topic::statuses(&cursor, None, &Stop::Never),
            Origin::Files { .. } => vec![PartitionStatus::of_files(&cursor, None)],
        };
        let (state, unknown_fields) = (SourceState::Paused, cursor.unknown_fields);
        Self { name, table, state, node: None, outage: None, unknown_fields, partitions }
    }
}

impl PartitionStatus {
    fn of_files(cursor: &SourceCursor, lag: Option<i64>) -> Self {
        Self { partition: None, next_offset: cursor.files as i64, lag }
    }
}

impl Source {
    /// Starts reading, if the source is running here. That ends when the set is dropped.
    pub fn start(
        record: SourceRecord,
        table: Arc<Table>,
        node: Option<String>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let topic = record.definition.topic(&table.body.node.world);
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

    /// What it is waiting out on this node.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    fn node(&self) -> &Node {
        &self.table.body.node
    }

    async fn cursor(&self) -> Result<SourceCursor> {
        self.node().world.catalog.source_cursor(self.record.id).await
    }

    /// The start of a statement that alters it.
    fn alter(&self) -> String {
        format!("ALTER SOURCE \"{}\"", self.record.name.replace('"', "\"\""))
    }

    /// Nothing outlives an error, so none can skip a record.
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
                    // The source or its table has changed, or an earlier commit of ours has landed.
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
            // If this is lost, the next attempt ends in the same way.
            if let Some(state) = state {
                let ended =
                    Change::AlterSource(SourceRecord { state, ..self.record.clone() }, None);
                if self.node().world.catalog.change(ended).await.is_ok() {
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
            format!("{cause}. Once that is mended: {alter} RESUME")
        }
    }

    /// Asks afresh, so that a lag of 0 means that everything produced so far is in.
    pub async fn status(&self) -> Result<SourceStatus> {
        let elsewhere = || {
            let node = self.runs_on.as_ref().filter(|node| *node != self.node().name())?;
            self.node().view()?.live(node)?.outages.get(&self.record.id).cloned()
        };
        let (cursor, outage) = (self.cursor().await?, self.outage().or_else(elsewhere));
        // During an outage the answer would not come.
        let patience = self.node().settings.tick * if outage.is_some() { 0 } else { 2 };
        let partitions = match &self.topic {
            Some(topic) => {
                let state = timeout(patience, topic.state()).await.ok().and_then(Result::ok);
                let stop = match self.record.state {
                    SourceState::Finished => &Stop::Offsets(cursor.offsets.clone()),
                    _ => &self.record.definition.stop,
                };
                topic::statuses(&cursor, state, stop)
            }
            None => {
                let unread = timeout(patience, files::unread(self)).await.ok().and_then(Result::ok);
                vec![PartitionStatus::of_files(
                    &cursor,
                    unread.map(|(_, files)| files.len() as i64),
                )]
            }
        };
        Ok(SourceStatus {
            name: self.record.name.clone(),
            table: self.table.body.name(),
            state: self.record.state.clone(),
            node: self.runs_on.clone(),
            outage,
            unknown_fields: cursor.unknown_fields,
            partitions,
        })
    }
}
