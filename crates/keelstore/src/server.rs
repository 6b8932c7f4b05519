//! A server process: opens the data folder, serves its ports, and stops on a signal.

mod allocator;
mod cgroup;
mod keyring;
pub mod log;
pub mod options;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::OptionFuture;
use keelstore_engine::{Engine, Settings, World, local};
use keelstore_sql::{Sql, SqlTransforms};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::auth::{ADMIN_PASSWORD, Logins, set_admin};
use crate::cluster::options::NodeOptions;
use crate::cluster::{self, Joining};
use crate::connectors::deployments::OtherServers;
use crate::connectors::files::{Files, Folder};
use crate::connectors::http::Http;
use crate::connectors::kafka::Kafka;
use crate::connectors::postgres::Postgres;
use crate::platform::identity::Identity;
use crate::platform::tls::Trust;
use crate::serving::port::{self, HttpPort};
use crate::serving::services::Services;
use crate::{flight, http, pg};
use options::ServerOptions;

/// Requests get this long to finish after a signal. Cutting one off loses nothing acknowledged.
const DRAIN_DEADLINE: Duration = Duration::from_secs(4);
/// After the requests, tasks get this long to stop, and then threads get this long too.
const STOP_DEADLINE: Duration = Duration::from_secs(1);
/// A thread's stack size, which reserves address space and not memory. Planning recurses over
/// expressions as deeply as the limits allow.
const STACK_BYTES: usize = 128 << 20;

/// An idle thread for blocking work ends soon, because the allocator keeps several MiB for each thread.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(20);

fn runtime(name: &str) -> std::io::Result<Runtime> {
    Builder::new_multi_thread()
        .enable_all()
        .thread_name(name)
        .thread_stack_size(STACK_BYTES)
        .thread_keep_alive(IDLE_THREAD_LIFE)
        .on_thread_park(allocator::before_sleeping)
        .build()
}

/// Serves until SIGTERM or SIGINT. `beside` runs once the server listens, and is given its URL;
/// its error stops the server.
pub fn run(
    data: &Path,
    options: &ServerOptions,
    node: Option<&NodeOptions>,
    demo_query: Option<&'static str>,
    beside: impl AsyncFnOnce(&Services, &str) -> Result<()>,
) -> Result<()> {
    options.log.start()?;
    let (settings, identity) = (options.settings(), options.identity()?);
    port::raise_file_limit();
    allocator::follow_budget(settings.memory_bytes)?;
    let (runtime, statements) = (runtime("serve")?, runtime("statement")?);
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // Bind the ports first, so that a node which cannot serve never joins the cluster.
        let for_http = port::bind(options.http, "--http").await?;
        let for_pg = port::bind(options.pg, "--pg").await?;
        let for_flight = port::bind(options.flight, "--flight").await?;
        let opening = open(data, options, node, identity.as_ref(), settings, statements.handle().clone());
        let services = tokio::select! {
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            opened = opening => Services { demo_query, ..opened? },
        };
        let scheme = if identity.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", for_http.local_addr()?);
        tracing::info!(
            "listening on {url}, for PostgreSQL's clients on {}, for Flight SQL on {}, with data in {}",
            for_pg.local_addr()?,
            for_flight.local_addr()?,
            data.display()
        );
        if let Some(address) = options.beyond_loopback().filter(|_| identity.is_none()) {
            tracing::warn!("{address} has no TLS, so passwords and rows can be read on their way");
        }

        let (stopping, mut serving) = (CancellationToken::new(), JoinSet::new());
        let tls = |protocol| identity.as_ref().map(|identity| identity.acceptor(&[protocol]));
        let routes = http::routes(services.clone());
        serving.spawn(HttpPort::new(routes, tls("http/1.1")).serve(for_http, stopping.clone()));
        serving.spawn(pg::serve(for_pg, services.clone(), tls("postgresql"), stopping.clone()));
        serving.spawn(flight::port(services.clone(), tls("h2")).serve(for_flight, stopping.clone()));
        let (sql, mut background) = (services.sql.clone(), JoinSet::new());
        background.spawn_on(async move { tokio::join!(sql.refresh_on_schedule(), sql.keep_logs()) }, statements.handle());
        let result = tokio::select! {
            Some(Err(error)) = background.join_next() => Err(anyhow!("the task that refreshes views and keeps the logs has failed: {error}")),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            Err(error) = beside(&services, &url) => Err(error),
        };
        stopping.cancel();
        drop(background);
        let _ = timeout(DRAIN_DEADLINE, serving.join_all()).await;
        let _ = timeout(STOP_DEADLINE, services.sql.store_logs()).await;
        let _ = timeout(STOP_DEADLINE, services.engine.stop()).await;
        tracing::info!("stopped");
        result
    });
    // Leak the statement runtime, so that its tasks end with the process. A task that was cancelled
    // here could look finished to another node.
    std::mem::forget(statements);
    runtime.shutdown_timeout(STOP_DEADLINE);
    result
}

/// Returns the admin's password, if one is set. Without one, the server may listen beyond loopback
/// only if users exist already.
async fn admin_password(options: &ServerOptions, world: &World) -> Result<Option<String>> {
    let password = std::env::var_os(ADMIN_PASSWORD).map(|given| given.into_string()).transpose();
    let password = password.map_err(|_| anyhow!("{ADMIN_PASSWORD} is not UTF-8"))?;
    if let Some(address) = options.beyond_loopback().filter(|_| password.is_none()) {
        ensure!(
            world
                .catalog
                .definitions(None)
                .await?
                .is_some_and(|all| keelstore_catalog::authenticates(&all.users)),
            "cannot listen on {address}: without authentication the server listens on loopback \
             only; set {ADMIN_PASSWORD} to turn it on"
        );
    }
    Ok(password)
}

async fn open(
    data: &Path,
    options: &ServerOptions,
    node: Option<&NodeOptions>,
    identity: Option<&Arc<Identity>>,
    settings: Settings,
    statements: Handle,
) -> Result<Services> {
    let (folder, spill) = (Folder::new(options.files.as_deref(), data)?, data.join("spill"));
    let store = node.map(|node| node.store.clone());
    let trust = Trust::read(options.tls_ca.as_deref(), identity)?;
    let http = Arc::new(Http::new(trust.clone()));
    let locations = Arc::new(Files { folder: folder.clone(), scratch: spill.clone(), store, http });
    let joining = node.map(|node| cluster::prepare(node, identity, &trust));
    let joining = OptionFuture::from(joining).await.transpose()?;
    let (world, lock) = local::open(
        data,
        joining.as_ref().map(Joining::shared),
        || keyring::read(data, node.is_some(), options.forget_lost_passwords),
        local::Connectors {
            streams: Arc::new(Kafka::new(folder.clone(), trust.clone(), settings.memory_bytes)),
            databases: Arc::new(Postgres { folder }),
            locations,
            servers: Arc::new(OtherServers::new(trust)),
        },
        Arc::new(SqlTransforms::default()),
    )?;
    // Hold the lock until the process ends: a thread that missed the deadline may still be writing.
    std::mem::forget(lock);
    let _ = std::fs::remove_dir_all(&spill);
    std::fs::create_dir_all(&spill)
        .with_context(|| format!("cannot create {}", spill.display()))?;
    let password = admin_password(options, &world).await?;
    let engine = Arc::new(Engine::open(world, settings).await?);
    if let Some(password) = password {
        set_admin(&engine, &password).await.context(ADMIN_PASSWORD)?;
    }
    let decoders = Arc::new(Semaphore::new(2 * engine.world().pool.parallelism()));
    let sql = Arc::new(Sql::new(
        engine.clone(),
        &spill,
        joining.as_ref().map(Joining::channels),
        options.log_retention(),
    )?);
    let logins = Arc::new(Logins::new(engine.clone(), sql.clone()));
    engine.read_views_with(Arc::<Sql>::downgrade(&sql));
    let services = Services { decoders, statements, sql, logins, engine, demo_query: None };
    joining.into_iter().for_each(|joining| joining.serve(services.clone()));
    Ok(services)
}
