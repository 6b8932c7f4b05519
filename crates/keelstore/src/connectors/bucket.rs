//! A prefix in a bucket, which holds a cluster's files or a backup. Each cloud's usual environment
//! variables supply the endpoint and the credentials.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::Archive;
use keelstore_storage::Store;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, GetOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use tokio::time::{sleep, timeout};

/// How long to wait for any progress from the store. An upload reports no progress, so it gets one
/// more second for each MiB.
const WAIT_MAX: Duration = Duration::from_secs(20);

pub struct Bucket {
    objects: PrefixStore<Box<dyn ObjectStore>>,
    url: String,
}

pub fn is_a_buckets_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

/// Reads the `AWS_` variables. The library's own refusal of an endpoint without TLS names no cause.
pub(super) fn s3_builder(bucket: &str) -> Result<AmazonS3Builder> {
    use AmazonS3ConfigKey::{Client, Endpoint, S3Endpoint};
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let setting = |key| builder.get_config_value(&key);
    let endpoint = setting(S3Endpoint).or(setting(Endpoint)).unwrap_or_default();
    if endpoint.starts_with("http://")
        && setting(Client(ClientConfigKey::AllowHttp)).is_some_and(|it| it == "false")
    {
        return Err(Error::unavailable(
            "the S3 endpoint has no TLS; to allow that, start the server with AWS_ALLOW_HTTP=true",
        ));
    }
    Ok(builder)
}

fn upload_wait_max(bytes: usize) -> Duration {
    WAIT_MAX + Duration::from_secs(bytes as u64 >> 20)
}

impl Bucket {
    pub fn open(url: &str) -> Result<Self> {
        let wrong =
            || Error::invalid("a store's URL is s3://, gs:// or az://, and then bucket/prefix");
        let (scheme, rest) = url.split_once("://").ok_or_else(wrong)?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if !is_a_buckets_name(bucket) {
            return Err(wrong());
        }
        // Few retries are needed here: the engine retries by itself, or tells its client to.
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: WAIT_MAX / 2, ..RetryConfig::default() };
        macro_rules! build {
            ($builder:expr, $key:ident) => {{
                // The library's timeout covers a whole request, however large, so it is set very
                // high.
                let builder = $builder
                    .with_retry(retry)
                    .with_config($key::Client(ClientConfigKey::Timeout), "1h");
                Box::new(
                    builder.build().map_err(|error| Error::invalid(format!("{url}: {error}")))?,
                )
            }};
        }
        let objects: Box<dyn ObjectStore> = match scheme {
            "s3" => build!(s3_builder(bucket)?, AmazonS3ConfigKey),
            "gs" => build!(
                GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket),
                GoogleConfigKey
            ),
            "az" => build!(
                MicrosoftAzureBuilder::from_env().with_container_name(bucket),
                AzureConfigKey
            ),
            _ => return Err(wrong()),
        };
        let prefix =
            Path::parse(prefix).map_err(|error| Error::invalid(format!("{url}: {error}")))?;
        Ok(Self { objects: PrefixStore::new(objects, prefix), url: url.to_owned() })
    }

    /// Lists a folder, and waits for as long as the store has an outage. A refusal, such as for wrong
    /// credentials or a missing bucket, is an error at once.
    pub async fn list_patiently(&self, folder: &str) -> Result<Vec<String>> {
        let is_refusal = |cause: &str| {
            [301, 400, 401, 403, 404]
                .iter()
                .any(|code| cause.contains(&format!("status code: {code}")))
        };
        loop {
            match Store::list(self, folder).await {
                Err(error) if !is_refusal(&error.message) => {
                    tracing::warn!("waiting for the store: {error}")
                }
                listed => return listed,
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Runs a call to the store with a timeout. If `missing` names a file, the absence of that file
    /// is reported as damage.
    async fn within<T>(
        &self,
        wait_max: Duration,
        missing: Option<&str>,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let cause = match (timeout(wait_max, call).await, missing) {
            (Ok(Ok(done)), _) => return Ok(done),
            (Ok(Err(object_store::Error::NotFound { .. })), Some(path)) => {
                return Err(self.lacks(path));
            }
            (Ok(Err(error)), _) => error.to_string(),
            (Err(_), _) => "it does not answer".to_owned(),
        };
        Err(Error::unavailable(format!("the store {} failed: {cause}", self.url)))
    }

    fn lacks(&self, path: &str) -> Error {
        Error::corrupt(format!("{path} is missing from {}, or cut short", self.url))
    }
}

#[async_trait]
impl Store for Bucket {
    async fn put(&self, path: &str, pieces: Vec<Bytes>) -> Result<()> {
        let (path, wait_max) = (path.into(), upload_wait_max(pieces.iter().map(Bytes::len).sum()));
        self.within(wait_max, None, self.objects.put(&path, pieces.into_iter().collect()))
            .await
            .map(drop)
    }

    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let options = GetOptions { range: range.clone().map(Into::into), ..GetOptions::default() };
        let found =
            self.within(WAIT_MAX, Some(path), self.objects.get_opts(&path.into(), options)).await?;
        if range.is_some_and(|range| range != found.range) {
            return Err(self.lacks(path));
        }
        let mut bytes = Vec::with_capacity((found.range.end - found.range.start) as usize);
        let mut pieces = found.into_stream();
        while let Some(piece) = self.within(WAIT_MAX, Some(path), pieces.try_next()).await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let delete = async {
            match self.objects.delete(&path.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                deleted => deleted,
            }
        };
        self.within(WAIT_MAX, None, delete).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (mut objects, mut paths) = (self.objects.list(Some(&folder.into())), Vec::new());
        while let Some(object) = self.within(WAIT_MAX, None, objects.try_next()).await? {
            paths.push(String::from(object.location));
        }
        paths.sort();
        Ok(paths)
    }
}

#[async_trait]
impl Archive for Bucket {
    fn url(&self) -> Result<String> {
        Ok(self.url.trim_end_matches('/').to_owned())
    }

    async fn replace(&self, name: &str, bytes: Bytes) -> Result<()> {
        Store::put(self, name, vec![bytes]).await
    }

    async fn list(&self) -> Result<BTreeMap<String, u64>> {
        let listed =
            self.within(6 * WAIT_MAX, None, self.objects.list_with_delimiter(None)).await?;
        Ok(listed.objects.into_iter().map(|object| (object.location.into(), object.size)).collect())
    }

    async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        match Store::get(self, name, None).await {
            Err(error) if error.kind == ErrorKind::Corrupt => Ok(None),
            found => found.map(Some),
        }
    }

    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        let wait_max = upload_wait_max(bytes.len());
        let create = async {
            match self.objects.put_opts(&name.into(), bytes.into(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                created => created.map(|_| true),
            }
        };
        self.within(wait_max, None, create).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        Store::delete(self, name).await
    }
}
