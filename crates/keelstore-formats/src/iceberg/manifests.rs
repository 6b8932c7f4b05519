//! Writes a snapshot: one manifest of data files, one of delete files, and their list.

use std::collections::BTreeMap;

use keelstore_core::{Error, Micros, Result};
use serde_json::{Value, json};

use super::contents::{Contents, DataFile, DeleteFile, FileNames, Stamp, Statistics};
use super::deletes::FILE_PATH_ID;
use super::metadata::{Commit, Metadata};
use crate::avro_bytes::{AvroBytes, container, header_value};

const CONTENTS_KEY: &str = "keelstore.contents";

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

/// A manifest's entry. It has the fields of [`entry_schema`].
struct Entry<'a> {
    status: Status,
    added: Stamp,
    name: &'a str,
    rows: u64,
    bytes: u64,
    data: Option<&'a DataFile>,
    deletes: Option<&'a DeleteFile>,
}

fn required(id: i64, name: &str, ty: impl Into<Value>) -> Value {
    json!({"name": name, "type": ty.into(), "field-id": id})
}

fn optional(id: i64, name: &str, ty: impl Into<Value>) -> Value {
    json!({"name": name, "type": ["null", ty.into()], "default": null, "field-id": id})
}

fn record(name: &str, fields: Vec<Value>) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

fn entry_schema(version: u8) -> Value {
    let map = |id, name, key: i64, ty: &str| {
        let pair = record(
            &format!("k{key}_v{}", key + 1),
            vec![required(key, "key", "int"), required(key + 1, "value", ty)],
        );
        optional(id, name, json!({"type": "array", "logicalType": "map", "items": pair}))
    };
    let list = |id, name, ty: &str| {
        optional(id, name, json!({"type": "array", "items": ty, "element-id": id + 1}))
    };
    let mut file = vec![
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record("r102", Vec::new())),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        map(108, "column_sizes", 117, "long"),
        map(109, "value_counts", 119, "long"),
        map(110, "null_value_counts", 121, "long"),
        map(137, "nan_value_counts", 138, "long"),
        map(125, "lower_bounds", 126, "bytes"),
        map(128, "upper_bounds", 129, "bytes"),
        optional(131, "key_metadata", "bytes"),
        list(132, "split_offsets", "long"),
        list(135, "equality_ids", "int"),
        optional(140, "sort_order_id", "int"),
    ];
    if version > 2 {
        file.extend([
            optional(142, "first_row_id", "long"),
            optional(143, "referenced_data_file", "string"),
            optional(144, "content_offset", "long"),
            optional(145, "content_size_in_bytes", "long"),
        ]);
    }
    record(
        "manifest_entry",
        vec![
            required(0, "status", "int"),
            optional(1, "snapshot_id", "long"),
            optional(3, "sequence_number", "long"),
            optional(4, "file_sequence_number", "long"),
            required(2, "data_file", record("r2", file)),
        ],
    )
}

fn list_schema(version: u8) -> Value {
    let summary = record(
        "r508",
        vec![
            required(509, "contains_null", "boolean"),
            optional(518, "contains_nan", "boolean"),
            optional(510, "lower_bound", "bytes"),
            optional(511, "upper_bound", "bytes"),
        ],
    );
    let mut fields = vec![
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", json!({"type": "array", "items": summary, "element-id": 508})),
        optional(519, "key_metadata", "bytes"),
    ];
    fields.extend((version > 2).then(|| optional(520, "first_row_id", "long")));
    record("manifest_file", fields)
}

fn put_optional<T>(out: &mut Vec<u8>, value: Option<T>, put: impl Fn(&mut Vec<u8>, T)) {
    out.long(value.is_some().into());
    value.into_iter().for_each(|value| put(out, value));
}

fn put_map<T>(
    out: &mut Vec<u8>,
    all: &[Statistics],
    value: impl Fn(&Statistics) -> Option<T>,
    put: impl Fn(&mut Vec<u8>, T),
) {
    let pairs = Vec::from_iter(all.iter().filter_map(|it| Some((it.field, value(it)?))));
    put_optional(out, Some(pairs).filter(|it| !it.is_empty()), |out, pairs| {
        out.long(pairs.len() as i64);
        for (field, value) in pairs {
            out.long(field);
            put(out, value);
        }
        out.long(0);
    });
}

impl Entry<'_> {
    fn put(&self, out: &mut Vec<u8>, names: &FileNames, version: u8) {
        let blob = self.deletes.and_then(|it| it.blob);
        let by = if self.status == Status::Deleted { names.stamp } else { self.added };
        out.long(self.status as i64);
        for number in [by.snapshot, self.added.sequence, self.added.sequence] {
            put_optional(out, Some(number), Vec::long);
        }
        out.long(self.deletes.is_some().into());
        out.counted(names.data_url(self.name));
        out.counted(if blob.is_some() { "PUFFIN" } else { "PARQUET" });
        out.long(self.rows as i64);
        out.long(self.bytes as i64);
        // The bounds of a file that has left the table would keep deleted values in the snapshot.
        let all = self
            .data
            .filter(|_| self.status != Status::Deleted)
            .map_or(&[][..], |it| &it.statistics);
        put_map(out, all, |it| Some(it.bytes), Vec::long);
        put_map(out, all, |_| Some(self.rows as i64), Vec::long);
        put_map(out, all, |it| Some(it.nulls), Vec::long);
        put_map(out, all, |it| it.nans, Vec::long);
        let paths = self.deletes.filter(|_| blob.is_none()).map(|it| {
            let bounds = Some(it.targets.each_ref().map(|name| names.data_url(name).into_bytes()));
            Statistics { field: FILE_PATH_ID, bounds, ..Statistics::default() }
        });
        for end in [0, 1] {
            let all = if paths.is_some() { paths.as_slice() } else { all };
            put_map(out, all, |it| Some(it.bounds.as_ref()?[end].clone()), Vec::counted);
        }
        // No key, split offsets, equality ids or sort order.
        out.extend([0; 4]);
        if version > 2 {
            // A new file inherits its first row id from the manifest.
            put_optional(
                out,
                self.data.filter(|_| self.status != Status::Added).and_then(|it| it.first_row_id),
                Vec::long,
            );
            put_optional(
                out,
                blob.and(self.deletes).map(|it| names.data_url(&it.targets[0])),
                Vec::counted,
            );
            [0, 1]
                .into_iter()
                .for_each(|nth| put_optional(out, blob.map(|it| it[nth] as i64), Vec::long));
        }
    }
}

impl Contents {
    pub fn of_manifest_list(file: &[u8]) -> Result<Self> {
        let json = header_value(file, CONTENTS_KEY)
            .ok_or_else(|| Error::corrupt("no sink has written it"))?;
        serde_json::from_slice(json).map_err(|error| Error::corrupt(error.to_string()))
    }

    /// The entries of the data files, and those of the delete files.
    fn entries(&self, status: impl Fn(Stamp) -> Status) -> [Vec<Entry<'_>>; 2] {
        let data = self.data.iter().map(|it| Entry {
            status: status(it.added),
            added: it.added,
            name: &it.name,
            rows: it.rows,
            bytes: it.bytes,
            data: Some(it),
            deletes: None,
        });
        let deletes = self.deletes.iter().map(|it| Entry {
            status: status(it.added),
            added: it.added,
            name: &it.name,
            rows: it.rows,
            bytes: it.bytes,
            data: None,
            deletes: Some(it),
        });
        [data.collect(), deletes.collect()]
    }
}

pub struct NewSnapshot<'a> {
    pub table: &'a Metadata,
    pub names: &'a FileNames,
    pub before: &'a Contents,
    pub now: Micros,
    /// What the snapshot's summary has besides its counts.
    pub properties: BTreeMap<String, String>,
}

impl NewSnapshot<'_> {
    /// Adds the snapshot to a commit, and completes its contents. Returns the files for the folder `metadata`.
    pub fn write(self, contents: &mut Contents, commit: &mut Commit) -> Vec<(String, Vec<u8>)> {
        let Self { table, names, before, now, properties: mut summary } = self;
        let (stamp, version, first_row_id) = (names.stamp, table.version(), table.next_row_id());
        let mut next_row_id = first_row_id;
        for file in contents.data.iter_mut().filter(|it| it.added == stamp) {
            file.first_row_id = Some(next_row_id);
            next_row_id += file.rows as i64;
        }
        let schema_id = commit.use_schema(table, &contents.columns);
        let mut all =
            contents.entries(|added| if added == stamp { Status::Added } else { Status::Existing });
        for (entries, mut old) in all.iter_mut().zip(before.entries(|_| Status::Deleted)) {
            let identity = |it: &Entry| (it.name.to_owned(), it.deletes.and_then(|it| it.blob));
            let kept = std::collections::BTreeSet::from_iter(entries.iter().map(identity));
            old.retain(|it| !kept.contains(&identity(it)));
            entries.extend(old);
        }
        let (mut files, mut list) = (Vec::new(), Vec::new());
        for (content, entries) in all.iter().enumerate() {
            let of = |status| entries.iter().filter(move |it| it.status == status);
            let statuses = [Status::Added, Status::Existing, Status::Deleted];
            let counts = statuses.map(|it| of(it).count() as i64);
            let rows = statuses.map(|it| of(it).map(|it| it.rows as i64).sum::<i64>());
            let (kind, row, removed) =
                [("data", "records", "deleted"), ("delete", "position-deletes", "removed")]
                    [content];
            for (what, [added, existing, deleted]) in
                [(format!("{kind}-files"), counts), (row.to_owned(), rows)]
            {
                for (which, count) in
                    [("added", added), (removed, deleted), ("total", added + existing)]
                {
                    summary.insert(format!("{which}-{what}"), count.to_string());
                }
            }
            if entries.is_empty() {
                continue;
            }
            let header = [
                ("avro.schema", entry_schema(version).to_string()),
                ("schema", contents.columns.to_json(schema_id).to_string()),
                ("schema-id", schema_id.to_string()),
                ("partition-spec", "[]".to_owned()),
                ("partition-spec-id", table.spec_id().to_string()),
                ("format-version", version.to_string()),
                ("content", ["data", "deletes"][content].to_owned()),
            ];
            let mut records = Vec::new();
            entries.iter().for_each(|entry| entry.put(&mut records, names, version));
            let (name, bytes) = (
                format!("{}-m{content}.avro", names.uuid()),
                container(&header, entries.len(), &records),
            );
            let oldest = entries
                .iter()
                .filter(|it| it.status != Status::Deleted)
                .map(|it| it.added.sequence)
                .min();
            list.counted(format!("{}/metadata/{name}", names.location));
            let numbers = [
                bytes.len() as i64,
                table.spec_id(),
                content as i64,
                stamp.sequence,
                oldest.unwrap_or(stamp.sequence),
                stamp.snapshot,
            ];
            numbers.into_iter().chain(counts).chain(rows).for_each(|number| list.long(number));
            // An empty list of partitions, and no key.
            [1, 0, 0].into_iter().for_each(|number| list.long(number));
            if version > 2 {
                put_optional(&mut list, (content == 0).then_some(first_row_id), Vec::long);
            }
            files.push((name, bytes));
        }
        let live = || all.iter().flatten().filter(|it| it.status != Status::Deleted);
        let size = |it: &Entry| it.deletes.and_then(|it| it.blob).map_or(it.bytes, |blob| blob[1]);
        let only_appends = all[0].iter().all(|it| it.status != Status::Deleted)
            && all[1].iter().all(|it| it.status == Status::Existing)
            && (table.current().is_none() || !before.manifests.is_empty());
        summary.extend([
            ("total-files-size".to_owned(), live().map(size).sum::<u64>().to_string()),
            ("total-equality-deletes".to_owned(), "0".to_owned()),
            ("operation".to_owned(), if only_appends { "append" } else { "overwrite" }.to_owned()),
        ]);

        let name = format!("snap-{}-1-{}.avro", stamp.snapshot, names.uuid());
        contents.manifests = files.iter().map(|it| it.0.clone()).chain([name.clone()]).collect();
        let parent = table.current().map(|it| it.id);
        let mut header = vec![
            ("avro.schema", list_schema(version).to_string()),
            ("snapshot-id", stamp.snapshot.to_string()),
            ("parent-snapshot-id", json!(parent).to_string()),
            ("sequence-number", stamp.sequence.to_string()),
            ("format-version", version.to_string()),
            (CONTENTS_KEY, serde_json::to_string(contents).expect("it is plain data")),
        ];
        let mut snapshot = json!({
            "snapshot-id": stamp.snapshot, "sequence-number": stamp.sequence, "timestamp-ms": table.later_time(now),
            "manifest-list": format!("{}/metadata/{name}", names.location), "summary": summary, "schema-id": schema_id,
        });
        parent.into_iter().for_each(|parent| snapshot["parent-snapshot-id"] = parent.into());
        if version > 2 {
            header.push(("first-row-id", first_row_id.to_string()));
            snapshot["first-row-id"] = first_row_id.into();
            snapshot["added-rows"] = (next_row_id - first_row_id).into();
        }
        commit.add_snapshot(snapshot);
        files.push((name, container(&header, files.len(), &list)));
        files
    }
}
