//! One run: a runtime in paused time, its trace, and the first thing that went wrong.
//!
//! A run has its own thread, so its record is thread-local. The record also receives the engine's
//! log and every panic, including those that the engine catches and survives.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tracing::field::Field;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::{Rare, Sim};

/// A run that takes longer than this in simulated time is stuck.
const DURATION_MAX: Duration = Duration::from_hours(2);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct RunOutcome {
    pub failure: Option<String>,
    pub reached: BTreeMap<Rare, u64>,
    /// The trace up to the failure. It is empty unless tracing was requested.
    pub trace: Vec<String>,
}

struct Record {
    outcome: RunOutcome,
    is_traced: bool,
    started: Instant,
    on_failure: Option<oneshot::Sender<()>>,
}

thread_local! {
    static RECORD: RefCell<Option<Record>> = const { RefCell::new(None) };
}

/// Adds a line to the trace.
pub(crate) fn note(line: impl FnOnce() -> String) {
    let started = RECORD.with_borrow(|record| {
        let record = record.as_ref().filter(|record| record.is_traced)?;
        record.outcome.failure.is_none().then_some(record.started)
    });
    if let Some(started) = started {
        let line = format!("{:9.3} {}", started.elapsed().as_secs_f64(), line());
        RECORD.with_borrow_mut(|record| record.as_mut().map(|r| r.outcome.trace.push(line)));
    }
}

pub(crate) fn reach(rare: Rare) {
    reach_if(true, rare);
}

pub(crate) fn reach_if(is_reached: bool, rare: Rare) {
    RECORD.with_borrow_mut(|record| {
        if let Some(record) = record.as_mut().filter(|_| is_reached) {
            *record.outcome.reached.entry(rare).or_default() += 1;
        }
    });
}

/// Fails the current run, unless it has failed already. Returns whether this thread has a run.
fn fail(failure: String) -> bool {
    RECORD.with_borrow_mut(|record| {
        let Some(record) = record else { return false };
        if let Some(on_failure) = record.on_failure.take() {
            record.outcome.failure = Some(failure);
            let _ = on_failure.send(());
        }
        true
    })
}

struct EngineLog;

impl<S: tracing::Subscriber> Layer<S> for EngineLog {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                let message = format!("{value:?}");
                Rare::logged_as(&message).into_iter().for_each(reach);
            }
            let _ = write!(line, " {value:?}");
        });
        note(|| format!("log:{line}"));
    }
}

fn listen() {
    let subscriber = tracing_subscriber::registry().with(EngineLog);
    tracing::subscriber::set_global_default(subscriber).expect("nothing else reads the log");
    let elsewhere = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map_or_else(String::new, ToString::to_string);
        if !fail(format!("{} (at {place})", panic.payload_as_str().unwrap_or("a panic"))) {
            elsewhere(panic);
        }
    }));
}

/// Runs a script in a new world, until it ends or anything panics.
pub fn simulate(seed: u64, is_traced: bool, script: impl AsyncFnOnce(Arc<Sim>)) -> RunOutcome {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(listen);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().expect("it needs no resource");
    let run = async {
        let (on_failure, failed) = oneshot::channel();
        let (outcome, started) = (RunOutcome::default(), Instant::now());
        RECORD.set(Some(Record { outcome, is_traced, started, on_failure: Some(on_failure) }));
        tokio::select! {
            biased;
            _ = failed => {}
            () = script(Sim::new(seed)) => {}
            () = sleep(DURATION_MAX) => panic!("the run is stuck"),
        }
    };
    let _ = panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(run)));
    RECORD.take().expect("the run has started").outcome
}
