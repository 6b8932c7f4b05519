//! The options that every plan runs with.

use datafusion::prelude::SessionConfig;

pub(crate) fn config() -> SessionConfig {
    let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.execution.time_zone = Some("UTC".to_owned());
    // Round-robin repartitioning would shuffle the rows of VALUES or of a function, whose order
    // users rely on. A table scan creates its own partitions.
    options.optimizer.enable_round_robin_repartition = false;
    // This check also compares field metadata. Metadata marks JSON columns, and not every
    // expression preserves it.
    options.execution.skip_physical_aggregate_schema_check = true;
    config
}
