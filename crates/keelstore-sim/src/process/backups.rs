//! A backup's or a sink's folder, as one process sees it. After every operation, the latest manifest
//! must describe a complete backup, and every snapshot must have its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::ErrorKind::Unavailable;
use keelstore_core::Result;
use keelstore_engine::Archive;

use super::Process;
use crate::world::sinks::{LAKE, check_lake};
use crate::{Call, Sim};

pub(super) struct Backup {
    pub process: Arc<Process>,
    pub url: String,
}

fn expect_whole(sim: &Sim, url: &str) {
    let paths = sim.backups.list(url);
    let latest = paths.iter().rfind(|path| path.ends_with(".manifest"));
    let manifest = latest.map(|path| sim.backups.lock()[path].clone()).unwrap_or_default();
    for name in String::from_utf8_lossy(&manifest).split('"').filter(|text| text.contains(".rows-"))
    {
        assert!(paths.contains(&format!("{url}/{name}")), "{latest:?} has lost {name}");
    }
}

impl Backup {
    async fn call<T: Send + 'static>(
        &self,
        call: Call,
        name: &str,
        effect: impl FnOnce(&Sim, String) -> T + Send + 'static,
    ) -> Result<T> {
        let (url, path) = (self.url.clone(), format!("{}/{name}", self.url));
        let about = path.clone();
        let effect = move |sim: &Sim| {
            let had_one = sim.has_a_backup(&url);
            let result = effect(sim, path.clone());
            if url.starts_with(LAKE) && [Call::Put, Call::Delete].contains(&call) {
                check_lake(sim, &path);
            }
            assert!(sim.has_a_backup(&url) || !had_one, "the last backup is deleted");
            expect_whole(sim, &url);
            Ok(result)
        };
        self.process.call(call, Unavailable, about, effect).await
    }
}

impl Sim {
    fn has_a_backup(&self, url: &str) -> bool {
        self.backups.list(url).iter().any(|path| path.ends_with(".manifest"))
    }
}

#[async_trait]
impl Archive for Backup {
    fn url(&self) -> Result<String> {
        Ok(self.url.clone())
    }

    async fn replace(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.call(Call::Put, name, |sim, path| drop(sim.backups.lock().insert(path, bytes))).await
    }

    async fn list(&self) -> Result<BTreeMap<String, u64>> {
        let list = |sim: &Sim, folder: String| {
            let file = |(path, bytes): (&String, &Bytes)| {
                Some((path.strip_prefix(&folder)?.to_owned(), bytes.len() as u64))
            };
            sim.backups.lock().iter().filter_map(file).collect()
        };
        self.call(Call::List, "", list).await
    }

    async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        self.call(Call::Get, name, |sim, path| sim.backups.lock().get(&path).cloned()).await
    }

    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        let create = |sim: &Sim, path| {
            let mut files = sim.backups.lock();
            !files.contains_key(&path) && files.insert(path, bytes).is_none()
        };
        self.call(Call::Put, name, create).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.call(Call::Delete, name, |sim, path| drop(sim.backups.lock().remove(&path))).await
    }
}
