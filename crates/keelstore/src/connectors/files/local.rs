//! A file or a folder under `--files`.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use futures::stream;
use keelstore_core::{Error, Micros, Result};
use keelstore_engine::{Listed, Location, Pieces, Upload};
use keelstore_formats::Cutting;
use tempfile::NamedTempFile;
use tokio::io::AsyncReadExt;

use super::{Folder, cut};
use crate::platform::blocking::blocking;

const BLOCK_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(super) struct Local {
    pub folder: Folder,
    pub path: String,
    pub scratch: PathBuf,
}

pub(super) fn failed(path: &Path) -> impl Fn(io::Error) -> Error + use<> {
    let path = path.to_owned();
    move |error| Error::unavailable(format!("cannot use {path:?}: {error}"))
}

fn listed(path: String, file: &Metadata) -> Listed {
    let modified =
        Micros(file.mtime().saturating_mul(1_000_000).saturating_add(file.mtime_nsec() / 1000));
    Listed { path, version: format!("{}-{modified}", file.len()), modified }
}

impl Local {
    fn inside(&self, path: &str) -> PathBuf {
        Path::new(&self.path).join(path).components().collect()
    }

    /// Lists the files recursively. It follows symbolic links to files inside `--files`, but no
    /// links to folders.
    fn walk(&self) -> Result<Vec<Listed>> {
        let (mut files, mut pending) = (Vec::new(), vec![String::new()]);
        while let Some(path) = pending.pop() {
            let (named, is_top) = (self.inside(&path), path.is_empty());
            let real = match self.folder.resolve(&named) {
                Err(_) if !is_top => continue,
                real => real?,
            };
            let found = match fs::metadata(&real) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !is_top => continue,
                found => found.map_err(failed(&named))?,
            };
            // Skip an empty file, because it may be about to be written.
            if found.is_file() && found.len() > 0 {
                files.push(listed(path, &found));
            } else if found.is_dir() {
                for entry in fs::read_dir(&real).map_err(failed(&named))? {
                    let entry = entry.map_err(failed(&named))?;
                    if Listed::is_hidden(&entry.file_name().to_string_lossy()) {
                        continue;
                    }
                    let name = entry.file_name().into_string().map_err(|name| {
                        Error::unavailable(format!("the name {name:?} in {named:?} is not UTF-8"))
                    })?;
                    if !(entry.path().is_symlink() && entry.path().is_dir()) {
                        pending.push(if is_top { name } else { format!("{path}/{name}") });
                    }
                }
            }
        }
        Ok(files)
    }
}

#[async_trait]
impl Location for Local {
    async fn list(&self) -> Result<Vec<Listed>> {
        let this = self.clone();
        blocking(move || this.walk()).await
    }

    async fn read(&self, file: &Listed, cutting: &Cutting) -> Result<Box<dyn Pieces>> {
        let named = self.inside(&file.path);
        let open =
            tokio::fs::File::open(self.folder.resolve(&named)?).await.map_err(failed(&named))?;
        let next = |(mut open, version, named): (tokio::fs::File, String, PathBuf)| async move {
            let mut block = Vec::new();
            (&mut open).take(BLOCK_BYTES).read_to_end(&mut block).await.map_err(failed(&named))?;
            if listed(String::new(), &open.metadata().await.map_err(failed(&named))?).version
                != version
            {
                return Err(Error::unavailable(format!("{named:?} is being changed")));
            }
            Ok((!block.is_empty()).then(|| (block.into(), (open, version, named))))
        };
        let blocks = stream::try_unfold((open, file.version.clone(), named.clone()), next);
        cut::start(&named.to_string_lossy(), cutting, &self.scratch, blocks)
    }

    async fn create(&self) -> Result<Box<dyn Upload>> {
        let (path, named) = (self.folder.resolve(&self.path)?, PathBuf::from(&self.path));
        if self.path.ends_with('/') || path.is_dir() {
            return Err(Error::invalid(format!("{named:?} is a folder; name a file")));
        } else if path.ancestors().skip(1).any(Path::is_file) {
            return Err(Error::invalid(format!("{named:?} leads through a file, not a folder")));
        }
        blocking(move || {
            let folder = path.parent().expect("it is under --files");
            let mut builder = tempfile::Builder::new();
            let file = fs::create_dir_all(folder).and_then(|()| {
                builder.permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)
            });
            Ok(Box::new(Hidden { file: Some(file.map_err(failed(&named))?), path, named })
                as Box<dyn Upload>)
        })
        .await
    }
}

/// A file being written. Its name starts with a dot until it is complete.
struct Hidden {
    file: Option<NamedTempFile>,
    path: PathBuf,
    named: PathBuf,
}

#[async_trait]
impl Upload for Hidden {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        let (mut file, failed) =
            (self.file.take().expect("no write has failed"), failed(&self.named));
        self.file =
            Some(blocking(move || file.write_all(&bytes).map(|()| file).map_err(failed)).await?);
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        let Self { file, path, named } = *self;
        let finish = move || {
            let file = file.expect("no write has failed");
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(path.parent().expect("it is under --files"))?.sync_all()
        };
        blocking(move || finish().map_err(failed(&named))).await
    }
}
