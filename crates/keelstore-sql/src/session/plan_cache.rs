//! Keeps the direct plans of queries that come again, and answers from them.
//!
//! A plan is kept under the query's [`Template`], the types of its values, the current role, and the settings that
//! change a meaning. Any change of a definition, a privilege or a user empties the cache.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hashlink::LruCache;
use keelstore_core::Micros;
use keelstore_engine::Names;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::Sql;
use crate::client::{Client, Transaction};
use crate::common::action::Action;
use crate::exec::direct::{DirectPlan, Values};
use crate::exec::{plan, with_schema};
use crate::parser::{Filled, Params, Statement, Template, without_literals};

/// The longest that a run waits for its table. The query is then planned as usual, so that it is listed in
/// `system.queries` and can be cancelled.
const WAIT_MAX: Duration = Duration::from_millis(50);
/// A plan whose run has taken this long is not used for a while, because it keeps its thread from other work.
const SLOW: Duration = Duration::from_millis(100);
const RUNS_SKIPPED_IF_SLOW: u32 = 100;
/// An estimate of the memory that a plan takes for each of its terms.
const BYTES_PER_TERM: usize = 256;

struct Cached {
    plan: DirectPlan,
    schema: SchemaRef,
    runs_to_skip: AtomicU32,
    /// Its text in the query log.
    shown: Arc<str>,
}

#[derive(Clone)]
enum Entry {
    /// Most texts come only once, so a plan is made the second time.
    Seen,
    NotDirect,
    Planned(Arc<Cached>),
}

pub(super) struct PlanCache {
    entries: Mutex<Entries>,
    bytes_max: usize,
}

struct Entries {
    /// The definitions that the plans were made with.
    names: Weak<Names>,
    /// Each entry comes with its size.
    by_key: LruCache<Vec<u8>, (Entry, usize)>,
    bytes: usize,
}

impl PlanCache {
    pub fn new(memory_bytes: u64) -> Self {
        let entries = Entries { names: Weak::new(), by_key: LruCache::new_unbounded(), bytes: 0 };
        Self {
            entries: Mutex::new(entries),
            bytes_max: (memory_bytes / 64).clamp(4 << 20, 64 << 20) as usize,
        }
    }

    fn get(&self, names: &Arc<Names>, key: &[u8]) -> Option<Entry> {
        let mut entries = self.entries.lock();
        (entries.names.as_ptr() == Arc::as_ptr(names))
            .then(|| Some(entries.by_key.get(key)?.0.clone()))?
    }

    fn insert(&self, names: &Arc<Names>, key: Vec<u8>, entry: Entry, terms: u64) {
        let (entries, bytes) =
            (&mut *self.entries.lock(), key.len() + BYTES_PER_TERM * (terms as usize + 1));
        if entries.names.as_ptr() != Arc::as_ptr(names) {
            (entries.names, entries.bytes) = (Arc::downgrade(names), 0);
            entries.by_key.clear();
        }
        entries.bytes += bytes;
        entries.bytes -= entries.by_key.insert(key, (entry, bytes)).map_or(0, |old| old.1);
        while entries.bytes > self.bytes_max
            && let Some((_, (_, bytes))) = entries.by_key.remove_lru()
        {
            entries.bytes -= bytes;
        }
    }
}

fn key_of(client: &Client, filled: &Filled) -> Vec<u8> {
    let mut key = Vec::with_capacity(256);
    filled.write_key(&mut key);
    client.write_meanings(&mut key);
    key
}

impl Sql {
    /// Returns the whole result of a query, if it has a cached plan and turns out to be small. That takes
    /// little processor time, so any thread may call this. After `None`, call [`Self::execute`].
    pub async fn answer_directly(&self, client: &Arc<Client>, sql: &str) -> Option<RecordBatch> {
        self.answer(client, &Template::of(sql)?, Params::NONE, false).await
    }

    /// With `may_plan`, it also fills the cache.
    pub(super) async fn answer(
        &self,
        client: &Arc<Client>,
        template: &Template,
        params: Params<'_>,
        may_plan: bool,
    ) -> Option<RecordBatch> {
        let (filled, names) = (template.fill(params)?, self.engine.names());
        let (key, mut transaction) = (key_of(client, &filled), client.transaction.lock().await);
        if transaction.work.changes_definitions() {
            return None;
        }
        let cached = match self.plans.get(&names, &key) {
            Some(Entry::Planned(cached)) => cached,
            Some(Entry::NotDirect) => return None,
            _ if !may_plan => return None,
            None => {
                self.plans.insert(&names, key, Entry::Seen, 0);
                return None;
            }
            Some(Entry::Seen) => {
                let (cached, terms) = self.plan_directly(client, &names, &filled).unzip();
                self.plans.insert(
                    &names,
                    key,
                    cached.clone().map_or(Entry::NotDirect, Entry::Planned),
                    terms.unwrap_or(0),
                );
                cached?
            }
        };
        if cached
            .runs_to_skip
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| it.checked_sub(1))
            .is_ok()
        {
            return None;
        }
        let _turn = client.try_turn()?;
        let (timer, started, now) =
            (Action::Query.start_timer(), Instant::now(), self.engine.now());
        let run = self.run_cached(client, &mut transaction, (&cached, &names), (&filled, now));
        let rows = timeout(WAIT_MAX, run).await.ok().flatten();
        let (duration, logs) = (started.elapsed(), &self.shared.logs);
        if duration > SLOW {
            cached.runs_to_skip.store(RUNS_SKIPPED_IF_SLOW, Ordering::Relaxed);
        }
        match &rows {
            None => _ = timer.stop_and_discard(),
            Some(rows) if logs.keeps_queries() => {
                let size = (rows.num_rows() as u64, keelstore_formats::plain_bytes(rows) as u64);
                logs.add_query(client.query_entry(cached.shown.clone(), (now, duration), size));
            }
            Some(_) => {}
        }
        rows
    }

    fn plan_directly(
        &self,
        client: &Arc<Client>,
        names: &Arc<Names>,
        filled: &Filled,
    ) -> Option<(Arc<Cached>, u64)> {
        client.authorize(Action::Query).ok()?;
        let (Statement::Query(query), ..) =
            self.parse(&filled.generic_text(), Params::Open).ok()?
        else {
            return None;
        };
        let mut planner = self.sources(client, names.clone()).planner(Default::default());
        // The plan outlives the client, so it may not call a function that reads the session.
        planner.context.catalog = None;
        let mut binder = planner.binder();
        binder.is_generic = true;
        let bound =
            binder.statement(&query, client.presentation()).ok().filter(|_| !binder.reads_clock)?;
        let (terms, plan) =
            (plan::plan_size(&bound.steps), DirectPlan::new(bound.steps, &self.session)?);
        let shown = without_literals(&filled.text_to_log(), Some(Action::Query)).into();
        Some((
            Arc::new(Cached { plan, schema: bound.schema, runs_to_skip: 0.into(), shown }),
            terms,
        ))
    }

    async fn run_cached(
        &self,
        client: &Client,
        transaction: &mut Transaction,
        (cached, names): (&Cached, &Arc<Names>),
        (filled, now): (&Filled<'_>, Micros),
    ) -> Option<RecordBatch> {
        if self.cluster.is_some() {
            self.engine
                .refresh()
                .await
                .ok()
                .filter(|()| Arc::ptr_eq(&self.engine.names(), names))?;
        }
        client
            .authorize(Action::Query)
            .and_then(|()| transaction.admit(client, Action::Query))
            .ok()?;
        transaction.start_statement(client, Action::Query);
        let (work, table) = (&transaction.work, cached.plan.table());
        (!work.is_repeatable() && !work.has_changed(table.id())).then_some(())?;
        let setting = |name: &str| Some(client.settings.lock().get(name).ok()?.1.to_owned());
        let values = Values { params: &filled.values, now: now.0, setting: &setting };
        let rows = cached.plan.run(&values, |rows| work.note_local_read(table, rows)).await?;
        with_schema(&rows, &cached.schema).ok()
    }
}
