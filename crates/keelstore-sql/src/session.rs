//! Sets DataFusion up: its options, our tables, and no way to a file.

use std::path::Path;
use std::sync::Arc;

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    SchemaProvider,
};
use datafusion::common::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;
use keelstore_engine::Engine;

use crate::memory::{ChargeWindows, QueryMemory};
use crate::scan::AggregateInScans;
use crate::{exact, sketches};

/// Our dialect, with no table and no budget.
pub(crate) fn bare() -> Result<SessionState> {
    finish(SessionStateBuilder::new().with_config(config()), RuntimeEnvBuilder::new())
}

fn config() -> SessionConfig {
    let mut config = SessionConfig::new()
        .with_default_catalog_and_schema("keelstore", "public")
        .with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.execution.time_zone = Some("UTC".to_owned());
    options.sql_parser.parse_float_as_decimal = true;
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
    let mut state = exact::build(builder)?;
    sketches::register(&mut state)?;
    Ok(state)
}

/// A copy of the session for one statement, which starts now and sees these schemas.
pub(crate) fn for_statement(
    session: &SessionState,
    schemas: Vec<(&str, Arc<dyn SchemaProvider>)>,
) -> SessionState {
    let (catalog, catalogs) = (MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
    for (name, schema) in schemas {
        catalog.register_schema(name, schema).expect("memory does not fail");
    }
    catalogs.register_catalog("keelstore".to_owned(), Arc::new(catalog));
    let mut state = session.clone();
    state.register_catalog_list(Arc::new(catalogs));
    state.mark_start_execution();
    state
}
