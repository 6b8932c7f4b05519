//! Distributed queries, built on `datafusion-distributed`.
//!
//! A query is planned as on a single node, and then cut into `stages`. A stage runs either as one
//! task on each node that has rows for the query, or as a single task on this node. `worker` runs
//! the tasks, and their output passes through a `panic_guard`.

mod analyze;
mod merge;
mod panic_guard;
mod stages;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Poll;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, DistributedExt, WorkerChannel};
use futures::{FutureExt, StreamExt, stream};
use keelstore_core::Error;
use keelstore_engine::Engine;
use url::Url;

use super::config::batch_bytes;
use super::managed::{Restart, execute_here, manage};
use super::peers::{Cluster, NodeAddress, outage};
use super::scan::{DistributedScanExec, ScanCodec};

/// Provides channels to the other nodes' [`Worker`]s.
pub trait Channels: Send + Sync {
    fn to(&self, address: &str) -> Result<BoxCloneSyncChannel, Error>;
}

#[derive(Clone)]
struct Dialler(Arc<dyn Channels>);

impl Dialler {
    /// Configures a session to send plans to other nodes and to decode the plans that they send.
    fn connect(&self, config: &mut SessionConfig) {
        config.set_distributed_user_codec(ScanCodec);
        config.set_distributed_user_codec(merge::Codec);
        config.set_distributed_channel_resolver(self.clone());
    }
}

#[async_trait]
impl ChannelResolver for Dialler {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        self.0.to(url.authority()).map(create_worker_client).map_err(outage)
    }
}

/// The largest estimate of a row's long values, among the scans of other nodes' rows.
fn longest_rows(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let own = plan.downcast_ref::<DistributedScanExec>().map_or(0, |it| it.long_bytes_per_row);
    plan.children().into_iter().map(longest_rows).fold(own, usize::max)
}

impl Cluster {
    /// Configures `session` for a cluster node. Scans find the cluster in the session's
    /// configuration.
    pub fn join(
        session: &mut SessionState,
        engine: &Arc<Engine>,
        channels: Arc<dyn Channels>,
    ) -> Result<Arc<Self>> {
        let member = engine.world().member.clone().expect("only a node has channels");
        let (own, dialler) =
            (NodeAddress { node: member.name, address: member.address }, Dialler(channels));
        stages::prepare(session.config_mut());
        let tasks = worker::session(session, &dialler)?;
        let worker = worker::new(engine.clone(), tasks.clone(), dialler.clone());
        let mut staging = stages::session(session, tasks.task_ctx());
        dialler.connect(staging.config_mut());
        staging
            .config_mut()
            .set_distributed_local_worker_context(worker.to_local_worker_context(own.url()?));
        let cluster = Arc::new(Self { engine: engine.clone(), own, worker, session: staging });
        session.config_mut().set_extension(cluster.clone());
        Ok(cluster)
    }

    /// Returns this node, followed by the other nodes that have rows for the plan.
    fn places(&self, plan: &Arc<dyn ExecutionPlan>) -> Result<Vec<NodeAddress>> {
        let mut others = BTreeSet::new();
        plan.apply(|step| {
            let places = step
                .downcast_ref::<DistributedScanExec>()
                .into_iter()
                .flat_map(|scan| &scan.places);
            others.extend(places.filter(|place| place.node != self.own.node).cloned());
            Ok(TreeNodeRecursion::Continue)
        })?;
        let places: Vec<_> = [self.own.clone()].into_iter().chain(others).collect();
        if places.array_windows().any(|[a, b]| a.node == b.node) {
            return Err(outage(Error::unavailable("a node has changed its address")));
        }
        Ok(places)
    }

    /// Executes `plan` across the cluster. The stream fails as soon as a participating node is
    /// considered dead.
    pub async fn execute(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        batch_rows: usize,
        restart: Option<&Arc<Restart>>,
    ) -> Result<SendableRecordBatchStream> {
        let (places, schema) = (self.places(&plan)?, plan.schema());
        // Two versions may hash keys or lay out partial aggregates differently. So during an
        // upgrade only scans are distributed, because plain rows are safe to exchange.
        if places.len() == 1 || self.engine.is_being_upgraded() && !plan.is::<DistributedScanExec>()
        {
            return execute_here(plan, &self.session, batch_rows, restart);
        }
        let (engine, nodes) =
            (self.engine.clone(), places.iter().map(|p| p.node.clone()).collect());
        let mut lost = Box::pin(async move { engine.lost(&nodes).await }.fuse());
        let analyze = plan.downcast_ref::<AnalyzeExec>();
        let query = analyze.map_or(&plan, AnalyzeExec::input).clone();
        let mut session = self.session.clone();
        // Another node cannot start the query again when it finds the rows too wide.
        let fitting =
            4 * batch_bytes(&*session.runtime_env().memory_pool) / longest_rows(&plan).max(1);
        *session.config_mut() =
            session.config().clone().with_batch_size(batch_rows.min(fitting.max(1)));
        let (staged, task) = stages::cut(session, query, places, analyze.is_some()).await?;
        let staged = manage(staged, restart)?;
        let mut batches = execute_stream(staged.clone(), task)?;
        if let Some(asked) = analyze {
            batches = analyze::report(asked, staged, batches);
        }
        let batches = stream::poll_fn(move |context| match batches.poll_next_unpin(context) {
            Poll::Pending => lost.poll_unpin(context).map(|error| Some(Err(outage(error)))),
            ready => ready,
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }
}
