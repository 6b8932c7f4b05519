//! A scan of rows that are stored on several nodes.
//!
//! The distributed planner usually splits the scan into one part per node, and each part becomes a
//! plain scan on its node. If the planner cannot split it, the scan runs on this node, and the
//! other nodes send it their rows, filtered and projected.

use std::fmt;
use std::sync::Arc;

use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion::prelude::SessionConfig;
use futures::{TryStreamExt, stream};
use keelstore_engine::{Engine, NodePin, PinnedRead};

use super::exec::properties;
use super::{Access, Scan};
use crate::exec::peers::{Cluster, NodeAddress, outage};

#[derive(Clone)]
pub(crate) struct DistributedScanExec {
    pub(super) scan: Scan,
    pub(super) pin: u64,
    /// The nodes that have rows for this scan.
    pub places: Vec<NodeAddress>,
    rows: Precision<usize>,
    /// An estimate of the size of the long values in each row that it returns.
    pub long_bytes_per_row: usize,
    /// The cluster, or `None` once the scan has been split and this is one node's part.
    cluster: Option<Arc<Cluster>>,
    properties: Arc<PlanProperties>,
}

impl DistributedScanExec {
    /// Creates a distributed scan, or returns `None` if no other node has rows for it.
    pub(super) fn new(
        scan: &Scan,
        pinned: &PinnedRead,
        config: &SessionConfig,
    ) -> Result<Option<Self>> {
        let Some(cluster) = config.get_extension::<Cluster>() else { return Ok(None) };
        let own = pinned.own();
        let rows = |piece: &NodePin| match piece.rows {
            _ if scan.access == Access::LookUp => piece.found as usize,
            Some(rows) => rows as usize,
            None => own.iter().flat_map(|own| own.parts()).map(|part| part.visible_rows()).sum(),
        };
        let is_changes = matches!(scan.access, Access::Changes(_));
        let takes_tombstones =
            is_changes || scan.filter.as_ref().is_some_and(|filter| filter.takes_tombstones);
        let pieces = pinned.nodes.iter().filter(|piece| rows(piece) > 0 || takes_tombstones);
        let place = |piece: &NodePin| NodeAddress {
            node: piece.node.clone(),
            address: piece.address.clone(),
        };
        let places: Vec<_> = pieces.map(place).collect();
        if places.iter().all(|place| place.node == cluster.own.node) {
            return Ok(None);
        }
        let rows = Precision::Exact(pinned.nodes.iter().map(rows).sum());
        let rows =
            if scan.filter.is_some() || scan.index.is_some() || scan.rollup.is_some() || is_changes
            {
                rows.to_inexact()
            } else {
                rows
            };
        let part = Self::part(scan.clone(), pinned.pin, places, config.target_partitions())?;
        let is_long = |&column: &usize| !scan.schema.field(column).data_type().is_primitive();
        let reads_long = scan.projection.iter().any(is_long);
        let long_bytes_per_row = if reads_long { pinned.long_bytes_per_row() as usize } else { 0 };
        Ok(Some(Self { rows, long_bytes_per_row, cluster: Some(cluster), ..part }))
    }

    pub(super) fn part(
        scan: Scan,
        pin: u64,
        places: Vec<NodeAddress>,
        partitions: usize,
    ) -> Result<Self> {
        let properties = properties(Arc::new(scan.schema.project(&scan.projection)?), partitions);
        let (rows, long_bytes_per_row) = (Precision::Absent, 0);
        Ok(Self { scan, pin, places, rows, long_bytes_per_row, cluster: None, properties })
    }

    pub fn part_for(&self, node: &str) -> Self {
        let places = self.places.iter().filter(|place| place.node == node).cloned().collect();
        Self { places, rows: Precision::Absent, cluster: None, ..self.clone() }
    }

    pub fn is_a_part(&self) -> bool {
        self.cluster.is_none()
    }

    pub(super) fn partitions(&self) -> usize {
        self.properties.partitioning.partition_count()
    }

    /// Converts one node's part into a plain scan. It must be called on that node.
    pub fn at_home(&self, engine: &Engine) -> Result<Arc<dyn ExecutionPlan>> {
        let snapshot =
            self.places.first().map(|_| engine.pinned(self.pin)).transpose().map_err(outage)?;
        let expressions = engine.world().transforms.clone() as _;
        self.scan.over(snapshot.as_deref(), self.partitions()..=self.partitions(), &expressions)
    }
}

impl fmt::Debug for DistributedScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Scan { table, position, filter, access, index, .. }, schema) =
            (&self.scan, self.schema());
        let nodes: Vec<_> = self.places.iter().map(|place| place.node.as_str()).collect();
        let columns: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        let (nodes, columns) = (nodes.join(", "), columns.join(", "));
        let access = match access {
            _ if let Some(read) = &self.scan.rollup => format!("{read}, "),
            Access::Rows => index.as_ref().map(|(_, text)| format!("{text}, ")).unwrap_or_default(),
            Access::LookUp => "key look-up, ".to_owned(),
            Access::Changes(after) => format!("changes after {after}, "),
        };
        write!(f, "DistributedScanExec: table={table}, position={position}, {access}")?;
        write!(f, "nodes=[{nodes}], columns=[{columns}]")?;
        filter.iter().try_for_each(|filter| write!(f, ", filter={}", filter.predicate))
    }
}

impl DisplayAs for DistributedScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl ExecutionPlan for DistributedScanExec {
    fn name(&self) -> &str {
        "DistributedScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let filter = self.scan.filter.as_ref();
        filter.map_or(Ok(TreeNodeRecursion::Continue), |filter| visit(&filter.predicate))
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
        let cluster = self.cluster.clone();
        let cluster =
            cluster.ok_or_else(|| internal_datafusion_err!("a part has not gone home"))?;
        let batch_rows = task.session_config().batch_size();
        let own =
            self.part_for(&cluster.own.node).at_home(&cluster.engine)?.execute(partition, task)?;
        if partition > 0 {
            return Ok(own);
        }
        // Run the other nodes' parts as a separate plan. A scan that is alone in a plan is always
        // split, so this does not recurse.
        let mut others = self.clone();
        others.places.retain(|place| place.node != cluster.own.node);
        let sent =
            stream::once(async move { cluster.execute(Arc::new(others), batch_rows, None).await })
                .try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::select(own, sent))))
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let rows = args.partition().map_or(self.rows, |_| Precision::Absent);
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
