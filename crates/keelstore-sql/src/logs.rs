//! The query log and the audit log. Each node writes its own entries to the store, where every node reads them.
//!
//! Adding an entry only appends it to a list in memory. So a crash loses the last seconds, and a store that is down
//! never holds a statement up.

mod entries;
mod files;
mod journal;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use keelstore_core::Micros;
use keelstore_engine::Engine;
use parking_lot::Mutex;
use prometheus::{IntCounterVec, Opts};

pub(crate) use entries::{AuditEntry, Entry, Event, QueryEntry};
pub(crate) use journal::Journal;

/// A user who sends a password or a token with each request is logged in once in this time, for each address.
const LOGIN_SPAN: Duration = Duration::from_mins(10);
/// In that time, any more events of one kind by one user at one address are a flood.
const EVENTS_MAX: u32 = 1000;
const CALLERS_MAX: usize = 100_000;
const SLOW: Duration = Duration::from_millis(100);

pub static DROPPED_LOG_ENTRIES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Entries that the query log or the audit log could not keep";
    let options = Opts::new("keelstore_log_entries_dropped_total", help);
    let all = IntCounterVec::new(options, &["log"]).expect("it is valid");
    [QueryEntry::LOG, AuditEntry::LOG].iter().for_each(|log| drop(all.with_label_values(&[log])));
    all
});

/// A time of zero turns a log off.
#[derive(Clone, Copy, Debug)]
pub struct LogRetention {
    pub queries: Duration,
    pub audit: Duration,
    /// The most that the files of one log take.
    pub bytes: u64,
}

/// A user's id, an address, and what has happened to them.
type Caller = (Option<u64>, Option<IpAddr>, Event);

pub(crate) struct Logs {
    /// The quick statements, and the slow ones. They are kept apart, so that the many cannot push out the few.
    pub queries: [Arc<Journal<QueryEntry>>; 2],
    /// Likewise the usual events, and those of floods.
    pub audit: [Arc<Journal<AuditEntry>>; 2],
    /// When each count began, and the count.
    counts: Mutex<HashMap<Caller, (Micros, u32)>>,
}

impl Logs {
    pub fn new(engine: &Arc<Engine>, LogRetention { queries, audit, bytes }: LogRetention) -> Self {
        Self {
            queries: ["logs/quick_queries", "logs/slow_queries"]
                .map(|folder| Journal::new(engine, folder, queries, bytes / 2).into()),
            audit: ["logs/audit", "logs/audit_floods"]
                .map(|folder| Journal::new(engine, folder, audit, bytes / 2).into()),
            counts: Mutex::default(),
        }
    }

    pub fn keeps_queries(&self) -> bool {
        self.queries[0].is_on()
    }

    pub fn keeps_events(&self) -> bool {
        self.audit[0].is_on()
    }

    pub fn add_query(&self, entry: QueryEntry) {
        self.queries[usize::from(entry.duration >= SLOW)].add(entry);
    }

    fn count(&self, caller: Caller, now: Micros) -> u32 {
        let mut counts = self.counts.lock();
        if counts.len() == CALLERS_MAX {
            counts.clear();
        }
        let (since, count) = counts.entry(caller).or_insert((now, 0));
        if *since < now.before(LOGIN_SPAN) {
            (*since, *count) = (now, 0);
        }
        *count = count.saturating_add(1);
        *count
    }

    /// Whether a request's login is the first of its kind for a while.
    pub fn is_new_login(&self, caller: Caller, now: Micros) -> bool {
        self.count(caller, now) == 1
    }

    pub fn add_audit(&self, user: Option<u64>, entry: AuditEntry) {
        let is_flood = self.count((user, entry.address, entry.event), entry.at) > EVENTS_MAX;
        self.audit[usize::from(is_flood)].add(entry);
    }
}
