//! Commits a transaction's writes to several tables, with its changes of definitions and a mirror's progress.

use std::sync::Arc;

use keelstore_catalog::{AppendOutcome, CatalogChange, MirrorCommit, WriterCursor};
use keelstore_core::{Error, ErrorKind, Result};

use super::check::{Verdict, check};
use super::turn::Turn;
use super::{MISSES_MAX, kept_moving};
use crate::read::TableHandle;
use crate::runtime::NodeContext;
use crate::wal::{TransactionWriter, Write};

/// `writes` has one write for each table, sorted by table id. `held` is a turn that the caller
/// already has.
pub(crate) async fn commit_together(
    node: &NodeContext,
    writer: &TransactionWriter,
    writes: Vec<(Arc<TableHandle>, Write)>,
    changes: (Vec<CatalogChange>, Option<MirrorCommit>),
    mut held: Option<Turn>,
) -> Result<()> {
    let (mut tables, mut pending) = (Vec::new(), Vec::new());
    for (table, mut write) in writes {
        write.encode_the_rest(true).await?;
        pending.push((table.wal(), write.pending(WriterCursor::None, Vec::new(), Vec::new())));
        tables.push(table);
    }
    for misses in 0.. {
        // Take the turns in the order of the tables' ids, so that transactions cannot deadlock.
        let (mut turns, span) =
            (Vec::from_iter(held.take()), node.settings.turn_span(node.settings.tick * misses));
        for (table, (_, write)) in tables.iter().zip(&pending) {
            if turns.first().is_none_or(|turn| turn.table() != table.id) {
                turns.push(Turn::take(table, write.needs_check && misses > 0, span).await);
            }
        }
        for (table, (_, write)) in
            tables.iter().zip(&mut pending).filter(|(_, it)| it.1.needs_check)
        {
            match check(table, vec![write]).await?.remove(0) {
                Verdict::Refused(error) => return Err(error),
                Verdict::Failed(failed) => return Err(failed.error),
                Verdict::Passed | Verdict::Later => {}
            }
        }
        let Some((refused, outcome)) = writer.commit(node, &mut pending, changes.clone()).await?
        else {
            break;
        };
        let index = tables.iter().position(|table| table.id == refused).expect("it was sent");
        let (table, cause) = match outcome {
            AppendOutcome::Unproven if misses < MISSES_MAX => {
                pending[index].1.needs_check = true;
                continue;
            }
            AppendOutcome::Unproven => return Err(kept_moving(&tables[index])),
            AppendOutcome::StaleEpoch => (tables[index].name(), "had its writes held for too long"),
            _ => (tables[index].name(), "was altered or dropped meanwhile"),
        };
        let cause = format!("nothing was written: table {table:?} {cause}; try again");
        return Err(Error::new(ErrorKind::Outdated, cause));
    }
    Ok(())
}
