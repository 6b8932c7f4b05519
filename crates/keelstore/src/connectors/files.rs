//! The files that SQL names: on S3, or under `--files`.

mod archive;
mod cut;
mod folder;
mod local;
mod s3;

use std::path::PathBuf;
use std::sync::Arc;

use keelstore_catalog::RestCatalog;
use keelstore_core::{Error, Result};
use keelstore_engine::{Archive, IcebergCatalog, Location, Locations};

pub use cut::{COMMAND as CUT_COMMAND, CutFile};
pub use folder::Folder;

use super::bucket::Bucket;
use super::http::Http;
use super::iceberg::RestClient;

pub struct Files {
    pub folder: Folder,
    /// The folder for temporary copies of files that have to be read from their end.
    pub scratch: PathBuf,
    /// A cluster's `--store`. SQL is refused access to it, although the same credentials reach it.
    pub store: Option<String>,
    pub http: Arc<Http>,
}

/// Whether a URL is `folder`, or lies in it.
fn is_in(url: &str, folder: &str) -> bool {
    let parts = |url| str::split(url, '/').filter(|part| !part.is_empty());
    parts(url).take(parts(folder).count()).eq(parts(folder))
}

impl Files {
    /// Returns the path that a URL names under `--files`, or `None` if the URL is in an object
    /// store with one of these schemes.
    fn local(&self, url: &str, schemes: &[&str]) -> Result<Option<String>> {
        if url.contains('*') {
            return Err(Error::invalid(format!("{url:?} has a wildcard; name a folder or a file")));
        }
        if self.store.as_ref().is_some_and(|store| is_in(url, store)) {
            return Err(Error::invalid(format!("{url:?} is in --store, the cluster's own files")));
        }
        let path = match url.split_once("://") {
            Some((scheme, _)) if schemes.contains(&scheme) => return Ok(None),
            Some(("file", path)) => path,
            Some((scheme, _)) => {
                let known = schemes.join("://, ");
                return Err(Error::unsupported(format!(
                    "{scheme}:// is not supported; use {known}://, or a path under --files"
                )));
            }
            None => url,
        };
        self.folder.resolve(path).map(|_| Some(path.to_owned()))
    }
}

impl Locations for Files {
    fn open(&self, url: &str) -> Result<Arc<dyn Location>> {
        let (folder, scratch) = (self.folder.clone(), self.scratch.clone());
        Ok(match self.local(url, &["s3"])? {
            Some(path) => Arc::new(local::Local { folder, path, scratch }),
            None => Arc::new(s3::S3::new(&url["s3://".len()..], scratch)?),
        })
    }

    fn iceberg_catalog(
        &self,
        catalog: &RestCatalog,
        location: Option<String>,
        format_version: u8,
    ) -> Result<Box<dyn IcebergCatalog>> {
        Ok(Box::new(RestClient::new(self.http.clone(), catalog, location, format_version)?))
    }

    fn archive(&self, url: &str, is_private: bool) -> Result<Arc<dyn Archive>> {
        Ok(match self.local(url, &["s3", "gs", "az"])? {
            Some(path) => {
                Arc::new(archive::LocalArchive::new(self.folder.clone(), path, is_private)?)
            }
            None => Arc::new(Bucket::open(url)?),
        })
    }
}
