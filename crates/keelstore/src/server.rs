//! A server process: opens the data folder, serves HTTP, and stops on a signal.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use futures::future::OptionFuture;
use keelstore_core::Error;
use keelstore_engine::{Engine, Settings, local};
use keelstore_sql::{Sql, SqlTransforms};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cli::{NodeOptions, ServerOptions};
use crate::cluster::{self, Joining};
use crate::files::{Files, Folder};
use crate::http;
use crate::kafka::Kafka;
use crate::servers::OtherServers;

/// Requests get this long to finish after a signal. Cutting one off loses nothing acknowledged.
const DRAIN_DEADLINE: Duration = Duration::from_secs(4);
/// And then tasks this long, and threads as long again.
const STOP_DEADLINE: Duration = Duration::from_secs(1);
/// Address space, not memory. Planning recurses over expressions as deep as the limits allow.
const STACK_BYTES: usize = 128 << 20;

/// Huge pages speed up the merge's random reads, but keep some hundred MiB of freed memory
/// resident.
const HUGE_PAGES_BUDGET_MIN: u64 = 4 << 30;

fn refuse_huge_pages() {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes only numbers, and changes only how pages are backed.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64);
    }
}

/// What requests are served with.
#[derive(Clone)]
pub struct Services {
    pub engine: Arc<Engine>,
    pub sql: Arc<Sql>,
    /// Turns to decode a large body. A decoder holds a thread and a few batches while it waits for
    /// other threads to store them, so without a bound the decoders could take every thread.
    pub decoders: Arc<Semaphore>,
    pub statements: Handle,
}

impl Services {
    /// Runs a step of a statement on the threads that are kept for those. They compute for long
    /// without yielding, and would hold up every write. Dropping the future stops it.
    pub async fn compute<T: Send + 'static>(
        &self,
        step: impl Future<Output = keelstore_core::Result<T>> + Send + 'static,
    ) -> keelstore_core::Result<T> {
        AbortOnDropHandle::new(self.statements.spawn(step)).await.unwrap_or_else(|error| {
            Err(match error.try_into_panic() {
                Ok(panic) => Error::from_panic(&*panic),
                Err(_) => Error::unavailable("the server is stopping"),
            })
        })
    }
}

/// Serves until SIGTERM or SIGINT. `beside` runs once the server listens; its error stops it.
pub fn run(
    data: &Path,
    options: &ServerOptions,
    node: Option<&NodeOptions>,
    beside: impl AsyncFnOnce(&Services, SocketAddr) -> Result<()>,
) -> Result<()> {
    let (address, settings) = (options.http, options.settings());
    ensure!(
        address.ip().is_loopback(),
        "cannot listen on {address}: the server has no authentication, so it listens on loopback only"
    );
    if settings.memory_bytes < HUGE_PAGES_BUDGET_MIN {
        refuse_huge_pages();
    }
    let runtime = Builder::new_multi_thread()
        .enable_all()
        .thread_name("serve")
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let statements = Builder::new_multi_thread()
        .enable_all()
        .thread_name("statement")
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // First, so that a node which cannot serve never joins.
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        let services = tokio::select! {
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            opened = open(data, options, node, settings, statements.handle().clone()) => opened?,
        };
        let address = listener.local_addr()?;
        tracing::info!("listening on http://{address}, with data in {}", data.display());

        let stopping = CancellationToken::new();
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let serve = axum::serve(listener, http::routes(services.clone()));
        let serving = tokio::spawn(
            serve.with_graceful_shutdown(stopping.clone().cancelled_owned()).into_future(),
        );
        let result = tokio::select! {
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            Err(error) = beside(&services, address) => Err(error),
        };
        stopping.cancel();
        let _ = timeout(DRAIN_DEADLINE, serving).await;
        let _ = timeout(STOP_DEADLINE, services.engine.stop()).await;
        tracing::info!("stopped");
        result
    });
    // Its tasks end with the process. One that was ended here could look finished to another node.
    std::mem::forget(statements);
    runtime.shutdown_timeout(STOP_DEADLINE);
    result
}

async fn open(
    data: &Path,
    options: &ServerOptions,
    node: Option<&NodeOptions>,
    settings: Settings,
    statements: Handle,
) -> Result<Services> {
    let (folder, spill) = (Folder::new(options.files.as_deref(), data)?, data.join("spill"));
    let store = node.map(|node| node.store.clone());
    let locations = Arc::new(Files { folder: folder.clone(), scratch: spill.clone(), store });
    let joining = OptionFuture::from(node.map(cluster::prepare)).await.transpose()?;
    let (world, lock) = local::open(
        data,
        joining.as_ref().map(Joining::shared),
        Arc::new(Kafka::new(folder)),
        locations,
        Arc::new(SqlTransforms::default()),
        Arc::new(OtherServers::default()),
    )?;
    // Held until the process ends: a thread that missed the deadline may still be writing.
    std::mem::forget(lock);
    let _ = std::fs::remove_dir_all(&spill);
    std::fs::create_dir_all(&spill)
        .with_context(|| format!("cannot create {}", spill.display()))?;
    let engine = Arc::new(Engine::open(world, settings).await?);
    let decoders = Arc::new(Semaphore::new(2 * engine.world().pool.parallelism()));
    let sql = Arc::new(Sql::new(engine.clone(), &spill, joining.as_ref().map(Joining::channels))?);
    let services = Services { decoders, statements, sql, engine };
    joining.into_iter().for_each(|joining| joining.serve(services.clone()));
    Ok(services)
}
