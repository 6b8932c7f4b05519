use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::ipc::writer::StreamWriter;
use keelstore_core::{
    Column, ColumnId, ColumnType, ErrorKind, Result, Schema, TableDefinition, Upsert, WriteTime,
};
use parquet::arrow::ArrowWriter;

use crate::{Cutting, Decoder, Format, InputOptions, OnError, cut, event_as_json};

/// `k BIGINT PRIMARY KEY, a TEXT, "Ab" TEXT, "aB" TEXT`
fn schema() -> Schema {
    let column = |(id, name): (u32, &str)| {
        let ty = if name == "k" { ColumnType::BigInt } else { ColumnType::Text };
        Column::new(ColumnId(id), name, ty)
    };
    let definition = TableDefinition::new((1..).zip(["k", "a", "Ab", "aB"]).map(column).collect());
    Schema::new(TableDefinition { key: vec![ColumnId(1)], upsert: Upsert::Full, ..definition })
        .unwrap()
}

/// The events as JSON, then the rejects as `index: error`.
fn decode(format: Format, on_error: OnError, input: &[u8]) -> Result<Vec<String>> {
    let (schema, mut lines) = (schema(), Vec::new());
    let mut sink = |events: keelstore_core::Events| {
        (0..events.len()).try_for_each(|event| {
            event_as_json(&schema, &events.slice(event..event + 1)).map(|json| lines.push(json))
        })
    };
    let options = InputOptions { on_error, ..InputOptions::default() };
    let report = Decoder::new(&schema, &options, WriteTime::default(), &mut sink)
        .decode(format, &input.to_vec().into())?;
    lines.extend(report.rejects.iter().map(|reject| format!("{}: {}", reject.index, reject.error)));
    Ok(lines)
}

#[test]
fn a_bad_record_costs_only_itself() {
    let cases: [(Format, &[u8], &str); 9] = [
        (Format::Ndjson, br#"{"a":"half","k":"x"}"#, "\"x\" is not a valid BIGINT"),
        (Format::Ndjson, br#"{"k":2} {"k":2}"#, "trailing characters"),
        (Format::Ndjson, br#"{"k":2,"K":2}"#, "gives it twice"),
        (Format::Ndjson, br#"{"k":2,"ab":""}"#, "matches several columns"),
        (Format::Ndjson, br#"{"k":2,"_op":"drop"}"#, "neither"),
        (Format::Ndjson, b"[2]", "must be a JSON object"),
        (Format::Csv, b"2,x,y", "it has 3 cells"),
        (Format::Csv, b"2,\"x\"y", "closing quote"),
        (Format::Csv, b"2,caf\xe9", "not UTF-8"),
    ];
    let (first, last) = (r#"{"k":1,"a":"x"}"#, r#"{"k":3,"a":null}"#);
    for (format, bad, cause) in cases {
        let around = if format == Format::Csv { ["k,a\r1,x", "3,"] } else { [first, last] };
        let input = [around[0].as_bytes(), bad, around[1].as_bytes()].join(&b'\n');
        let skipped = decode(format, OnError::Skip, &input).unwrap();
        assert_eq!(skipped[..2], [first, last]);
        assert!(skipped[2].starts_with("1: ") && skipped[2].contains(cause), "{skipped:?}");
        assert_eq!(decode(format, OnError::Stop, &input).unwrap(), [first, &skipped[2]]);
    }
}

#[test]
fn stopping_reports_the_first_bad_record_whichever_check_finds_it() {
    let lines = decode(Format::Ndjson, OnError::Stop, b"{\"k\":1}\n{}\n{\"k\":2}\nbad").unwrap();
    assert_eq!(lines, [r#"{"k":1}"#, "1: column \"k\": the key is missing or NULL"]);
}

#[test]
fn input_whose_records_cannot_be_told_apart_is_refused_even_when_skipping() {
    let cases: [(Format, &[u8], &str); 6] = [
        (Format::Csv, b"k,a\n1,\"open\n2,x\n", "record 1: a quote is never closed"),
        (Format::Csv, b"k:a\n1:x\n", "options delimiter and skip_lines"),
        (Format::Csv, b"\xff\xfek\0\n\0\0\xd8\n\0", "not UTF-16LE"),
        (Format::Json, br#"[{"k":1},{"k":2}"#, "record 3: malformed JSON"),
        (Format::Arrow, b"k,a\n1,x\n", "Arrow"),
        (Format::Parquet, b"k,a\n1,x\n", "Parquet"),
    ];
    for (format, input, cause) in cases {
        let error = decode(format, OnError::Skip, input).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

/// The same 300 records in every format.
fn samples() -> [(Format, Vec<u8>); 8] {
    let text = |k: i64| format!("line\n\"{k}\", é");
    let objects: Vec<_> = (0..300).map(|k| serde_json::json!({"k": k, "a": text(k)})).collect();
    let csv: String =
        (0..300).map(|k| format!("{k},\"{}\"\r\n", text(k).replace('"', "\"\""))).collect();
    let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(0..300));
    let texts: ArrayRef = Arc::new(StringArray::from_iter_values((0..300).map(text)));
    let batch = RecordBatch::try_from_iter([("k", keys), ("a", texts)]).unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    let mut parquet = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    stream.write(&batch).unwrap();
    parquet.write(&batch).unwrap();
    [
        (
            Format::Ndjson,
            objects.iter().map(|object| format!("{object}\n")).collect::<String>().into(),
        ),
        (Format::Json, serde_json::to_vec_pretty(&objects).unwrap()),
        (
            Format::Json,
            objects.iter().map(|object| format!("{object:#}")).collect::<String>().into(),
        ),
        (Format::Csv, format!("\u{feff}k,a\r\n{csv}").into()),
        (Format::Csv, {
            let sheet =
                format!("\u{feff}Report;\r\n;\r\nK;A\r\n{}", csv.replace(",\"line", ";\"line"));
            sheet.encode_utf16().flat_map(u16::to_le_bytes).collect()
        }),
        (Format::Ndjson, objects.iter().map(|it| format!("{it:#}\n")).collect::<String>().into()),
        (Format::Arrow, stream.into_inner().unwrap()),
        (Format::Parquet, parquet.into_inner().unwrap()),
    ]
}

#[test]
fn pieces_of_any_size_hold_the_same_records_as_the_whole() {
    for (format, input) in samples() {
        let whole = decode(format, OnError::Stop, &input).unwrap();
        assert_eq!(whole.len(), 300);
        let columns = vec!["k".to_owned(), "a".to_owned()];
        let cutting = Cutting { format: Some(format), columns, ..Cutting::default() };
        for piece_bytes in (100..130).chain([3000]) {
            let (mut records, mut pieces) = (Vec::new(), 0);
            let mut sink = |piece: crate::Piece| {
                pieces += 1;
                decode(piece.format, OnError::Stop, &piece.bytes).map(|lines| records.extend(lines))
            };
            cut("", &input[..], &cutting, piece_bytes, tempfile::tempfile, &mut sink).unwrap();
            assert!(pieces > 1 && records == whole, "{format:?} in pieces of {piece_bytes}");
        }
    }
}

#[test]
fn damaged_input_is_the_callers_error() {
    let mut random = fastrand::Rng::with_seed(1);
    for (format, input) in samples() {
        for _ in 0..300 {
            let mut damaged = input.clone();
            // Damage the start or the end, where the binary formats keep their metadata.
            let from_end = random.usize(..400);
            let at = if random.bool() { from_end } else { input.len() - 1 - from_end };
            damaged[at] = random.u8(..);
            damaged.truncate(if random.u8(..8) == 0 {
                random.usize(..input.len())
            } else {
                input.len()
            });
            if let Err(error) = decode(format, OnError::Skip, &damaged) {
                assert!(
                    matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge),
                    "{error:?}"
                );
            }
        }
    }
}

#[test]
fn a_far_int96_timestamp_does_not_wrap_around() {
    use parquet::data_type::{Int96, Int96Type};
    let columns =
        parquet::schema::parser::parse_message_type("message m { required int96 at; }").unwrap();
    let mut file = parquet::file::writer::SerializedFileWriter::new(
        Vec::new(),
        Arc::new(columns),
        Arc::default(),
    )
    .unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    // Nanoseconds of the day, then the Julian day.
    column
        .typed::<Int96Type>()
        .write_batch(&[Int96::from(vec![0, 0, 5_373_484])], None, None)
        .unwrap();
    column.close().unwrap();
    group.close().unwrap();
    let mut reader = crate::parquet::open_parquet(bytes::Bytes::from(file.into_inner().unwrap()))
        .unwrap()
        .build()
        .unwrap();
    let shown = crate::Shown::new(reader.next().unwrap().unwrap().column(0), false).unwrap();
    assert_eq!(shown.text(0).unwrap(), "9999-12-31T00:00:00Z");
}

#[test]
fn a_record_reads_the_same_after_others_that_are_spelled_like_it() {
    let values = [
        "0",
        "-0",
        "7",
        "07",
        "-",
        "1.5",
        "2e1",
        "9223372036854775807",
        "9223372036854775808",
        "-9223372036854775808",
        "18446744073709551617",
        "null",
        "true",
        "[1]",
        " 5",
        "5 ",
        "5x",
        r#""""#,
        r#""12""#,
        r#""é, and more than eight""#,
        r#""a\"b""#,
        r#""eight ch\u00e9""#,
        "\"a\tb\"",
        "\"eight ch\u{1}\"",
        r#""open"#,
    ];
    let records =
        [r#"{"k":@,"a":@}"#, r#"{ "a": @, "k": @ }"#, r#"{"k":@,"k":@}"#, r#"{"k":@,"a":@},"#];
    for record in records {
        let fill = |a, b| record.replacen('@', a, 1).replacen('@', b, 1);
        let familiar = format!("{}\n", fill("1", "1")).repeat(3);
        let before = decode(Format::Ndjson, OnError::Skip, familiar.as_bytes()).unwrap();
        for line in values.iter().flat_map(|a| values.map(|b| fill(a, b))) {
            let alone = decode(Format::Ndjson, OnError::Skip, line.as_bytes()).unwrap();
            let mut after =
                decode(Format::Ndjson, OnError::Skip, (familiar.clone() + &line).as_bytes())
                    .unwrap();
            for earlier in &before {
                after.remove(after.iter().position(|seen| seen == earlier).unwrap());
            }
            assert_eq!(after[0].replacen("3: ", "0: ", 1), alone[0], "{line}");
        }
    }
}
