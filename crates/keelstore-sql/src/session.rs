//! Sets DataFusion up: its options, its functions, and no way to a file.

use std::path::Path;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;
use keelstore_engine::Engine;

use crate::exec;
use crate::memory::{ChargeWindows, QueryMemory};
use crate::scan::AggregateInScans;

/// With no budget.
pub(crate) fn bare() -> Result<SessionState> {
    finish(SessionStateBuilder::new().with_config(config()), RuntimeEnvBuilder::new())
}

pub(crate) fn config() -> SessionConfig {
    let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.execution.time_zone = Some("UTC".to_owned());
    // It would shuffle the rows of VALUES or of a function, whose order people rely on. A table's scan
    // has partitions of its own.
    options.optimizer.enable_round_robin_repartition = false;
    // The check compares metadata too, which marks JSON and does not follow every expression.
    options.execution.skip_physical_aggregate_schema_check = true;
    config
}

pub(crate) fn build(engine: &Engine, spill: &Path) -> Result<SessionState> {
    let mut config = config()
        // Operators hold several batches each, so a small budget needs small ones.
        .with_batch_size((engine.memory().limit() >> 16).clamp(256, 8192) as usize)
        .with_target_partitions(engine.world().pool.parallelism());
    let options = config.options_mut();
    let per_sort = engine.memory().limit() as usize / 64;
    options.execution.sort_spill_reservation_bytes = per_sort.min(10 << 20);

    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(QueryMemory::new(engine)))
        .with_temp_file_path(spill)
        // Left alone, a sort merges as many of its files as fit, and starves what reads from it.
        .with_max_spill_merge_fan_in((engine.memory().limit() >> 27).clamp(2, 64) as usize);
    let builder = SessionStateBuilder::new()
        .with_config(config)
        .with_physical_optimizer_rules(exec::physical_rules())
        .with_physical_optimizer_rule(Arc::new(AggregateInScans))
        .with_physical_optimizer_rule(Arc::new(ChargeWindows));
    finish(builder, runtime)
}

fn finish(builder: SessionStateBuilder, runtime: RuntimeEnvBuilder) -> Result<SessionState> {
    // With no store and no table factory, no statement can name a file, whatever is let through.
    let runtime = runtime.build_arc()?;
    runtime.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    let mut builder = builder.with_runtime_env(runtime).with_default_features();
    *builder.table_factories() = None;
    *builder.file_formats() = None;
    let mut state = builder.build();
    exec::register(&mut state)?;
    // DataFusion's functions see the options only after this. Its own `now()` is never called.
    state.mark_start_execution();
    Ok(state)
}
