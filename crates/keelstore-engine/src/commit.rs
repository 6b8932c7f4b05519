//! Commits the writes that depend on a table's rows.
//!
//! - A write that has **read** rows commits only if none of the keys that it writes has changed
//!   since it read them.
//! - A write whose growth is not covered by the table's headroom is first merged with the stored
//!   rows, so that an event which would fail is refused before it is acknowledged.
//!
//! `check` makes both checks at the end of the log, and the catalog then commits only if the log
//! still ends there. Holding the table's `turn` makes that likely. Each table has a task that
//! checks and commits such writes in groups, and `together` does it for a whole transaction.

mod check;
mod together;
mod turn;

use std::sync::Arc;

use keelstore_catalog::TableRecord;
use keelstore_core::Error;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

pub(crate) use together::commit_together;
pub(crate) use turn::Turn;

use crate::read::{NodeRegistries, TableHandle};
use crate::runtime::NodeContext;
use crate::wal::{GroupWriter, PendingWrite, WRITES_PER_COMMIT_MAX, answer};
use check::{Verdict, check};

/// How often a checked commit may find that the log has moved, before its writes fail.
const MISSES_MAX: u32 = 8;

fn kept_moving(table: &TableHandle) -> Error {
    let cause = format!("other writes to table {:?} kept coming first; try again", table.name());
    Error::new(keelstore_core::ErrorKind::Busy, cause)
}

/// Starts all of a table's tasks. They end when the returned set is dropped.
pub(crate) fn start_table(
    node: Arc<NodeContext>,
    registries: &NodeRegistries,
    record: &TableRecord,
) -> (Arc<TableHandle>, JoinSet<()>) {
    let ((to_check, queue), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
    let applier = crate::apply::start(node, to_check, record, &mut tasks);
    let NodeRegistries { pasts, pins, leases } = registries.clone();
    let table = Arc::new(TableHandle { applier, history: Default::default(), pasts, pins, leases });
    tasks.spawn(run(table.clone(), queue));
    (table, tasks)
}

async fn run(table: Arc<TableHandle>, mut queue: mpsc::UnboundedReceiver<Box<PendingWrite>>) {
    let (mut writer, tick) = (GroupWriter::new(&table.wal()), table.node.settings.tick);
    let (mut writes, mut misses, mut contended_until) = (Vec::new(), 0, Instant::now());
    loop {
        if writes.is_empty() {
            let Some(first) = queue.recv().await else { return };
            writes.push(*first);
        }
        // Asking the other nodes to wait takes time, so do it only while they are writing.
        let span = table.node.settings.turn_span(tick * misses);
        let _turn = Turn::take(&table, Instant::now() < contended_until, span).await;
        while writes.len() < WRITES_PER_COMMIT_MAX
            && let Ok(write) = queue.try_recv()
        {
            writes.push(*write);
        }
        // A writer that has given up may send the same write again. Checking each copy would make every check slower.
        writes.retain(|write| write.replies.iter().any(|reply| !reply.sender.is_closed()));
        if writes.is_empty() {
            misses = 0;
            continue;
        }
        let (mut passed, mut later) = (Vec::new(), Vec::new());
        let verdicts = match misses {
            MISSES_MAX => Err(kept_moving(&table)),
            _ => check(&table, writes.iter_mut().collect()).await,
        };
        let verdicts = verdicts.unwrap_or_else(|error| vec![Verdict::Refused(error); writes.len()]);
        for (write, verdict) in writes.into_iter().zip(verdicts) {
            match verdict {
                Verdict::Passed => passed.push(write),
                Verdict::Later => later.push(write),
                Verdict::Refused(error) => answer(write.replies, &Err(error)),
                Verdict::Failed(event) => answer(write.replies, &Ok(Err(event))),
            }
        }
        let unproven = writer.commit(passed).await;
        if let Some((0, _)) = unproven.first() {
            tracing::debug!(table = table.name(), "the log moved during a check");
            (misses, contended_until) = (misses + 1, Instant::now() + 2 * tick);
        } else {
            misses = 0;
        }
        writes = unproven.into_iter().map(|(_, write)| write).chain(later).collect();
    }
}
