//! Other tests use real clients to compare the formats with a real PostgreSQL. These tests cover
//! input that clients seldom send.

use arrow::array::{AsArray, RecordBatch};
use bytes::BytesMut;
use keelstore_core::{Column, ColumnBuilder, ColumnId, Value};

use super::*;

type Rows = Vec<Vec<Option<String>>>;

fn format(options: &[(&str, &str)]) -> CopyFormat {
    let options = options.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    CopyFormat::new(&options.collect::<Vec<_>>()).unwrap()
}

fn read(format: &CopyFormat, width: u32, input: &[u8], step: usize) -> Result<Rows, String> {
    let column = |id| Column::new(ColumnId(id), format!("c{id}"), ColumnType::Text);
    let columns: Vec<_> = (0..width).map(column).collect();
    let (mut reader, mut rows) = (CopyReader::new(format.clone(), columns.iter()), Rows::new());
    for piece in input.chunks(step).map(Some).chain([None]) {
        reader.add(piece.unwrap_or_default());
        while let Some(batch) = reader.next_batch(piece.is_none()).map_err(|e| e.message)? {
            for row in 0..batch.num_rows() {
                let cells = batch.columns().iter().map(|it| it.as_string_view().iter().nth(row));
                rows.push(cells.map(|cell| cell.flatten().map(str::to_owned)).collect());
            }
        }
    }
    Ok(rows)
}

#[test]
fn what_copy_writes_it_reads_back_wherever_it_is_cut() {
    let formats = [
        format(&[]),
        format(&[("delimiter", "|"), ("header", "true")]),
        format(&[("format", "csv")]),
        format(&[("format", "csv"), ("quote", "'"), ("escape", "\\"), ("null", "N")]),
        format(&[("format", "binary")]),
    ];
    let pieces = ["\\", ".", "N", "\"", "'", ",", "|", "\t", "\r", "\n", "é", "x4", "1"];
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (format, width) = (&formats[seed as usize % formats.len()], random.u32(1..4));
        let mut cell = |_| {
            let len = random.usize(..5).checked_sub(1)?;
            Some((0..len).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>())
        };
        let rows: Rows = (0..6).map(|_| (0..width).map(&mut cell).collect()).collect();
        let column = |c: u32| {
            let cells = rows.iter().map(|row| row[c as usize].clone());
            let values = cells.map(|cell| cell.map_or(Value::Null, |it| Value::Text(it.into())));
            (format!("c{c}"), ColumnBuilder::collect(&ColumnType::Text, values), true)
        };
        let batch = RecordBatch::try_from_iter_with_nullable((0..width).map(column)).unwrap();
        let (cells, mut out) = (Cells::columns(&batch.schema(), &batch).unwrap(), BytesMut::new());
        format.write_start(&batch.schema(), &mut out).unwrap();
        (0..rows.len()).for_each(|row| format.write_row(&cells, row, &mut out).unwrap());
        format.write_end(&mut out);
        assert_eq!(read(format, width, &out, random.usize(1..30)), Ok(rows), "{seed}: {out:?}");

        // Damaged input may be refused or accepted, but must never cause a panic.
        let at = random.usize(..out.len());
        out[at] = random.u8(..);
        let _ = read(format, width, &out[..random.usize(at..=out.len())], 7);
    }
}

#[test]
fn copy_reads_other_spellings_and_names_the_bad_record() {
    let (text, csv) = (format(&[]), format(&[("format", "csv")]));
    let cells = |rows: Rows| rows.concat().into_iter().map(|it| it.unwrap_or("∅".into())).collect();
    let cases: [(_, &[u8], Result<&str, &str>); 7] = [
        (&text, b"\\101\\x42\\q\t\\N\r\n\\.\r\n", Ok("ABq∅")),
        (&text, b"a\tb\nc\td", Ok("abcd")),
        (&csv, b"a,\r\n\"\",b\r\n\\.\r\n", Ok("a∅b")),
        (&csv, b"a,b\n\\.\nc,d\n", Err("record 2: it follows the mark that ends the data")),
        (&csv, b"a,b\n\n", Err("record 2: it has 1 cells for 2 columns")),
        (&csv, b"a,\"b\n", Err("record 1: it is cut short, or a quote is never closed")),
        (&text, b"a\t\xff\n", Err("record 1: column \"c1\": it is not UTF-8")),
    ];
    for (format, input, expected) in cases {
        for step in 1..=input.len() {
            let found: Result<String, _> = read(format, 2, input, step).map(cells);
            assert_eq!(found.as_deref().map_err(String::as_str), expected, "{step}");
        }
    }
}

#[test]
fn a_numeric_reads_back_as_it_was_written() {
    for text in ["0", "0.00", "-1", "10000", "12345.678", "-0.00001", "99990000.00009999"] {
        let mut out = BytesMut::new();
        numeric::write(text, &mut out);
        assert_eq!(numeric::read(&out).as_deref(), Some(text));
    }
}

#[test]
fn no_binary_value_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    for (ty, array, _) in TYPES.iter().cycle().take(20_000) {
        let byte = |_| [0, 0, 0, 1, 4, 0x7f, 0x80, 0xff][random.usize(..8)];
        let bytes: Vec<u8> = (0..32).map(byte).collect();
        for len in [0, 2, 4, 8, 10, 16, 32] {
            for refusal in [ty, array].map(|ty| binary_as_text(ty, &bytes[..len]).err()) {
                assert!(refusal.is_none_or(|cause| cause.starts_with("it is not a valid")));
            }
        }
    }
}
