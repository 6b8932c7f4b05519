//! A simulated server process, from its start to its crash, and how its calls reach the world.
//!
//! A call's effect runs in its own task, so it happens even if the caller has given up or died. A
//! frozen process sends and receives nothing until it wakes, and a dead process never does again.
//! Their timers still run, but nothing that they do is visible from outside.

mod backups;
mod cache;
mod catalog;
mod database;
mod files;
mod peers;
mod producer;
mod store;
mod stream;

use std::fmt::Debug;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use keelstore_catalog::{FormatVersion, SourceDefinition};
use keelstore_core::{
    Clock, Error, ErrorKind, IndexExpression, IndexExpressions, Micros, Pool, Random, Result,
    Schema, TableDefinition,
};
use keelstore_engine::{Engine, Keyring, Member, Transforms, World};
use keelstore_formats::Transform;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::breakpoint::Breakpoints;
use crate::faults::{Blow, Journey, Moment};
use crate::run::{note, reach_if};
use crate::world::EPOCH;
use crate::{Breakpoint, Call, Cut, Fate, Files, Rare, Sim};

pub struct Process {
    pub(crate) id: u32,
    pub(crate) sim: Arc<Sim>,
    /// The node's name, if the process is part of a cluster. The name is also its address.
    pub name: Option<String>,
    /// The newest format version that this process's binary supports.
    pub newest_format: FormatVersion,
    pub(crate) engine: OnceLock<Weak<Engine>>,
    /// The tasks that are answering requests from other nodes.
    answers: Mutex<JoinSet<()>>,
    /// The machine's cache, which the next process on that machine inherits.
    pub cache: Arc<Files>,
    inodes: Mutex<cache::Inodes>,
    this: Weak<Self>,
    breakpoints: Breakpoints,
    /// Counts the calls in flight that will inject a `Blow`: each holds a clone.
    blows: Arc<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_dead: bool,
    frozen_until: Option<Instant>,
    cut: Option<(Cut, Instant)>,
    clock_offset_micros: i64,
    clock_is_stopped: bool,
}

impl Process {
    pub(crate) fn new(sim: Arc<Sim>, name: Option<String>, cache: Arc<Files>) -> Arc<Self> {
        let (id, (engine, answers, breakpoints, blows, state)) =
            (sim.next_process_id(), Default::default());
        note(|| format!("p{id} starts as {name:?}"));
        let process = Arc::new_cyclic(|this| {
            let (this, newest_format) = (this.clone(), sim.installed());
            Self {
                id,
                sim,
                name,
                newest_format,
                engine,
                answers,
                cache,
                inodes: Mutex::default(),
                this,
                breakpoints,
                blows,
                state,
            }
        });
        let listening = process.name.iter().map(|name| (name.clone(), process.this.clone()));
        process.sim.addresses.lock().extend(listening);
        process.sim.processes.lock().push(process.this.clone());
        process
    }

    fn this(&self) -> Arc<Self> {
        self.this.upgrade().expect("it is only ever in an Arc")
    }

    pub fn world(&self) -> World {
        let member = |name: String| Member { address: name.clone(), name, peers: self.this() };
        World {
            member: self.name.clone().map(member),
            catalog: self.this(),
            store: self.this(),
            cache: self.this(),
            streams: self.this(),
            databases: self.this(),
            locations: self.this(),
            transforms: self.this(),
            servers: self.this(),
            keyring: Keyring::new(b"simulated", None),
            clock: self.this(),
            random: self.this(),
            pool: self.this(),
        }
    }

    /// Sets a breakpoint on the process's next call of this kind, which then ends with `fate`.
    pub fn break_at(&self, call: Call, fate: Fate) -> Breakpoint {
        self.breakpoints.add(call, fate)
    }

    pub fn crash(&self) {
        note(|| format!("p{} is dead", self.id));
        self.state.lock().is_dead = true;
        self.answers.lock().abort_all();
    }

    pub fn freeze(&self, span: Duration) {
        self.state.lock().frozen_until = Some(Instant::now() + span);
    }

    pub fn partition(&self, cut: Cut, span: Duration) {
        self.state.lock().cut = Some((cut, Instant::now() + span));
    }

    fn cut(&self) -> Option<Cut> {
        self.state.lock().cut.filter(|(_, until)| *until > Instant::now()).map(|(cut, _)| cut)
    }

    pub fn move_clock(&self, micros: i64) {
        self.sim.oracle.lock().clock_has_jumped = true;
        self.state.lock().clock_offset_micros += micros;
    }

    /// Stops the process's clock: from now on it shows the time at which the run began.
    pub fn stop_clock(&self) {
        self.state.lock().clock_is_stopped = true;
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.state.lock().is_dead
    }

    pub(crate) fn frozen_until(&self) -> Option<Instant> {
        self.state.lock().frozen_until.filter(|until| *until > Instant::now())
    }

    /// Whether the process is neither frozen nor partitioned, and no call in flight will crash or
    /// freeze it.
    pub(crate) fn is_calm(&self) -> bool {
        self.frozen_until().is_none() && self.cut().is_none() && Arc::strong_count(&self.blows) == 1
    }

    pub(crate) fn was_frozen(&self) -> bool {
        self.state.lock().frozen_until.is_some()
    }

    async fn running(&self) {
        while let Some(until) = self.frozen_until() {
            sleep_until(until).await;
        }
        if self.is_dead() {
            std::future::pending().await
        }
    }

    /// Injects the call's `Blow` if it is due at this moment, then waits until the process runs.
    async fn pass(&self, moment: Moment, journey: &Journey) {
        if let Some((_, blow)) = journey.blow.filter(|(at, _)| *at == moment) {
            note(|| format!("p{} {blow:?} {moment:?}", self.id));
            match blow {
                Blow::Crash => self.crash(),
                Blow::Freeze(span) => self.freeze(span),
                Blow::FullDisk(span) => self.sim.fill_disk(span),
                Blow::Partition(cut, span) => self.partition(cut, span),
                Blow::ClockJump { micros } => self.move_clock(micros),
            }
        }
        self.running().await;
    }

    /// Makes one call to the world, with its delays and faults. `doubt` is the kind of error to
    /// return when the caller cannot know whether the call took effect.
    async fn call<T: Send + 'static>(
        &self,
        call: Call,
        doubt: ErrorKind,
        about: impl Debug + Send + 'static,
        effect: impl FnOnce(&Sim) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.running().await;
        let (mut journey, paused) = (self.sim.journey(call), self.breakpoints.take(call));
        journey.fate = paused.as_ref().map_or(journey.fate, |paused| paused.fate);
        let _blow = journey.blow.map(|_| self.blows.clone());
        self.pass(Moment::BeforeSending, &journey).await;

        if self.cut().is_some_and(|cut| cut.stops(call)) {
            sleep(Duration::from_secs(1)).await;
            journey.fate = Fate::Lost;
        }
        self.sim.expect_landing(journey.out.span());
        let (this, fate) = (self.this(), journey.fate);
        let landing = tokio::spawn(async move {
            journey.out.pass().await;
            if let Some(paused) = paused {
                paused.wait().await;
            }
            let result = match fate {
                Fate::Refused | Fate::Lost => Err(Error::unavailable("the call failed")),
                _ => effect(&this.sim).inspect(|_| this.count_landing(call, fate)),
            };
            let error = result.as_ref().err();
            note(|| format!("p{} {call:?} {about:?}: {fate:?} {error:?}", this.id));
            result
        });
        self.pass(Moment::InFlight, &journey).await;

        let doubt = || Err(Error::new(doubt, "the call timed out"));
        let result = match fate {
            Fate::Lost | Fate::Late => doubt(),
            Fate::AnswerLost => landing.await.map_or_else(|_| doubt(), |_| doubt()),
            Fate::Answered | Fate::Refused => landing.await.unwrap_or_else(|_| doubt()),
        };
        journey.back.pass().await;
        self.pass(Moment::AfterTheEffect, &journey).await;
        result
    }

    fn count_landing(&self, call: Call, fate: Fate) {
        reach_if(call == Call::Commit && fate == Fate::Late, Rare::CommitLandedAfterItsTimeout);
        let rare = match call {
            Call::Commit => Rare::CommitLandedAfterItsCallerDied,
            Call::CheckpointCommit => Rare::CheckpointLandedAfterItsCallerDied,
            Call::Put => Rare::FileLandedAfterItsCallerDied,
            _ => return,
        };
        reach_if(self.is_dead(), rare);
    }
}

#[async_trait]
impl Transforms for Process {
    async fn compile(&self, _: &SourceDefinition, _: &Arc<Schema>) -> Result<Arc<dyn Transform>> {
        unreachable!("a transform needs DataFusion")
    }
}

impl IndexExpressions for Process {
    fn evaluate(
        &self,
        _: &TableDefinition,
        _: &IndexExpression,
        _: Vec<ArrayRef>,
    ) -> Result<ArrayRef> {
        unreachable!("an expression needs DataFusion")
    }
}

impl Clock for Process {
    fn now(&self) -> Micros {
        let state = self.state.lock();
        if state.clock_is_stopped {
            EPOCH
        } else {
            Micros(self.sim.true_time().0 + state.clock_offset_micros)
        }
    }
}

impl Random for Process {
    fn next(&self) -> u64 {
        self.sim.random.lock().u64(..)
    }
}

/// Each job is a task that starts after a seeded delay, so jobs overtake each other as threads do.
impl Pool for Process {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        let (this, journey) = (self.this(), self.sim.journey(Call::Job));
        let (paused, blow) =
            (self.breakpoints.take(Call::Job), journey.blow.map(|_| self.blows.clone()));
        tokio::spawn(async move {
            let _blow = blow;
            journey.out.pass().await;
            if let Some(paused) = paused {
                paused.wait().await;
            }
            this.pass(Moment::BeforeSending, &journey).await;
            job();
            this.pass(Moment::AfterTheEffect, &journey).await;
        });
    }

    fn parallelism(&self) -> usize {
        4
    }
}
