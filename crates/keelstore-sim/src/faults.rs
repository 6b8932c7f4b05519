//! The faults that a call can meet, and the random choice between them.

use std::time::Duration;

use fastrand::Rng;

use crate::workload::pick;

/// The kinds of call that a process makes to the simulated world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Commit,
    CheckpointCommit,
    /// A catalog transaction that writes, other than the two kinds of commit.
    CatalogChange,
    ReadCatalog,
    Heartbeat,
    Put,
    Get,
    Delete,
    List,
    Fetch,
    /// A request to a broker, other than a fetch.
    AskBroker,
    /// A step of a sink's transaction.
    Produce,
    AskPeer,
    /// A request to another deployment, or to a mirror's source.
    AskServer,
    /// A job for the thread pool.
    Job,
}

impl Call {
    /// Whether the call needs free disk space.
    pub(crate) fn writes(self) -> bool {
        matches!(
            self,
            Self::Commit | Self::CheckpointCommit | Self::CatalogChange | Self::Put | Self::Produce
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    ErrorBefore,
    ErrorAfter,
    Timeout,
    Delay,
    Crash,
    Freeze,
    FullDisk,
    ClockJump,
    Reorder,
    Partition,
}

/// How a call ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Answered,
    /// The call fails, and has no effect.
    Refused,
    /// The call takes effect, but the caller gets an error.
    AnswerLost,
    /// The caller gets an error that leaves the outcome unknown, and the call has no effect.
    Lost,
    /// The caller gets an error that leaves the outcome unknown, and the call takes effect later.
    Late,
}

/// A fault that hits a process, or its machine, during a call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Blow {
    Crash,
    Freeze(Duration),
    FullDisk(Duration),
    ClockJump { micros: i64 },
    Partition(Cut, Duration),
}

/// What a network partition stops a process from reaching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    Peers,
    /// The processes whose ids are odd, or those whose ids are even.
    HalfThePeers {
        odd: bool,
    },
    Catalog,
    Store,
    Everything,
}

impl Cut {
    pub(crate) fn choose(random: &mut Rng) -> Self {
        let half = Self::HalfThePeers { odd: random.bool() };
        pick(random, &[Self::Peers, half, Self::Catalog, Self::Store, Self::Everything])
    }

    pub(crate) fn stops(self, call: Call) -> bool {
        use Call::*;
        match call {
            Commit | CheckpointCommit | CatalogChange | ReadCatalog | Heartbeat => {
                matches!(self, Self::Catalog | Self::Everything)
            }
            Put | Get | Delete | List => matches!(self, Self::Store | Self::Everything),
            Fetch | AskBroker | Produce | AskServer => self == Self::Everything,
            AskPeer | Job => false,
        }
    }

    pub(crate) fn hides(self, process: u32) -> bool {
        [Self::Peers, Self::Everything, Self::HalfThePeers { odd: process % 2 == 1 }]
            .contains(&self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    BeforeSending,
    InFlight,
    AfterTheEffect,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Journey {
    pub out: Lag,
    pub fate: Fate,
    pub back: Lag,
    pub blow: Option<(Moment, Blow)>,
}

/// A delay during which other tasks run. Timers count whole milliseconds, so shorter delays are
/// expressed as a number of yields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lag {
    millis: u64,
    yields: u8,
}

impl Lag {
    pub fn span(self) -> Duration {
        Duration::from_millis(self.millis)
    }

    pub async fn pass(self) {
        if self.millis > 0 {
            tokio::time::sleep(self.span()).await;
        }
        for _ in 0..self.yields {
            tokio::task::yield_now().await;
        }
    }
}

const LAG_MILLIS_MAX: u64 = 20_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Faults {
    pub on: Vec<Fault>,
    /// How many of every thousand writing calls meet a fault.
    pub per_mille: u32,
}

impl Faults {
    pub fn choose(random: &mut Rng) -> Self {
        use Fault::*;
        let all = [
            ErrorBefore,
            ErrorAfter,
            Timeout,
            Delay,
            Crash,
            Freeze,
            FullDisk,
            ClockJump,
            Reorder,
            Partition,
        ];
        // Enable only some kinds of fault. With all of them at once they mask each other, and the
        // run reaches fewer deep states.
        let of_four = pick(random, &[0, 1, 1, 1, 2, 2, 2, 3, 3, 4]);
        let on = all.into_iter().filter(|_| random.u8(..4) < of_four).collect();
        Self { on, per_mille: pick(random, &[30, 80, 200]) }
    }

    /// Draws the fault for one call, if any. Calls that only read or compute fail ten times less
    /// often: they are the majority, and would otherwise take most of the faults.
    fn draw(&self, random: &mut Rng, writes: bool) -> Option<Fault> {
        let strikes = random.u32(..if writes { 1000 } else { 10_000 }) < self.per_mille;
        random.choice(&self.on).copied().filter(|_| strikes)
    }

    /// Whether an operation on the local cache fails.
    pub fn fails_cache(&self, random: &mut Rng) -> bool {
        matches!(self.draw(random, false), Some(Fault::ErrorBefore | Fault::ErrorAfter))
    }

    pub fn journey(&self, random: &mut Rng, call: Call) -> Journey {
        let usual = |random: &mut Rng| Lag {
            millis: pick(random, &[0, 0, 0, 0, 1, 1, 3]),
            yields: pick(random, &[0, 0, 1, 3]),
        };
        // The random shift makes delays of milliseconds as likely as delays of seconds.
        let long = |random: &mut Rng| Lag {
            millis: random.u64(1..=LAG_MILLIS_MAX) >> random.u8(..12),
            yields: 0,
        };
        let seconds = |random: &mut Rng, most| Duration::from_secs(random.u64(1..=most));
        let mut journey =
            Journey { out: usual(random), fate: Fate::Answered, back: usual(random), blow: None };
        let moments = [Moment::BeforeSending, Moment::InFlight, Moment::AfterTheEffect];
        let (moment, can_fail) = (pick(random, &moments), call != Call::Job);
        let mut blow = None;
        match self.draw(random, call.writes()) {
            Some(Fault::ErrorBefore) if can_fail => journey.fate = Fate::Refused,
            Some(Fault::ErrorAfter) if can_fail => journey.fate = Fate::AnswerLost,
            Some(Fault::Timeout) if can_fail => {
                journey.fate = pick(random, &[Fate::Lost, Fate::Late, Fate::Late]);
                journey.out = long(random);
            }
            Some(Fault::Delay) if random.bool() => journey.out = long(random),
            Some(Fault::Delay) => journey.back = long(random),
            Some(Fault::Crash) => {
                blow = Some(Blow::Crash);
                if moment == Moment::InFlight {
                    journey.out = long(random);
                }
            }
            Some(Fault::Freeze) => blow = Some(Blow::Freeze(seconds(random, 30))),
            Some(Fault::FullDisk) => blow = Some(Blow::FullDisk(seconds(random, 3))),
            Some(Fault::ClockJump) => {
                let seconds = pick(random, &[1, 60, 100_000, 200_000]) * pick(random, &[-1, 1]);
                blow = Some(Blow::ClockJump { micros: seconds * 1_000_000 });
            }
            Some(Fault::Partition) => {
                blow = Some(Blow::Partition(Cut::choose(random), seconds(random, 8)))
            }
            _ => {}
        }
        Journey { blow: blow.map(|blow| (moment, blow)), ..journey }
    }
}
