//! One life of a server process, and the way that its calls take to the world.
//!
//! A call's effect is a task of its own, so it lands even if its caller has given up or died. A
//! frozen process sends nothing and hears nothing until it wakes; a dead one never again. Its
//! timers still run, but nothing that it does can be seen from outside.

mod backups;
mod cache;
mod catalog;
mod files;
mod peers;
mod store;
mod stream;

use std::fmt::Debug;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use keelstore_core::{Error, ErrorKind, Micros, Result, Schema};
use keelstore_engine::world::{Clock, Member, Pool, Random, Transforms};
use keelstore_engine::{Engine, SourceDefinition, World};
use keelstore_formats::Transform;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::faults::{Blow, Journey, Moment};
use crate::hold::Holds;
use crate::run::{note, reach_if};
use crate::world::EPOCH;
use crate::{Call, Cut, Fate, Files, Hold, Rare, Sim};

pub struct Process {
    pub(crate) id: u32,
    pub(crate) sim: Arc<Sim>,
    /// As a node of a cluster. It is also its address.
    pub name: Option<String>,
    pub(crate) engine: OnceLock<Weak<Engine>>,
    /// What it is answering other nodes.
    answers: Mutex<JoinSet<()>>,
    /// Its machine's, which the next process there inherits.
    pub cache: Arc<Files>,
    this: Weak<Self>,
    holds: Holds,
    /// Each call that brings a blow holds a clone.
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
        let (id, (engine, answers, holds, blows, state)) =
            (sim.next_process_id(), Default::default());
        note(|| format!("p{id} starts as {name:?}"));
        let process = Arc::new_cyclic(|this| {
            let this = this.clone();
            Self { id, sim, name, engine, answers, cache, this, holds, blows, state }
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
            locations: self.this(),
            transforms: self.this(),
            servers: self.this(),
            clock: self.this(),
            random: self.this(),
            pool: self.this(),
        }
    }

    /// Holds its next call of this kind, which then meets this fate.
    pub fn hold(&self, call: Call, fate: Fate) -> Hold {
        self.holds.add(call, fate)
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

    /// From now on its clock shows the time at which the run began.
    pub fn stop_clock(&self) {
        self.state.lock().clock_is_stopped = true;
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.state.lock().is_dead
    }

    pub(crate) fn frozen_until(&self) -> Option<Instant> {
        self.state.lock().frozen_until.filter(|until| *until > Instant::now())
    }

    /// Whether it runs, and no call that is under way will crash or freeze it.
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

    /// Deals the journey's blow if this is its moment, and goes on once the process runs.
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

    /// `doubt` is the kind of error that leaves open whether the call took effect.
    async fn call<T: Send + 'static>(
        &self,
        call: Call,
        doubt: ErrorKind,
        about: impl Debug + Send + 'static,
        effect: impl FnOnce(&Sim) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.running().await;
        let (mut journey, held) = (self.sim.journey(call), self.holds.take(call));
        journey.fate = held.as_ref().map_or(journey.fate, |held| held.fate);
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
            if let Some(held) = held {
                held.wait().await;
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
            Call::Publish => Rare::CheckpointLandedAfterItsCallerDied,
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

/// Each job is a task that starts after a seeded lag, so jobs overtake each other as threads do.
impl Pool for Process {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        let (this, journey) = (self.this(), self.sim.journey(Call::Job));
        let (held, blow) = (self.holds.take(Call::Job), journey.blow.map(|_| self.blows.clone()));
        tokio::spawn(async move {
            let _blow = blow;
            journey.out.pass().await;
            if let Some(held) = held {
                held.wait().await;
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
