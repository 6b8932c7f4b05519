//! Orders inner joins greedily: it always makes the join that has the fewest rows next.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, binary_expr};

use super::estimate::{Estimate, PASSING_SHARE};
use super::should_swap;
use crate::common::error::to_datafusion;
use crate::common::stop;
use crate::exec::plan;

/// Whether a step is an inner join, perhaps below projections that only drop columns.
pub(super) fn is_reorderable(mut step: &LogicalPlan) -> bool {
    while let LogicalPlan::Projection(own) = step
        && own.expr.iter().all(|expr| expr.try_as_col().is_some())
    {
        step = &own.input;
    }
    // A volatile condition must be evaluated once for each pair of rows that it was written for.
    matches!(step, LogicalPlan::Join(join) if join.join_type == JoinType::Inner
        && !join.filter.iter().chain(join.on.iter().flat_map(|(a, b)| [a, b])).any(Expr::is_volatile))
}

/// Returns the inputs of a tree of inner joins, and the terms of all their conditions, both as written.
pub(super) fn flatten(root: LogicalPlan) -> (Vec<LogicalPlan>, Vec<Expr>) {
    let (mut open, mut inputs, mut conditions) = (vec![root], Vec::new(), Vec::new());
    while let Some(step) = open.pop() {
        match step {
            _ if !is_reorderable(&step) => inputs.push(step),
            LogicalPlan::Join(join) => {
                let op = match join.null_equality {
                    NullEquality::NullEqualsNothing => Operator::Eq,
                    NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
                };
                let keys = join.on.into_iter().map(|(left, right)| binary_expr(left, op, right));
                conditions.push(Vec::from_iter(
                    keys.chain(join.filter.into_iter().flat_map(split_conjunction_owned)),
                ));
                open.extend([join.right, join.left].map(Arc::unwrap_or_clone));
            }
            _ => open.push(step.inputs()[0].clone()),
        }
    }
    (inputs, conditions.into_iter().rev().flatten().collect())
}

/// A term, with the trees that it reads. Trees are numbered by their first inputs.
struct Condition {
    term: Expr,
    reads: BTreeSet<usize>,
    /// For an equality, the trees that each side reads.
    sides: Option<[BTreeSet<usize>; 2]>,
}

impl Condition {
    /// If each side of an equality reads one tree, returns those in their order, each with its side.
    fn keys(&self) -> Option<[(usize, &Expr); 2]> {
        let Expr::BinaryExpr(BinaryExpr { left, right, .. }) = &self.term else { return None };
        let only = |side: &BTreeSet<usize>| side.first().copied().filter(|_| side.len() == 1);
        let sides = self.sides.as_ref()?;
        let mut keys = [(only(&sides[0])?, &**left), (only(&sides[1])?, &**right)];
        keys.sort_by_key(|key| key.0);
        (keys[0].0 != keys[1].0).then_some(keys)
    }
}

type Trees = BTreeMap<usize, (LogicalPlan, Estimate)>;

/// Returns the two trees to join next, and the rows that their keys leave.
fn next_pair(trees: &Trees, conditions: &[Condition]) -> (usize, usize, f64) {
    let mut keyed = BTreeMap::<_, Vec<_>>::new();
    for [(a, left), (b, right)] in conditions.iter().filter_map(Condition::keys) {
        keyed.entry((a, b)).or_default().push((left, right));
    }
    let joins = keyed.into_iter().map(|((a, b), keys)| {
        let (left, right) = (&trees[&a].1, &trees[&b].1);
        (a, b, left.rows * right.rows / left.pairs_per_match(right, &keys))
    });
    let cost =
        |&(a, b, rows): &(usize, usize, f64)| (rows.round(), trees[&a].1.rows + trees[&b].1.rows);
    joins
        .min_by(|x, y| cost(x).partial_cmp(&cost(y)).expect("estimates are finite"))
        .unwrap_or_else(|| {
            let mut all: Vec<_> =
                trees.iter().map(|(number, (_, estimate))| (*number, estimate.rows)).collect();
            all.sort_by(|x, y| x.1.total_cmp(&y.1));
            // Two trees that a condition links come before those that nothing does.
            let linked = conditions
                .iter()
                .find_map(|it| <[_; 2]>::try_from(Vec::from_iter(it.reads.clone())).ok());
            let [a, b] = linked.unwrap_or([all[0].0.min(all[1].0), all[0].0.max(all[1].0)]);
            (a, b, trees[&a].1.rows * trees[&b].1.rows)
        })
}

/// Joins the inputs. The conditions end up as the joins' filters, from which a later rule takes the keys.
pub(super) fn join_all(
    inputs: Vec<(LogicalPlan, Estimate)>,
    terms: Vec<Expr>,
    largest_build: &mut f64,
) -> Result<(LogicalPlan, Estimate)> {
    let mut trees: Trees = inputs.into_iter().enumerate().collect();
    let owners = trees
        .iter()
        .flat_map(|(number, it)| it.0.schema().columns().into_iter().map(|it| (it, *number)));
    let owners: HashMap<_, _> = owners.collect();
    let reads = |expr: &Expr| {
        expr.column_refs().into_iter().filter_map(|it| owners.get(it).copied()).collect()
    };
    let condition = |term: Expr| {
        let sides = match &term {
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: Operator::Eq | Operator::IsNotDistinctFrom,
                right,
            }) => Some([reads(left), reads(right)]),
            _ => None,
        };
        Condition { reads: reads(&term), sides, term }
    };
    let mut conditions: Vec<_> = terms.into_iter().map(condition).collect();
    while trees.len() > 1 {
        stop::check().map_err(to_datafusion)?;
        let (a, b, mut rows) = next_pair(&trees, &conditions);
        let own: Vec<_> = conditions
            .extract_if(.., |it| it.reads.iter().all(|tree| [a, b].contains(tree)))
            .collect();
        if own.iter().any(|it| it.keys().is_none()) {
            rows *= PASSING_SHARE;
        }
        for read in conditions
            .iter_mut()
            .flat_map(|it| it.sides.iter_mut().flatten().chain([&mut it.reads]))
        {
            if read.remove(&b) {
                read.insert(a);
            }
        }
        let [mut left, mut right] =
            [a, b].map(|number| trees.remove(&number).expect("it was chosen"));
        if should_swap(&left.1, &right.1) {
            std::mem::swap(&mut left, &mut right);
        }
        *largest_build = largest_build.max(left.1.rows);
        let joined = plan::join(
            left.0,
            right.0,
            JoinType::Inner,
            own.into_iter().map(|it| it.term).collect(),
        );
        trees.insert(a, (joined.map_err(to_datafusion)?, left.1.joined(right.1, rows)));
    }
    Ok(trees.pop_first().expect("a join has inputs").1)
}
