//! Each of PostgreSQL's types arrives without loss, from a copy and from the log.

use serde_json::json;

use crate::support::mirror::Mirrored;

const OWN_TYPES: &str = "CREATE TYPE mood AS ENUM ('sad', 'ok', 'a \"b\"');
    CREATE DOMAIN price AS NUMERIC(8,2); CREATE DOMAIN small_price AS price CHECK (VALUE < 100);
    CREATE DOMAIN tags AS TEXT[]; CREATE TYPE pair AS (n INT, m mood);
    CREATE ROLE odd LOGIN SUPERUSER;
    ALTER ROLE odd SET DateStyle = 'German'; ALTER ROLE odd SET TimeZone = 'Asia/Kolkata';
    ALTER ROLE odd SET extra_float_digits = -5; ALTER ROLE odd SET bytea_output = 'escape';
    ALTER ROLE odd SET IntervalStyle = 'sql_standard'; ALTER ROLE odd SET idle_in_transaction_session_timeout = 1;";

/// The type there, the type here, and values.
const TYPES: &[(&str, &str, &[&str])] = &[
    ("BOOL", "BOOLEAN", &["t", "f"]),
    ("INT2", "SMALLINT", &["-32768", "32767"]),
    ("INT4", "INT", &["-2147483648"]),
    ("INT8", "BIGINT", &["-9223372036854775808", "9223372036854775807"]),
    ("OID", "BIGINT", &["4294967295"]),
    ("FLOAT4", "REAL", &["0.1", "NaN", "-Infinity", "-0", "1e-45", "3.4028235e38"]),
    ("FLOAT8", "DOUBLE PRECISION", &["0.30000000000000004", "NaN", "Infinity", "-0", "5e-324"]),
    ("NUMERIC(38,4)", "DECIMAL(38,4)", &["-9999999999999999999999999999999999.9999", "0.0001"]),
    ("NUMERIC", "NUMERIC", &["1.500", "NaN", "Infinity", "-Infinity", "1e300", "-1e-300"]),
    ("NUMERIC(50,2)", "NUMERIC", &["1e47"]),
    ("NUMERIC(3,-2)", "NUMERIC", &["12345"]),
    ("TEXT", "TEXT", &["", "\\N", "a\tb\nc\\d\r\u{8}", " é😀 ", "NULL"]),
    ("VARCHAR(3)", "VARCHAR(3)", &["é ", ""]),
    ("CHAR(3)", "CHAR(3)", &["é", ""]),
    ("CHAR(2000)", "TEXT", &["a"]),
    ("\"char\"", "TEXT", &["a", "é"]),
    ("NAME", "TEXT", &["a"]),
    ("BYTEA", "BYTEA", &["", "\\x00ff5c"]),
    ("UUID", "UUID", &["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    ("DATE", "DATE", &["0001-01-01", "9999-12-31", "2024-02-03"]),
    ("TIME", "TIME", &["00:00", "23:59:59.999999", "24:00"]),
    ("TIMESTAMP(3)", "TIMESTAMP", &["1969-12-31 23:59:59.9"]),
    ("TIMESTAMPTZ", "TIMESTAMPTZ", &["2024-02-29 01:02:03.000004+05:30", "1500-02-03"]),
    (
        "INTERVAL",
        "INTERVAL",
        &["1 year -2 days 03:04:05.000006", "-178000000 years", "2000000 hours"],
    ),
    ("JSON", "JSON", &["{\"b\": 1,  \"b\": [1.10]}", " null ", "\"a\"", "1e400"]),
    ("JSONB", "JSONB", &["{\"bb\": 1.10, \"c\": \"\\u00e9\\n\"}", "null", "\"1\"", "1e40"]),
    ("INT4[]", "INT[]", &["{}", "{1,NULL}"]),
    ("TEXT[]", "TEXT[]", &["{\"NULL\",NULL,\"\",\"a,\\\"\\\\}\",\" \"}"]),
    ("NUMERIC[]", "NUMERIC[]", &["{1.10,NaN}"]),
    ("BYTEA[]", "BYTEA[]", &["{\"\\\\x00\"}"]),
    ("JSONB[]", "JSONB[]", &["{\"null\",NULL,\"{}\",\"\\\"a\\\"\"}"]),
    ("TIMESTAMPTZ[]", "TIMESTAMPTZ[]", &["{2024-01-01}"]),
    ("mood", "m.mood", &["ok", "a \"b\""]),
    ("mood[]", "m.mood[]", &["{sad,NULL}"]),
    ("small_price", "DECIMAL(8,2)", &["1.5"]),
    ("price[]", "DECIMAL(8,2)[]", &["{1.5}"]),
    ("tags", "TEXT[]", &["{a}"]),
    ("pair", "TEXT", &["(1,ok)", "(,)"]),
    ("TIMETZ", "TEXT", &["01:02+03"]),
    ("MONEY", "TEXT", &["1234.5"]),
    ("INET", "TEXT", &["10.0.0.1", "::1/64"]),
    ("CIDR[]", "TEXT[]", &["{10.0.0.0/8}"]),
    ("MACADDR", "TEXT", &["08:00:2b:01:02:03"]),
    ("BIT(3)", "TEXT", &["101"]),
    ("VARBIT", "TEXT", &["", "01"]),
    ("XML", "TEXT", &["<a>b</a>"]),
    ("POINT", "TEXT", &["(0.30000000000000004,2)"]),
    ("BOX[]", "TEXT", &["{(1,1),(0,0);(2,2),(1,1)}"]),
    ("TSVECTOR", "TEXT", &["a:1 b"]),
    ("TSTZRANGE", "TEXT", &["[2024-01-01,infinity)", "empty"]),
    ("INT4MULTIRANGE", "TEXT", &["{[1,2),[5,7)}"]),
    ("INT2VECTOR", "TEXT", &["1 2"]),
    ("PG_LSN", "TEXT", &["16/B374D848"]),
    ("JSONPATH", "TEXT", &["$.a"]),
];

/// A type, a value that our own type of that name cannot hold, and the type that the column then gets.
const MISFITS: &[(&str, &str, &str)] = &[
    ("NUMERIC(8,2)", "NaN", "NUMERIC"),
    ("DATE", "infinity", "TEXT"),
    ("DATE", "0044-03-15 BC", "TEXT"),
    ("DATE", "10000-01-01", "TEXT"),
    ("TIMESTAMP", "-infinity", "TEXT"),
    ("TIMESTAMP", "0044-03-15 01:02 BC", "TEXT"),
    ("TIMESTAMPTZ", "294276-01-01", "TEXT"),
    ("TIMESTAMPTZ", "0001-01-01 BC", "TEXT"),
    ("INT[]", "{{1,2},{3,4}}", "TEXT"),
    ("TEXT[]", "{{a},{b}}", "TEXT"),
    ("INT[]", "[0:1]={1,2}", "TEXT"),
    ("TEXT[]", "[5:5]={a}", "TEXT"),
    ("DATE[]", "{infinity}", "TEXT"),
];

fn types_of(both: &Mirrored, table: &str) -> Vec<String> {
    let rows = both.server.sql(&format!("SELECT type FROM system.columns WHERE table_name = 'm.{table}' AND name <> 'id' ORDER BY position"));
    rows.as_array().unwrap().iter().map(|row| row[0].as_str().unwrap().to_owned()).collect()
}

#[test]
fn every_type_prints_as_in_its_source() {
    let both = Mirrored {
        source: crate::support::postgresql::PostgreSQL::start(),
        server: crate::support::server::Server::start(),
    };
    let columns =
        TYPES.iter().enumerate().map(|(nth, it)| format!(", c{nth} {}", it.0)).collect::<String>();
    let row = |row: usize| {
        let cells = TYPES.iter().map(|it| {
            it.2.get(row).map_or(", NULL".to_owned(), |value| format!(", $v${value}$v$"))
        });
        format!("INSERT INTO copied VALUES ({row}{});", String::from_iter(cells))
    };
    both.source.sql(&format!(
        "{OWN_TYPES} CREATE TABLE copied (id INT PRIMARY KEY {columns}); CREATE TABLE logged (LIKE copied INCLUDING ALL);
        CREATE TABLE keyless (LIKE copied); ALTER TABLE keyless REPLICA IDENTITY FULL; {}
        INSERT INTO keyless SELECT * FROM copied",
        String::from_iter((0..7).map(row))
    ));
    both.server.sql(&crate::support::mirror::create_mirror(&both.source, "odd", ""));
    both.expect_equal(&["copied", "logged", "keyless"]);
    assert_eq!(types_of(&both, "copied"), Vec::from_iter(TYPES.iter().map(|it| it.1)));
    assert!(!both.is_copied_after("INSERT INTO logged SELECT * FROM copied", "logged"));
    // The old rows are found by all their values.
    assert!(!both.is_copied_after("INSERT INTO keyless SELECT * FROM copied; UPDATE keyless SET id = id + 10; DELETE FROM keyless WHERE id = 11", "keyless"));

    assert_eq!(
        both.server.sql("SELECT id FROM m.logged WHERE c32 IS NOT NULL ORDER BY c32 DESC"),
        json!([[1], [0]])
    );

    // Each type also as the default of a new column.
    let added = TYPES.iter().enumerate().map(|(nth, it)| {
        format!("ALTER TABLE logged ADD d{nth} {} DEFAULT $v${}$v$;", it.0, it.2[0])
    });
    both.is_copied_after(
        &String::from_iter(added.filter(|it| !it.contains("small_price"))),
        "logged",
    );
}

#[test]
fn a_column_whose_value_does_not_fit_gets_a_type_that_holds_it() {
    let columns = MISFITS
        .iter()
        .enumerate()
        .map(|(nth, it)| format!(", c{nth} {}", it.0))
        .collect::<String>();
    let values = MISFITS.iter().map(|it| format!(", '{}'", it.1)).collect::<String>();
    let script = format!(
        "CREATE TABLE copied (id INT PRIMARY KEY {columns}); CREATE TABLE logged (LIKE copied INCLUDING ALL);
        INSERT INTO copied VALUES (1 {values}); INSERT INTO logged (id, c0, c1) VALUES (2, 1.5, '2024-01-02')"
    );
    let both = Mirrored::start(&script, "");
    both.expect_equal(&["copied", "logged"]);
    assert!(both.is_copied_after("INSERT INTO logged SELECT * FROM copied", "logged"));
    for table in ["copied", "logged"] {
        assert_eq!(types_of(&both, table), Vec::from_iter(MISFITS.iter().map(|it| it.2)));
    }
    both.source.sql("CREATE TABLE valid (id INT PRIMARY KEY, until TIMESTAMPTZ); INSERT INTO valid VALUES (1, 'infinity')");
    let clamped = crate::support::mirror::create_mirror(
        &both.source,
        "postgres",
        ", tables = 'valid', infinity = 'clamp'",
    );
    both.server.sql(&clamped.replace("MIRROR m", "MIRROR clamped"));
    both.server
        .wait_for("SELECT state FROM system.mirrors WHERE name = 'clamped'", json!([["running"]]));
    assert_eq!(
        both.server.sql("SELECT extract(year FROM until)::INT FROM clamped.valid"),
        json!([[9999]])
    );
}
