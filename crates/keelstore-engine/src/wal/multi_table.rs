//! Commits writes to several tables in one transaction of the catalog: all of them, or none.
//!
//! The commit bypasses the tables' group commit tasks, so their appliers read its entries back from
//! the log.

use std::sync::Arc;

use keelstore_catalog::{Commit, WriterCursor};
use keelstore_core::{Error, ErrorKind, Result};
use tokio::time::timeout;

use super::notice::{BacklogClaim, CommitNotice};
use super::write::Write;

/// The writer id that a node uses for multi-table commits, and its last sequence number.
#[derive(Default)]
pub(crate) struct MultiTableWriter(tokio::sync::Mutex<Option<(u64, u64)>>);

/// Commits the writes atomically. There must be only one write for each table.
pub async fn commit_together(mut writes: Vec<Write>) -> Result<()> {
    if writes.len() <= 1 {
        let Some(only) = writes.pop() else { return Ok(()) };
        return only.commit(WriterCursor::None, Vec::new()).await.map(drop);
    }
    // Sort by table id, which is the order in which the catalog locks the tables.
    writes.sort_by_key(|write| write.wal().table.id);
    for write in &mut writes {
        write.encode_the_rest(true).await?;
    }
    let (node, multi_table) =
        (writes[0].wal().table.node.clone(), writes[0].wal().multi_table.clone());
    let wait_max = node.settings.write_wait_max;
    // Send one commit at a time, since a later sequence number would fence an earlier one.
    let mut turn = timeout(wait_max, multi_table.0.lock()).await.map_err(|_| Error::busy())?;
    let (writer, sequence) = turn.get_or_insert_with(|| (node.world.random.next(), 0));
    *sequence += 1;

    let (writer, sequence, now) = (*writer, *sequence, node.world.clock.now());
    let (mut commits, mut tables, mut names) = (Vec::new(), Vec::new(), Vec::new());
    for write in writes {
        let wal = write.wal().clone();
        let mut pending = write.pending(WriterCursor::None, Vec::new(), Vec::new());
        names.extend(pending.files.release());
        let appends = vec![pending.append];
        commits.push(Commit { table: wal.table.id, writer, sequence, now, appends });
        // Keep `files` until the commit ends, so that their epoch stays in use.
        tables.push((wal, pending.files));
    }
    let commits: Arc<[Commit]> = commits.into();
    let settled = node.until_settled(|| node.world.catalog.commit_together(commits.clone()));
    let unknown =
        |_| Error::new(ErrorKind::OutcomeUnknown, "the writes may or may not have been applied");
    let committed = timeout(wait_max, settled).await.map_err(unknown)?.inspect_err(|error| {
        if !matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) {
            node.storage.discard(names);
        }
    })?;
    for (((wal, _), commit), committed) in tables.iter().zip(commits.iter()).zip(&committed) {
        let (backlog, _, head) = BacklogClaim::of(&wal.table, commit, committed);
        (wal.on_commit)(CommitNotice { head, entries: Vec::new(), backlog });
    }
    Ok(())
}
