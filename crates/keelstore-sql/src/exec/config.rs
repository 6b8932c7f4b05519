//! The options that every plan runs with.

use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool};
use datafusion::prelude::SessionConfig;

const BATCH_BYTES_MAX: usize = 16 << 20;

pub(crate) fn config() -> SessionConfig {
    let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.execution.time_zone = Some("UTC".to_owned());
    // Round-robin repartitioning would shuffle the rows of VALUES or of a function, whose order
    // users rely on. A table scan creates its own partitions.
    options.optimizer.enable_round_robin_repartition = false;
    // The sides of each join have been chosen by then.
    options.optimizer.join_reordering = false;
    // This check also compares field metadata. Metadata marks JSON columns, and not every
    // expression preserves it.
    options.execution.skip_physical_aggregate_schema_check = true;
    config
}

/// The size that a batch should stay within. Batches on their way between operators are not charged.
pub(crate) fn batch_bytes(pool: &dyn MemoryPool) -> usize {
    match pool.memory_limit() {
        MemoryLimit::Finite(limit) => (limit / 256).clamp(4 << 10, BATCH_BYTES_MAX),
        _ => BATCH_BYTES_MAX,
    }
}
