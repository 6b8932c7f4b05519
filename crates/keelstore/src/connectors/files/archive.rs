//! A backup's or a sink's folder under `--files`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_core::{Error, Result};
use keelstore_engine::Archive;
use keelstore_storage::create_durably;

use super::Folder;
use super::local::failed;
use crate::platform::blocking::blocking;

pub(super) struct LocalArchive {
    folder: Folder,
    path: PathBuf,
    /// The permissions of new files, before the umask.
    mode: u32,
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl LocalArchive {
    pub fn new(folder: Folder, path: String, is_private: bool) -> Result<Self> {
        if folder.resolve(&path)?.ancestors().any(Path::is_file) {
            return Err(Error::invalid(format!("{path:?} is or lies in a file; name a folder")));
        }
        Ok(Self { folder, path: path.into(), mode: if is_private { 0o660 } else { 0o666 } })
    }

    async fn write(&self, name: &str, bytes: Bytes, replaces: bool) -> Result<bool> {
        let (prefix, mode) = (format!("{name}."), self.mode);
        let create = move |path: &Path| {
            let folder = path.parent().expect("it is under --files");
            create_durably(folder)?;
            let mut builder = tempfile::Builder::new();
            builder
                .prefix(&prefix)
                .suffix(".unfinished")
                .permissions(fs::Permissions::from_mode(mode));
            let mut file = builder.tempfile_in(folder)?;
            file.write_all(&bytes)?;
            file.as_file().sync_all()?;
            match if replaces { file.persist(path) } else { file.persist_noclobber(path) } {
                Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => Ok(false),
                Err(refusal) => Err(refusal.error),
                Ok(_) => File::open(folder)?.sync_all().map(|()| true),
            }
        };
        self.on(name, create).await
    }

    /// Runs a blocking job on a file of the backup. The path is resolved on every call, because a
    /// symbolic link may have been added since the last one.
    async fn on<T: Send + 'static>(
        &self,
        name: &str,
        job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, named) = (self.folder.clone(), self.path.join(name));
        blocking(move || job(&folder.resolve(&named)?).map_err(failed(&named))).await
    }
}

#[async_trait]
impl Archive for LocalArchive {
    fn url(&self) -> Result<String> {
        Ok(format!("file://{}", self.folder.resolve(&self.path)?.display()))
    }

    async fn list(&self) -> Result<BTreeMap<String, u64>> {
        let list = |folder: &Path| {
            let mut files = BTreeMap::new();
            for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten() {
                let entry = entry?;
                let file = unless_missing(entry.metadata())?.filter(|found| found.is_file());
                files.extend(entry.file_name().into_string().ok().zip(file.map(|file| file.len())));
            }
            Ok(files)
        };
        self.on("", list).await
    }

    async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        Ok(self.on(name, |path| unless_missing(fs::read(path))).await?.map(Bytes::from))
    }

    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        self.write(name, bytes, false).await
    }

    async fn replace(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.write(name, bytes, true).await.map(drop)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.on(name, |path| unless_missing(fs::remove_file(path))).await.map(drop)
    }
}
