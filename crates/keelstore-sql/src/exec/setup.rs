//! Configures DataFusion: sets its options, registers functions, and disables file access.

use std::path::Path;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use keelstore_engine::Engine;

use super::config::config;
use super::memory::QueryMemory;
use super::scan::AggregateInScans;
use super::spill_files::SpillFiles;
use crate::common::{result_limit, stop};
use crate::exec;

/// Builds a session without a memory budget.
pub(crate) fn bare() -> Result<SessionState> {
    finish(SessionStateBuilder::new().with_config(config()), RuntimeEnvBuilder::new())
}

pub(crate) fn build(engine: &Engine, spill: &Path) -> Result<SessionState> {
    result_limit::follow_budget(engine.memory().limit());
    // It fails only if an earlier session of this process has set it.
    let _ = datafusion::common::runtime::set_join_set_tracer(&stop::Inherited);
    let config = config()
        // Each operator buffers several batches, so a small budget needs small batches.
        .with_batch_size((engine.memory().limit() >> 16).clamp(256, 8192) as usize)
        .with_target_partitions(engine.world().pool.parallelism())
        // A repartition that spills must end its file after each batch. Otherwise its reader can wait at the end
        // of one writer's file while the next batch is in another's, and the writers wait for the reader.
        .set_usize("datafusion.execution.max_spill_file_size_bytes", 1);
    let files = Arc::new(SpillFiles::new(engine, spill));

    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(QueryMemory::new(engine)))
        .with_disk_manager_builder(DiskManagerBuilder::default().with_temp_file_factory(files))
        // By default a grouping merges as many spill files as fit in memory, which starves the
        // operators that read from it.
        .with_max_spill_merge_fan_in((engine.memory().limit() >> 27).clamp(2, 64) as usize);
    let builder = SessionStateBuilder::new()
        .with_config(config)
        .with_physical_optimizer_rules(exec::physical_rules())
        .with_physical_optimizer_rule(Arc::new(AggregateInScans));
    finish(builder, runtime)
}

fn finish(builder: SessionStateBuilder, runtime: RuntimeEnvBuilder) -> Result<SessionState> {
    // Without an object store or a table factory, no statement can access a file, even if it passes
    // the other checks.
    let runtime = runtime.build_arc()?;
    runtime.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    let mut builder = builder.with_runtime_env(runtime).with_default_features();
    *builder.table_factories() = None;
    *builder.file_formats() = None;
    let mut state = builder.build();
    exec::register(&mut state)?;
    // DataFusion's functions see the options only after this call. The start time that it records
    // does not matter, because DataFusion's `now()` is never called.
    state.mark_start_execution();
    Ok(state)
}
