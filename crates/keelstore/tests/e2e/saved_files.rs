//! A file as people really save it must yield the same rows as a clean file, or an error that names
//! the option which fixes it. This holds for the write route, `load` and sources alike.

use serde_json::{Value, json};

use crate::support::file_source::FileSourceFixture;
use crate::support::programs::{fails, stdout};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, full_name TEXT, price DECIMAL(9,2), \
                     paid BOOLEAN, day DATE, at TIMESTAMPTZ)";
const CLEAN: &str = "id,full_name,price,paid,day,at
1,Zoë,1234.50,true,2026-03-14,2026-03-14T13:30:00Z
2,,0.25,false,2026-12-25,2026-12-25T00:05:00Z
";

fn rows() -> Value {
    json!([
        [1, "Zoë", "1234.50", true, "2026-03-14", "2026-03-14T13:30:00Z"],
        [2, null, "0.25", false, "2026-12-25", "2026-12-25T00:05:00Z"],
    ])
}

fn with(changes: &[(&str, &str)]) -> Vec<u8> {
    let change = |text: String, (old, new): &(&str, &str)| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    };
    changes.iter().fold(CLEAN.to_owned(), change).into()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

struct Ways(FileSourceFixture);

impl Ways {
    fn new() -> Self {
        let fixture = FileSourceFixture::local(&[]);
        fixture.server.sql(TABLE);
        Self(fixture)
    }

    #[track_caller]
    fn expect_rows(&self, media_type: &str, file: &[u8], option: Option<(&str, &str)>) {
        let (fixture, server) = (&self.0, &self.0.server);
        let spelled = |spell: fn(&str, &str) -> String| option.map(|(it, value)| spell(it, value));
        let check = |way: &str| {
            let file = String::from_utf8_lossy(file);
            assert_eq!(server.sql("SELECT * FROM t ORDER BY id"), rows(), "{way}: {file}");
            server.sql("TRUNCATE t");
        };
        let table = spelled(|name, value| format!("t?{name}={value}"));
        server.write(table.as_deref().unwrap_or("t"), media_type, file).ok();
        check("the route");

        fixture.put("saved", file);
        let flag = spelled(|name, value| format!("--{}={value}", name.replace('_', "-")));
        let load = ["load", "t", "lake/saved"].into_iter().chain(flag.as_deref());
        stdout(server.cli(&load.collect::<Vec<_>>()));
        check("load");

        let option = spelled(|name, value| format!(", {name} = '{value}'"));
        fixture.read("saved", &option.unwrap_or_default());
        check("a source");
    }

    #[track_caller]
    fn expect_refusal(&self, file: &[u8], parts: &[&str]) {
        let (fixture, server) = (&self.0, &self.0.server);
        server.write("t", "text/csv", file).fails(400, parts);
        fixture.put("saved", file);
        fails(server.cli(&["load", "t", "lake/saved"]), parts);
        assert_eq!(server.sql("SELECT count(*) FROM t"), json!([[0]]));
    }
}

#[test]
fn encodings_line_ends_and_layouts() {
    let ways = Ways::new();
    let marked = format!("\u{feff}{CLEAN}");
    for file in [
        marked.clone().into(),
        utf16(&marked.replace(',', "\t").replace('\n', "\r\n"), u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        with(&[("\n", "\r")]),
        with(&[(",", "|")]),
        with(&[(",", ", ")]),
        with(&[(",", ";"), ("id;f", "sep=;\nid;f")]),
        with(&[("id,full_name,price", " ID ,Full Name,PRICE")]),
        with(&[("\n", "\n\n,,,,,\n  \n")]),
        with(&[("\n", ",\n")]),
        with(&[("id,f", "Orders, as of March,,,,\n\nSecond export\nid,f")]),
    ] {
        ways.expect_rows("text/csv", &file, None);
    }
}

#[test]
fn spellings_of_values() {
    let ways = Ways::new();
    let (day, at) = (",2026-03-14,", "2026-03-14T13:30:00Z");
    for file in [
        with(&[(",", ";"), ("1234.50", "1.234,50"), ("0.25", "0,25")]),
        with(&[("1234.50", "\"1,234.50\"")]),
        with(&[("1234.50", "1 234.5")]),
        with(&[("true", "Yes"), ("false", "N")]),
        with(&[(day, ",14.03.2026,"), (at, "14/03/2026 13:30")]),
        with(&[(day, ",3/14/2026,"), (at, "3/14/2026 1:30:00 PM")]),
        with(&[(day, ",\"March 14, 2026\","), (at, "14-Mar-2026 14:30:00 +0100")]),
        with(&[(day, ",20260314,"), (at, "\"Sat, 14 Mar 2026 13:30:00 GMT\"")]),
        with(&[(at, "14/03/2026 9:30 America/New_York")]),
    ] {
        ways.expect_rows("text/csv", &file, None);
    }
}

#[test]
fn json_however_it_is_laid_out() {
    let ways = Ways::new();
    let names = ["ID", "Full Name", "price", "paid", "day", "at"].map(str::to_owned);
    let record = |row: &Value| -> Value {
        names.iter().cloned().zip(row.as_array().unwrap().iter().cloned()).collect()
    };
    let records = [record(&rows()[0]), record(&rows()[1])];
    let array = serde_json::to_string_pretty(&records).unwrap();
    for text in [array, format!("{:#}\n\n{:#}\n", records[0], records[1])] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for media_type in ["application/json", "application/x-ndjson"] {
            ways.expect_rows(media_type, text.as_bytes(), None);
            ways.expect_rows(media_type, &utf16(&saved, u16::to_le_bytes), None);
        }
    }
}

#[test]
fn what_is_ambiguous_is_refused_and_an_option_settles_it() {
    let ways = Ways::new();
    let latin: Vec<_> = CLEAN.chars().map(|char| char as u8).collect();
    ways.expect_refusal(&latin, &["record 1", "not UTF-8", "encoding"]);
    ways.expect_rows("text/csv", &latin, Some(("encoding", "windows-1252")));
    for (name, bytes) in
        [("utf-16le", u16::to_le_bytes as fn(u16) -> _), ("utf-16be", u16::to_be_bytes)]
    {
        let unmarked = utf16(CLEAN, bytes);
        ways.expect_refusal(&unmarked, &["NUL bytes", "encoding", name]);
        ways.expect_rows("text/csv", &unmarked, Some(("encoding", name)));
    }
    ways.expect_refusal(&utf16("имя,id\nИван,1\n", u16::to_le_bytes), &["NUL bytes", "encoding"]);
    let tildes = with(&[(",", "~")]);
    ways.expect_refusal(&tildes, &["delimiter"]);
    ways.expect_rows("text/csv", &tildes, Some(("delimiter", "~")));
    let below_a_record = with(&[("id,f", "7,8,9,10,11,12\nid,f")]);
    ways.expect_refusal(&below_a_record, &["skip_lines"]);
    ways.expect_rows("text/csv", &below_a_record, Some(("skip_lines", "1")));

    let server = &ways.0.server;
    let (day, price) = ("id,day\n1,03/04/2026", "id;price\n1;1,230");
    ways.expect_refusal(day.as_bytes(), &["record 1", "03/04/2026", "date_order"]);
    ways.expect_refusal(price.as_bytes(), &["record 1", "1,230", "decimal"]);
    ways.expect_refusal(b"id;price\n1;1.230", &["1.230", "decimal"]);
    ways.expect_refusal(b"id,price\n1,1.230\n2,\"3,5\"", &["1.230", "decimal"]);
    server.write("t", "application/json", r#"{"id":1,"price":"1,5"}"#).fails(400, &["decimal"]);
    // A named encoding is believed, whatever else the bytes could be.
    server.write("t?encoding=latin1", "text/csv", CLEAN).ok();
    assert_eq!(server.sql("SELECT full_name FROM t WHERE id = 1"), json!([["ZoÃ«"]]));
    server.sql("TRUNCATE t");
    ways.expect_refusal(b"id,day\n1,14/03/26", &["four digits"]);
    ways.expect_refusal(b"id,at\n1,20260314", &["epoch"]);
    ways.expect_refusal(b"id,at\n1,14 Mar 2026 13:30 CST", &["CST"]);
    for (option, file, expected) in [
        ("date_order=dmy", day, json!([["2026-04-03", null]])),
        ("date_order=mdy", day, json!([["2026-03-04", null]])),
        ("decimal=comma", price, json!([[null, "1.23"]])),
        ("decimal=point", price, json!([[null, "1230.00"]])),
        // Another number in the file shows which decimal separator it uses.
        ("", "id;price\n1;0,5\n1;1.230", json!([[null, "1230.00"]])),
    ] {
        server.write(&format!("t?{option}"), "text/csv", file).ok();
        assert_eq!(server.sql("SELECT day, price FROM t"), expected, "{option}");
    }
    for (charset, file) in [("windows-1252", &latin[..]), ("US-ASCII", CLEAN.as_bytes())] {
        server.write("t", &format!("text/csv; charset={charset}"), file).ok();
        assert_eq!(server.sql("SELECT * FROM t ORDER BY id"), rows());
    }
}
