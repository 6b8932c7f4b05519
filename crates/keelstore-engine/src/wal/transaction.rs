//! Sends writes to several tables, and changes of definitions, as one transaction of the catalog.

use std::sync::Arc;

use keelstore_catalog::{
    AppendOutcome, CatalogChange, CatalogTransaction, Commit, MirrorCommit, TransactionOutcome,
};
use keelstore_core::{Error, ErrorKind, Result, TableId};
use tokio::time::timeout;

use super::QueuedEntry;
use super::Wal;
use super::notice::{BacklogClaim, CommitNotice};
use super::pending::PendingWrite;
use crate::runtime::{MemoryUse, NodeContext};

/// The writer id that a node uses for such transactions, and its last sequence number.
#[derive(Default)]
pub(crate) struct TransactionWriter(tokio::sync::Mutex<Option<(u64, u64)>>);

impl TransactionWriter {
    /// Makes one attempt. `writes` has one write for each table, sorted by table id. If a write is
    /// refused, returns its table and its outcome.
    pub async fn commit(
        &self,
        node: &NodeContext,
        writes: &mut [(Arc<Wal>, PendingWrite)],
        (changes, mirror): (Vec<CatalogChange>, Option<MirrorCommit>),
    ) -> Result<Option<(TableId, AppendOutcome)>> {
        let wait_max = node.settings.write_wait_max;
        // Send one commit at a time, since a later sequence number would fence an earlier one.
        let mut last = timeout(wait_max, self.0.lock()).await.map_err(|_| Error::busy())?;
        let (writer, sequence) = last.get_or_insert_with(|| (node.world.random.next(), 0));
        *sequence += 1;
        let (writer, sequence, now) = (*writer, *sequence, node.world.clock.now());

        let (mut commits, mut names) = (Vec::new(), Vec::new());
        for (wal, write) in writes.iter_mut() {
            names.push(write.files.release());
            let appends = vec![write.append.clone()];
            commits.push(Commit { table: wal.table.id, writer, sequence, now, appends });
        }
        let transaction = Arc::new(CatalogTransaction { commits, changes, mirror });
        let send = || node.world.catalog.transact(transaction.clone());
        let settled = async {
            if transaction.can_be_sent_again() {
                node.until_settled(send).await
            } else {
                send().await
            }
        };
        let unknown = |_| {
            Error::new(ErrorKind::OutcomeUnknown, "the transaction may or may not have committed")
        };
        let refusal = match timeout(wait_max, settled).await.map_err(unknown)? {
            Ok(TransactionOutcome::Committed(results)) => {
                for (((wal, write), commit), result) in
                    writes.iter_mut().zip(&transaction.commits).zip(&results)
                {
                    let (mut backlog, logged, head) = BacklogClaim::of(&wal.table, commit, result);
                    backlog.memory.push(std::mem::replace(
                        &mut write.memory,
                        node.memory.reservation(MemoryUse::Writes),
                    ));
                    let mut batches = std::mem::take(&mut write.batches).into_iter();
                    let entries = logged
                        .into_iter()
                        .map(|logged| QueuedEntry { logged, batches: batches.next() })
                        .collect();
                    (wal.on_commit)(CommitNotice { head, entries, backlog });
                }
                return Ok(None);
            }
            Ok(TransactionOutcome::Refused(table, outcome)) => Ok(Some((table, outcome))),
            Err(error) if matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) => {
                return Err(error);
            }
            Err(error) => Err(error),
        };
        writes.iter_mut().zip(names).for_each(|((_, write), names)| write.files.take_back(names));
        refusal
    }
}
