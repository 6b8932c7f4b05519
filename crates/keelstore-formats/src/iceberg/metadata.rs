//! A table's metadata. It stays JSON, so that what other programs have put there is kept.

use std::time::Duration;

use keelstore_core::{Error, Micros, Result, Schema};
use serde_json::{Value, json};

use super::columns::Columns;

#[derive(Clone, Debug)]
pub struct Metadata(Value);

#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub id: i64,
    pub sequence: i64,
    json: &'a Value,
}

impl Snapshot<'_> {
    pub fn property(&self, name: &str) -> Option<u64> {
        self.json["summary"][name].as_str()?.parse().ok()
    }

    /// The file's name, without its folder.
    pub fn manifest_list(&self) -> &str {
        self.json["manifest-list"].as_str().and_then(|it| it.rsplit('/').next()).unwrap_or_default()
    }

    fn millis(&self) -> i64 {
        self.json["timestamp-ms"].as_i64().unwrap_or(0)
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn not_json(error: serde_json::Error) -> Error {
    Error::invalid(format!("the Iceberg table's metadata is not JSON: {error}"))
}

impl Metadata {
    /// A table with no snapshot.
    pub fn new(location: &str, unique: u128, version: u8, schema: &Schema, now: Micros) -> Self {
        let columns = Columns::default().followed_by(schema, 0);
        let mut json = json!({
            "format-version": version, "location": location, "last-updated-ms": now.0 / 1000,
            "table-uuid": uuid::Builder::from_random_bytes(unique.to_le_bytes()).into_uuid().to_string(),
            "last-sequence-number": 0, "last-column-id": columns.last_id(),
            "current-schema-id": 0, "schemas": [columns.to_json(0)],
            "default-spec-id": 0, "partition-specs": [{"spec-id": 0, "fields": []}], "last-partition-id": 999,
            "default-sort-order-id": 0, "sort-orders": [{"order-id": 0, "fields": []}],
            "properties": {}, "refs": {}, "snapshots": [], "snapshot-log": [], "metadata-log": [],
        });
        if version > 2 {
            json["next-row-id"] = 0.into();
        }
        Self(json)
    }

    /// The body of the request that creates a table in a REST catalog.
    pub fn creation(name: &str, location: Option<&str>, version: u8, schema: &Schema) -> Value {
        let mut json = json!({
            "name": name, "schema": Columns::default().followed_by(schema, 0).to_json(0),
            "properties": {"format-version": version.to_string()},
        });
        location.into_iter().for_each(|location| json["location"] = location.into());
        json
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::of_json(serde_json::from_slice(bytes).map_err(not_json)?)
    }

    pub fn of_json(json: Value) -> Result<Self> {
        let table = Self(json);
        let spec =
            items(&table.0["partition-specs"]).iter().find(|it| it["spec-id"] == table.spec_id());
        if ![2, 3].contains(&table.version())
            || !spec.is_some_and(|it| items(&it["fields"]).is_empty())
        {
            return Err(Error::unsupported(
                "a sink writes only to an Iceberg table of format 2 or 3 that has no partitions",
            ));
        }
        Ok(table)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_string().into_bytes()
    }

    fn number(&self, name: &str) -> i64 {
        self.0[name].as_i64().unwrap_or(0)
    }

    pub fn version(&self) -> u8 {
        u8::try_from(self.number("format-version")).unwrap_or(0)
    }

    pub fn location(&self) -> &str {
        self.0["location"].as_str().unwrap_or_default().trim_end_matches('/')
    }

    pub fn last_sequence(&self) -> i64 {
        self.number("last-sequence-number")
    }

    pub fn last_column_id(&self) -> i64 {
        self.number("last-column-id")
    }

    pub(super) fn spec_id(&self) -> i64 {
        self.number("default-spec-id")
    }

    pub(super) fn next_row_id(&self) -> i64 {
        self.number("next-row-id")
    }

    /// Readers refuse a table whose times go backwards, and some take the latest time for the current snapshot.
    pub(super) fn later_time(&self, now: Micros) -> i64 {
        (now.0 / 1000).max(self.number("last-updated-ms") + 1)
    }

    pub fn columns(&self) -> Columns {
        let current = items(&self.0["schemas"])
            .iter()
            .find(|it| it["schema-id"] == self.0["current-schema-id"]);
        current.map(Columns::of_json).unwrap_or_default()
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Vec<Snapshot<'_>> {
        let mut all = Vec::from_iter(items(&self.0["snapshots"]).iter().filter_map(|json| {
            Some(Snapshot {
                id: json["snapshot-id"].as_i64()?,
                sequence: json["sequence-number"].as_i64().unwrap_or(0),
                json,
            })
        }));
        all.sort_by_key(|it| it.sequence);
        all
    }

    pub fn current(&self) -> Option<Snapshot<'_>> {
        self.snapshots().into_iter().find(|it| self.0["current-snapshot-id"] == it.id)
    }

    /// Returns the metadata after a commit, as a catalog would.
    pub fn after(&self, commit: &Commit, now: Micros) -> Self {
        let (mut json, millis) = (self.0.clone(), self.later_time(now));
        let push = |list: &mut Value, item: &Value| {
            *list = items(list).iter().chain([item]).cloned().collect()
        };
        json["last-updated-ms"] = millis.into();
        if let Some((schema, last_id)) = &commit.new_schema {
            push(&mut json["schemas"], schema);
            json["last-column-id"] = (*last_id).into();
        }
        commit.schema_id.into_iter().for_each(|id| json["current-schema-id"] = id.into());
        if let Some(snapshot) = &commit.snapshot {
            let id = &snapshot["snapshot-id"];
            push(&mut json["snapshots"], snapshot);
            push(
                &mut json["snapshot-log"],
                &json!({"snapshot-id": id, "timestamp-ms": snapshot["timestamp-ms"]}),
            );
            json["refs"]["main"] = json!({"snapshot-id": id, "type": "branch"});
            json["current-snapshot-id"] = id.clone();
            json["last-sequence-number"] = snapshot["sequence-number"].clone();
            json["last-updated-ms"] = snapshot["timestamp-ms"].as_i64().max(Some(millis)).into();
            if let Some(rows) = snapshot["added-rows"].as_i64() {
                json["next-row-id"] = (self.next_row_id() + rows).into();
            }
        }
        for list in ["snapshots", "snapshot-log"] {
            let is_kept = |it: &&Value| commit.expired.iter().all(|id| it["snapshot-id"] != *id);
            json[list] = items(&json[list]).iter().filter(is_kept).cloned().collect();
        }
        Self(json)
    }
}

/// The changes that one commit makes to a table's metadata.
#[derive(Default)]
pub struct Commit {
    /// With the highest id of any field so far.
    new_schema: Option<(Value, i64)>,
    schema_id: Option<i64>,
    snapshot: Option<Value>,
    expired: Vec<i64>,
}

impl Commit {
    pub fn is_empty(&self) -> bool {
        self.snapshot.is_none() && self.expired.is_empty()
    }

    /// Makes a schema the current one, and returns its id.
    pub(super) fn use_schema(&mut self, table: &Metadata, columns: &Columns) -> i64 {
        let (all, id_of) = (items(&table.0["schemas"]), |it: &Value| it["schema-id"].as_i64());
        let known = all.iter().find(|it| {
            Columns::of_json(it).is_like(columns)
                && items(&it["fields"]).iter().all(|it| it["required"] == false)
        });
        let id = known.and_then(id_of).unwrap_or_else(|| {
            let id = all.iter().filter_map(id_of).max().map_or(0, |last| last + 1);
            self.new_schema =
                Some((columns.to_json(id), columns.last_id().max(table.last_column_id())));
            id
        });
        self.schema_id = Some(id).filter(|id| table.0["current-schema-id"] != *id);
        id
    }

    pub(super) fn add_snapshot(&mut self, snapshot: Value) {
        self.snapshot = Some(snapshot);
    }

    /// Expires the snapshots that were replaced more than `keep` ago. A tag or a branch keeps its snapshot, and so all
    /// later ones.
    pub fn expire(&mut self, table: &Metadata, keep: Duration, now: Micros) {
        let (all, before) = (table.snapshots(), now.before(keep).0 / 1000);
        let is_named = |id: i64| {
            table.0["refs"].as_object().into_iter().flatten().any(|it| it.1["snapshot-id"] == id)
        };
        let is_old = |[own, next]: &&[Snapshot; 2]| {
            next.millis() <= before && !is_named(own.id) && table.0["current-snapshot-id"] != own.id
        };
        self.expired = all.array_windows().take_while(is_old).map(|[own, _]| own.id).collect();
    }

    /// The body of the request to a REST catalog. It fails if another commit has come first.
    pub fn request(&self, table: &Metadata) -> Value {
        let mut updates = Vec::new();
        if let Some((schema, last_id)) = &self.new_schema {
            updates
                .push(json!({"action": "add-schema", "schema": schema, "last-column-id": last_id}));
        }
        if let Some(id) = self.schema_id {
            // -1 is the schema that was just added, whichever id the catalog has given it.
            updates.push(json!({"action": "set-current-schema", "schema-id": if self.new_schema.is_some() { -1 } else { id }}));
        }
        if let Some(snapshot) = &self.snapshot {
            updates.push(json!({"action": "add-snapshot", "snapshot": snapshot}));
            updates.push(json!({"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": snapshot["snapshot-id"]}));
        }
        if !self.expired.is_empty() {
            updates.push(json!({"action": "remove-snapshots", "snapshot-ids": self.expired}));
        }
        let requirements = json!([
            {"type": "assert-table-uuid", "uuid": table.0["table-uuid"]},
            {"type": "assert-ref-snapshot-id", "ref": "main", "snapshot-id": table.current().map(|it| it.id)},
        ]);
        json!({"requirements": requirements, "updates": updates})
    }
}
