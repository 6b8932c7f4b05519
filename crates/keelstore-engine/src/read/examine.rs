//! What a write needs to know of a pinned table before it may commit.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Error, Part, Position, Result};

use super::handle::TableHandle;
use super::protocol::{Examination, Findings, TableRequest};
use super::{NodePin, PinnedRead, ask};
use crate::apply::TableSnapshot;
use crate::wal::GuardedKeys;

/// With more keys than this, the nodes list all changed keys instead of being sent ours.
const KEYS_SENT_MAX: usize = 65_536;

impl Examination {
    /// Asks which of the keys with these hashes have changed.
    pub(crate) fn of_keys(
        changed_after: Option<Position>,
        hashes: impl Iterator<Item = u64>,
    ) -> Self {
        let mut hashes = Vec::from_iter(hashes.take(KEYS_SENT_MAX + 1));
        hashes.sort_unstable();
        let among = (hashes.len() <= KEYS_SENT_MAX).then_some(hashes);
        Self { changed_after, among, measures_fullness: false }
    }
}

pub(crate) fn conflict(table: &TableHandle) -> Error {
    tracing::debug!(table = table.name(), "a write has read rows that changed");
    Error::conflict(format!(
        "could not serialize access: another write has changed the same rows of table {:?}; \
         try again",
        table.name()
    ))
}

impl PinnedRead {
    /// Fails if a guarded key has changed since it was checked. `only` has the hashes of the only keys that matter.
    pub(super) async fn require_unchanged(
        &self,
        guarded: &GuardedKeys,
        only: Option<&[u64]>,
    ) -> Result<()> {
        if guarded.first >= self.position {
            return Ok(());
        }
        let keys = guarded.keys.as_ref().ok_or_else(|| conflict(&self.table))?;
        let checked: HashMap<u64, Position> = match only {
            Some(only) => only.iter().filter_map(|it| Some((*it, *keys.get(it)?))).collect(),
            None => keys.iter().map(|(hash, at)| (*hash, *at)).collect(),
        };
        let Some(earliest) = checked.values().copied().min().filter(|it| *it < self.position)
        else {
            return Ok(());
        };
        if earliest < self.horizon() {
            return Err(conflict(&self.table));
        }
        let findings =
            self.examine(Examination::of_keys(Some(earliest), checked.keys().copied())).await?;
        let is_later =
            |(hash, changed): &(u64, Position)| checked.get(hash).is_some_and(|at| changed > at);
        if findings.changed.iter().any(is_later) { Err(conflict(&self.table)) } else { Ok(()) }
    }

    pub(crate) async fn examine(&self, examination: Examination) -> Result<Findings> {
        let on_node = async |NodePin { node, .. }: &NodePin| {
            let request = TableRequest::Examine(examination.clone());
            ask(&self.table, node, self.pin, request).await?.examined()
        };
        let mut all = Findings::default();
        for Findings { changed, fullness } in try_join_all(self.nodes.iter().map(on_node)).await? {
            all.changed.extend(changed);
            all.fullness = all.fullness.max(fullness);
        }
        Ok(all)
    }
}

/// One node's part of [`PinnedRead::examine`].
pub(super) async fn examine(
    table: &TableHandle,
    snapshot: Arc<TableSnapshot>,
    Examination { changed_after, among, measures_fullness }: Examination,
) -> Result<Findings> {
    let examine = async move {
        let mut findings = Findings::default();
        if let Some(after) = changed_after {
            let is_wanted =
                |hash: &u64| among.as_ref().is_none_or(|among| among.binary_search(hash).is_ok());
            let changed = Part::all_changed_after(snapshot.parts().cloned().collect(), after);
            for part in changed.await? {
                let rows = part.live_identities().await?.into_iter();
                findings.changed.extend(rows.filter(|(hash, _)| is_wanted(hash)));
            }
        }
        for shard in snapshot.shards.iter().filter(|_| measures_fullness) {
            findings.fullness = findings.fullness.max(shard.snapshot.fullness()?);
        }
        Ok(findings)
    };
    table.node.world.pool.drive(examine).await
}
