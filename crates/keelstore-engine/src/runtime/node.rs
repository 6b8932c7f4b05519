//! What all the tables and sources of one node share.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use keelstore_catalog::{CatalogChange, Definitions, FormatVersion};
use keelstore_core::{Error, Result, ShardId, TableDefinition, TableId};
use keelstore_storage::{Backends, Pressure, Storage};
use tokio::sync::Notify;

use super::membership::{ClusterView, Membership};
use super::memory::Memory;
use super::settings::Settings;
use super::views::ViewReader;
use super::world::World;

/// The name of the only node of a server that is in no cluster.
const LOCAL: &str = "local";

pub(crate) struct NodeContext {
    pub world: World,
    pub settings: Settings,
    pub memory: Arc<Memory>,
    pub storage: Arc<Storage>,
    /// Each running query keeps a clone of this, so its count tells whether any is running.
    pub queries: Arc<()>,
    /// Notified when a task of this node changes a definition, so that the node need not wait for
    /// its next poll of the catalog.
    pub definitions_changed: Notify,
    pub views: OnceLock<Weak<dyn ViewReader>>,
    /// This node's membership of its cluster. `None` on one machine.
    pub cluster: Option<Membership>,
}

struct Foreground {
    memory: Arc<Memory>,
    queries: Weak<()>,
}

impl Pressure for Foreground {
    fn unflushed_bytes(&self) -> u64 {
        self.memory.rows_bytes()
    }

    fn should_yield(&self) -> bool {
        self.queries.strong_count() > 1 && !self.memory.is_short()
    }
}

impl NodeContext {
    /// An id for a mirror or a sink. It is far above those of sources, and within PostgreSQL's BIGINT.
    pub fn random_source_id(&self) -> keelstore_core::SourceId {
        keelstore_core::SourceId(self.world.random.next() >> 2 | 1 << 62)
    }

    /// Waits until `loaded` has reached the revision that the catalog's definitions have now.
    pub async fn wait_for_definitions(&self, loaded: impl Fn() -> u64) -> Result<()> {
        let (revision, tick) = (self.world.catalog.heads().await?.revision, self.settings.tick);
        let mut pause = tick / 1000;
        while loaded() < revision {
            self.definitions_changed.notify_one();
            tokio::time::sleep(pause).await;
            pause = tick.min(2 * pause);
        }
        Ok(())
    }

    pub fn new(world: World, settings: Settings) -> Arc<Self> {
        let index_base = settings.memory_bytes.min(settings.memory_bytes_for_indexes);
        let (memory, queries) = (Memory::new(settings.memory_bytes, index_base), Arc::new(()));
        let foreground = Foreground { memory: memory.clone(), queries: Arc::downgrade(&queries) };
        let backends = Backends {
            catalog: world.catalog.clone(),
            store: world.store.clone(),
            cache: world.cache.clone(),
            pool: world.pool.clone(),
            random: world.random.clone(),
            expressions: world.transforms.clone(),
            summarizers: world.transforms.clone(),
        };
        let for_storage = settings.for_storage(world.member.is_some());
        Arc::new(Self {
            storage: Arc::new(Storage::new(backends, for_storage, Arc::new(foreground))),
            memory,
            queries,
            definitions_changed: Notify::new(),
            views: OnceLock::new(),
            cluster: world
                .member
                .clone()
                .map(|member| Membership::new(member, world.random.next())),
            world,
            settings,
        })
    }

    pub fn name(&self) -> &str {
        self.cluster.as_ref().map_or(LOCAL, |cluster| &cluster.member.name)
    }

    /// Returns `None` on one machine.
    pub fn view(&self) -> Option<Arc<ClusterView>> {
        self.cluster.as_ref().map(Membership::view)
    }

    pub fn is_leader(&self) -> bool {
        self.cluster.as_ref().is_none_or(Membership::is_leader)
    }

    /// Whether this node's replica is the one that writes the shard's checkpoints.
    pub fn is_preferred(&self, table: TableId, shard: ShardId) -> bool {
        let is_own =
            |cluster: &Membership| cluster.view().preferred(table, shard) == Some(self.name());
        self.cluster.as_ref().is_none_or(is_own)
    }

    pub fn write_version(&self) -> FormatVersion {
        self.world.catalog.write_version()
    }

    pub fn default_history(&self) -> Duration {
        if self.write_version() > FormatVersion::V1 {
            TableDefinition::DEFAULT_HISTORY
        } else {
            Duration::ZERO
        }
    }

    /// Fails, and names `feature`, while a node of the first release is live.
    pub fn require_current_peers(&self, feature: &str) -> Result<()> {
        let oldest =
            self.view().and_then(|view| view.live_nodes().map(|it| it.newest_format).min());
        let known = oldest.unwrap_or(FormatVersion::NEWEST).max(self.write_version());
        known.require(FormatVersion::V2, feature)
    }

    /// Reads the definitions afresh. Their passwords are as the catalog stores them.
    pub async fn definitions(&self) -> Result<Definitions> {
        self.world
            .catalog
            .definitions(None)
            .await?
            .ok_or_else(|| Error::bug("no revision was known"))
    }

    pub fn encrypt_passwords(&self, change: &mut CatalogChange) -> Result<()> {
        // A node of the first release could not read an encrypted password.
        let mut passwords =
            change.passwords().into_iter().filter(|_| self.write_version() > FormatVersion::V1);
        passwords.try_for_each(|password| self.world.keyring.encrypt(password))
    }

    pub async fn change(&self, mut change: CatalogChange) -> Result<()> {
        self.encrypt_passwords(&mut change)?;
        self.world.catalog.change(change).await
    }

    pub fn catalog_is_silent(&self) -> Error {
        Error::unavailable(format!("{} does not answer", self.world.catalog.name()))
    }

    /// Sends a catalog transaction until its outcome is known. It must be harmless to repeat.
    pub async fn until_settled<T, F>(&self, send: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        keelstore_catalog::until_settled(self.settings.retry_pause(), send).await
    }
}
