//! An external merge sort whose batches are bounded by their bytes.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::feed::{self, Feed};
use super::workspace::{Spool, Workspace};
use super::{Batches, Plan};

/// A sort keeps its input, the sorted rows, and their keys in a comparable form.
const COPIES: usize = 3;
/// A merge keeps a few batches of each run, and the keys of two.
const BATCHES_PER_RUN: usize = 6;
const RUNS_AT_ONCE_MAX: usize = 64;

pub(super) async fn sort(
    space: Workspace,
    input: Batches,
    order: LexOrdering,
    fetch: Option<usize>,
) -> Result<Batches> {
    let (mut input, mut runs) = (space.input(input), VecDeque::new());
    loop {
        let block = space.fill(&mut input, COPIES).await?;
        let rows = Feed::of(vec![feed::listed(input.schema.clone(), block.batches)]);
        let sort: Plan = Arc::new(SortExec::new(order.clone(), rows));
        let sorted = feed::holding(space.run(&sort, 0, block.row_bytes)?, block.memory);
        let sorted = limited(&space, sorted, fetch)?;
        if block.is_last && runs.is_empty() {
            return Ok(sorted);
        }
        runs.push_back(space.spool(space.input(sorted)).await?);
        if block.is_last {
            break;
        }
    }
    loop {
        let merged = limited(&space, merge_some(&space, &mut runs, &order)?, fetch)?;
        if runs.is_empty() {
            return Ok(merged);
        }
        runs.push_back(space.spool(space.input(merged)).await?);
    }
}

/// Merges the first runs: as many as memory allows, and two at least.
fn merge_some(
    space: &Workspace,
    runs: &mut VecDeque<Spool>,
    order: &LexOrdering,
) -> Result<Batches> {
    let (memory, mut inputs, mut row_bytes) = (space.reservation("a merge", true), Vec::new(), 0);
    while let Some(run) = runs.front().filter(|_| inputs.len() < RUNS_AT_ONCE_MAX) {
        let cost = BATCHES_PER_RUN * run.batch_bytes;
        if inputs.len() < 2 {
            memory.grow(cost);
        } else if memory.try_grow(cost).is_err() {
            break;
        }
        row_bytes = run.row_bytes.max(row_bytes);
        inputs.push(run.read()?);
        runs.pop_front();
    }
    let merge: Plan = Arc::new(SortPreservingMergeExec::new(order.clone(), Feed::of(inputs)));
    Ok(feed::holding(space.run(&merge, 0, row_bytes)?, memory))
}

pub(super) fn limited(space: &Workspace, input: Batches, fetch: Option<usize>) -> Result<Batches> {
    let Some(rows) = fetch else { return Ok(input) };
    let limit: Plan = Arc::new(LocalLimitExec::new(Feed::of(vec![input]), rows));
    limit.execute(0, space.task.clone())
}
