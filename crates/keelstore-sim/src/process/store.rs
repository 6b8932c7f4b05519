//! The store, as one process sees it.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::ErrorKind::Unavailable;
use keelstore_core::{Error, Result};
use keelstore_storage::Store;
use xxhash_rust::xxh3::xxh3_64;

use super::Process;
use crate::run::reach;
use crate::{Call, Rare, Sim};

#[async_trait]
impl Store for Process {
    async fn put(&self, path: &str, pieces: Vec<Bytes>) -> Result<()> {
        let (path, whole, this) = (path.to_owned(), Bytes::from(pieces.concat()), self.this());
        let about = (path.clone(), xxh3_64(&whole));
        let put = move |sim: &Sim| {
            let is_torn = sim.meets_full_disk() || this.is_dead() && sim.random.lock().bool();
            sim.check_version(&whole);
            sim.oracle.lock().file_put(&path, &whole);
            let len = if is_torn { sim.random.lock().usize(..=whole.len()) } else { whole.len() };
            sim.store.lock().insert(path, whole.slice(..len));
            if is_torn {
                reach(Rare::FileTorn);
                return Err(Error::unavailable("the file was cut short"));
            }
            Ok(())
        };
        self.call(Call::Put, Unavailable, about, put).await
    }

    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let (about, path) = (path.to_owned(), path.to_owned());
        let get = move |sim: &Sim| {
            let part = sim.store.lock().get(&path).and_then(|whole| match range {
                Some(range) => {
                    whole.get(range.start as usize..range.end as usize).map(Bytes::copy_from_slice)
                }
                None => Some(whole.clone()),
            });
            part.ok_or_else(|| Error::corrupt(format!("{path} is missing or cut short")))
        };
        self.call(Call::Get, Unavailable, about, get).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let (about, path) = (path.to_owned(), path.to_owned());
        let delete = move |sim: &Sim| {
            sim.oracle.lock().file_deleted(&path);
            sim.store.lock().remove(&path);
            Ok(())
        };
        self.call(Call::Delete, Unavailable, about, delete).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (about, folder) = (folder.to_owned(), folder.to_owned());
        self.call(Call::List, Unavailable, about, move |sim| Ok(sim.store.list(&folder))).await
    }
}
