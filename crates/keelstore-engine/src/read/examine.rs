//! What a write needs to know of a pinned table before it may commit.

use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Part, Result};

use super::handle::TableHandle;
use super::protocol::{Examination, Findings, TableRequest};
use super::{NodePin, PinnedRead, ask};
use crate::apply::TableSnapshot;

impl PinnedRead {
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
