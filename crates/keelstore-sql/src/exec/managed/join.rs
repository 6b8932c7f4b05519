//! Joins whose build side, the left input, may be larger than memory.
//!
//! Such a join with equal keys splits both sides into buckets by hash, and joins each pair of buckets.
//! Without keys, or where one key has too many rows, it reads one side once for each block of the other.

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::{DataFusionError, JoinType, NullEquality, Result, resources_err};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::feed::{self, Feed};
use super::pace::ProbeTimer;
use super::pushed_keys::PushedKeys;
use super::workspace::{Block, Spool, Workspace};
use super::{Batches, Plan, sort};

/// A join keeps its build side's batches, and their concatenation.
const COPIES: usize = 2;
const BUCKETS: usize = 16;
/// How often a bucket may be split again.
const LEVELS_MAX: u64 = 5;

/// The build side that all partitions of a join use. Whichever needs it first starts to read it.
pub(super) type SharedBuild =
    Arc<OnceLock<Shared<BoxFuture<'static, Result<Arc<Build>, Arc<DataFusionError>>>>>>;

pub(super) enum Build {
    InMemory { join: Plan, timers: Arc<[ProbeTimer]>, row_bytes: usize, _memory: MemoryReservation },
    Spilled(Spool),
}

fn join_type(join: &Plan) -> JoinType {
    let nested = || join.downcast_ref::<NestedLoopJoinExec>().map(|it| *it.join_type());
    join.downcast_ref::<HashJoinExec>()
        .map(|it| it.join_type)
        .or_else(nested)
        .unwrap_or(JoinType::Inner)
}

/// Whether a row of the left input can appear by itself, depending on all the rows of the right.
fn keeps_left(join: &Plan) -> bool {
    use JoinType::{Full, Left, LeftAnti, LeftMark, LeftSemi};
    matches!(join_type(join), Left | LeftSemi | LeftAnti | LeftMark | Full)
}

fn keeps_right(join: &Plan) -> bool {
    use JoinType::{Full, Right, RightAnti, RightMark, RightSemi};
    matches!(join_type(join), Right | RightSemi | RightAnti | RightMark | Full)
}

/// A join with a condition can test many pairs of rows without emitting any.
fn timer_for(join: &Plan) -> ProbeTimer {
    let has_filter = join.downcast_ref::<HashJoinExec>().is_some_and(|it| it.filter.is_some());
    ProbeTimer::new(has_filter || join.is::<NestedLoopJoinExec>())
}

async fn build(
    space: Workspace,
    join: Plan,
    partition: usize,
    keys: PushedKeys,
) -> Result<Arc<Build>> {
    let (left, right) = (join.children()[0].clone(), join.children()[1].clone());
    let mut input = space.input(left.execute(partition, space.task.clone())?);
    let Block { batches, memory, row_bytes, is_last } = space.fill(&mut input, COPIES).await?;
    keys.publish(is_last.then_some(&batches), &*left);
    if !is_last {
        batches.into_iter().rev().for_each(|batch| input.put_back(batch));
        return Ok(Arc::new(Build::Spilled(space.spool(input).await?)));
    }
    let timers: Arc<[_]> =
        (0..right.output_partitioning().partition_count()).map(|_| timer_for(&join)).collect();
    let (own, task, original) = (timers.clone(), space.task, right.clone());
    let probe = move |nth: usize| Ok(own[nth].probe(right.execute(nth, task.clone())?));
    let inputs = vec![
        Feed::one_of(&left, feed::listed(left.schema(), batches)),
        Feed::like(&original, probe),
    ];
    Ok(Arc::new(Build::InMemory {
        join: feed::fed(&join, inputs)?,
        timers,
        row_bytes,
        _memory: memory,
    }))
}

pub(super) async fn join(
    space: Workspace,
    join: Plan,
    shared: SharedBuild,
    keys: PushedKeys,
) -> Result<Batches> {
    let is_shared =
        join.downcast_ref::<HashJoinExec>().is_none_or(|it| it.mode != PartitionMode::Partitioned);
    let (partition, right) = (space.partition, join.children()[1].clone());
    let built = if is_shared {
        let start = || {
            build(space.clone(), join.clone(), 0, keys)
                .map(|it| it.map_err(Arc::new))
                .boxed()
                .shared()
        };
        shared.get_or_init(start).clone().await.map_err(DataFusionError::Shared)?
    } else {
        build(space.clone(), join.clone(), partition, keys).await?
    };
    let left = match &*built {
        Build::InMemory { join, timers, row_bytes, .. } => {
            let output = timers[partition].output(space.run(join, partition, *row_bytes)?);
            return Ok(feed::holding(output, built));
        }
        Build::Spilled(left) => left.clone(),
    };
    // The output of a join that keeps left rows has no partitioning, so one partition can do all the work.
    let right = match (is_shared && keeps_left(&join), partition) {
        (false, _) => right.execute(partition, space.task.clone())?,
        (true, 0) => execute_stream(right, space.task.clone())?,
        (true, _) => return Ok(feed::listed(join.schema(), Vec::new())),
    };
    let unlimited = join.with_fetch(None).unwrap_or_else(|| join.clone());
    let joined = spilled(space.clone(), unlimited, left, right, 0).await?;
    match join.output_ordering() {
        // The operators above rely on the right input's order.
        Some(order) => sort::sort(space, joined, order.clone(), join.fetch()).await,
        None => sort::limited(&space, joined, join.fetch()),
    }
}

fn spilled(
    space: Workspace,
    join: Plan,
    left: Spool,
    right: Batches,
    level: u64,
) -> BoxFuture<'static, Result<Batches>> {
    async move {
        let Some(hash) = join.downcast_ref::<HashJoinExec>() else {
            let right = space.spool(space.input(right)).await?;
            return in_blocks(space, join, left, right);
        };
        let (left_keys, right_keys): (Vec<_>, Vec<_>) = hash.on.iter().cloned().unzip();
        let nulls = hash.null_equality;
        // The right input comes first, because other partitions are reading it, and this one's rows pile up.
        let rights = split(&space, right, &right_keys, nulls, level).await?;
        let lefts = split(&space, left.read()?, &left_keys, nulls, level).await?;
        let (schema, all_rows) = (join.schema(), left.rows);
        let pair = move |(left, right): (Spool, Spool)| {
            let (space, join) = (space.clone(), join.clone());
            async move {
                let block = space.fill(&mut space.input(left.read()?), COPIES).await?;
                if block.is_last {
                    return with_block(&space, &join, block, &right, false);
                }
                drop(block);
                if left.rows < all_rows && level < LEVELS_MAX {
                    spilled(space, join, left, right.read()?, level + 1).await
                } else {
                    in_blocks(space, join, left, right)
                }
            }
        };
        let pairs = stream::iter(lefts.into_iter().zip(rights));
        Ok(feed::batches(schema, pairs.then(pair).try_flatten()))
    }
    .boxed()
}

/// Writes each row to the bucket of its keys' hash. Each level has another hash function.
async fn split(
    space: &Workspace,
    input: Batches,
    keys: &[Arc<dyn PhysicalExpr>],
    nulls: NullEquality,
    level: u64,
) -> Result<Vec<Spool>> {
    let (schema, mut input) = (input.schema(), space.input(input));
    let writers = (0..BUCKETS).map(|_| space.spool_writer(schema.clone()));
    let mut writers = writers.collect::<Result<Vec<_>>>()?;
    loop {
        // Gather small batches, so that the buckets' batches do not shrink at every level.
        let (mut gathered, mut bytes, mut rows) = (Vec::new(), 0, 0);
        while bytes < space.batch_bytes()
            && rows < BUCKETS * space.batch_rows()
            && let Some((batch, size)) = input.next().await?
        {
            (bytes, rows) = (bytes + size, rows + batch.num_rows());
            gathered.push(batch);
        }
        if rows == 0 {
            return writers.into_iter().map(|writer| writer.finish()).collect();
        }
        let batch = concat_batches(&schema, &gathered)?;
        let keys = keys.iter().map(|key| key.evaluate(&batch)?.into_array(rows));
        let keys = keys.collect::<Result<Vec<ArrayRef>>>()?;
        let (mut hashes, mut buckets) = (vec![0; rows], vec![Vec::new(); BUCKETS]);
        let hasher = RandomState::with_seed(level + 1);
        create_hashes(&keys, &hasher, &mut hashes)?;
        // A row that matches nothing can go to any bucket.
        for key in keys.iter().filter(|_| nulls == NullEquality::NullEqualsNothing) {
            for present in key.logical_nulls().iter() {
                (!present.inner()).set_indices().for_each(|row| hashes[row] = (row as u64) << 32);
            }
        }
        for (row, hash) in (0..).zip(hashes) {
            buckets[(hash >> 32) as usize % BUCKETS].push(row);
        }
        for (writer, rows) in writers.iter_mut().zip(buckets) {
            writer.write(&take_record_batch(&batch, &UInt32Array::from(rows))?)?;
        }
        tokio::task::yield_now().await;
    }
}

/// Joins each block of one side with all of the other. The side in blocks is the one whose rows are kept.
fn in_blocks(space: Workspace, join: Plan, left: Spool, right: Spool) -> Result<Batches> {
    let is_swapped = keeps_right(&join);
    let (blocked, other) = if is_swapped { (right, left) } else { (left, right) };
    let (schema, input) = (join.schema(), space.input(blocked.read()?));
    let next = move |input: Option<_>| {
        let (space, join, other) = (space.clone(), join.clone(), other.clone());
        async move {
            let Some(mut input) = input else { return Ok(None) };
            let block = space.fill(&mut input, COPIES).await?;
            if !block.is_last && join_type(&join) == JoinType::Full {
                return resources_err!("both sides of a FULL JOIN have too many rows with one key");
            }
            let rest = (!block.is_last).then_some(input);
            Ok(Some((with_block(&space, &join, block, &other, is_swapped)?, rest)))
        }
    };
    Ok(feed::batches(schema, stream::try_unfold(Some(input), next).try_flatten()))
}

/// Joins with `block` as the build side. It has rows of the left input, or if `is_swapped` of the right.
fn with_block(
    space: &Workspace,
    join: &Plan,
    block: Block,
    other: &Spool,
    is_swapped: bool,
) -> Result<Batches> {
    let (timer, schema) = (timer_for(join), join.children()[usize::from(is_swapped)].schema());
    let mut inputs = vec![
        Feed::of(vec![feed::listed(schema, block.batches)]),
        Feed::of(vec![timer.probe(other.read()?)]),
    ];
    inputs.rotate_left(is_swapped.into());
    let mut join = feed::fed(join, inputs)?;
    if is_swapped {
        join = match join.downcast_ref::<NestedLoopJoinExec>() {
            Some(nested) => nested.swap_inputs()?,
            None => {
                let hash = join.downcast_ref::<HashJoinExec>().expect("a cross join keeps no rows");
                hash.swap_inputs(PartitionMode::CollectLeft)?
            }
        };
    }
    let output = space.run(&join, 0, block.row_bytes + other.row_bytes)?;
    Ok(feed::holding(timer.output(output), block.memory))
}
