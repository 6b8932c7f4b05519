//! Builds a [`World`] from the real machine: its clock, its threads and a data folder. Outside a
//! cluster, the catalog and the store are in that folder too.

#![expect(clippy::disallowed_methods, reason = "this is where the real world is handed in")]

mod threads;

use std::fs::{File, Permissions, TryLockError, set_permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use keelstore_catalog::{Catalog, NewCatalog, SqliteCatalog};
use keelstore_core::{Clock, Error, Micros, Pool, Random, Result};
use keelstore_storage::{LocalCache, LocalStore, Store, create_durably, sync_folder};
use parking_lot::Mutex;

use crate::runtime::Databases;
use crate::runtime::{Keyring, Locations, Member, RemoteServers, Streams, Transforms, World};

/// Keeps other processes out of a data folder until it is dropped, or the process dies.
pub struct FolderLock(#[expect(dead_code, reason = "the lock lasts while it is open")] File);

/// What a cluster's node shares with the others.
pub struct Shared {
    pub catalog: Arc<dyn Catalog>,
    pub store: Arc<dyn Store>,
    pub member: Member,
}

/// The clients of other systems.
pub struct Connectors {
    pub streams: Arc<dyn Streams>,
    pub databases: Arc<dyn Databases>,
    pub locations: Arc<dyn Locations>,
    pub servers: Arc<dyn RemoteServers>,
}

/// Opens a data folder, creating it if need be. `keyring` is called once the folder is locked.
pub fn open(
    data: &Path,
    shared: Option<Shared>,
    keyring: impl FnOnce() -> Result<Keyring>,
    Connectors { streams, databases, locations, servers }: Connectors,
    transforms: Arc<dyn Transforms>,
) -> Result<(World, FolderLock)> {
    let failed = |error| Error::unavailable(format!("cannot use {}: {error}", data.display()));
    create_durably(data).map_err(failed)?;
    // Rows lie in the folder unencrypted, so the machine's other users must not enter it.
    let mode = data.metadata().map_err(failed)?.permissions().mode();
    if mode & 0o007 != 0
        && let Err(error) = set_permissions(data, Permissions::from_mode(mode & !0o077))
    {
        tracing::warn!("every user of this machine can read {}: {error}", data.display());
    }
    let lock = File::create(data.join("lock")).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(failed(error)),
        Err(TryLockError::WouldBlock) => {
            let message = format!("{} is in use by another keelstore process", data.display());
            return Err(Error::conflict(message));
        }
    }
    let pool: Arc<dyn Pool> = Arc::new(threads::Threads::new());
    let random = Arc::new(SeededRandom(Mutex::new(fastrand::Rng::new())));
    let (catalog, store, member) = match shared {
        Some(Shared { catalog, store, member }) => (catalog, store, Some(member)),
        None => {
            let path = data.join("catalog.sqlite");
            let catalog =
                SqliteCatalog::open(Some(&path), pool.clone(), NewCatalog::new(random.next()))?;
            let store = LocalStore::new(data.join("store"), pool.clone());
            (Arc::new(catalog) as _, Arc::new(store) as _, None)
        }
    };
    sync_folder(data).map_err(failed)?;
    let world = World {
        catalog,
        store,
        member,
        cache: Arc::new(LocalCache::new(data.join("cache")).map_err(failed)?),
        streams,
        databases,
        locations,
        transforms,
        servers,
        keyring: keyring()?,
        clock: Arc::new(SystemClock),
        random,
        pool,
    };
    Ok((world, FolderLock(lock)))
}

struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Micros {
        Micros(
            SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |since| since.as_micros() as i64),
        )
    }
}

struct SeededRandom(Mutex<fastrand::Rng>);

impl Random for SeededRandom {
    fn next(&self) -> u64 {
        self.0.lock().u64(..)
    }
}
