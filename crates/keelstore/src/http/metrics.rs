//! `GET /metrics`, in Prometheus's text format. `docs/monitoring.md` lists the metrics.
//!
//! Most metrics are computed for each scrape, so a dropped table or source leaves no series behind.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use futures::future::try_join5;
use keelstore_catalog::{ReplicationState, SourceState};
use keelstore_core::{Error, Micros};
use keelstore_engine::{Engine, MemoryUse, MirrorStatus, ReplicaState, SinkStatus, TableMetrics};
use keelstore_sql::LATENCIES;
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Opts, TEXT_FORMAT, TextEncoder};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::time::timeout;

use super::failure::ERRORS;
use super::{Failure, Services};

/// How long a scrape waits for the catalog. This is less than the usual scrape timeout of ten
/// seconds, and more than the two seconds allowed for an unresponsive broker.
const CATALOG_WAIT_MAX: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Scrape(Vec<Box<dyn Collector>>);

impl Scrape {
    /// Registers a gauge, and returns a function that sets its value for given labels.
    fn gauge<const N: usize>(
        &mut self,
        name: &str,
        labels: [&str; N],
        help: &str,
    ) -> impl Fn([&str; N], f64) + use<N> {
        let gauge = GaugeVec::new(Opts::new(name, help), &labels).expect("it is valid");
        self.0.push(Box::new(gauge.clone()));
        move |labels, value| gauge.with_label_values(&labels).set(value)
    }

    fn counter<const N: usize>(
        &mut self,
        name: &str,
        labels: [&str; N],
        help: &str,
    ) -> impl Fn([&str; N], u64) + use<N> {
        let counter = CounterVec::new(Opts::new(name, help), &labels).expect("it is valid");
        self.0.push(Box::new(counter.clone()));
        move |labels, value| counter.with_label_values(&labels).inc_by(value as f64)
    }

    fn text(self) -> prometheus::Result<String> {
        let mut text = String::new();
        for family in self.0.iter().flat_map(|collector| collector.collect()) {
            // The encoder refuses a metric with no series, but a reader should still see that it
            // exists.
            if family.get_metric().is_empty() {
                text += &format!("# HELP {} {}\n", family.name(), family.help());
            } else {
                TextEncoder::new().encode_utf8(&[family], &mut text)?;
            }
        }
        Ok(text)
    }
}

pub async fn serve(State(services): State<Services>) -> Result<impl IntoResponse, Failure> {
    let mut scrape = Scrape(vec![
        Box::new(LATENCIES.clone()),
        Box::new(ERRORS.clone()),
        Box::new(keelstore_sql::DROPPED_LOG_ENTRIES.clone()),
    ]);
    of_the_deployment(&mut scrape, &services.engine).await;
    of_tables(&mut scrape, &services.engine);
    of_the_cache(&mut scrape, &services.engine);
    of_the_process(&mut scrape, &services.engine);
    let text = scrape.text().map_err(|error| Error::bug(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, format!("{TEXT_FORMAT}; charset=utf-8"))], text))
}

/// Adds the metrics of the whole deployment. They come from the catalog, so every node reports the
/// same values.
async fn of_the_deployment(scrape: &mut Scrape, engine: &Engine) {
    let all = try_join5(
        engine.sources(),
        engine.mirrors(true),
        engine.sinks(),
        engine.replications(),
        engine.replicas(),
    );
    let all = timeout(CATALOG_WAIT_MAX, all).await.ok().and_then(Result::ok);

    let help = "1 if the catalog did not answer; sources, mirrors, sinks, replications and shards are then missing";
    scrape.gauge("keelstore_catalog_unavailable", [], help)([], flag(all.is_none()));
    let (sources, mirrors, sinks, replications, replicas) = all.unwrap_or_default();
    of_mirrors(scrape, &mirrors, engine.now());
    of_sinks(scrape, &sinks, engine.now());
    of_backups(scrape, engine);

    let mut gauge = |name, help| scrape.gauge(name, ["source", "table"], help);
    let records = gauge("keelstore_source_lag_records", "Records that a Kafka source has not read");
    let files = gauge("keelstore_source_lag_files", "Files that a source has not read");
    let failed = gauge("keelstore_source_failed", "1 if a source has stopped at an error");
    let retrying = gauge("keelstore_source_retrying", "1 if a source is waiting out an outage");
    for source in &sources {
        let labels = [source.name.as_str(), &source.table];
        failed(labels, flag(matches!(source.state, SourceState::Failed(_))));
        retrying(labels, flag(source.state == SourceState::Running && source.outage.is_some()));
        let lag: Option<i64> = source.partitions.iter().map(|status| status.lag).sum();
        match (source.partitions.first().map(|first| first.partition), lag) {
            (Some(Some(_)), Some(lag)) => records(labels, lag as f64),
            (Some(None), Some(lag)) => files(labels, lag as f64),
            _ => {}
        }
    }

    let mut gauge = |name, help| scrape.gauge(name, ["replication", "table"], help);
    let lag = gauge("keelstore_replication_lag_seconds", "How far a copy is behind its source");
    let failed =
        gauge("keelstore_replication_failed", "1 if a replication has stopped at an error");
    for copy in &replications {
        let labels = [copy.name.as_str(), &copy.table];
        failed(labels, flag(matches!(copy.state, ReplicationState::Failed(_))));
        copy.lag_seconds(engine.now()).into_iter().for_each(|seconds| lag(labels, seconds));
    }

    let mut gauge = |name, help| scrape.gauge(name, ["view"], help);
    let age =
        gauge("keelstore_view_age_seconds", "The time since a materialized view was refreshed");
    let failed =
        gauge("keelstore_view_refresh_failed", "1 if a view's scheduled refresh has failed");
    for (table, view) in engine.names().refreshed_views() {
        failed([table.name()], flag(view.error.is_some()));
        view.refreshed_at
            .into_iter()
            .for_each(|at| age([table.name()], (engine.now().0 - at.0) as f64 / 1e6));
    }

    let mut gauge = |name, help| scrape.gauge(name, ["table"], help);
    let unavailable = gauge("keelstore_shards_unavailable", "Shards that no replica serves");
    let missing =
        gauge("keelstore_replicas_missing", "Replicas that a table wants and that do not serve");
    let mut serving = BTreeMap::<_, Vec<_>>::new();
    for replica in replicas.iter().filter(|it| it.state == ReplicaState::Serving && !it.is_next) {
        serving.entry(replica.table).or_default().push(replica.shard);
    }
    for table in engine.names().tables.values().filter(|_| !replicas.is_empty()) {
        let (count, shards) =
            (table.serving_shards(), serving.remove(&table.id()).unwrap_or_default());
        unavailable(
            [table.name()],
            count.saturating_sub(BTreeSet::from_iter(&shards).len() as u32).into(),
        );
        let wanted = count * table.schema().replicas;
        missing([table.name()], wanted.saturating_sub(shards.len() as u32).into());
    }
}

fn flag(is_so: bool) -> f64 {
    f64::from(u8::from(is_so))
}

fn of_backups(scrape: &mut Scrape, engine: &Engine) {
    let mut gauge = |name, help| scrape.gauge(name, ["url"], help);
    let age = gauge("keelstore_backup_age_seconds", "How long ago a folder got its last backup");
    let schedule =
        gauge("keelstore_backup_schedule_seconds", "How often a folder should get a backup");
    for backup in engine.backups() {
        let url = backup.url.as_str();
        age([url], (engine.now().0 - backup.record.last_at.0).max(0) as f64 / 1e6);
        backup.record.schedule.into_iter().for_each(|it| schedule([url], it.as_secs_f64()));
    }
}

fn of_sinks(scrape: &mut Scrape, sinks: &[SinkStatus], now: Micros) {
    let mut gauge = |name, help| scrape.gauge(name, ["sink"], help);
    let lag = gauge("keelstore_sink_lag_seconds", "How far a sink's target is behind its table");
    let interval = gauge("keelstore_sink_interval_seconds", "How often a sink should deliver");
    let failed = gauge("keelstore_sink_failed", "1 if a sink has stopped at an error");
    let retrying = gauge("keelstore_sink_retrying", "1 if a sink is waiting out an outage");
    for sink in sinks {
        let name = [sink.name.as_str()];
        sink.lag_seconds(now).into_iter().for_each(|seconds| lag(name, seconds));
        interval(name, sink.record.interval.as_secs_f64());
        failed(name, flag(sink.state() == "failed"));
        retrying(name, flag(sink.state() == "retrying"));
    }
}

fn of_mirrors(scrape: &mut Scrape, mirrors: &[MirrorStatus], now: Micros) {
    let mut gauge = |name, help| scrape.gauge(name, ["mirror"], help);
    let lag = gauge("keelstore_mirror_lag_seconds", "How far a mirror is behind its source");
    let retained = gauge(
        "keelstore_mirror_retained_bytes",
        "The log that the source keeps for a mirror's slot",
    );
    let failed = gauge("keelstore_mirror_failed", "1 if a mirror has stopped at an error");
    let retrying = gauge("keelstore_mirror_retrying", "1 if a mirror is waiting out an outage");
    let tables = scrape.gauge(
        "keelstore_mirror_tables",
        ["mirror", "state"],
        "A mirror's tables in each state",
    );
    for mirror in mirrors {
        let name = mirror.record.name.as_str();
        mirror.lag_seconds(now).into_iter().for_each(|seconds| lag([name], seconds));
        mirror.slot.iter().for_each(|slot| retained([name], slot.retained_bytes as f64));
        failed([name], flag(mirror.state() == "failed"));
        retrying([name], flag(mirror.outage.is_some()));
        for state in ["copying", "catching up", "following", "stopped"] {
            tables(
                [name, state],
                mirror.tables.iter().filter(|it| it.state() == state).count() as f64,
            );
        }
    }
}

/// Adds the table metrics, which cover only this node's writes and replicas.
fn of_tables(scrape: &mut Scrape, engine: &Engine) {
    type Gauge = (&'static str, &'static str, fn(&TableMetrics) -> f64);
    const GAUGES: [Gauge; 7] = [
        ("keelstore_fold_backlog_bytes", "Bytes that are committed and not yet applied", |it| {
            it.backlog_bytes as f64
        }),
        ("keelstore_flush_debt_bytes", "Rows in memory", |it| it.unflushed_bytes as f64),
        (
            "keelstore_flush_debt_seconds",
            "The age of the oldest change that no checkpoint has",
            |it| it.unflushed_age.as_secs_f64(),
        ),
        ("keelstore_compaction_debt_bytes", "Segments that are due to be rewritten", |it| {
            it.compaction_debt_bytes as f64
        }),
        ("keelstore_segments", "The number of segments", |it| it.segments as f64),
        ("keelstore_segment_bytes", "The size of the segments", |it| it.segment_bytes as f64),
        ("keelstore_rollup_bytes", "The size of the rollups of live views", |it| {
            it.rollup_bytes as f64
        }),
    ];
    let gauges = GAUGES.map(|(name, help, of)| (scrape.gauge(name, ["table"], help), of));
    let help = "Events that were written, rejected, or dropped as late or too old";
    let events = scrape.counter("keelstore_events_total", ["table", "outcome"], help);
    let help = "Flushes and compactions that have failed";
    let failures = scrape.counter("keelstore_checkpoint_failures_total", ["table"], help);
    for (name, table) in &engine.names().tables {
        let metrics = table.metrics();
        gauges.iter().for_each(|(set, of)| set([name], of(&metrics)));
        events([name, "written"], metrics.counters.written);
        events([name, "rejected"], metrics.counters.rejected);
        events([name, "dropped"], metrics.counters.dropped);
        failures([name], metrics.counters.failed_checkpoints);
    }
}

fn of_the_cache(scrape: &mut Scrape, engine: &Engine) {
    let cache = engine.cache();
    scrape.gauge("keelstore_cache_bytes", [], "The disk space that the cache takes")(
        [],
        cache.bytes as f64,
    );
    scrape.gauge("keelstore_cache_limit_bytes", [], "The most that it may take now")(
        [],
        cache.bytes_max as f64,
    );
    for (name, help, count) in [
        (
            "keelstore_cache_evicted_bytes_total",
            "Bytes that the cache has evicted",
            cache.evicted_bytes,
        ),
        (
            "keelstore_cache_fetches_total",
            "Requests to the store for what the cache lacked",
            cache.fetches,
        ),
        ("keelstore_cache_fetched_bytes_total", "The bytes of those requests", cache.fetched_bytes),
    ] {
        scrape.counter(name, [], help)([], count);
    }
}

fn of_the_process(scrape: &mut Scrape, engine: &Engine) {
    let memory = engine.memory();
    let used =
        scrape.gauge("keelstore_memory_bytes", ["use"], "What the memory budget is used for");
    for (name, by) in [
        ("rows", MemoryUse::Rows),
        ("index", MemoryUse::Index),
        ("segments", MemoryUse::Segments),
        ("rollups", MemoryUse::Rollups),
        ("writes", MemoryUse::Writes),
        ("requests", MemoryUse::Requests),
        ("queries", MemoryUse::Queries),
    ] {
        used([name], memory.used(by) as f64);
    }
    let (mut system, own) = (System::new(), Pid::from_u32(std::process::id()));
    let only_memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, only_memory);
    for (name, help, bytes) in [
        ("keelstore_memory_budget_bytes", "The budget of --memory", Some(memory.limit())),
        (
            "process_resident_memory_bytes",
            "Resident memory, mapped segments included",
            system.process(own).map(|process| process.memory()),
        ),
        (
            "keelstore_disk_free_bytes",
            "Free on the disk of --data",
            engine.world().cache.free_bytes().ok(),
        ),
    ] {
        let gauge = scrape.gauge(name, [], help);
        bytes.into_iter().for_each(|bytes| gauge([], bytes as f64));
    }
    let version = scrape.gauge("keelstore_build_info", ["version"], "Always 1");
    version([env!("CARGO_PKG_VERSION")], 1.0);
}
