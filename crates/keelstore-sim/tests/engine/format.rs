//! The key hash and the digest are part of the stored format, so these numbers must never change.

use std::cell::RefCell;

use fastrand::Rng;
use keelstore_core::{Op, TableDefinition, Value};
use keelstore_sim::{Event, Workload};

use crate::harness::{Harness, bump, counters, quick, scripted};

#[test]
fn keys_keep_their_shards_and_rows_their_digest() {
    scripted(async |sim| {
        let harness =
            Harness::new(&sim, TableDefinition { shards: 4, ..counters() }, quick()).await;
        harness.node.process.stop_clock();
        let mut events: Vec<_> = (0..100).map(bump).collect();
        events[3].fields[2] = Some(Value::List(vec![Value::Text("a".into()), Value::Null]));
        events.push(Event { op: Op::Delete, ..bump(7) });
        harness.write(&events).await.unwrap();
        let checks = harness.checks().await;
        assert_eq!(checks.iter().map(|check| check.rows).collect::<Vec<_>>(), [22, 23, 23, 31]);
        assert_eq!(harness.digest().await.to_string(), "7898fc9b55f89307");
    });
}

#[test]
fn the_digest_does_not_depend_on_the_number_of_shards() {
    for seed in 0..10 {
        let digests = RefCell::new(Vec::new());
        for shards in [1, 5] {
            scripted(async |sim| {
                let mut workload = Workload::new(Rng::with_seed(seed));
                let definition =
                    TableDefinition { shards, retention: None, ..workload.definition.clone() };
                let harness = Harness::new(&sim, definition, quick()).await;
                harness.node.process.stop_clock();
                let events: Vec<_> =
                    (0..100).map(|_| workload.event(harness.table.schema())).collect();
                harness.write(&events).await.unwrap();
                let digest = harness.digest().await;
                digests.borrow_mut().push(digest);
            });
        }
        assert_eq!(digests.borrow()[0], digests.borrow()[1], "seed {seed}");
    }
}
