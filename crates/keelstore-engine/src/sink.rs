//! Sinks: each delivers a table's rows to an Iceberg table or to a Kafka topic, in **rounds**.
//!
//! - A round reads the table at one position. The target commits that position together with the rows, so a round
//!   that fails, or that two nodes run at once, repeats nothing and loses nothing.
//! - The target fences: of two commits that follow the same one, it takes only the first.
//! - Nothing is buffered. After an error the sink lets go of all that it has, and starts from the target's position.

mod iceberg;
mod kafka;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use keelstore_catalog::{CatalogChange, SinkProgress, SinkRecord, SinkState, SinkTarget};
use keelstore_core::{Error, ErrorKind, Position, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::read::{self, PinnedRead, ReplicaPreference, SinkReport};
use crate::runtime::NodeContext;
use crate::table::Table;
pub(crate) use iceberg::check as check_iceberg;

/// The catalog gets the progress at most this often, since every node reloads its definitions then.
const TICKS_BETWEEN_NOTES: u32 = 60;
const RETRY_TICKS_MAX: u32 = 30;
const TICKETS_KEPT: usize = 256;
const ERROR_BYTES_MAX: usize = 2048;

/// One generation of a sink.
pub(crate) struct Sink {
    pub name: String,
    pub record: SinkRecord,
    /// The node that runs the sink. `None` unless it is running and has been placed.
    pub runs_on: Option<String>,
    node: Arc<NodeContext>,
    state: Mutex<State>,
    woken: Notify,
}

#[derive(Default)]
struct State {
    /// The table, with the revision of the definitions that it comes from.
    table: (u64, Option<Arc<Table>>),
    progress: Option<SinkProgress>,
    outage: Option<String>,
    /// Each caller that waits for a round has a **ticket**. The next round to begin serves it.
    tickets: BTreeSet<u64>,
    /// The last tickets that were served, each with the error of its round.
    served: VecDeque<(u64, Option<String>)>,
}

/// What a round has left in the target.
struct Delivered {
    position: Position,
    metadata_location: Option<String>,
}

enum Target<'a> {
    Iceberg(iceberg::Writer<'a>),
    Kafka(Box<kafka::Writer<'a>>),
}

impl Sink {
    /// Starts the sink, if it is placed on this node. The task ends when the returned set is dropped.
    pub fn start(
        node: Arc<NodeContext>,
        name: String,
        record: SinkRecord,
        runs_on: Option<String>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let state = Mutex::new(State { progress: record.progress.clone(), ..State::default() });
        let (sink, mut tasks) = (
            Arc::new(Self { name, record, runs_on, node, state, woken: Notify::new() }),
            JoinSet::new(),
        );
        if sink.runs_on.as_deref() == Some(sink.node.name()) {
            tasks.spawn(sink.clone().run());
        }
        (sink, tasks)
    }

    pub fn is_as(&self, record: &SinkRecord, node: &Option<String>) -> bool {
        self.record.generation == record.generation && self.runs_on == *node
    }

    pub fn set_table(&self, revision: u64, table: Option<Arc<Table>>) {
        self.state.lock().table = (revision, table);
    }

    /// With a ticket that has not been served, it also has a round begin.
    pub fn report(&self, ticket: Option<u64>) -> SinkReport {
        let mut state = self.state.lock();
        let served = state.served.iter().find(|it| Some(it.0) == ticket).map(|it| it.1.clone());
        if ticket.is_some_and(|ticket| served.is_none() && state.tickets.insert(ticket)) {
            self.woken.notify_one();
        }
        let (is_served, outage) =
            (served.is_some(), served.unwrap_or_else(|| state.outage.clone()));
        SinkReport { progress: state.progress.clone(), outage, is_served }
    }

    /// Waits until this node has the catalog's definitions. If they move the sink, its task ends meanwhile.
    async fn refresh(&self) -> Result<()> {
        self.node.wait_for_definitions(|| self.state.lock().table.0).await
    }

    async fn table(&self) -> Result<Arc<Table>> {
        let table = self.state.lock().table.1.clone();
        let table =
            table.ok_or_else(|| Error::invalid("its table has been dropped or replaced"))?;
        table.check_filled().await.map_err(|error| Error::unavailable(error.message))?;
        Ok(table)
    }

    /// Pins the table, and returns it with the schema that it has there.
    async fn pin(&self, prefer: ReplicaPreference) -> Result<(Arc<Table>, PinnedRead)> {
        let pinned = read::pin(&self.table().await?.handle, prefer, None).await?;
        if self.table().await?.schema.revision < pinned.revision {
            self.refresh().await?;
        }
        let table = self.table().await?;
        if table.schema.describes(pinned.revision) {
            Ok((table, pinned))
        } else {
            Err(Error::outdated())
        }
    }

    /// An error that only delivering all rows again can mend.
    fn needs_resync(&self, cause: impl std::fmt::Display) -> Error {
        Error::invalid(format!(
            "{cause}. To deliver all rows again: ALTER SINK \"{}\" RESYNC",
            self.name.replace('"', "\"\"")
        ))
    }

    fn check_not_behind(&self, table: Position, target: Position) -> Result<()> {
        match table < target {
            true => Err(self.needs_resync(format_args!("the table is at position {table}, behind its target at {target}, as if it was restored from an older copy"))),
            false => Ok(()),
        }
    }

    async fn round<'a>(&'a self, target: &mut Option<Target<'a>>) -> Result<Delivered> {
        if target.is_none() {
            // A node that was frozen must not fence its successor.
            self.refresh().await?;
            *target = Some(match &self.record.target {
                SinkTarget::Iceberg(own) => Target::Iceberg(iceberg::Writer::open(self, own)?),
                SinkTarget::Kafka(own) => {
                    Target::Kafka(Box::new(kafka::Writer::open(self, own).await?))
                }
            });
        }
        match target.as_mut().expect("it was opened") {
            Target::Iceberg(writer) => writer.round().await,
            Target::Kafka(writer) => writer.round().await,
        }
    }

    async fn run(self: Arc<Self>) {
        let (tick, mut target, mut failures) = (self.node.settings.tick, None, 0);
        let (mut noted, mut noted_at) = (self.record.progress.clone(), Instant::now());
        loop {
            let (started, current_at) = (Instant::now(), self.node.world.clock.now());
            let tickets = self.state.lock().tickets.clone();
            let pause = match self.round(&mut target).await {
                Ok(Delivered { position, metadata_location }) => {
                    let progress = SinkProgress {
                        resyncs: self.record.resyncs,
                        position,
                        current_at,
                        metadata_location,
                    };
                    let is_first = noted.as_ref().is_none_or(|it| it.resyncs != progress.resyncs);
                    let has_moved = noted.as_ref().is_none_or(|it| {
                        (it.position, &it.metadata_location)
                            != (position, &progress.metadata_location)
                    });
                    if is_first || has_moved && noted_at.elapsed() >= tick * TICKS_BETWEEN_NOTES {
                        let next =
                            SinkRecord { progress: Some(progress.clone()), ..self.record.clone() };
                        if self.change(next).await.is_ok() {
                            (noted, noted_at) = (Some(progress.clone()), Instant::now());
                        }
                    }
                    self.state.lock().progress = Some(progress);
                    self.serve(tickets, None);
                    failures = 0;
                    self.record.interval.saturating_sub(started.elapsed())
                }
                // The table was altered between two steps, before anything was sent.
                Err(error) if error.kind == ErrorKind::Outdated && self.refresh().await.is_ok() => {
                    tick / 100
                }
                Err(error) => {
                    target = None;
                    self.note_error(error, tickets).await;
                    failures += 1;
                    tick * failures.min(RETRY_TICKS_MAX) / 2
                }
            };
            let _ = timeout_at(Instant::now() + pause, self.woken.notified()).await;
        }
    }

    fn serve(&self, tickets: BTreeSet<u64>, error: Option<String>) {
        let state = &mut *self.state.lock();
        state.tickets.retain(|ticket| !tickets.contains(ticket));
        state.served.extend(tickets.into_iter().map(|ticket| (ticket, error.clone())));
        state.served.drain(..state.served.len().saturating_sub(TICKETS_KEPT));
        state.outage = error;
    }

    async fn note_error(&self, Error { kind, mut message, .. }: Error, tickets: BTreeSet<u64>) {
        message.truncate(message.floor_char_boundary(ERROR_BYTES_MAX));
        if matches!(kind, ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Bug)
            && self.refresh().await.is_ok()
        {
            tracing::error!(sink = self.name, error = message, "a sink has failed");
            let (state, progress) =
                (SinkState::Failed(message.clone()), self.state.lock().progress.clone());
            // If this change is lost, the next round fails in the same way and repeats it.
            let _ = self
                .change(SinkRecord {
                    state,
                    progress,
                    generation: self.record.generation + 1,
                    ..self.record.clone()
                })
                .await;
        } else if self.state.lock().outage.is_none() {
            tracing::warn!(sink = self.name, error = message, "a sink is retrying");
        }
        self.serve(tickets, Some(message));
    }

    async fn change(&self, next: SinkRecord) -> Result<()> {
        let changed = self
            .node
            .change(CatalogChange::set_sink(&self.name, Some(self.record.clone()), Some(next)))
            .await;
        self.node.definitions_changed.notify_one();
        changed
    }
}
