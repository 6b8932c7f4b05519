//! Sends the same random calls to SQLite and to PostgreSQL, and compares every answer.
//!
//! The simulator runs only on SQLite. This test is what carries its findings over to PostgreSQL.

mod calls;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use keelstore_catalog::{
    Catalog, CatalogChange, CatalogTransaction, CounterStep, FormatVersion, HistoryFilter,
    NewCatalog, PostgresCatalog, SqliteCatalog,
};
use keelstore_core::{ColumnId, Position, Result, SourceId};
use tokio::runtime::Runtime;

use super::Threads;
use crate::support::postgresql::PostgreSQL;
use calls::Calls;

const SEEDS: u64 = 12;
const STEPS: usize = 400;

/// A fragment of each answer that some seed must produce. Otherwise the test would prove little.
const EXPECTED: [&str; 19] = [
    "Applied",
    "Repeated",
    "KeyReused",
    "Outdated",
    "Fenced",
    "StaleEpoch",
    "a later commit of this writer",
    "Refused(",
    "Unproven",
    "another checkpoint was published first",
    "the checkpoint took so long",
    "the table was dropped",
    "has moved on meanwhile",
    "needs format version 2",
    "Promoted",
    "the mirror changed meanwhile",
    "MirroredTable",
    "HistoryBase",
    "ArchivedLog",
];

struct Both {
    sqlite: SqliteCatalog,
    postgres: PostgresCatalog,
    seed: u64,
    reached: BTreeSet<&'static str>,
}

impl Both {
    /// Makes the call on both catalogs, checks that they agree, and returns their answer.
    async fn agree<T: Debug>(
        &mut self,
        about: impl Debug,
        call: impl AsyncFn(&dyn Catalog) -> Result<T>,
    ) -> Option<T> {
        let (first, second) = (call(&self.sqlite).await, call(&self.postgres).await);
        let shown = format!("{first:?}");
        assert_eq!(shown, format!("{second:?}"), "seed {}: {about:?}", self.seed);
        self.reached.extend(EXPECTED.into_iter().filter(|piece| shown.contains(piece)));
        first.ok()
    }

    /// Reads everything about one table, one source and one replication, which may not exist.
    async fn compare_reads(&mut self, calls: &mut Calls) {
        let (table, source, replication) = (calls.table(), calls.source(), calls.replication());
        let (after, (key, request)) = (Position(calls.random.u64(..4)), calls.key());
        self.agree("heads", async |it| it.heads().await).await;
        self.agree("head", async |it| it.head(table).await).await;
        self.agree("log", async |it| it.read_log(table, after).await).await;
        let step = CounterStep {
            floor: calls.random.i64(..),
            resets: calls.random.bool(),
            by: calls.random.i64(0..),
        };
        if self.sqlite.write_version() > FormatVersion::V1 {
            self.agree(step, async |it| it.step_counter(table, ColumnId(1), step).await).await;
            let mirror = SourceId(calls.random.u64(..2));
            self.agree("mirror", async |it| it.mirror_progress(mirror).await).await;
        }
        self.agree("state", async |it| it.table_state(table).await).await;
        for request in [Some(request), None] {
            self.agree("key", async |it| it.idempotent_outcome(table, key.clone(), request).await)
                .await;
        }
        self.agree("heads of", async |it| it.heads_of(&[table]).await).await;
        self.agree("last commits", async |it| {
            it.last_commits(table)
                .await
                .map(|all| BTreeSet::from_iter(all.iter().map(|it| format!("{it:?}"))))
        })
        .await;
        self.agree("cursor", async |it| it.source_cursor(source).await).await;
        self.agree("files", async |it| it.source_files(source).await).await;
        self.agree("replication", async |it| it.replication_cursor(replication).await).await;

        self.agree("staged", async |it| it.staged(replication).await).await;
        let exported =
            self.agree("sources", async |it| it.exported_sources(&[table, table]).await).await;
        for source in exported.into_iter().flatten().flat_map(|exported| exported.sources) {
            let from = calls.random.u64(..2);
            self.agree("list", async |it| it.exported_files(table, &source.list, from, 9).await)
                .await;
        }
        // The rejects' numbers are not compared. They only give an order, and PostgreSQL skips some
        // after a rollback.
        let rejects = async |it: &dyn Catalog| {
            Ok(Vec::from_iter(it.rejects(0).await?.into_iter().map(|(_, table, it)| (table, it))))
        };
        self.agree("rejects", rejects).await;
    }

    async fn step(&mut self, calls: &mut Calls) {
        let definitions = self.agree("definitions", async |it| it.definitions(None).await).await;
        calls.observe(definitions.flatten().unwrap(), &self.sqlite).await;
        let table = calls.table();
        match calls.random.u8(..100) {
            0..25 => {
                let change = calls.change();
                self.agree(&change, async |it| it.change(change.clone()).await).await;
            }
            25..58 => {
                let commit = Arc::new(calls.commit(table, true));
                self.agree(&commit, async |it| it.commit(commit.clone()).await).await;
            }
            58..70 => {
                let tables = BTreeSet::from([table, calls.table()]).into_iter();
                let commits = tables.map(|table| calls.commit(table, false)).collect();
                // The engine refuses an object before the commit, if the format has none.
                let can_store = |it: &CatalogChange| {
                    self.sqlite.write_version() > FormatVersion::V1
                        || !matches!(
                            it,
                            CatalogChange::SetObject { .. } | CatalogChange::SetMirror(_)
                        )
                };
                let changes = calls
                    .random
                    .bool()
                    .then(|| calls.change())
                    .filter(|it| it.is_transactional() && can_store(it));
                let mirror = calls.mirror_commit();
                let all = Arc::new(CatalogTransaction {
                    commits,
                    changes: Vec::from_iter(changes),
                    mirror,
                });
                self.agree(&all, async |it| it.transact(all.clone()).await).await;
            }
            70..83 => {
                let publish = Arc::new(calls.checkpoint(table));
                for _ in 0..calls.random.u8(1..3) {
                    self.agree(&publish, async |it| it.publish(table, publish.clone()).await).await;
                }
            }
            83..88 if calls.random.bool() && self.sqlite.write_version() > FormatVersion::V1 => {
                let read =
                    async |it: &dyn Catalog| it.history(table, HistoryFilter::After(0)).await;
                let last = self
                    .agree("history", read)
                    .await
                    .and_then(|it| it.pieces.last().map(|it| it.0));
                let change = Arc::new(calls.history_change(table, last.unwrap_or(0)));
                self.agree(&change, async |it| it.change_history(change.clone()).await).await;
                self.agree("history", read).await;
                self.agree("bases", async |it| it.history(table, HistoryFilter::Bases).await).await;
            }
            83..88 => {
                let through = Position(calls.random.u64(..40));
                let trim = async |it: &dyn Catalog| {
                    it.trim_log(table, through).await.map(BTreeSet::from_iter)
                };
                self.agree(("trim", table, through), trim).await;
            }
            88..93 => {
                let epoch = calls.epoch(table) + calls.random.u64(..3);
                self.agree(("epoch", table), async |it| it.raise_epoch(table, epoch).await).await;
            }
            93..96 => {
                let limits = calls.expiry();
                self.agree(limits, async |it| it.expire(limits).await).await;
            }
            96..99 => {
                let node = Arc::new(calls.node());
                self.agree(&node, async |it| it.heartbeat(node.clone()).await).await;
            }
            _ => {
                let upgrade = async |it: &dyn Catalog| {
                    it.upgrade(FormatVersion::NEWEST).await.map(|()| it.write_version())
                };
                self.agree("upgrade", upgrade).await;
            }
        }
        if calls.random.u8(..3) == 0 {
            self.compare_reads(calls).await;
        }
    }
}

#[test]
fn both_catalogs_give_the_same_answers_to_random_calls() {
    let (server, mut reached) = (PostgreSQL::start(), BTreeSet::new());
    for seed in 0..SEEDS {
        let url = server.database(&format!("seed_{seed}"));
        let new = NewCatalog { identity: u64::MAX - seed, version: FormatVersion::V1 };
        Runtime::new().unwrap().block_on(async {
            let sqlite = SqliteCatalog::open(None, Arc::new(Threads), new).unwrap();
            let postgres = PostgresCatalog::open(&url, new).await.unwrap();
            let mut both = Both { sqlite, postgres, seed, reached: BTreeSet::new() };
            let mut calls = Calls::new(seed);
            for _ in 0..STEPS {
                both.step(&mut calls).await;
            }
            reached.extend(both.reached);
        });
    }
    assert_eq!(reached, BTreeSet::from(EXPECTED));
}
