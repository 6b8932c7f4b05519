//! Files and values that other programs write, and that are easy to misread.

use std::fs;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, DictionaryArray, Int8Array, Int32Array, ListArray, ListViewArray, RecordBatch,
    StringArray, UInt64Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Field, Int32Type};
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use parquet::basic::LogicalType;
use parquet::file::metadata::{
    FileMetaData, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter,
};
use serde_json::json;

use crate::input::parquet;
use crate::support::file_source::{FileSourceFixture, SUMS, TOTAL};
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::programs::{fails, stdout};
use crate::support::server::{ARROW, NDJSON, PARQUET, Server, tool};

fn load(
    server: &Server,
    name: &str,
    bytes: impl AsRef<[u8]>,
    flags: &[&str],
) -> std::process::Output {
    fs::write(server.folder.path().join(name), bytes).unwrap();
    server.cli(&[&["load"], flags, &[name]].concat())
}

#[test]
fn a_number_that_can_hardly_be_milliseconds_needs_its_unit() {
    let server = Server::start();
    server.sql("CREATE TABLE t (at TIMESTAMPTZ)");
    server.write("t", NDJSON, r#"{"at":1772618460}"#).fails(400, &["epoch"]);
    server.try_sql("INSERT INTO t VALUES (1772618460)", json!([])).fails(400, &["to_timestamp"]);
    server.write("t?epoch=s", NDJSON, r#"{"at":1772618460}"#).ok();
    server.write("t", "text/csv", "at\n1772618460000\n").ok();
    assert_eq!(server.sql("SELECT DISTINCT at FROM t"), json!([["2026-03-04T10:01:00Z"]]));
    server.write("t?epoch=ms", NDJSON, r#"{"at":1772618460}"#).ok();
}

#[test]
fn a_column_has_one_date_order_and_a_file_one_decimal_mark() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    server.sql("CREATE TABLE t (a DATE, b DATE, x DECIMAL(9,3), y DOUBLE PRECISION, pad TEXT)");
    server.write("t", "text/csv", "a,b\n13/04/2026,04/13/2026\n").ok();
    server
        .write("t", "text/csv", "a\n13/04/2026\n04/13/2026\n")
        .fails(400, &["record 2", "date_order"]);
    server
        .write("t", NDJSON, "{\"a\":\"13/04/2026\"}\n{\"a\":\"04/13/2026\"}")
        .fails(400, &["date_order"]);
    for csv in ["x;y\n1,5;\n;2.5\n", "x;y\n1.5;\n;2,5\n"] {
        server.write("t", "text/csv", csv).fails(400, &["record 2", "decimal"]);
    }

    // The two records are in different pieces of the file.
    let padding = format!(";{}\n", "x".repeat(1 << 20)).repeat(5);
    fixture.put("in/large.csv", format!("x;pad\n1,5;\n{padding}2.5;\n"));
    fixture.source("in/", "");
    assert!(fixture.outcome().unwrap().contains("other decimal mark"));
}

#[test]
fn a_file_that_has_grown_loads_only_its_new_records() {
    let server = Server::start();
    server.sql(SUMS);
    for (name, header, line) in
        [("a.csv", "k,n\r\n", "1,1\r\n"), ("a.ndjson", "", "{\"k\":1,\"n\":1}\n")]
    {
        server.sql("TRUNCATE t");
        for records in [2, 2, 5, 6, 6] {
            let text = format!("{header}{}", line.repeat(records));
            stdout(load(&server, name, if records == 5 { text.trim_end() } else { &text }, &["t"]));
            assert_eq!(server.sql(TOTAL), json!([[records]]));
        }
        for kept in [0, 1, 2, 5] {
            let changed =
                format!("{header}{}{}", line.repeat(kept), line.replace('1', "2").repeat(7));
            fails(load(&server, name, &changed, &["t"]), &["changed since", "--label"]);
        }
        assert_eq!(server.sql(TOTAL), json!([[6]]));
    }
}

#[test]
fn a_load_takes_columns_from_the_path() {
    let server = Server::start();
    fs::create_dir_all(server.folder.path().join("year=2026/region=north")).unwrap();
    stdout(load(&server, "year=2026/region=north/a.csv", "k\n1\n", &["--create", "t"]));
    assert_eq!(server.sql("SELECT k, region, year FROM t"), json!([[1, "north", 2026]]));
}

/// Replaces the footer of a Parquet file.
fn with_footer(file: Vec<u8>, edit: impl FnOnce(ParquetMetaData) -> ParquetMetaData) -> Vec<u8> {
    let footer = ParquetMetaDataReader::new().parse_and_finish(&Bytes::from(file.clone())).unwrap();
    let len = u32::from_le_bytes(*file[file.len() - 8..].first_chunk().unwrap()) as usize;
    let mut edited = file[..file.len() - 8 - len].to_vec();
    ParquetMetaDataWriter::new(&mut edited, &edit(footer)).finish().unwrap();
    edited
}

fn one_column(name: &str, array: impl arrow::array::Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([(name, Arc::new(array) as ArrayRef)]).unwrap()
}

#[test]
fn a_parquet_footer_with_a_known_mistake_loses_no_row() {
    let server = Server::start();
    server.sql("CREATE TABLE t (yes BOOLEAN)");
    let file = parquet(&one_column("yes", arrow::array::BooleanArray::from(vec![true; 3])));
    let no_rows = with_footer(file.clone(), |footer| {
        let about =
            FileMetaData::new(1, 0, None, None, footer.file_metadata().schema_descr_ptr(), None);
        ParquetMetaData::new(about, footer.row_groups().to_vec())
    });
    let no_dictionary = with_footer(file, |footer| {
        let mut groups = footer.row_groups().to_vec();
        let chunk = &mut groups[0].columns_mut()[0];
        *chunk = chunk.clone().into_builder().set_dictionary_page_offset(Some(0)).build().unwrap();
        ParquetMetaData::new(footer.file_metadata().clone(), groups)
    });
    for file in [no_rows, no_dictionary] {
        assert_eq!(server.write("t", PARQUET, &file).ok()["rows"], 3);
        server.sql("TRUNCATE t");
        assert!(stdout(load(&server, "in.parquet", &file, &["t"])).contains("3 rows written"));
    }
}

#[test]
fn a_parquet_page_is_checked_against_its_checksum() {
    let server = Server::start();
    server.sql("CREATE TABLE t (a TEXT)");
    let write = "import pyarrow as a, pyarrow.parquet as p; \
        p.write_table(a.table({'a': ['intact']}), 'in.parquet', compression='none', write_page_checksum=True)";
    stdout(
        server
            .command(tool("python/bin/python").to_str().unwrap())
            .args(["-c", write])
            .output()
            .unwrap(),
    );
    let mut file = fs::read(server.folder.path().join("in.parquet")).unwrap();
    server.write("t", PARQUET, &file).ok();
    let at = file.windows(6).position(|bytes| bytes == b"intact").unwrap();
    file[at] = b'o';
    server.write("t", PARQUET, &file).fails(400, &["CRC"]);
}

#[test]
fn parquet_is_written_with_the_logical_types_of_uuid_and_json() {
    let fixture = FileSourceFixture::local(&[]);
    let id = "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::UUID";
    fixture.server.sql(&format!(
        "COPY (SELECT {id} u, ARRAY[{id}] us, '1'::JSON j, '1'::JSONB b) TO 'out.parquet'"
    ));
    let footer = ParquetMetaDataReader::new()
        .parse_and_finish(&Bytes::from(fixture.get("out.parquet").unwrap()))
        .unwrap();
    let types = footer
        .file_metadata()
        .schema_descr()
        .columns()
        .iter()
        .map(|it| it.logical_type_ref().cloned());
    assert_eq!(
        Vec::from_iter(types),
        [LogicalType::Uuid, LogicalType::Uuid, LogicalType::Json, LogicalType::Json].map(Some)
    );
}

fn stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn arrow_keeps_the_nulls_of_a_dictionary_and_of_a_list_view() {
    let server = Server::start();
    server.sql("CREATE TABLE t (word TEXT, list TEXT)");
    let words = DictionaryArray::new(
        Int8Array::from(vec![1]),
        Arc::new(StringArray::from(vec![Some("a"), None])),
    );
    let list = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1), None, Some(2)])]);
    let columns: [(_, ArrayRef); 2] =
        [("word", Arc::new(words)), ("list", Arc::new(ListViewArray::from(list)))];
    let body = stream(&RecordBatch::try_from_iter(columns).unwrap());
    server.write("t", ARROW, &body).ok();
    assert_eq!(server.sql("SELECT * FROM t"), json!([[null, "[1,null,2]"]]));
    assert!(stdout(load(&server, "in.arrows", &body, &["--create", "u"])).contains("list INT[]"));
}

#[test]
fn create_finds_a_type_for_every_field_and_says_why_one_is_text() {
    let server = Server::start();
    let inner = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1)])]);
    let item = Field::new_list_field(arrow::array::Array::data_type(&inner).clone(), true);
    let lists =
        ListArray::new(Arc::new(item), OffsetBuffer::from_lengths([1]), Arc::new(inner), None);
    let cases = [
        (one_column("_id", Int32Array::from(vec![1])), json!([[1]])),
        (one_column("lists", lists), json!([[[[1]]]])),
        (one_column("n", UInt64Array::from(vec![u64::MAX])), json!([[u64::MAX.to_string()]])),
        (one_column("n", Int32Array::from(vec![0; 0])), json!([])),
    ];
    for (batch, rows) in cases {
        stdout(load(&server, "in.parquet", parquet(&batch), &["--create", "t"]));
        assert_eq!(server.sql("SELECT * FROM t"), rows);
        server.sql("DROP TABLE t");
    }
    let csv = "id,n,price,name\n1,\\N,$1.50,a\n2,5,$2,b\n3,6,$3,c\nTotal,11,$6.50,d\n";
    let said = String::from_utf8(load(&server, "in.csv", csv, &["--create", "t"]).stderr).unwrap();
    let named: Vec<_> = said.lines().filter_map(|line| line.split('"').nth(3)).collect();
    assert_eq!(named, ["Total", "\\N", "$1.50"], "{said}");
}

#[test]
fn copy_reads_csv_as_postgresql_does() {
    let (server, database) = (Server::start(), PostgreSQL::start());
    let (clients, mut random) =
        ([Pg::connect(&server).unwrap(), Pg::to(&database)], fastrand::Rng::with_seed(1));
    let mut accepted = 0;
    for client in &clients {
        client.run("CREATE TABLE t (case_number INT, a TEXT, b TEXT)").unwrap();
    }
    for nth in 0..600 {
        let cell = |_| {
            (0..random.u8(..7))
                .map(|_| random.choice(["\"", "\"", "\\", "a", " ", "\",\"", "n"]).unwrap())
                .collect::<String>()
        };
        let line = if nth == 1 {
            r#""C:\dir\new",a"b,c"d"#.to_owned()
        } else {
            [0, 1].map(cell).join(",")
        };
        let copy = format!("COPY t FROM STDIN (FORMAT csv{})", ["", ", ESCAPE '\\'"][nth % 2]);
        let [ours, theirs] =
            clients.each_ref().map(|client| client.copy(&copy, format!("{nth},{line}\n")).is_ok());
        assert_eq!(ours, theirs, "{copy}: {line}");
        accepted += i32::from(ours);
    }
    let all = "SELECT case_number || ' ' || coalesce(a, 'NULL') || '|' || coalesce(b, 'NULL') FROM t ORDER BY case_number";
    assert_eq!(clients[0].run(all), clients[1].run(all));
    assert!(accepted > 100);
}

#[test]
fn a_year_before_christ_is_refused_as_a_parameter() {
    let server = Server::start();
    server.sql("CREATE TABLE t (day DATE PRIMARY KEY)");
    for sql in [
        "SELECT $1::DATE",
        "SELECT $1::TIMESTAMP",
        "INSERT INTO t VALUES ($1)",
        "SELECT * FROM t WHERE day = $1",
    ] {
        server.try_sql(sql, json!(["0044-03-15 BC"])).fails(400, &["BC"]);
    }
}
