//! The column types, and a few values of each that are likely to expose bugs.

use keelstore_core::{Column, ColumnType, MergeRule, Sketch, Value};

pub(super) fn types(filter: impl Fn(&ColumnType) -> bool) -> Vec<ColumnType> {
    use ColumnType::*;
    let decimals = [Decimal { precision: 4, scale: 2 }, Decimal { precision: 38, scale: 0 }];
    let others = [
        Boolean,
        SmallInt,
        Int,
        BigInt,
        Real,
        Double,
        Text,
        Bytea,
        Uuid,
        Date,
        Timestamp,
        TimestampTz,
        Json,
    ];
    let scalars = [&others[..], &decimals[..]].concat();
    let arrays = scalars.iter().map(|element| Array(Box::new(element.clone())));
    scalars.iter().cloned().chain(arrays).filter(filter).collect()
}

/// The `nth` value of a type. The first few are its extremes.
pub(super) fn value(ty: &ColumnType, nth: u8) -> Value<'static> {
    let signed = |greatest: i128| {
        [greatest, -greatest].get(usize::from(nth)).copied().unwrap_or(i128::from(nth) - 5)
    };
    let float = |greatest: f64| {
        [greatest, f64::NAN, f64::NEG_INFINITY]
            .get(usize::from(nth))
            .copied()
            .unwrap_or(f64::from(nth) / 4.0)
    };
    // Scale the integers so that each reduced bit width occurs.
    let width = if nth < 12 { 1 } else { 1 << (nth % 3 * 8) };
    // A long string is not inlined in an Arrow view, and all long strings share the view's prefix.
    let text = if nth % 3 == 1 {
        format!("a longer text {nth}")
    } else {
        "é".repeat(usize::from(nth) % 3) + &"x".repeat(usize::from(nth) / 3)
    };
    match ty {
        ColumnType::Boolean => Value::Boolean(nth.is_multiple_of(2)),
        ColumnType::SmallInt => Value::Integer(signed(i16::MAX.into()) as i64),
        ColumnType::Int => Value::Integer(signed(i32::MAX.into()) as i64 * width),
        ColumnType::BigInt => Value::Integer(signed(i64::MAX.into()) as i64 * width),
        ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz => {
            Value::Integer(signed(700_000) as i64)
        }
        ColumnType::Real => Value::Float(float(f32::MAX.into())),
        ColumnType::Double => Value::Float(float(f64::MAX)),
        ColumnType::Decimal { precision, .. } => {
            Value::Decimal(signed(10_i128.pow((*precision).into()) - 1))
        }
        ColumnType::Text => Value::Text(text.into()),
        ColumnType::Json | ColumnType::Jsonb => Value::Text(format!("{text:?}").into()),
        ColumnType::Numeric => Value::Text(format!("{nth}.50").into()),
        ColumnType::Time => Value::Text(format!("12:{:02}:00", nth % 60).into()),
        ColumnType::Interval => Value::Text(format!("{} days", u32::from(nth) + 2).into()),
        ColumnType::Bytea => Value::Bytes(text.into_bytes().into()),
        ColumnType::Uuid => Value::Bytes(vec![nth; 16].into()),
        ColumnType::Array(element) => {
            let item = |place: u8| {
                if place == 2 { Value::Null } else { value(element, nth / (place + 1) % 7) }
            };
            Value::List((0..nth % 5).map(item).collect())
        }
    }
}

pub(super) fn cell(column: &Column, nth: u8) -> Value<'static> {
    if column.merge != Some(MergeRule::Hll) {
        return value(&column.ty, nth);
    }
    let mut sketch = Sketch::default();
    (nth - nth % 3..nth).for_each(|seen| sketch.add(&Sketch::of(&Value::Integer(seen.into()))));
    Value::Bytes(sketch.to_bytes().into())
}
