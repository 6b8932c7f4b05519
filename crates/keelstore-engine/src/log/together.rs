//! Commits writes to several tables in one transaction of the catalog: all of them, or none.
//!
//! It goes past the tables' `append` tasks, so their folds read its entries back from the log.

use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Result};
use tokio::time::timeout;

use super::{Backlog, Write};
use crate::catalog::{Commit, Cursor};
use crate::fold::Mail;

/// Takes one write for each table.
pub async fn commit_together(mut writes: Vec<Write>) -> Result<()> {
    if writes.len() <= 1 {
        let Some(only) = writes.pop() else { return Ok(()) };
        return only.commit(Cursor::None, Vec::new()).await.map(drop);
    }
    // The order in which the catalog locks the tables.
    writes.sort_by_key(|write| write.table().id);
    for write in &mut writes {
        write.encode_the_rest(true).await?;
    }
    let node = writes[0].table().node.clone();
    let wait_max = node.settings.write_wait_max;
    // One at a time, since a later sequence number would fence an earlier one.
    let mut turn = timeout(wait_max, node.joint_writer.lock()).await.map_err(|_| Error::busy())?;
    let (writer, sequence) = turn.get_or_insert_with(|| (node.world.random.next(), 0));
    *sequence += 1;

    let (writer, sequence, now) = (*writer, *sequence, node.world.clock.now());
    let (mut commits, mut tables, mut names) = (Vec::new(), Vec::new(), Vec::new());
    for write in writes {
        let table = write.table().clone();
        let mut pending = write.pending(Cursor::None, Vec::new(), Vec::new());
        names.extend(pending.files.release());
        let appends = vec![pending.append];
        commits.push(Commit { table: table.id, writer, sequence, now, appends });
        // Its files keep their epoch in use.
        tables.push((table, pending.files));
    }
    let commits: Arc<[Commit]> = commits.into();
    let settled = node.settle(|| node.world.catalog.commit_together(commits.clone()));
    let unknown =
        |_| Error::new(ErrorKind::OutcomeUnknown, "the writes may or may not have been applied");
    let committed = timeout(wait_max, settled).await.map_err(unknown)?.inspect_err(|error| {
        if !matches!(error.kind, ErrorKind::OutcomeUnknown | ErrorKind::Bug) {
            node.discard(names);
        }
    })?;
    for (((table, _), commit), committed) in tables.iter().zip(commits.iter()).zip(&committed) {
        let (backlog, _, head) = Backlog::of(table, commit, committed);
        let _ = table.mail.send(Mail::Committed { head, entries: Vec::new(), backlog });
    }
    Ok(())
}
