//! `GET /openapi.json`, made from the table of routes, the formats and the input options.

use axum::Json;
use keelstore_formats::{Format, InputOptions, OutputFormat};
use serde_json::{Map, Value, json};

use super::ROUTES;
use crate::connectors::deployments::REPLICATION_MEDIA_TYPE;

pub async fn serve() -> Json<Value> {
    let mut paths = Map::new();
    for route in &ROUTES {
        let mut operation = (route.describe)();
        operation["operationId"] = route.name.into();
        operation["responses"]["default"] = json!({"$ref": "#/components/responses/Error"});
        match route.needs {
            Some(action) => {
                let role =
                    action.role().map_or("a login".to_owned(), |it| format!("the role {it}"));
                let other =
                    if action.can_be_granted() { ", or privileges on the tables" } else { "" };
                operation["description"] =
                    format!("With authentication on, it needs {role}{other}.").into();
            }
            None => operation["security"] = json!([]),
        }
        paths.insert(
            route.path.to_owned(),
            json!({route.method.as_str().to_lowercase(): operation}),
        );
    }
    let error = object(json!({"error": object(json!({"code": string(), "message": string()}))}));
    Json(json!({
        "openapi": "3.1.0",
        "info": {"title": "Keelstore", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"basic": []}, {"token": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {"basic": {"type": "http", "scheme": "basic"}, "token": {"type": "http", "scheme": "bearer"}},
            "responses": {"Error": {
                "description": "4xx is the caller's to fix; 429 and 503 can be retried.",
                "headers": {"Retry-After": {"description": "With 429 and 503", "schema": string()}},
                "content": {"application/json": {"schema": error}},
            }},
        },
    }))
}

fn string() -> Value {
    json!({"type": "string"})
}

/// Returns the JSON Schema of an object in which every property is required.
fn object(properties: Value) -> Value {
    let names: Vec<_> = properties.as_object().into_iter().flat_map(Map::keys).collect();
    json!({"type": "object", "required": names, "properties": properties})
}

/// Describes a body in these media types. Only JSON gets `schema`; the other types are defined by
/// their own standards.
fn content<'t>(types: impl IntoIterator<Item = &'t str>, schema: Value) -> Value {
    let of = |name| if name == "application/json" { json!({"schema": schema}) } else { json!({}) };
    types.into_iter().map(|name| (name, of(name))).collect()
}

fn giving(summary: &str, description: &str, content: Value) -> Value {
    json!({"summary": summary, "responses": {"200": {"description": description, "content": content}}})
}

fn parameter(name: &str, place: &str, description: &str, schema: Value) -> Value {
    let required = place == "path";
    json!({"name": name, "in": place, "required": required, "description": description, "schema": schema})
}

fn settings() -> Value {
    parameter("Keelstore-Settings", "header", "As in role=team&app.seller_id=7", string())
}

pub fn sql() -> Value {
    let result = object(json!({
        "columns": {"type": "array", "items": object(json!({"name": string(), "type": string()}))},
        "rows": {"type": "array", "items": {"type": "array"}},
    }));
    let formats = content(OutputFormat::ALL.map(OutputFormat::content_type), result);
    let mut operation = giving("Run one statement", "Its result, in the format of Accept", formats);
    let request = json!({
        "type": "object",
        "required": ["sql"],
        "additionalProperties": false,
        "properties": {
            "sql": string(),
            "params": {"type": ["array", "null"], "description": "The values of $1, $2 and so on"},
            "statement_timeout": {"type": ["string", "number", "null"], "examples": ["30s"]},
            "timezone": {"type": ["string", "null"], "examples": ["Europe/Berlin"]},
            "search_path": {"type": ["string", "null"], "examples": ["shop, public"]},
            "settings": {"type": ["object", "null"], "description": "Any settings, such as role or app.seller_id, by name", "examples": [{"app.seller_id": "7"}]},
            "use_materialized_views": {"type": ["boolean", "string", "null"], "examples": [false]},
        },
        "examples": [{"sql": "SELECT $1 + 1 AS n", "params": [41]}],
    });
    operation["parameters"] = json!([settings()]);
    operation["requestBody"] =
        json!({"required": true, "content": content(["application/json"], request)});
    operation
}

pub fn rows() -> Value {
    let count = || json!({"type": "integer", "minimum": 0});
    let receipt = object(json!({"position": count(), "rows": count(), "rejected": count()}));
    let receipt = content(["application/json"], receipt);
    let mut operation = giving("Write records to a table", "They are durable", receipt);
    let own = [
        parameter("table", "path", "The table's name", string()),
        parameter(
            "Idempotency-Key",
            "header",
            "A retry with the same key is applied once",
            string(),
        ),
        settings(),
        parameter("first_record", "query", "The number that errors give the first record", count()),
    ];
    let options = InputOptions::ALL.map(|it| parameter(it.name, "query", it.about, string()));
    operation["parameters"] = own.into_iter().chain(options).collect();
    let records = json!({"type": ["array", "object"], "items": {"type": "object"}});
    let formats = content(Format::BY_NAME.map(|(_, format)| format.content_type()), records);
    operation["requestBody"] = json!({"required": true, "content": formats});
    operation
}

pub fn replication() -> Value {
    let envelope = || content([REPLICATION_MEDIA_TYPE], Value::Null);
    let mut operation =
        giving("For another server's replication, and not for clients", "Its answer", envelope());
    operation["requestBody"] = json!({"required": true, "content": envelope()});
    operation
}

pub fn status(summary: &str) -> Value {
    giving(summary, "It is", content(["application/json"], object(json!({"status": string()}))))
}

pub fn document(summary: &str, media_type: &str) -> Value {
    giving(summary, summary, content([media_type], json!({"type": "object"})))
}

pub fn console_file() -> Value {
    let mut operation =
        document("One of the console's files, which change from release to release", "*/*");
    operation["parameters"] = json!([parameter("file", "path", "Its name", string())]);
    operation
}
