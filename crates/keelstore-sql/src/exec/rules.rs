//! The optimizer's rules: those of DataFusion's that keep every answer, some behind a guard.
//!
//! DataFusion's simplifier unwraps casts and merges IN lists wrongly, and its rules for subqueries
//! lose NULLs, counts and offsets. The binder does that work. A rule is added here only while the
//! differential tests hold with it.

mod join_order;
mod push_down;
mod sorts;
mod statistics;

use std::sync::{Arc, LazyLock};

use datafusion::optimizer::{self as rules, Optimizer};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

use join_order::EliminateCrossJoin;
use push_down::PushDownFilter;
use sorts::MendSorts;
use statistics::AggregateStatistics;

pub(super) static OPTIMIZER: LazyLock<Optimizer> = LazyLock::new(|| {
    Optimizer::with_rules(vec![
        Arc::new(rules::optimize_unions::OptimizeUnions::new()),
        Arc::new(rules::extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        Arc::new(rules::eliminate_filter::EliminateFilter::new()),
        Arc::new(EliminateCrossJoin::default()),
        Arc::new(rules::eliminate_limit::EliminateLimit::new()),
        Arc::new(rules::eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(rules::push_down_limit::PushDownLimit::new()),
        Arc::new(PushDownFilter::default()),
        Arc::new(rules::common_subexpr_eliminate::CommonSubexprEliminate::new()),
        Arc::new(rules::optimize_projections::OptimizeProjections::new()),
    ])
});

pub(crate) fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    // These find a filter's columns by name, and so can move it to the wrong side of a join. The
    // logical plan has its filters where they belong.
    rules.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    let guarded: Arc<dyn PhysicalOptimizerRule + Send + Sync> =
        Arc::new(AggregateStatistics::default());
    rules
        .iter_mut()
        .filter(|rule| rule.name() == guarded.name())
        .for_each(|rule| *rule = guarded.clone());
    // The last one checks the plan.
    rules.insert(rules.len() - 1, Arc::new(MendSorts));
    rules
}
