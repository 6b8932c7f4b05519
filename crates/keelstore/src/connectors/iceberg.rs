//! One table of an Iceberg REST catalog.

use std::sync::Arc;

use async_trait::async_trait;
use keelstore_catalog::RestCatalog;
use keelstore_core::{Error, Result, Schema};
use keelstore_engine::{IcebergCatalog, IcebergVersion};
use keelstore_formats::excerpt;
use keelstore_formats::iceberg::{Commit, Metadata};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use super::http::{Http, plain_url};

/// The mark between the levels of a namespace, in a URL.
const LEVEL_MARK: &str = "\u{1f}";

pub struct RestClient {
    http: Arc<Http>,
    catalog: RestCatalog,
    base: Url,
    /// For a table that has to be created.
    location: Option<String>,
    format_version: u8,
    /// AWS's credentials, and the region.
    signing: Option<(AwsCredentialProvider, String)>,
    /// The token that the client's credential has got.
    token: Option<String>,
    /// What the catalog wants before each route. `None` until it has been asked.
    prefix: Option<String>,
}

fn url_of(option: &str, text: &str) -> Result<Url> {
    plain_url(text).ok_or_else(|| {
        Error::invalid(format!(
            "write {option} like 'https://host:8181/path', with no password in it"
        ))
    })
}

impl RestClient {
    pub fn new(
        http: Arc<Http>,
        catalog: &RestCatalog,
        location: Option<String>,
        format_version: u8,
    ) -> Result<Self> {
        let mut signing = None;
        if catalog.signing_name.is_some() {
            let builder = AmazonS3Builder::from_env().with_bucket_name("any");
            let region = builder
                .get_config_value(&AmazonS3ConfigKey::Region)
                .unwrap_or_else(|| "us-east-1".to_owned());
            signing = Some((
                builder
                    .build()
                    .map_err(|error| Error::invalid(error.to_string()))?
                    .credentials()
                    .clone(),
                region,
            ));
        }
        let (base, catalog) = (url_of("catalog", &catalog.url)?, catalog.clone());
        Ok(Self {
            http,
            catalog,
            base,
            location,
            format_version,
            signing,
            token: None,
            prefix: None,
        })
    }

    fn outage(&self, cause: impl std::fmt::Display) -> Error {
        Error::unavailable(format!("the Iceberg catalog {} failed: {cause}", self.catalog.url))
    }

    fn route<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("it is HTTP").pop_if_empty().push("v1").extend(segments);
        url
    }

    async fn log_in(&self, credential: &str) -> Result<String> {
        let url = self.catalog.token_url.as_deref().map_or_else(
            || Ok(self.route(["oauth", "tokens"])),
            |it| url_of("catalog_token_url", it),
        )?;
        let (id, secret) = credential
            .split_once(':')
            .ok_or_else(|| Error::invalid("write catalog_credential like 'id:secret'"))?;
        let scope = self.catalog.scope.as_deref().unwrap_or("catalog");
        let form = [
            ("grant_type", "client_credentials"),
            ("client_id", id),
            ("client_secret", secret),
            ("scope", scope),
        ];
        let (status, body) = self
            .http
            .send(Method::POST, url, |it| it.form(&form))
            .await
            .map_err(|cause| self.outage(cause))?;
        let token = serde_json::from_slice::<Value>(&body)
            .ok()
            .and_then(|it| Some(it["access_token"].as_str()?.to_owned()));
        token.ok_or_else(|| {
            self.outage(format_args!("its token endpoint answers {status}, with no token"))
        })
    }

    /// Sends a POST if there is a body. A token that has expired is replaced once.
    async fn send(&mut self, url: Url, body: Option<&Value>) -> Result<(StatusCode, Value)> {
        let (method, body) =
            body.map_or((Method::GET, String::new()), |it| (Method::POST, it.to_string()));
        loop {
            let was_logged_in = self.token.is_some();
            if let Some(credential) = self.catalog.credential.as_ref().filter(|_| !was_logged_in) {
                self.token = Some(self.log_in(credential.text()?).await?);
            }
            let mut request = HttpRequest::new(body.clone().into());
            (*request.method_mut(), *request.uri_mut()) =
                (method.clone(), url.as_str().parse().map_err(|error| self.outage(error))?);
            request
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            if let Some(token) = self.token.as_deref().or(self
                .catalog
                .token
                .as_ref()
                .map(|it| it.text())
                .transpose()?)
            {
                let value = format!("Bearer {token}")
                    .parse()
                    .map_err(|_| Error::invalid("the catalog's token cannot be in a header"))?;
                request.headers_mut().insert(AUTHORIZATION, value);
            }
            if let Some(((provider, region), service)) =
                self.signing.as_ref().zip(self.catalog.signing_name.as_ref())
            {
                let credential =
                    provider.get_credential().await.map_err(|error| self.outage(error))?;
                AwsAuthorizer::new(&credential, service, region).authorize(&mut request, None);
            }
            let sent = self.http.send(method.clone(), url.clone(), |it| {
                it.headers(request.headers().clone()).body(body.clone())
            });
            let (status, answer) = sent.await.map_err(|cause| self.outage(cause))?;
            if !(was_logged_in && [401, 419].contains(&status.as_u16())) {
                return Ok((status, serde_json::from_slice(&answer).unwrap_or_default()));
            }
            self.token = None;
        }
    }

    fn check(&self, (status, answer): (StatusCode, Value)) -> Result<Value> {
        let cause = || {
            self.outage(format_args!(
                "it answers {status}: {}",
                excerpt(answer["error"]["message"].as_str().unwrap_or("no message"))
            ))
        };
        match status.as_u16() {
            200..300 => Ok(answer),
            409 => Err(Error::conflict(cause().message)),
            400 | 422 => Err(Error::invalid(cause().message)),
            _ => Err(cause()),
        }
    }

    /// Sends a request to a route under `namespaces`.
    async fn ask(
        &mut self,
        segments: &[&str],
        body: Option<&Value>,
    ) -> Result<(StatusCode, Value)> {
        if self.prefix.is_none() {
            let mut url = self.route(["config"]);
            self.catalog
                .warehouse
                .iter()
                .for_each(|it| _ = url.query_pairs_mut().append_pair("warehouse", it));
            let answer = self.send(url, None).await?;
            let config = self.check(answer)?;
            self.prefix = Some(
                ["overrides", "defaults"]
                    .iter()
                    .find_map(|it| config[it]["prefix"].as_str())
                    .unwrap_or_default()
                    .to_owned(),
            );
        }
        // The catalog has escaped its prefix already.
        let mut url = self.route([]);
        url.set_path(&format!("{}/{}", url.path(), self.prefix.as_deref().unwrap_or_default()));
        url.path_segments_mut()
            .expect("it is HTTP")
            .pop_if_empty()
            .push("namespaces")
            .extend(segments);
        self.send(url, body).await
    }

    fn names(&self) -> (String, String) {
        let (namespace, name) = self.catalog.table.rsplit_once('.').unwrap_or_default();
        (namespace.replace('.', LEVEL_MARK), name.to_owned())
    }

    fn version(&self, answer: (StatusCode, Value)) -> Result<IcebergVersion> {
        let mut table = self.check(answer)?;
        let metadata = table
            .get_mut("metadata")
            .map(Value::take)
            .ok_or_else(|| self.outage("its answer has no metadata"))?;
        Ok(IcebergVersion {
            metadata: Metadata::of_json(metadata)?,
            location: table["metadata-location"].as_str().map(str::to_owned),
        })
    }
}

#[async_trait]
impl IcebergCatalog for RestClient {
    async fn load(&mut self) -> Result<Option<IcebergVersion>> {
        let (namespace, name) = self.names();
        let answer = self.ask(&[&namespace, "tables", &name], None).await?;
        (answer.0 != StatusCode::NOT_FOUND).then(|| self.version(answer)).transpose()
    }

    async fn create(&mut self, schema: &Schema) -> Result<IcebergVersion> {
        let (namespace, name) = self.names();
        if self.ask(&[&namespace], None).await?.0 == StatusCode::NOT_FOUND {
            let answer = self
                .ask(&[], Some(&json!({"namespace": Vec::from_iter(namespace.split(LEVEL_MARK))})))
                .await?;
            self.check(answer)?;
        }
        let creation =
            Metadata::creation(&name, self.location.as_deref(), self.format_version, schema);
        let answer = self.ask(&[&namespace, "tables"], Some(&creation)).await?;
        self.version(answer)
    }

    async fn commit(&mut self, table: &Metadata, commit: &Commit) -> Result<IcebergVersion> {
        let (namespace, name) = self.names();
        let answer = self.ask(&[&namespace, "tables", &name], Some(&commit.request(table))).await?;
        self.version(answer)
    }
}
