use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, TimestampSecondArray};
use keelstore_core::ColumnType::{self, *};
use keelstore_core::{ColumnBuilder, Value};

use super::{Raw, convert, convert_array};
use crate::{Epoch, Shown};

/// Converts the text to `ty` and formats it again, or returns the error message.
fn read(text: &str, ty: &ColumnType) -> String {
    match convert(&Raw::Text(text.into()), ty, Epoch::Millis) {
        Ok(value) => {
            Shown::new(&ColumnBuilder::collect(ty, [value]), false).unwrap().text(0).unwrap()
        }
        Err(error) => error,
    }
}

#[test]
fn values_that_fit_are_read_exactly() {
    let money = Decimal { precision: 5, scale: 2 };
    let nines = "9".repeat(38);
    let texts = Array(Box::new(Text));
    let cases = [
        ("-9223372036854775808", &BigInt, "-9223372036854775808"),
        ("9007199254740993.0", &BigInt, "9007199254740993"),
        (" +1e3 ", &Int, "1000"),
        ("1.005", &money, "1.01"),
        ("-1.005", &money, "-1.01"),
        ("1.00499999999999999999999999999999999999999999", &money, "1.00"),
        (".5e-2", &money, "0.01"),
        ("5e-4", &money, "0.00"),
        ("0e999999999", &money, "0.00"),
        (&nines, &Decimal { precision: 38, scale: 0 }, &nines),
        ("-inf", &Double, "-Infinity"),
        ("-nan", &Real, "NaN"),
        ("Yes", &Boolean, "true"),
        ("\\x00ff", &Bytea, "\\x00ff"),
        ("A0EEBC999C0B4EF8BB6D6BB9BD380A11", &Uuid, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("2020-01-01 00:00+02", &TimestampTz, "2019-12-31T22:00:00Z"),
        ("2020-01-01T00:00Z", &TimestampTz, "2020-01-01T00:00:00Z"),
        ("2020-01-01 01:02", &Timestamp, "2020-01-01T01:02:00Z"),
        ("2020-01-01 01:02:03 UTC", &Timestamp, "2020-01-01T01:02:03Z"),
        ("2020-01-01T01:02:03,5-0130", &Timestamp, "2020-01-01T02:32:03.500Z"),
        ("20200101T010203Z", &Timestamp, "2020-01-01T01:02:03Z"),
        ("2020-01-01T00:00:00.0000005", &Timestamp, "2020-01-01T00:00:00.000001Z"),
        ("9999-12-31 23:59:59", &Timestamp, "9999-12-31T23:59:59Z"),
        ("1500.5", &Timestamp, "1970-01-01T00:00:01.500500Z"),
        ("0001-01-01", &Date, "0001-01-01"),
        (r#"{a b, "c,\"", NULL, "NULL"}"#, &texts, r#"["a b","c,\"",null,"NULL"]"#),
        (r#"["\u00e9", null]"#, &texts, r#"["é",null]"#),
        ("{}", &texts, "[]"),
    ];
    for (text, ty, expected) in cases {
        assert_eq!(read(text, ty), expected, "{text} as {ty}");
    }
}

#[test]
fn values_that_do_not_fit_name_the_cause() {
    let deep = format!("{}{}", "[".repeat(129), "]".repeat(129));
    let ints = Array(Box::new(Int));
    let cases = [
        ("32768", &SmallInt, "out of range"),
        ("9223372036854775808", &BigInt, "out of range"),
        ("1e999999999", &BigInt, "out of range"),
        ("1.5", &Int, "fraction"),
        ("1,5", &Double, "expected a number"),
        ("", &Int, "expected a number"),
        ("999.995", &Decimal { precision: 5, scale: 2 }, "out of range"),
        ("1e39", &Real, "out of range"),
        ("1e-400", &Double, "out of range"),
        ("03/04/2026", &Date, "ISO 8601"),
        ("03-04-26 10:00", &Timestamp, "ISO 8601"),
        ("2026-02-30", &Date, "ISO 8601"),
        ("2026-02-03 10:00", &Date, "time of day"),
        ("20260304", &Date, "no known unit"),
        ("1700000000000000000", &Timestamp, "the option epoch"),
        ("0000-12-31", &Date, "years 1 to 9999"),
        ("{\"a\":NaN}", &Json, "malformed JSON"),
        (&deep, &Json, "limit of 128"),
        (&deep, &Jsonb, "limit of 128"),
        ("[1e1001]", &Jsonb, "limit of 1,000"),
        ("[NaN]", &Jsonb, "malformed JSON"),
        ("{1,}", &ints, "expected an array"),
        ("{\"a\":1}", &ints, "expected an array"),
        ("[1,\"x\"]", &ints, "\"x\" is not a valid INT"),
    ];
    for (text, ty, cause) in cases {
        let error = read(text, ty);
        assert!(error.contains("is not a valid") && error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_column_is_held_to_the_same_rules_as_a_value() {
    let bad_rows = |array: ArrayRef, ty: ColumnType| -> Vec<usize> {
        let (_, violations) = convert_array(&array, &ty, Epoch::Millis, false).unwrap();
        violations.iter().map(|violation| violation.event).collect()
    };
    assert_eq!(bad_rows(Arc::new(Int64Array::from(vec![1, 1 << 40, 2])), Int), [1]);
    assert_eq!(bad_rows(Arc::new(Float64Array::from(vec![1.0, 1.5, f64::NAN])), BigInt), [1, 2]);
    assert_eq!(bad_rows(Arc::new(Float64Array::from(vec![1e300, 1.5])), Real), [0]);
    assert_eq!(bad_rows(Arc::new(TimestampSecondArray::from(vec![0, i64::MAX])), Timestamp), [1]);

    let seconds: ArrayRef = Arc::new(TimestampSecondArray::from(vec![2]));
    let (micros, _) = convert_array(&seconds, &TimestampTz, Epoch::Millis, false).unwrap();
    assert_eq!(Value::at(&micros, 0), Value::Integer(2_000_000));
}
