//! The key hash and the digest are stored format: these numbers may never change.

use fastrand::Rng;
use keelstore_core::{Op, TableDefinition, Value};
use keelstore_sim::{Event, Workload};

use crate::harness::{Harness, bump, counters, quick};

#[tokio::test]
async fn keys_keep_their_shards_and_rows_their_digest() {
    let harness = Harness::new(1, TableDefinition { shards: 4, ..counters() }, quick()).await;
    let mut events: Vec<_> = (0..100).map(bump).collect();
    events[3].fields[2] = Some(Value::List(vec![Value::Text("a".into()), Value::Null]));
    events.push(Event { op: Op::Delete, ..bump(7) });
    harness.write(&events).await.unwrap();
    let checks = harness.table.check().await.unwrap();
    assert_eq!(checks.iter().map(|check| check.rows).collect::<Vec<_>>(), [22, 23, 23, 31]);
    assert_eq!(harness.digest().await.to_string(), "7898fc9b55f89307");
}

#[tokio::test]
async fn the_digest_does_not_depend_on_the_number_of_shards() {
    for seed in 0..10 {
        let mut digests = Vec::new();
        for shards in [1, 5] {
            let mut workload = Workload::new(Rng::with_seed(seed));
            let harness = Harness::new(
                seed,
                TableDefinition { shards, ..workload.definition.clone() },
                quick(),
            )
            .await;
            let events: Vec<_> = (0..100).map(|_| workload.event(harness.table.schema())).collect();
            harness.write(&events).await.unwrap();
            digests.push(harness.digest().await);
        }
        assert_eq!(digests[0], digests[1], "seed {seed}");
    }
}
