//! The optimizer's rules: the DataFusion rules that never change a result, some behind a guard.
//!
//! DataFusion's simplifier unwraps casts and merges IN lists incorrectly, and its subquery rules
//! lose NULLs, counts and offsets. The binder does that work instead. Add a rule here only if the
//! differential tests still pass with it.

mod common_subexpressions;
mod join_order;
mod null_padding;
mod projections;
mod push_down;
mod sorts;
mod statistics;
mod stoppable;

use std::sync::{Arc, LazyLock};

use datafusion::optimizer::{self as rules, Optimizer, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

use common_subexpressions::CommonSubexprEliminate;
use join_order::EliminateCrossJoin;
use null_padding::HidePaddedColumns;
use projections::ProjectionPushdown;
use push_down::PushDownFilter;
use sorts::RestoreSorts;
use statistics::AggregateStatistics;
use stoppable::Stoppable;

pub(super) static OPTIMIZER: LazyLock<Optimizer> = LazyLock::new(|| {
    let rules: Vec<Arc<dyn OptimizerRule + Send + Sync>> = vec![
        Arc::new(rules::optimize_unions::OptimizeUnions::new()),
        Arc::new(rules::extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        Arc::new(rules::eliminate_filter::EliminateFilter::new()),
        Arc::new(EliminateCrossJoin::default()),
        Arc::new(rules::eliminate_limit::EliminateLimit::new()),
        Arc::new(rules::eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(rules::push_down_limit::PushDownLimit::new()),
        Arc::new(PushDownFilter::default()),
        Arc::new(CommonSubexprEliminate::default()),
        Arc::new(rules::optimize_projections::OptimizeProjections::new()),
    ];
    Optimizer::with_rules(rules.into_iter().map(|rule| Arc::new(Stoppable(rule)) as _).collect())
});

pub(crate) fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    // The physical filter pushdown rules match columns by name, so they can move a filter to the
    // wrong side of a join. The logical plan already has its filters in the right places.
    rules.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    let guards: [Arc<dyn PhysicalOptimizerRule + Send + Sync>; 2] =
        [Arc::new(AggregateStatistics::default()), Arc::new(ProjectionPushdown::default())];
    for rule in &mut rules {
        if let Some(guard) = guards.iter().find(|guard| guard.name() == rule.name()) {
            *rule = guard.clone();
        }
    }
    rules.insert(0, Arc::new(HidePaddedColumns));
    // Insert before the last rule, which validates the plan.
    rules.insert(rules.len() - 1, Arc::new(RestoreSorts));
    rules.into_iter().map(|rule| Arc::new(Stoppable(rule)) as _).collect()
}
