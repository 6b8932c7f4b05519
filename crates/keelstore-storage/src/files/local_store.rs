//! The store as a local folder.
//!
//! A file is written under its final name, with no rename: names are unique, and the catalog names
//! a file only after the file and its folder have been synced.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::{Error, Pool, Result};
use parking_lot::Mutex;

use super::{Store, direct, folder};

pub struct LocalStore {
    root: PathBuf,
    pool: Arc<dyn Pool>,
    /// The folders that this process has made durable. It is not enough that a folder exists:
    /// whoever created it may have died, or may not have synced it yet.
    durable: Arc<Mutex<BTreeSet<PathBuf>>>,
}

impl LocalStore {
    pub fn new(root: PathBuf, pool: Arc<dyn Pool>) -> Self {
        Self { root, pool, durable: Arc::default() }
    }

    async fn on<T: Send + 'static>(
        &self,
        verb: &'static str,
        path: &str,
        job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.root.join(path);
        let explain = move |file: &Path, error: io::Error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::UnexpectedEof if verb == "read" => {
                Error::corrupt(format!("{} is missing or cut short", file.display()))
            }
            _ => Error::unavailable(format!("cannot {verb} {}: {error}", file.display())),
        };
        self.pool.run(move || job(&file).map_err(|error| explain(&file, error))).await
    }
}

#[async_trait]
impl Store for LocalStore {
    async fn put(&self, path: &str, pieces: Vec<Bytes>) -> Result<()> {
        let durable = self.durable.clone();
        let put = move |path: &Path| {
            let parent = path.parent().expect("a file is in a folder");
            if !durable.lock().contains(parent) {
                fs::create_dir_all(parent)?;
                // Sync the store's root, and the data folder that contains it.
                parent.ancestors().skip(1).take(2).try_for_each(folder::sync_folder)?;
                durable.lock().insert(parent.to_owned());
            }
            direct::create(path, &pieces)?.sync_all()?;
            folder::sync_folder(parent)
        };
        self.on("write", path, put).await
    }

    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let get = move |path: &Path| {
            let Some(range) = range else { return fs::read(path) };
            let mut file = File::open(path)?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.seek(SeekFrom::Start(range.start))?;
            file.read_exact(&mut bytes).map(|()| bytes)
        };
        self.on("read", path, get).await.map(Bytes::from)
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.on("delete", path, folder::delete).await
    }

    async fn list(&self, name: &str) -> Result<Vec<String>> {
        let (root, owned) = (self.root.clone(), name.to_owned());
        self.on("list", name, move |_| folder::list(&root, &owned)).await
    }
}
