//! A client of a schema registry with Confluent's routes.
//!
//! A record is treated as bad only if the registry itself answers that it has no such schema. Any
//! other failure, including a refused password, is an outage.

use std::collections::{HashMap, HashSet};

use keelstore_catalog::{Password, Registry};
use keelstore_core::{Error, ErrorKind, Result};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde_json::Value;

use crate::connectors::http::{Http, plain_url};
use keelstore_formats::{ProtoFiles, RegisteredSchema, excerpt};

const REFERENCES_MAX: usize = 64;
/// The registry's error codes for an unknown subject, version and schema.
const NOT_FOUND: [u64; 3] = [40401, 40402, 40403];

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
    /// The name under which a Protobuf file is imported.
    #[serde(default)]
    name: String,
    subject: String,
    version: i64,
}

fn url(registry: &Registry) -> Result<Url> {
    registry.url.as_deref().and_then(plain_url).ok_or_else(|| {
        Error::invalid(
            "write schema_registry like 'https://host:8081', with any password in schema_registry_password",
        )
    })
}

/// Returns the URL of a route, and what adds the login to a request.
fn route<'a>(
    registry: &'a Registry,
    path: &[&str],
) -> Result<(Url, impl FnOnce(RequestBuilder) -> RequestBuilder + use<'a>)> {
    let (mut url, password) =
        (url(registry)?, registry.password.as_ref().map(Password::text).transpose()?);
    url.path_segments_mut().expect("it is HTTP").pop_if_empty().extend(path);
    let login = move |request: RequestBuilder| match &registry.user {
        Some(user) => request.basic_auth(user, password),
        None => request,
    };
    Ok((url, login))
}

pub fn check(registry: &Registry) -> Result<()> {
    registry.url.iter().try_for_each(|_| url(registry).map(drop))
}

impl Http {
    /// Fetches a schema by id, with the schemas that it references.
    pub async fn schema(
        &self,
        registry: &Registry,
        subject: &str,
        id: u32,
    ) -> Result<RegisteredSchema> {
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
        let is_protobuf = kind.as_deref() == Some("PROTOBUF");
        if let Some(kind) = kind.filter(|kind| kind != "AVRO" && !is_protobuf) {
            return Err(unusable(format!("is {kind:?}, and neither Avro nor Protobuf")));
        }
        let parse = |text: &str| {
            serde_json::from_str::<Value>(text)
                .map_err(|error| unusable(format!("is not JSON: {error}")))
        };
        let (mut referenced, mut seen) = (Vec::new(), HashSet::new());
        while let Some(Reference { name, subject, version }) = references.pop() {
            if !seen.insert((name.clone(), subject.clone(), version)) {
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
            referenced.push((name, found.schema));
            references.extend(found.references);
        }
        if is_protobuf {
            let root = format!("schema-{id}.proto");
            referenced.push((root.clone(), schema));
            return Ok(RegisteredSchema::Protobuf(ProtoFiles {
                root,
                texts: referenced.into_iter().collect(),
            }));
        }
        // In Avro, a reference's own name may be any label, such as a file's name.
        let (mut schema, mut types) = (parse(&schema)?, HashMap::new());
        for (_, text) in referenced {
            types.extend(named_types(parse(&text)?));
        }
        write_out(&mut schema, "", &mut types);
        Ok(RegisteredSchema::Avro(schema.to_string()))
    }

    /// Registers an Avro schema, and returns its id.
    pub async fn register(&self, registry: &Registry, subject: &str, schema: &str) -> Result<u32> {
        let failed = |cause: String| {
            format!(
                "cannot register subject {subject:?} with the schema registry {}: {cause}",
                registry.url.as_deref().unwrap_or_default()
            )
        };
        let (url, login) = route(registry, &["subjects", subject, "versions"])?;
        let body = serde_json::json!({"schema": schema}).to_string();
        let sent = self.send(Method::POST, url, |it| {
            login(it).header("content-type", "application/vnd.schemaregistry.v1+json").body(body)
        });
        let (status, answer) = sent.await.map_err(|cause| Error::unavailable(failed(cause)))?;
        let answer = serde_json::from_slice::<Value>(&answer).unwrap_or_default();
        let cause = || {
            failed(format!(
                "it answers {status}: {}",
                excerpt(answer["message"].as_str().unwrap_or("no id"))
            ))
        };
        match (status, answer["id"].as_u64().and_then(|id| u32::try_from(id).ok())) {
            (StatusCode::OK, Some(id)) => Ok(id),
            // The schema is not compatible with the subject's earlier ones, or not valid.
            (StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY, _) => {
                Err(Error::invalid(cause()))
            }
            _ => Err(Error::unavailable(cause())),
        }
    }

    async fn get(
        &self,
        registry: &Registry,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Option<Registered>> {
        let (url, login) = route(registry, path)?;
        let outage = |cause: String| {
            Error::unavailable(format!(
                "cannot read from the schema registry {}: {cause}",
                registry.url.as_deref().unwrap_or_default()
            ))
        };
        let (status, body) =
            self.send(Method::GET, url, |it| login(it).query(query)).await.map_err(outage)?;
        let is_missing = || {
            serde_json::from_slice::<Value>(&body)
                .is_ok_and(|error| NOT_FOUND.iter().any(|&code| error["error_code"] == code))
        };
        match status {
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
