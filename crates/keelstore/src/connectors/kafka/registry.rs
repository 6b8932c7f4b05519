//! A client of a schema registry with Confluent's routes.
//!
//! A record is treated as bad only if the registry itself answers that it has no such schema. Any
//! other failure, including a refused password, is an outage.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::time::Duration;

use keelstore_catalog::{Password, Registry};
use keelstore_core::{Error, ErrorKind, Result};
use reqwest::{StatusCode, Url, redirect};
use serde::Deserialize;
use serde_json::Value;

use crate::platform::tls::Trust;

const TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_BYTES_MAX: usize = 16 << 20;
const REFERENCES_MAX: usize = 64;
/// The registry's error codes for an unknown subject, version and schema.
const NOT_FOUND: [u64; 3] = [40401, 40402, 40403];

pub struct Client {
    trust: Trust,
    /// One client for plain HTTP, which needs no certificate authority, and one for TLS.
    clients: [OnceLock<anyhow::Result<reqwest::Client>>; 2],
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    #[serde(default)]
    references: Vec<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    subject: String,
    version: i64,
}

fn url(registry: &Registry) -> Result<Url> {
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().is_none()
    };
    registry.url.as_ref().and_then(|url| Url::parse(url).ok()).filter(is_plain).ok_or_else(|| {
        Error::invalid(
            "write schema_registry like 'https://host:8081', with any password in schema_registry_password",
        )
    })
}

pub fn check(registry: &Registry) -> Result<()> {
    registry.url.iter().try_for_each(|_| url(registry).map(drop))
}

impl Client {
    pub fn new(trust: Trust) -> Self {
        Self { trust, clients: Default::default() }
    }

    fn client(&self, is_secure: bool) -> &anyhow::Result<reqwest::Client> {
        self.clients[usize::from(is_secure)].get_or_init(|| {
            let mut client = reqwest::Client::builder()
                .timeout(TIMEOUT)
                .no_proxy()
                .redirect(redirect::Policy::none())
                .tls_built_in_root_certs(false);
            if is_secure {
                client = client.use_preconfigured_tls(self.trust.client()?);
            }
            Ok(client.build()?)
        })
    }

    /// Fetches a schema by id, and inlines the types that it references from other schemas.
    pub async fn schema(&self, registry: &Registry, subject: &str, id: u32) -> Result<String> {
        let unusable = |cause: String| Error::invalid(format!("its schema, {id}, {cause}"));
        let missing = |cause: String| Error { kind: ErrorKind::NotFound, ..unusable(cause) };
        // A registry's ids are signed 32-bit numbers. It would answer a larger id as an unknown
        // route.
        let found = match i32::try_from(id) {
            Ok(id) => {
                // A subject need not be named after its topic. Without one, the registry looks in its default context.
                let path = ["schemas", "ids", &id.to_string()];
                match self.get(registry, &path, &[("subject", subject)]).await? {
                    None => self.get(registry, &path, &[]).await?,
                    found => found,
                }
            }
            Err(_) => None,
        };
        let Registered { schema, kind, mut references } =
            found.ok_or_else(|| missing("is not in the registry".to_owned()))?;
        if let Some(kind) = kind.filter(|kind| kind != "AVRO") {
            return Err(unusable(format!("is {kind:?} and not Avro")));
        }
        let parse = |text: &str| {
            serde_json::from_str::<Value>(text)
                .map_err(|error| unusable(format!("is not JSON: {error}")))
        };
        let (mut types, mut seen) = (HashMap::new(), HashSet::new());
        while let Some(Reference { subject, version }) = references.pop() {
            if !seen.insert((subject.clone(), version)) {
                continue;
            } else if seen.len() > REFERENCES_MAX {
                return Err(unusable(format!("is past the limit of {REFERENCES_MAX} references")));
            }
            // A schema may refer to a version that has been deleted softly.
            let path = ["subjects", &subject, "versions", &version.to_string()];
            let found = self.get(registry, &path, &[("deleted", "true")]).await?;
            let found = found.ok_or_else(|| {
                missing(format!("refers to {subject:?}, which is not in the registry"))
            })?;
            // The reference's own name may be any label, such as a file's name.
            types.extend(named_types(parse(&found.schema)?));
            references.extend(found.references);
        }
        let mut schema = parse(&schema)?;
        write_out(&mut schema, "", &mut types);
        Ok(schema.to_string())
    }

    async fn get(
        &self,
        registry: &Registry,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<Registered>> {
        let mut url = url(registry)?;
        let outage = |cause: String| {
            Error::unavailable(format!(
                "cannot read from the schema registry {}: {cause}",
                registry.url.as_deref().unwrap_or_default()
            ))
        };
        let failed = |error: reqwest::Error| {
            outage(format!("{:#}", anyhow::Error::from(error.without_url())))
        };
        url.path_segments_mut().expect("it is HTTP").pop_if_empty().extend(path);
        let client = self.client(url.scheme() == "https").as_ref();
        let mut request = client.map_err(|error| outage(error.to_string()))?.get(url).query(query);
        if let Some(user) = &registry.user {
            request = request
                .basic_auth(user, registry.password.as_ref().map(Password::text).transpose()?);
        }
        let (mut response, mut body) = (request.send().await.map_err(failed)?, Vec::new());
        while body.len() <= ANSWER_BYTES_MAX
            && let Some(chunk) = response.chunk().await.map_err(failed)?
        {
            body.extend_from_slice(&chunk);
        }
        let is_missing = || {
            serde_json::from_slice::<Value>(&body)
                .is_ok_and(|error| NOT_FOUND.iter().any(|&code| error["error_code"] == code))
        };
        match response.status() {
            StatusCode::OK => {
                serde_json::from_slice(&body).map(Some).map_err(|error| outage(error.to_string()))
            }
            StatusCode::NOT_FOUND if is_missing() => Ok(None),
            status => Err(outage(format!("it answers {status}"))),
        }
    }
}

/// The types that a schema defines at its top, by their full names.
fn named_types(schema: Value) -> Vec<(String, Value)> {
    let name = match (&schema, schema["name"].as_str(), schema["namespace"].as_str()) {
        (Value::Array(all), ..) => return all.iter().cloned().flat_map(named_types).collect(),
        (_, Some(name), Some(space)) if !name.contains('.') && !space.is_empty() => {
            format!("{space}.{name}")
        }
        (_, Some(name), _) => name.to_owned(),
        _ => return Vec::new(),
    };
    vec![(name, schema)]
}

/// Inlines each of `types` at the place where the schema first names it.
fn write_out(ty: &mut Value, namespace: &str, types: &mut HashMap<String, Value>) {
    match ty {
        Value::String(name) => {
            if let Some(found) =
                types.remove(&format!("{namespace}.{name}")).or_else(|| types.remove(name))
            {
                *ty = found;
                write_out(ty, "", types);
            }
        }
        Value::Array(all) => all.iter_mut().for_each(|ty| write_out(ty, namespace, types)),
        Value::Object(parts) => {
            let text = |key: &str| parts.get(key).and_then(Value::as_str);
            let own = text("name").and_then(|name| name.rsplit_once('.')).map(|(space, _)| space);
            let namespace = own.or(text("namespace")).unwrap_or(namespace).to_owned();
            for key in ["type", "fields", "items", "values"] {
                parts.get_mut(key).into_iter().for_each(|ty| write_out(ty, &namespace, types));
            }
        }
        _ => {}
    }
}
