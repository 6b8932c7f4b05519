//! An engine in a process, with the requests that it is serving.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keelstore_engine::{Engine, Settings};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::{Client, Files, Process, Sim};

/// A running engine. Dropping the node simulates a crash.
pub struct Node {
    pub process: Arc<Process>,
    engine: Arc<OnceLock<Arc<Engine>>>,
    tasks: JoinSet<()>,
}

impl Node {
    /// Starts a standalone node on a machine with this cache. If the engine cannot open, it is
    /// started again.
    pub fn start(sim: &Arc<Sim>, cache: Arc<Files>, settings: Settings) -> Self {
        Self::run(Process::new(sim.clone(), None, cache), settings)
    }

    /// Starts a node as [`Node::start`] does, but as a member of a cluster.
    pub fn join(sim: &Arc<Sim>, name: &str, cache: Arc<Files>, settings: Settings) -> Self {
        Self::run(Process::new(sim.clone(), Some(name.to_owned()), cache), settings)
    }

    fn run(process: Arc<Process>, settings: Settings) -> Self {
        let settings = Settings { newest_format: process.newest_format, ..settings };
        let (engine, mut tasks) = (Arc::new(OnceLock::new()), JoinSet::new());
        let (opened, this) = (engine.clone(), process.clone());
        tasks.spawn(async move {
            while opened.get().is_none() {
                match Engine::open(this.world(), settings.clone()).await {
                    Ok(engine) => {
                        let engine = opened.get_or_init(|| Arc::new(engine));
                        this.engine.get_or_init(|| Arc::downgrade(engine));
                    }
                    Err(error) => {
                        assert!(error.is_retryable(), "a node cannot start: {error}");
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        });
        Self { process, engine, tasks }
    }

    /// Returns a client of this node, or `None` until the engine has opened.
    pub fn client(&self) -> Option<Client> {
        Some(Client { engine: self.engine.get()?.clone(), process: self.process.clone() })
    }

    pub async fn connect(&self) -> Client {
        eventually("the node starts", async || self.client().is_some()).await;
        self.client().expect("it has started")
    }

    /// Runs a request until it ends or the node does.
    pub fn serve(&mut self, request: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(request);
    }

    /// Whether the store and this node's cache hold only files that the catalog refers to.
    pub fn has_no_orphans(&self) -> bool {
        let named = self.process.sim.oracle.lock().named_files();
        let is_named = |path: &String| named.contains(path.trim_end_matches(".cache"));
        self.process.sim.store.list("tables").iter().eq(&named)
            && self.process.cache.list("tables").iter().all(is_named)
    }

    pub(crate) fn is_idle(&mut self) -> bool {
        while self.tasks.try_join_next().is_some() {}
        self.tasks.is_empty()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.process.crash();
    }
}

/// Waits until a condition is true. Panics after twenty minutes of simulated time.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < Duration::from_mins(20), "it never comes true that {what}");
        sleep(Duration::from_millis(1) + started.elapsed() / 4).await;
    }
}
