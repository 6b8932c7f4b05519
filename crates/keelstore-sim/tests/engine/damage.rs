//! A damaged file causes an error that names it, never a wrong answer.

use std::sync::Arc;

use keelstore_catalog::{NewCatalog, SqliteCatalog};
use keelstore_core::ErrorKind;
use keelstore_engine::{Engine, Settings};
use keelstore_sim::{Sim, eventually};

use crate::harness::{Harness, bump, counters, quick, scripted};

/// Creates a table that has a segment, a bitmap file and a payload file.
async fn with_every_kind_of_file(sim: &Arc<Sim>) -> Harness {
    let harness = Harness::new(sim, counters(), Settings { inline_bytes_max: 0, ..quick() }).await;
    for keys in [0..10, 0..1] {
        harness.write(&keys.map(bump).collect::<Vec<_>>()).await.unwrap();
        harness.expect_no_garbage().await;
    }
    harness.write(&[bump(2)]).await.unwrap();
    harness
}

fn flip_a_bit(bytes: &[u8]) -> bytes::Bytes {
    let mut flipped = bytes.to_vec();
    flipped[bytes.len() / 2] ^= 4;
    flipped.into()
}

#[test]
fn a_damaged_file_is_named_and_the_table_returns_when_it_is_restored() {
    for extension in [".parquet", ".live", ".log"] {
        scripted(async |sim| {
            let mut harness = with_every_kind_of_file(&sim).await;
            let digest = harness.digest().await;

            harness.node.process.cache.lock().clear();
            let (path, whole) = sim
                .store
                .lock()
                .clone()
                .into_iter()
                .find(|(path, _)| path.ends_with(extension))
                .unwrap();
            sim.store.lock().insert(path.clone(), flip_a_bit(&whole));
            harness.restart().await;

            let error = harness.rows().await.unwrap_err();
            assert!(error.kind == ErrorKind::Corrupt && error.message.contains(&path), "{error}");
            sim.store.lock().insert(path, whole);
            eventually("the table is back", async || harness.rows().await.is_ok()).await;
            assert_eq!(harness.digest().await, digest);
        });
    }
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    scripted(async |sim| {
        let mut harness = with_every_kind_of_file(&sim).await;
        let digest = harness.digest().await;
        harness.node.process.cache.lock().values_mut().for_each(|bytes| *bytes = flip_a_bit(bytes));
        harness.restart().await;
        assert_eq!(harness.digest().await, digest);
    });
}

#[test]
fn a_check_finds_damage_that_the_cache_hides() {
    scripted(async |sim| {
        let harness = with_every_kind_of_file(&sim).await;
        let segment =
            harness.snapshot().await.unwrap().shards[0].checkpoint.segments[0].file.to_string();
        sim.store.lock().entry(segment.clone()).and_modify(|bytes| *bytes = flip_a_bit(bytes));
        assert!(harness.checks().await[0].problem.as_ref().unwrap().contains(&segment));
    });
}

#[test]
fn a_store_is_not_opened_with_another_catalog() {
    scripted(async |sim| {
        let harness = with_every_kind_of_file(&sim).await;
        let mut world = harness.node.process.world();
        world.catalog =
            Arc::new(SqliteCatalog::open(None, world.pool.clone(), NewCatalog::new(2)).unwrap());
        let error = Engine::open(world, quick()).await.err().unwrap();
        assert!(error.message.contains("the store belongs to"), "{error}");
    });
}
