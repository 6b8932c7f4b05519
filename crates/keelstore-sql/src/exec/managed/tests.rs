//! An operator that spills gives the same rows as DataFusion's own with unlimited memory.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use arrow::util::display::array_value_to_string;
use datafusion::catalog::MemTable;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, NullEquality, Result, resources_err};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{SessionConfig, SessionContext};

use super::{Plan, manage};

/// `k` has NULLs, keys that only one table has, and `hot` rows with the key 0.
fn table(seed: u64, rows: usize, hot: usize) -> MemTable {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut keys: Vec<_> = (0..rows)
        .map(|row| {
            if row < hot {
                Some(0)
            } else {
                Some(random.i64(1..rows as i64)).filter(|k| k % 50 != 0)
            }
        })
        .collect();
    random.shuffle(&mut keys);
    let texts = (0..rows).map(|_| format!("a text that is not inline {}", random.u32(..)));
    let columns: [(_, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..rows as i64))),
        ("k", Arc::new(Int64Array::from(keys))),
        ("t", Arc::new(StringViewArray::from_iter_values(texts))),
    ];
    let all = RecordBatch::try_from_iter(columns).unwrap();
    let halves = [all.slice(0, rows / 2), all.slice(rows / 2, rows - rows / 2)];
    MemTable::try_new(all.schema(), halves.map(|half| vec![half]).into()).unwrap()
}

/// Gives each operator this many bytes, and more to one that cannot spill.
#[derive(Debug)]
struct EachUpTo(usize);

impl std::fmt::Display for EachUpTo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for EachUpTo {
    fn name(&self) -> &str {
        "a test's pool"
    }

    fn grow(&self, _: &MemoryReservation, _: usize) {}

    fn shrink(&self, _: &MemoryReservation, _: usize) {}

    fn try_grow(&self, of: &MemoryReservation, more: usize) -> Result<()> {
        let limit = if of.consumer().can_spill() { self.0 } else { 4 * self.0 };
        if of.size() + more <= limit {
            Ok(())
        } else {
            resources_err!("{} is full", of.consumer().name())
        }
    }

    fn reserved(&self) -> usize {
        0
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.0)
    }
}

fn session(memory: usize, shares_builds: bool) -> SessionContext {
    let mut config = SessionConfig::new().with_target_partitions(2).with_batch_size(64);
    let optimizer = &mut config.options_mut().optimizer;
    let threshold = if shares_builds { usize::MAX } else { 0 };
    optimizer.hash_join_single_partition_threshold = threshold;
    optimizer.hash_join_single_partition_threshold_rows = threshold;
    optimizer.enable_dynamic_filter_pushdown = false;
    optimizer.enable_join_dynamic_filter_pushdown = false;
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(EachUpTo(memory)));
    let session = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
    session.register_table("a", Arc::new(table(1, 1500, 700))).unwrap();
    session.register_table("b", Arc::new(table(2, 1600, 3))).unwrap();
    session
}

async fn rows(plan: &Plan, session: &SessionContext) -> Vec<Vec<String>> {
    let batches = collect(plan.clone(), session.task_ctx()).await.unwrap();
    let row = |batch: &RecordBatch, row| {
        batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap()).collect()
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |nth| row(batch, nth))).collect()
}

fn spill_count(plan: &Plan) -> usize {
    let own =
        plan.metrics().and_then(|it| it.spill_count()).filter(|_| plan.is::<super::ManagedExec>());
    own.unwrap_or(0) + plan.children().into_iter().map(spill_count).sum::<usize>()
}

async fn compare(sql: &str, memory: usize, shares_builds: bool, change: impl Fn(Plan) -> Plan) {
    let mut results = Vec::new();
    for is_managed in [false, true] {
        let session = session(if is_managed { memory } else { 1 << 30 }, shares_builds);
        let mut plan =
            change(session.sql(sql).await.unwrap().create_physical_plan().await.unwrap());
        if is_managed {
            plan = manage(plan, None).unwrap();
        }
        let result = results.push_mut(rows(&plan, &session).await);
        if !sql.ends_with("ORDER BY t") && !sql.contains("LIMIT") {
            result.sort();
        }
        assert_eq!(spill_count(&plan) > 0, is_managed, "{sql}");
    }
    assert!(!results[0].is_empty() && results[0] == results[1], "{sql}");
}

/// Returns the plan's join alone, with another type.
fn join_as(plan: &Plan, kind: JoinType, is_projected: bool) -> Result<Plan> {
    let mut found = None;
    plan.clone().transform_up(|step| {
        let projection = is_projected.then(|| vec![1, 0]);
        if let Some(hash) = step.downcast_ref::<HashJoinExec>() {
            let (left, right, nulls) =
                (hash.left.clone(), hash.right.clone(), NullEquality::NullEqualsNothing);
            let (on, filter) = (hash.on.clone(), hash.filter.clone());
            let join = HashJoinExec::try_new(
                left, right, on, filter, &kind, projection, hash.mode, nulls, false,
            );
            found = Some(Arc::new(join?) as Plan);
        } else if let Some(nested) = step.downcast_ref::<NestedLoopJoinExec>() {
            let (left, right) = (nested.left().clone(), nested.right().clone());
            found = Some(Arc::new(NestedLoopJoinExec::try_new(
                left,
                right,
                nested.filter().cloned(),
                &kind,
                projection,
            )?));
        }
        Ok(Transformed::no(step))
    })?;
    let join: Arc<dyn ExecutionPlan> = found.expect("the plan has a join");
    Ok(Arc::new(CoalescePartitionsExec::new(join)))
}

#[tokio::test]
async fn every_type_of_join_spills() {
    use JoinType::*;
    for kind in
        [Inner, Left, Right, Full, LeftSemi, RightSemi, LeftAnti, RightAnti, LeftMark, RightMark]
    {
        for (on, shares_builds, is_projected) in [
            ("a.k = b.k", true, false),
            ("a.k = b.k", false, true),
            ("a.k = b.k AND a.id < b.id", true, true),
            ("a.k = b.k AND a.id < b.id", false, false),
            ("a.id - b.id = 700", true, false),
            ("a.id - b.id = 700", true, true),
        ] {
            if kind != Full || on.starts_with("a.k") {
                let sql = format!("SELECT * FROM a JOIN b ON {on}");
                compare(&sql, 64 << 10, shares_builds, |plan| {
                    join_as(&plan, kind, is_projected).unwrap()
                })
                .await;
            }
        }
    }
}

#[tokio::test]
async fn sorts_cross_joins_and_windows_spill() {
    for sql in [
        "SELECT * FROM a ORDER BY t",
        "SELECT * FROM a ORDER BY t DESC LIMIT 20000",
        "SELECT count(*), sum(a.id * b.id), min(a.t), max(b.t) FROM a, b",
        "SELECT a.t, a.id, b.id FROM a JOIN (SELECT * FROM b ORDER BY id LIMIT 20000) b USING (k) ORDER BY b.id, a.id LIMIT 20000",
        "SELECT *, count(*) OVER (), max(t) OVER () FROM a",
        "SELECT *, sum(id) OVER (PARTITION BY k) FROM a",
        "SELECT *, rank() OVER (ORDER BY t), lead(t, 70) OVER (ORDER BY id) FROM a",
        "SELECT *, sum(id) OVER (PARTITION BY k, id % 2 ORDER BY t), row_number() OVER (PARTITION BY t) FROM a",
    ] {
        compare(sql, 64 << 10, true, |plan| plan).await;
    }
    for sql in [
        "SELECT *, repeat(t, 10), ntile(7) OVER (ORDER BY id) FROM (SELECT id, repeat(t, 20) AS t FROM a)",
        "SELECT *, percent_rank() OVER (PARTITION BY k ORDER BY id) FROM (SELECT id, k, repeat(t, 20) AS t FROM a)",
    ] {
        compare(sql, 128 << 10, true, |plan| plan).await;
    }
    compare("SELECT *, sum(id) FILTER (WHERE k > 9) OVER () FROM a", 128 << 10, true, |plan| plan)
        .await;
}
