//! The operator that reads a live view's rollups on this node.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{TryStreamExt, stream};
use keelstore_engine::{Rollup, TableSnapshot};

use super::exec::properties;
use super::{Scan, chunks};
use crate::common::error::to_datafusion;
use crate::exec::rollup::{Entries, RollupRead};

/// A partition with fewer entries than this is not worth a separate task.
const PARTITION_ENTRIES_MIN: u64 = 16_384;

pub(super) struct RollupScanExec {
    scan: Scan,
    read: Arc<RollupRead>,
    rollups: Vec<Rollup>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl RollupScanExec {
    pub fn new(
        scan: &Scan,
        read: &Arc<RollupRead>,
        snapshot: Option<&TableSnapshot>,
        partitions: RangeInclusive<usize>,
    ) -> Result<Self> {
        let rollups =
            snapshot.iter().flat_map(|it| &it.shards).map(|shard| shard.rollup(read.fingerprint));
        let (rollups, ranges) = (
            rollups.collect::<Result<Vec<_>, _>>().map_err(to_datafusion)?,
            read.ranges_to_count(),
        );
        let entries: u64 =
            rollups.iter().flat_map(|runs| runs.iter()).map(|run| run.entries_in(&ranges)).sum();
        let wanted = if scan.is_blind { 1 } else { (entries / PARTITION_ENTRIES_MIN) as usize };
        let count = wanted.min(rollups.len());
        let schema = Arc::new(scan.schema.project(&scan.projection)?);
        let properties = properties(schema, count.clamp(*partitions.start(), *partitions.end()));
        Ok(Self {
            scan: scan.clone(),
            read: read.clone(),
            rollups,
            properties,
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

impl fmt::Debug for RollupScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RollupScanExec: {}", self.scan.label(&self.read.to_string()))
    }
}

impl DisplayAs for RollupScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl ExecutionPlan for RollupScanExec {
    fn name(&self) -> &str {
        "RollupScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let own = self
            .rollups
            .iter()
            .skip(partition)
            .step_by(self.properties.partitioning.partition_count());
        let reader = chunks::counting_reader(&self.metrics, partition);
        let entries = Entries::new(
            self.read.clone(),
            self.scan.schema.clone(),
            own.cloned().collect(),
            reader,
        );
        let (rows_max, projection) =
            (task.session_config().batch_size(), self.scan.projection.clone());
        let next = move |mut entries: Entries| async move {
            if entries.is_done() {
                return Ok(None);
            }
            Ok(Some((entries.next_batch(rows_max).await.map_err(to_datafusion)?, entries)))
        };
        let counter = MetricBuilder::new(&self.metrics).counter("entries", partition);
        let batches = stream::try_unfold(entries, next).try_filter_map(move |batch| {
            counter.add(batch.num_rows());
            std::future::ready(
                batch
                    .project(&projection)
                    .map(|it| (it.num_rows() > 0).then_some(it))
                    .map_err(Into::into),
            )
        });
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(self.schema(), Box::pin(batches)))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
