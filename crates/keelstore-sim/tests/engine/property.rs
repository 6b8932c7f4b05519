//! Holds the engine to the row-by-row model, whatever the batch sizes and shard counts, and with
//! flushes, compactions, expiry and restarts anywhere.
//!
//! `KEELSTORE_SEEDS=7..8` replays one seed, and `0..10000` runs more.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use keelstore_core::{ColumnBuilder, Keys};
use keelstore_engine::Settings;
use keelstore_sim::{Event, Model, Row, Workload};

use crate::harness::{Harness, eventually, quick, rows_of};

fn sorted(rows: Vec<Row>) -> Vec<String> {
    // As text, because NaN does not equal itself.
    let mut rows: Vec<_> = rows.iter().map(|row| format!("{row:?}")).collect();
    rows.sort();
    rows
}

fn settings(random: &mut Rng) -> Settings {
    let mut pick = |choices: [usize; 3]| choices[random.usize(..3)];
    Settings {
        entry_events_max: pick([7, 50, 65_536]),
        inline_bytes_max: pick([0, 4000, 1 << 20]),
        backlog_bytes_max: pick([1, 10_000, 1 << 20]) as u64,
        flush_bytes: pick([20_000, 1 << 30, 1 << 30]) as u64,
        flush_log_entries: pick([5, 1000, 1000]) as u64,
        chunk_rows_max: pick([7, 16, 1000]),
        segment_rows_max: pick([20, 60, 10_000]),
        small_segments_max: pick([2, 3, 8]),
        rejects_kept: Duration::MAX,
        ..quick()
    }
}

struct Run {
    harness: Harness,
    model: Model,
    workload: Workload,
    random: Rng,
}

impl Run {
    /// Several writers at once. Their receipts say in which order the log took them.
    async fn write(&mut self) {
        let schema = self.harness.table.schema().clone();
        let (writers, events_max) = [(1, 3), (1, 30), (1, 200), (5, 4)][self.random.usize(..4)];
        let mut write = || {
            (0..self.random.usize(1..=events_max)).map(|_| self.workload.event(&schema)).collect()
        };
        let writes: Vec<Vec<Event>> = (0..writers).map(|_| write()).collect();
        let receipts = join_all(writes.iter().map(|events| self.harness.write(events))).await;
        let mut written: Vec<_> = receipts.into_iter().map(Result::unwrap).zip(writes).collect();
        written.sort_by_key(|(receipt, _)| receipt.position);
        for (receipt, events) in written {
            assert_eq!(receipt.rows, events.len() as u64);
            events.iter().for_each(|event| self.model.apply(event, self.harness.engine.now()));
        }
    }

    /// Enough single events in a row that their chunks are packed.
    async fn trickle(&mut self) {
        for _ in 0..25 {
            let event = self.workload.event(self.harness.table.schema());
            self.harness.write(std::slice::from_ref(&event)).await.unwrap();
            self.model.apply(&event, self.harness.engine.now());
        }
    }

    /// Moves the clock by a little more than half the time that a delete counts.
    async fn age(&mut self) {
        self.harness.memory.advance_clock(Duration::from_hours(25));
        let before = self.harness.engine.now().before(self.harness.table.schema().tombstone_ttl);
        if self.model.expire(before) {
            let expired_before = async || {
                self.harness.table.read(None).await.unwrap().shards[0].snapshot.state.expired_before
            };
            eventually("the deletes expire", async || expired_before().await >= before).await;
        }
    }

    async fn compare(&mut self) {
        let table = &self.harness.table;
        let (schema, mut expected) = (table.schema(), self.model.rows());
        let probes: Vec<_> = (0..5).map(|_| self.workload.event(schema)).collect();
        let key_column = |&c: &usize| {
            ColumnBuilder::collect(
                &schema.columns[c].ty,
                probes.iter().map(|e| e.fields[c].clone().unwrap()),
            )
        };
        let keys: Vec<_> = schema.key_columns().iter().map(key_column).collect();
        let reading = table.read(schema.is_keyed().then(|| Keys::new(&keys))).await.unwrap();
        assert_eq!(sorted(rows_of(table, reading.parts())), sorted(expected.clone()));
        let dropped = reading.shards.iter().map(|shard| shard.snapshot.state.dropped_events);
        assert_eq!(dropped.sum::<u64>(), self.model.dropped);

        let has_key = |row: &Row, probe: &Event| {
            schema.key_columns().iter().all(|&c| probe.fields[c].as_ref() == Some(&row[c]))
        };
        expected.retain(|row| schema.is_keyed() && probes.iter().any(|probe| has_key(row, probe)));
        assert_eq!(sorted(rows_of(table, reading.found.iter())), sorted(expected));
    }

    async fn step(&mut self) {
        match self.random.u8(..40) {
            0..=2 => self.harness.table.flush().await.unwrap(),
            3 => self.harness.table.compact().await.unwrap(),
            4..=6 => self.harness.restart().await,
            7 => {
                self.harness.engine.stop().await;
                self.harness.memory.cached.lock().clear();
                self.harness.restart().await;
            }
            8..=10 => self.age().await,
            11 => self.trickle().await,
            12 if self.random.bool() => {
                self.harness.table.truncate().await.unwrap();
                self.model.truncate();
            }
            13..=16 => {
                // A checkpoint that events overtake.
                let table = self.harness.table.clone();
                tokio::join!(async { table.compact().await.unwrap() }, self.write());
            }
            17..=24 => self.compare().await,
            _ => self.write().await,
        }
    }
}

async fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let workload = Workload::new(random.fork());
    let harness = Harness::new(seed, workload.definition.clone(), settings(&mut random)).await;
    let mut run =
        Run { model: Model::new(harness.table.schema().clone()), harness, workload, random };
    for _ in 0..40 {
        run.step().await;
    }
    run.compare().await;

    let digest = run.harness.digest().await;
    run.harness.restart().await;
    assert_eq!(run.harness.digest().await, digest, "a replay gives the same hidden state");
    run.harness.expect_no_garbage().await;
    assert_eq!(run.harness.digest().await, digest, "a flush changes no row");
    assert_eq!(run.harness.engine.rejects(0).await.unwrap().len() as u64, run.model.rejected);
}

#[test]
fn the_engine_equals_the_model() {
    let seeds = std::env::var("KEELSTORE_SEEDS").unwrap_or_else(|_| "0..150".to_owned());
    let (first, end) = seeds.split_once("..").expect("KEELSTORE_SEEDS is like 0..100");
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(run(seed))))
            .is_err()
        {
            panic!("replay it with KEELSTORE_SEEDS={seed}..{}", seed + 1);
        }
    }
}
