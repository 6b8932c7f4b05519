//! The write route: requests, records, rows, columns and nesting.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, DictionaryArray, Int32Array, Int64Array, NullArray, RecordBatch, RunArray,
    StringArray, StringViewArray,
};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use serde_json::json;

use super::{MIB, list, nest, under_caps};
use crate::input::parquet;
use crate::support::server::{ARROW, NDJSON, PARQUET, Server};

fn post_encoded(server: &Server, encoding: &str, body: &[u8]) -> crate::support::server::Answer {
    let headers = [("Content-Type", NDJSON), ("Content-Encoding", encoding)];
    server.post("/v1/tables/t/rows", &headers, body)
}

#[test]
fn a_request_has_256_mib() {
    under_caps(|server| {
        let mut line = br#"{"k":1,"ts":1,"n":1}"#.to_vec();
        line.resize(MIB - 1, b' ');
        line.push(b'\n');
        assert_eq!(server.write("t", NDJSON, line.repeat(256)).ok()["rows"], 256);

        let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        let head = "Host: localhost\r\nConnection: close\r\nContent-Length: 900000000000";
        write!(socket, "POST /v1/tables/t/rows HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 413") && answer.contains("256 MiB"), "{answer}");

        // Both formats allow concatenated members, so these bodies decompress to 16 GiB.
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        gzip.write_all(&line).unwrap();
        let zstd = zstd::encode_all(&line[..], 1).unwrap();
        for (encoding, member) in [("gzip", gzip.finish().unwrap()), ("zstd", zstd.clone())] {
            post_encoded(server, encoding, &member.repeat(16 << 10)).fails(413, &["256 MiB"]);
        }
        post_encoded(server, "zstd", &zstd.repeat(257)).fails(413, &["256 MiB"]);
        post_encoded(server, "zstd", &zstd.repeat(256)).ok();
        assert_eq!(server.sql("SELECT n FROM t"), json!([[512]]));
    });
}

fn with_text(a: ArrayRef) -> RecordBatch {
    let ones: ArrayRef = Arc::new(Int64Array::from(vec![1; a.len()]));
    RecordBatch::try_from_iter([("k", ones.clone()), ("ts", ones), ("a", a)]).unwrap()
}

fn stream(batch: &RecordBatch, compression: Option<CompressionType>) -> Vec<u8> {
    let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
    let mut writer = StreamWriter::try_new_with_options(vec![], &batch.schema(), options).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// Returns batches that repeat a 1 MiB string for `rows` rows, one for each Arrow encoding that
/// stores the string only once.
fn repeated(rows: usize) -> [RecordBatch; 3] {
    let (text, zeros) = (["x".repeat(MIB)], Int32Array::from(vec![0; rows]));
    let views = StringViewArray::from_iter_values(&text);
    let text = StringArray::from_iter_values(text);
    [
        with_text(Arc::new(DictionaryArray::new(zeros.clone(), Arc::new(text.clone())))),
        with_text(arrow::compute::take(&views, &zeros, None).unwrap()),
        with_text(Arc::new(
            RunArray::try_new(&Int32Array::from(vec![rows as i32]), &text).unwrap(),
        )),
    ]
}

#[test]
fn arrow_and_parquet_count_as_what_they_unpack_to() {
    under_caps(|server| {
        for (few, many) in repeated(3).iter().zip(&repeated(100_000)) {
            assert_eq!(server.write("t", ARROW, stream(few, None)).ok()["rows"], 3);
            server.write("t", ARROW, stream(many, None)).fails(413, &["256 MiB"]);
        }
        server.write("t", PARQUET, parquet(&repeated(3)[0])).ok();
        server.write("t", PARQUET, parquet(&repeated(300)[0])).fails(413, &["256 MiB"]);

        let nulls = RecordBatch::try_from_iter([("k", Arc::new(NullArray::new(1 << 40)) as _)]);
        server.write("t", ARROW, stream(&nulls.unwrap(), None)).fails(413, &["256 MiB"]);

        // Build a decompression bomb by repeating the stream's only record batch message.
        let batch = with_text(Arc::new(StringArray::from(vec!["x".repeat(MIB)])));
        for codec in [CompressionType::ZSTD, CompressionType::LZ4_FRAME] {
            let once = stream(&batch, Some(codec));
            let start = 8 + u32::from_le_bytes(once[4..8].try_into().unwrap()) as usize;
            let bomb = [&once[..start], &once[start..once.len() - 8].repeat(4096)].concat();
            server.write("t", ARROW, once).ok();
            server.write("t", ARROW, bomb).fails(413, &["256 MiB"]);
        }
    });
}

#[test]
fn arrow_and_parquet_can_fill_a_request() {
    let batch = with_text(Arc::new(StringArray::from_iter_values(
        (0..255).map(|n| format!("{n:04}").repeat(MIB / 4)),
    )));
    under_caps(|server| {
        assert_eq!(server.write("t", ARROW, stream(&batch, None)).ok()["rows"], 255);
        assert_eq!(server.write("t", PARQUET, parquet(&batch)).ok()["rows"], 255);
    });
}

#[test]
fn load_cuts_up_a_small_file_that_unpacks_past_the_limit() {
    under_caps(|server| {
        std::fs::write(server.folder.path().join("input"), stream(&repeated(270)[0], None))
            .unwrap();
        let output = server.cli(&["load", "t", "input"]);
        assert!(String::from_utf8_lossy(&output.stdout).contains("270 rows"), "{output:?}");
    });
}

#[test]
fn a_record_and_a_row_have_16_mib() {
    under_caps(|server| {
        let json = |bytes: usize| format!(r#"{{"k":1,"ts":1,"a":"{}"}}"#, "x".repeat(bytes - 21));
        let csv = |bytes: usize| format!("k,ts,a\n1,1,{}", "x".repeat(bytes - 4));
        let arrow =
            |bytes| stream(&with_text(Arc::new(StringArray::from(vec!["x".repeat(bytes)]))), None);
        for bytes in [16 * MIB, 16 * MIB + 1, 100 * MIB] {
            let bodies = [
                (NDJSON, json(bytes).into()),
                ("text/csv", csv(bytes).into()),
                (ARROW, arrow(bytes)),
            ];
            for (content_type, body) in bodies {
                let answer = server.write("t", content_type, body);
                if bytes == 16 * MIB {
                    answer.ok();
                } else {
                    answer.fails(400, &["record 1", "16 MiB"]);
                }
            }
        }
        assert_eq!(server.sql("SELECT length(a) FROM t"), json!([[16 * MIB]]));
    });
}

#[test]
fn a_table_has_1600_columns() {
    under_caps(|server| {
        let create = |columns| format!("CREATE TABLE w ({})", list(columns, "c# INT", ","));
        for columns in [1601, 50_000] {
            server.try_sql(&create(columns), json!([])).fails(400, &["1600 columns"]);
        }
        server.sql(&create(1600));
        // Each short record makes a row of every column.
        server.write("w", NDJSON, list(1600, "{\"c#\":#}\n", "").repeat(4)).ok();
        server
            .write("w", "text/csv", format!("{}\n{}", list(1600, "c#", ","), list(1600, "#", ",")))
            .ok();
        assert_eq!(server.sql("SELECT count(*), sum(c1599) FROM w"), json!([[6401, 5 * 1599]]));
        assert_eq!(server.sql("SELECT * FROM w LIMIT 1")[0].as_array().unwrap().len(), 1600);
        let far_more = format!("{}\n{}", list(200_000, "c#", ","), list(200_000, "#", ","));
        server.write("w", "text/csv", &far_more).fails(400, &["c1600"]);
        server.write("w?unknown_fields=ignore", "text/csv", far_more).ok();
    });
}

#[test]
fn json_nests_128_levels() {
    under_caps(|server| {
        server.sql("CREATE TABLE j (j JSON)");
        let value = |levels| nest(levels, "[@]", "1");
        for content_type in [NDJSON, "application/json"] {
            let write =
                |levels| server.write("j", content_type, format!("{{\"j\":{}}}", value(levels)));
            write(127).ok();
            write(129).fails(400, &["128"]);
            write(4_000_000).fails(400, &["128"]);
        }
        server.write("j", "text/csv", format!("j\n{}", value(128))).ok();
        for levels in [129, 4_000_000] {
            server.write("j", "text/csv", format!("j\n{}", value(levels))).fails(400, &["128"]);
            let insert = format!("INSERT INTO j VALUES ('{}')", value(levels));
            server.try_sql(&insert, json!([])).fails(400, &["128"]);
        }
        assert_eq!(server.sql("SELECT count(*) FROM j"), json!([[3]]));
    });
}
