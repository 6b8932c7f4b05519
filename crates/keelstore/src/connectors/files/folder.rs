//! `--files`, the only local folder that SQL may read or write.

use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use keelstore_core::{Error, Result};

#[derive(Clone)]
pub struct Folder {
    root: Option<PathBuf>,
    /// The data folder. SQL must not touch it, even if it lies inside `root`.
    data: PathBuf,
}

/// Resolves every symbolic link in the part of a path that exists.
fn real(path: &Path) -> PathBuf {
    let real = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors()
        .find_map(real)
        .map_or_else(|| path.to_owned(), |real| real.components().collect())
}

impl Folder {
    pub fn new(root: Option<&Path>, data: &Path) -> anyhow::Result<Self> {
        let root = root.map(|root| {
            root.canonicalize().with_context(|| format!("cannot use --files {}", root.display()))
        });
        Ok(Self { root: root.transpose()?, data: real(&std::path::absolute(data)?) })
    }

    /// Returns where a path currently leads, or an error if that is outside the folder. The path
    /// need not exist.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let Some(root) = &self.root else {
            return Err(Error::invalid(format!(
                "{path:?} is a local path, and the server was started without --files"
            )));
        };
        let real = real(&root.join(path));
        let is_inside = real.starts_with(root)
            && !real.starts_with(&self.data)
            && real.components().all(|part| part != Component::ParentDir);
        is_inside
            .then_some(real)
            .ok_or_else(|| Error::invalid(format!("{path:?} is not among the files under --files")))
    }
}
