//! Damaged files give an error that names them, never a wrong answer.

use keelstore_core::ErrorKind;
use keelstore_engine::{Engine, Settings};
use keelstore_sim::MemoryWorld;

use crate::harness::{Harness, bump, counters, eventually, quick};

/// A table with a segment, a file of bitmaps and a payload.
async fn with_every_kind_of_file() -> Harness {
    let harness = Harness::new(1, counters(), Settings { inline_bytes_max: 0, ..quick() }).await;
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

#[tokio::test]
async fn a_damaged_file_is_named_and_the_table_returns_when_it_is_restored() {
    for extension in [".parquet", ".live", ".log"] {
        let mut harness = with_every_kind_of_file().await;
        let digest = harness.digest().await;
        harness.engine.stop().await;
        harness.memory.cached.lock().clear();
        let (path, whole) = harness
            .memory
            .stored
            .lock()
            .clone()
            .into_iter()
            .find(|(path, _)| path.ends_with(extension))
            .unwrap();
        harness.memory.stored.lock().insert(path.clone(), flip_a_bit(&whole));
        harness.restart().await;

        let error = harness.rows().await.unwrap_err();
        assert!(error.kind == ErrorKind::Corrupt && error.message.contains(&path), "{error}");
        harness.memory.stored.lock().insert(path, whole);
        eventually("the table is back", async || harness.rows().await.is_ok()).await;
        assert_eq!(harness.digest().await, digest);
    }
}

#[tokio::test]
async fn a_damaged_cache_is_rebuilt() {
    let mut harness = with_every_kind_of_file().await;
    let digest = harness.digest().await;
    harness.memory.cached.lock().values_mut().for_each(|bytes| *bytes = flip_a_bit(bytes));
    harness.restart().await;
    assert_eq!(harness.digest().await, digest);
}

#[tokio::test]
async fn a_check_finds_damage_that_the_cache_hides() {
    let harness = with_every_kind_of_file().await;
    let segment =
        harness.table.read(None).await.unwrap().shards[0].checkpoint.segments[0].file.to_string();
    harness
        .memory
        .stored
        .lock()
        .entry(segment.clone())
        .and_modify(|bytes| *bytes = flip_a_bit(bytes));
    assert!(harness.table.check().await.unwrap()[0].problem.as_ref().unwrap().contains(&segment));
}

#[tokio::test]
async fn a_store_is_not_opened_with_another_catalog() {
    let harness = with_every_kind_of_file().await;
    let mut world = harness.world.clone();
    world.catalog = MemoryWorld::create(2).0.catalog;
    let error = Engine::open(world, quick()).await.err().unwrap();
    assert!(error.message.contains("the store belongs to"), "{error}");
}
