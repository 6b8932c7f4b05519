//! Rebuilds a table at a past position, and keeps the results for a while, since one look is seldom the last.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use keelstore_catalog::TableState;
use keelstore_core::{Position, Result, TableId};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::find::too_early;
use super::index::{History, Pieces, present_base};
use crate::apply::{ApplierHandle, Replay, TableSnapshot};
use crate::runtime::NodeContext;

const SNAPSHOTS_MAX: usize = 16;
const UNUSED_TICKS_MAX: u32 = 60;
/// The part of the memory budget that the kept snapshots may take, unless there is only one.
const MEMORY_SHARE: u64 = 8;

/// One node's snapshots of the past. The one that was used last is at the end.
#[derive(Default)]
pub(crate) struct PastSnapshots {
    kept: Mutex<Vec<(TableId, Arc<TableSnapshot>, Instant)>>,
    /// One replay runs at a time. That bounds their memory, and a second reader of a position finds it ready.
    turn: tokio::sync::Mutex<()>,
    /// The storage's count of these at the last look.
    deleted_segment_reads: AtomicU64,
}

async fn rebuild(
    handle: &Arc<ApplierHandle>,
    pieces: Pieces,
    state: TableState,
    position: Position,
) -> Result<TableSnapshot> {
    let (table, present) = (&handle.table, present_base(&state));
    let bases = pieces.bases().map(|it| it.1).chain([&present]);
    let base =
        bases.filter(|it| it.last_position() <= position).max_by_key(|it| it.first_position());
    let mut replay =
        Replay::new(handle, base.ok_or_else(|| too_early(table, &pieces, None))?).await?;
    while replay.position() < position {
        let mut entries = pieces.log_after(table, replay.position()).await?;
        entries.retain(|logged| logged.position <= position);
        replay.apply(entries).await?;
    }
    Ok(replay.finish())
}

impl PastSnapshots {
    fn find(&self, table: TableId, position: Position) -> Option<Arc<TableSnapshot>> {
        let mut kept = self.kept.lock();
        let place = kept.iter().position(|it| (it.0, it.1.position) == (table, position))?;
        let (_, snapshot, _) = kept.remove(place);
        Some(kept.push_mut((table, snapshot, Instant::now())).1.clone())
    }

    pub async fn get(
        &self,
        handle: &Arc<ApplierHandle>,
        history: &History,
        position: Position,
    ) -> Result<Arc<TableSnapshot>> {
        let table = &handle.table;
        // A snapshot that has lost a segment fails every read, and each retry would keep it longer.
        let reads = table.node.storage.deleted_segment_reads.load(Ordering::Relaxed);
        if self.deleted_segment_reads.swap(reads, Ordering::Relaxed) != reads {
            self.kept.lock().clear();
        }
        if let Some(snapshot) = self.find(table.id, position) {
            return Ok(snapshot);
        }
        let _turn = self.turn.lock().await;
        if let Some(snapshot) = self.find(table.id, position) {
            return Ok(snapshot);
        }
        let snapshot = Arc::new(
            history.read(table, |pieces, state| rebuild(handle, pieces, state, position)).await?,
        );
        let mut kept = self.kept.lock();
        kept.push((table.id, snapshot.clone(), Instant::now()));
        let bytes = |kept: &[(_, Arc<TableSnapshot>, _)]| {
            kept.iter().flat_map(|it| &it.1.shards).map(|it| it.memory_bytes).sum::<u64>()
        };
        while kept.len() > SNAPSHOTS_MAX
            || kept.len() > 1 && bytes(&kept) > table.node.memory.limit() / MEMORY_SHARE
        {
            kept.remove(0);
        }
        Ok(snapshot)
    }

    pub fn forget(&self, table: TableId) {
        self.kept.lock().retain(|it| it.0 != table);
    }

    /// Drops those that have not been used for a while, and those of dropped tables.
    pub fn expire(&self, node: &NodeContext, tables: &[TableId]) {
        self.kept.lock().retain(|(table, _, used_at)| {
            used_at.elapsed() < node.settings.tick * UNUSED_TICKS_MAX && tables.contains(table)
        });
    }
}
