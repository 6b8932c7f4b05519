//! Tables whose keys do not fit in memory, and whose segments do not fit in the cache.

use std::ops::Range;
use std::sync::Arc;

use keelstore_core::{Op, Part, Reader, Value};
use keelstore_engine::{MemoryUse, Settings};
use keelstore_sim::{Event, Node, eventually};

use crate::harness::{Harness, bump, counters, quick, scripted};

async fn bump_all(harness: &Harness, keys: Range<i64>, step: usize) {
    let keys: Vec<_> = keys.step_by(step).collect();
    for some in keys.chunks(2000) {
        harness.write(&some.iter().copied().map(bump).collect::<Vec<_>>()).await.unwrap();
    }
}

#[test]
fn keys_beyond_the_budget_become_cold_and_still_merge() {
    scripted(async |sim| {
        let mut harness =
            Harness::new(&sim, counters(), Settings { memory_bytes: 1 << 20, ..quick() }).await;
        bump_all(&harness, 0..60_000, 1).await;
        harness.table.flush().await.unwrap();
        let index_bytes = || harness.client.engine.memory().used(MemoryUse::Index);
        eventually("the index is within its share", async || index_bytes() <= 1 << 18).await;

        bump_all(&harness, 0..60_000, 7).await;
        harness.write(&[Event { op: Op::Delete, ..bump(1) }]).await.unwrap();
        harness.restart().await;
        bump_all(&harness, 0..60_000, 21).await;
        let rows = harness.judged_rows().await;
        assert_eq!(rows.len(), 59_999);
        for row in rows {
            let Value::Integer(key) = row[0] else { panic!("{row:?}") };
            assert_eq!(
                row[1],
                Value::Integer(1 + i64::from(key % 7 == 0) + i64::from(key % 21 == 0))
            );
        }
    });
}

#[test]
fn a_large_scan_does_not_evict_what_is_used_again_and_again() {
    scripted(async |sim| {
        let settings = Settings { chunk_rows_max: 500, segment_rows_max: 2000, ..quick() };
        let writer = Harness::new(&sim, counters(), settings.clone()).await;
        bump_all(&writer, 0..40_000, 1).await;
        writer.table.flush().await.unwrap();
        let cache_bytes = writer.client.engine.cache().bytes / 10;
        writer.node.process.crash();
        let settings =
            Settings { cache_bytes: Some(cache_bytes), memory_bytes_for_indexes: 1, ..settings };
        let harness = Harness::on(&sim, Node::start(&sim, Arc::default(), settings)).await;

        let parts: Vec<_> = harness.snapshot().await.unwrap().parts().cloned().collect();
        let cache = || harness.client.engine.cache();
        let fetches_for = async |parts: &[Part]| {
            let before = cache().fetches;
            for part in parts {
                part.chunk.load(&Reader::FOREGROUND).await.unwrap();
                assert!(cache().bytes <= cache_bytes);
            }
            cache().fetches - before
        };
        let (dashboard, rest) = parts.split_at(2);
        assert!(fetches_for(dashboard).await > 0);
        for _ in 0..3 {
            assert_eq!(fetches_for(dashboard).await, 0);
        }
        assert!(fetches_for(rest).await > 0 && cache().evicted_bytes > 5 * cache_bytes);
        assert_eq!(fetches_for(dashboard).await, 0);
    });
}

#[test]
fn a_snapshot_keeps_the_segments_that_compaction_replaces() {
    scripted(async |sim| {
        let harness =
            Harness::new(&sim, counters(), Settings { cache_bytes: Some(0), ..quick() }).await;
        bump_all(&harness, 0..100, 1).await;
        harness.table.flush().await.unwrap();
        let old = harness.snapshot().await.unwrap();
        let file = old.shards[0].checkpoint.segments[0].file.to_string();

        bump_all(&harness, 0..100, 1).await;
        harness.client.flush("t", true).await.unwrap();
        tokio::time::sleep(10 * quick().sweep_interval).await;
        assert!(harness.rows_in(&old).await.unwrap().iter().all(|row| row[1] == Value::Integer(1)));
        drop(old);
        eventually("the segment is deleted", async || !sim.store.lock().contains_key(&file)).await;
    });
}
