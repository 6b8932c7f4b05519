//! The targets of sinks. Each commit is read as a consumer would read it, and compared with the model.
//!
//! A target's name is its kind, its table's id, and a number that makes it unique, with dashes between them.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::Int64Type;
use keelstore_core::{ColumnBuilder, Position, TableId, Value};
use keelstore_formats::iceberg::{Contents, Metadata};
use keelstore_formats::{Records, Shown};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::Value as Json;

use crate::oracle::expect_rows;
use crate::run::{reach, reach_if};
use crate::{Rare, Row, Sim};

pub(crate) const LAKE: &str = "lake-";

fn table_of(target: &str) -> TableId {
    TableId(target.split('-').nth(1).and_then(|id| id.parse().ok()).expect("it has an id"))
}

fn parse(json: &[u8]) -> Json {
    serde_json::from_slice(json).expect("a sink writes JSON")
}

#[derive(Default)]
pub(crate) struct SinkTopic {
    pub epoch: u64,
    pub marker: Option<String>,
    /// The records of the open transaction.
    pub open: Vec<Records>,
    /// The last row of each key.
    rows: BTreeMap<Vec<u8>, Json>,
}

impl SinkTopic {
    pub fn fence(&mut self) -> u64 {
        self.open.clear();
        self.epoch += 1;
        self.epoch
    }

    pub fn commit(&mut self, sim: &Sim, name: &str, marker: String) {
        let (before, now) = (
            self.marker.replace(marker.clone()).map(|it| parse(it.as_bytes())),
            parse(marker.as_bytes()),
        );
        // After RESYNC, a consumer has to start again too.
        if before.as_ref().is_some_and(|before| before["resyncs"] != now["resyncs"]) {
            self.rows.clear();
        }
        let (mut oracle, mut written) = (sim.oracle.lock(), BTreeSet::new());
        let history = oracle.table(table_of(name));
        let stable = history.stable_columns();
        let shown = |row: &Json| {
            vec![Value::Text(
                Json::from_iter(stable.iter().map(|it| row[&it.name].clone())).to_string().into(),
            )]
        };
        for (key, value) in std::mem::take(&mut self.open).iter().flat_map(Records::iter) {
            assert_ne!(before.as_ref(), Some(&now), "records are sent again");
            let Some(mut row) = value.map(parse) else {
                self.rows.remove(key);
                continue;
            };
            assert!(written.insert(key.to_vec()), "a transaction has a key twice");
            if row["source"]["connector"] == "keelstore" {
                let last = self.rows.get(key).map(shown);
                match row["op"].as_str() {
                    Some("c") => assert_eq!(last, None, "a key is created twice"),
                    Some("u") => assert_eq!(
                        last,
                        Some(shown(&row["before"])),
                        "`before` is not the last row"
                    ),
                    _ => {}
                }
                reach_if(row["op"] == "u", Rare::SinkSentARowBefore);
                row = row["after"].take();
            }
            self.rows.insert(key.to_vec(), row);
        }
        let ranges =
            Vec::from_iter(now["ranges"].as_object().expect("a marker has ranges").values());
        let [range] = ranges[..] else { return };
        let position = Position(range["position"].as_u64().expect("a range has a position"));
        let model = history.model_at(position);
        let as_json = |row: Row| {
            let cell = |(column, value): (&keelstore_core::Column, Value)| {
                let (cells, mut text) =
                    (ColumnBuilder::collect(&column.ty, [value]), String::new());
                Shown::of_field(&column.ty.field(""), &cells)
                    .and_then(|it| it.write_json(0, &mut text))
                    .expect("it is valid");
                (column.name.clone(), parse(text.as_bytes()))
            };
            shown(&Json::from_iter(model.schema.columns.iter().zip(row).map(cell)))
        };
        let (found, expected) = (
            Vec::from_iter(self.rows.values().map(shown)),
            Vec::from_iter(model.rows().into_iter().map(as_json)),
        );
        expect_rows(&format!("the topic at {position}"), &found, &expected);
    }
}

/// Checks an Iceberg table after one of its files has been written or deleted.
pub(crate) fn check_lake(sim: &Sim, path: &str) {
    let url = path.split('/').next().expect("it is in a folder");
    let number = |path: &String| {
        path.rsplit_once("/v")?.1.strip_suffix(".metadata.json")?.parse::<u64>().ok()
    };
    let versions = sim.backups.list(url).into_iter().filter(|it| number(it).is_some());
    let Some(latest) = versions.max_by_key(number) else { return };
    let get = |folder: &str, name: &str| {
        sim.backups.lock().get(&format!("{url}/{folder}/{name}")).cloned()
    };
    let bytes = sim.backups.lock()[&latest].clone();
    let table = Metadata::parse(&bytes).expect("it is valid");
    let mut current = None;
    for snapshot in table.snapshots() {
        let list = get("metadata", snapshot.manifest_list()).expect("a manifest list is missing");
        let contents = Contents::of_manifest_list(&list).expect("it is valid");
        for name in contents.names() {
            assert!(
                get("data", name).or_else(|| get("metadata", name)).is_some(),
                "a snapshot has lost {name}"
            );
        }
        current = Some((
            Position(snapshot.property("keelstore.position").expect("it has one")),
            contents,
        ));
    }
    let Some((position, contents)) = current.filter(|_| path == latest) else { return };
    let read = |name: &str| -> Vec<RecordBatch> {
        let reader =
            ParquetRecordBatchReader::try_new(get("data", name).expect("it was checked"), 1 << 20);
        reader.expect("it is Parquet").collect::<Result<_, _>>().expect("it is Parquet")
    };
    let mut deleted = BTreeSet::new();
    for batch in contents.deletes.iter().flat_map(|it| read(&it.name)) {
        for (file, row) in batch
            .column(0)
            .as_string::<i32>()
            .iter()
            .flatten()
            .zip(batch.column(1).as_primitive::<Int64Type>().values())
        {
            assert!(deleted.insert((file.to_owned(), *row as usize)), "a row is deleted twice");
            reach(Rare::IcebergRowDeleted);
        }
    }
    let (json, mut oracle, mut found) = (parse(&bytes), sim.oracle.lock(), Vec::<Row>::new());
    let model = oracle.table(table_of(url)).model_at(position);
    let fields = &json["schemas"][json["current-schema-id"].as_u64().expect("it has one") as usize]
        ["fields"];
    for file in &contents.data {
        let [batch] = &read(&file.name)[..] else { panic!("{} is empty", file.name) };
        let cells = |(nth, column): (usize, &keelstore_core::Column)| {
            assert_eq!(fields[nth]["name"], column.name);
            let id = fields[nth]["id"].to_string();
            let place = batch
                .schema_ref()
                .fields()
                .iter()
                .position(|it| it.metadata()[PARQUET_FIELD_ID_META_KEY] == id)?;
            Some(cast(batch.column(place), &column.ty.arrow()).expect("it has the column's type"))
        };
        let columns = Vec::from_iter(model.schema.columns.iter().enumerate().map(cells));
        for row in (0..batch.num_rows())
            .filter(|&row| !deleted.remove(&(format!("{url}/data/{}", file.name), row)))
        {
            found.push(
                columns
                    .iter()
                    .map(|it| it.as_ref().map_or(Value::Null, |it| Value::at(it, row).into_owned()))
                    .collect(),
            );
        }
    }
    assert_eq!(deleted.first(), None, "a delete has outlived its file");
    expect_rows(&format!("the Iceberg table at {position}"), &found, &model.rows());
}
