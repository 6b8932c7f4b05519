//! Creates and alters sinks, waits for their rounds, and reports their status.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures::future::join_all;
use keelstore_catalog::{
    CatalogChange, FormatVersion, SinkProgress, SinkRecord, SinkState, SinkTarget,
};
use keelstore_core::{Error, Micros, Position, Result, TableId};
use tokio::time::{Instant, sleep};

use super::{Engine, Names, check_name};
use crate::read::{self, NodeRequest, PeerResponse, SinkReport};
use crate::runtime::ViewReader;
use crate::sink::check_iceberg;
use crate::table::Table;

const SINKS_MAX: usize = 1000;

#[derive(Clone, Debug)]
pub struct SinkStatus {
    pub name: String,
    /// The name of its table or its view, unless that is gone.
    pub source: Option<String>,
    /// Its progress is the latest that is known.
    pub record: SinkRecord,
    pub node: Option<String>,
    /// The error that the sink is retrying, if any.
    pub outage: Option<String>,
    /// Where the table's log ends.
    pub head: Option<Position>,
}

impl SinkStatus {
    fn progress(&self) -> Option<&SinkProgress> {
        self.record.progress.as_ref().filter(|it| it.resyncs == self.record.resyncs)
    }

    pub fn state(&self) -> &'static str {
        match self.record.state {
            SinkState::Paused => "paused",
            SinkState::Failed(_) => "failed",
            SinkState::Running if self.outage.is_some() => "retrying",
            SinkState::Running if self.progress().is_none() => "copying",
            SinkState::Running => "running",
        }
    }

    pub fn error(&self) -> Option<&String> {
        if let SinkState::Failed(cause) = &self.record.state {
            Some(cause)
        } else {
            self.outage.as_ref()
        }
    }

    pub fn position(&self) -> Option<Position> {
        self.progress().map(|it| it.position)
    }

    /// The number of the log's entries that the target lacks.
    pub fn lag(&self) -> Option<u64> {
        Some(self.head?.0.saturating_sub(self.position().unwrap_or_default().0))
    }

    pub fn lag_seconds(&self, now: Micros) -> Option<f64> {
        let behind = if self.lag()? == 0 {
            0
        } else {
            now.0.saturating_sub(self.progress()?.current_at.0).max(0)
        };
        Some((behind / 1000) as f64 / 1000.0)
    }
}

impl Engine {
    /// Lets sinks read live views.
    pub fn read_views_with(&self, reader: Weak<dyn ViewReader>) {
        self.inner.node.views.get_or_init(|| reader);
    }

    /// Returns the names with some tables as they were at past positions.
    pub async fn names_at(&self, positions: &BTreeMap<TableId, Position>) -> Result<Names> {
        let (names, mut tables) = (self.names(), Vec::new());
        for table in names.tables.values() {
            if let Some(&position) = positions.get(&table.id()) {
                let pinned = read::pin_past(&table.handle, position).await?;
                let schema = table.handle.pins.get(pinned.pin)?.schema.clone();
                tables.push(Table { schema, past: Some(position), ..Table::clone(table) });
            }
        }
        Ok(names.with_tables(tables))
    }

    async fn sink(&self, name: &str) -> Result<SinkRecord> {
        self.inner.reconcile().await?;
        let found = self.names().objects.sinks().find(|it| it.0 == name).map(|it| it.1.clone());
        found.ok_or_else(|| Error::not_found("sink", name))
    }

    /// The node that runs a sink, if one does.
    fn node_of_sink(&self, sink: &SinkRecord) -> Option<String> {
        self.inner.running.lock().sinks.get(&sink.id)?.0.runs_on.clone()
    }

    /// Returns `None` unless a node that runs this generation of the sink answers.
    async fn sink_report(&self, sink: &SinkRecord, ticket: Option<u64>) -> Option<SinkReport> {
        let request = NodeRequest::Sink { id: sink.id, generation: sink.generation, ticket };
        match self.ask_node(&self.node_of_sink(sink)?, request).await {
            Ok(PeerResponse::Sink(report)) => Some(report),
            _ => None,
        }
    }

    pub async fn sinks(&self) -> Result<Vec<SinkStatus>> {
        self.inner.reconcile().await?;
        let names = self.names();
        let all = Vec::from_iter(names.objects.sinks());
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let reports =
            join_all(Vec::from_iter(all.iter().map(|it| self.sink_report(it.1, None)))).await;
        let heads = self.log_ends().await?;
        let status = |((name, record), report): ((&String, &SinkRecord), Option<SinkReport>)| {
            let SinkReport { progress, outage, .. } = report.unwrap_or_default();
            SinkStatus {
                name: name.clone(),
                source: names.source_of(record).cloned(),
                node: self.node_of_sink(record),
                outage,
                head: heads.get(&record.table).copied(),
                record: SinkRecord {
                    progress: progress.or_else(|| record.progress.clone()),
                    ..record.clone()
                },
            }
        };
        Ok(all.into_iter().zip(reports).map(status).collect())
    }

    fn check_target(&self, target: &SinkTarget) -> Result<()> {
        match target {
            SinkTarget::Kafka(own) => self.world().streams.check(&own.address, &own.registry),
            SinkTarget::Iceberg(_) => Ok(()),
        }
    }

    /// Checks the target, and creates the sink under a new id.
    pub async fn create_sink(&self, name: &str, mut sink: SinkRecord) -> Result<()> {
        check_name(name)?;
        self.write_version().require(FormatVersion::V2, "a sink")?;
        if self.sink(name).await.is_ok() {
            return Err(Error::already_exists("sink", name));
        }
        let names = self.names();
        let is_alike = |other: &SinkRecord| match (&sink.target, &other.target) {
            (SinkTarget::Iceberg(a), SinkTarget::Iceberg(b)) => match (&a.catalog, &b.catalog) {
                (Some(a), Some(b))
                    if (&a.url, &a.warehouse, &a.table) == (&b.url, &b.warehouse, &b.table) =>
                {
                    true
                }
                _ => a.url.is_some() && a.url == b.url,
            },
            _ => false,
        };
        if let Some((other, _)) = names.objects.sinks().find(|it| is_alike(it.1)) {
            return Err(Error::invalid(format!(
                "sink {other:?} writes to this Iceberg table already"
            )));
        } else if names.objects.sinks().count() >= SINKS_MAX {
            return Err(Error::past_limit(format!("a database has at most {SINKS_MAX} sinks")));
        }
        self.check_target(&sink.target)?;
        if let (SinkTarget::Iceberg(target), SinkState::Running) = (&sink.target, &sink.state) {
            // A target that cannot be reached is most likely misspelled, so the client is not told to retry.
            let checked = check_iceberg(self.world(), &sink, target).await;
            checked.map_err(|error| {
                if error.is_retryable() { Error::invalid(error.message) } else { error }
            })?;
        }
        sink.id = self.inner.node.random_source_id();
        self.inner.change(CatalogChange::set_sink(name, None, Some(sink))).await
    }

    pub async fn alter_sink(
        &self,
        name: &str,
        alter: impl FnOnce(&mut SinkRecord) -> Result<()>,
    ) -> Result<()> {
        let was = self.sink(name).await?;
        let progress = self
            .sink_report(&was, None)
            .await
            .and_then(|it| it.progress)
            .or_else(|| was.progress.clone());
        let mut next = SinkRecord { generation: was.generation + 1, progress, ..was.clone() };
        alter(&mut next)?;
        if next.target != was.target {
            self.check_target(&next.target)?;
        }
        self.inner.change(CatalogChange::set_sink(name, Some(was), Some(next))).await
    }

    /// Has a sink run a round now. Returns once its target has every write that was acknowledged before this call.
    pub async fn flush_sink(&self, name: &str) -> Result<()> {
        let (ticket, started, settings) =
            (self.world().random.next(), Instant::now(), self.settings());
        let mut answered_at = started;
        loop {
            let sink = self.sink(name).await?;
            match &sink.state {
                SinkState::Running => {}
                SinkState::Paused => {
                    return Err(Error::invalid(format!("sink {name:?} is paused")));
                }
                SinkState::Failed(cause) => {
                    return Err(Error::invalid(format!("sink {name:?} has failed: {cause}")));
                }
            }
            match self.sink_report(&sink, Some(ticket)).await {
                Some(SinkReport { is_served: true, outage: None, .. }) => return Ok(()),
                Some(SinkReport { is_served: true, outage: Some(cause), .. })
                    if self.sink(name).await?.generation == sink.generation =>
                {
                    return Err(Error::unavailable(format!("sink {name:?} is retrying: {cause}")));
                }
                Some(_) => answered_at = Instant::now(),
                None if answered_at.elapsed() > settings.read_wait_max => {
                    return Err(Error::unavailable(format!(
                        "no node that answers runs sink {name:?}"
                    )));
                }
                None => {}
            }
            sleep((started.elapsed() / 20).clamp(settings.tick / 1000, settings.tick / 5)).await;
        }
    }

    /// Flushes some of a table's sinks, and returns the errors.
    pub(super) async fn flush_sinks(
        &self,
        table: TableId,
        is_wanted: impl Fn(&SinkRecord) -> bool,
    ) -> Vec<Error> {
        let names: Arc<Names> = self.names();
        let sinks = names.objects.sinks().filter(|it| it.1.table == table && is_wanted(it.1));
        join_all(Vec::from_iter(sinks.map(|it| self.flush_sink(it.0))))
            .await
            .into_iter()
            .filter_map(Result::err)
            .collect()
    }
}
