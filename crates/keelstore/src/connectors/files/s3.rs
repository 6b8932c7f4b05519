//! One S3 object, or all objects under a prefix. The usual `AWS_` environment variables supply the
//! endpoint and the credentials.

mod odd_keys;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Micros, Result};
use keelstore_engine::{Listed, Location, Pieces, Upload};
use keelstore_formats::Cutting;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

use super::cut;
use crate::connectors::bucket::{is_a_buckets_name, s3_builder};
use odd_keys::{Connector, escaped, unescaped};

/// An object is read in blocks of this size. Each block has its own request, so that no request
/// stays open while the reader waits for its table.
const BLOCK_BYTES: u64 = 8 << 20;

pub(super) struct S3 {
    store: Arc<dyn ObjectStore>,
    bucket: String,
    path: Path,
    is_folder: bool,
    scratch: PathBuf,
}

fn outage(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("S3 failed: {error}"))
}

/// An archived object cannot be read until it is restored, so waiting for it does not help.
fn unreadable(error: object_store::Error) -> Error {
    match error.to_string().contains("InvalidObjectState") {
        true => Error::invalid("it is archived, and S3 serves it only once it is restored"),
        false => outage(error),
    }
}

impl S3 {
    /// `address` is `bucket/key`.
    pub fn new(address: &str, scratch: PathBuf) -> Result<Self> {
        let (bucket, key) = address.split_once('/').unwrap_or((address, ""));
        let wrong = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!("the URL is not like s3://bucket/key: {cause}"))
        };
        if !is_a_buckets_name(bucket) {
            return Err(wrong(&"a bucket's name has letters, digits, dots and dashes"));
        }
        // Few retries are needed here: a source retries by itself, and shows the cause meanwhile.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(30),
            ..RetryConfig::default()
        };
        let (connector, builder) = (Connector::default(), s3_builder(bucket)?);
        let store = builder.with_retry(retry).with_http_connector(connector.clone()).build();
        let store = store.map_err(|error| Error::invalid(error.to_string()))?;
        connector.0.get_or_init(|| store.credentials().clone());
        Ok(Self {
            store: Arc::new(store),
            bucket: bucket.to_owned(),
            path: Path::parse(key).map_err(|error| wrong(&error))?,
            is_folder: key.is_empty() || key.ends_with('/'),
            scratch,
        })
    }

    fn listed(&self, object: ObjectMeta) -> Listed {
        let path = object.location.as_ref().strip_prefix(self.path.as_ref()).unwrap_or_default();
        Listed {
            path: unescaped(path.trim_start_matches('/')),
            version: format!("{} {}", object.size, object.e_tag.unwrap_or_default()),
            modified: Micros(object.last_modified.timestamp_micros()),
        }
    }
}

#[async_trait]
impl Location for S3 {
    async fn list(&self) -> Result<Vec<Listed>> {
        if !self.is_folder {
            match self.store.head(&self.path).await {
                Err(object_store::Error::NotFound { .. }) => {}
                found => return Ok(vec![self.listed(found.map_err(outage)?)]),
            }
        }
        let objects: Vec<_> =
            self.store.list(Some(&self.path)).try_collect().await.map_err(outage)?;
        // Skip empty objects, which may be placeholders for folders.
        Ok(objects
            .into_iter()
            .filter(|object| object.size > 0)
            .map(|object| self.listed(object))
            .collect())
    }

    async fn read(&self, file: &Listed, cutting: &Cutting) -> Result<Box<dyn Pieces>> {
        let below = if file.path.is_empty() { String::new() } else { escaped(&file.path) };
        let path = Path::parse(format!("{}/{below}", self.path)).map_err(outage)?;
        let (size, tag) = file.version.split_once(' ').expect("it was listed here");
        let (size, tag) =
            (size.parse().map_err(outage)?, Some(tag.to_owned()).filter(|tag| !tag.is_empty()));
        let (store, name) = (self.store.clone(), path.to_string());
        let get = move |start: u64| {
            let range = Some((start..(start + BLOCK_BYTES).min(size)).into());
            let (store, path, if_match) = (store.clone(), path.clone(), tag.clone());
            async move {
                store
                    .get_opts(&path, GetOptions { range, if_match, ..GetOptions::default() })
                    .await?
                    .bytes()
                    .await
            }
        };
        let blocks =
            stream::iter((0..size).step_by(BLOCK_BYTES as usize)).then(get).map_err(unreadable);
        cut::start(&name, cutting, &self.scratch, blocks)
    }

    async fn create(&self) -> Result<Box<dyn Upload>> {
        if self.is_folder {
            return Err(Error::invalid(format!(
                "s3://{}/{} is a folder; name a file",
                self.bucket, self.path
            )));
        }
        let writer = BufWriter::new(self.store.clone(), self.path.clone());
        Ok(Box::new(Parts(Some(writer.with_max_concurrency(2)))))
    }
}

/// A multipart upload. The writer is `None` once `finish` has been called.
struct Parts(Option<BufWriter>);

#[async_trait]
impl Upload for Parts {
    async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.0.as_mut().expect("it is open").put(bytes.into()).await.map_err(outage)
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        self.0.take().expect("it is open").shutdown().await.map_err(outage)
    }
}

impl Drop for Parts {
    /// Aborts an unfinished upload, or the store would keep its parts invisibly. The abort runs in
    /// the background, because the caller has already failed or gone.
    fn drop(&mut self) {
        if let Some((mut writer, runtime)) = self.0.take().zip(Handle::try_current().ok()) {
            runtime.spawn(async move { writer.abort().await });
        }
    }
}
