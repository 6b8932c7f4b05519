//! A cell of the model keeps every value written to it, and evaluates its merge rule over that
//! history.

use std::cmp::Ordering;

use keelstore_core::{ColumnType, MergeRule, Sketch, Value};

#[derive(Clone, Debug)]
pub(super) struct Cell {
    /// The column's default, or the value that UPDATE last assigned.
    pub base: Value<'static>,
    /// The row's version when UPDATE assigned `base`.
    pub base_version: Option<i64>,
    /// The values written since `base` was set, in log order, each with its version.
    pub updates: Vec<(i64, Value<'static>)>,
}

impl Cell {
    pub fn new(base: Value<'static>) -> Self {
        Self { base, base_version: None, updates: Vec::new() }
    }
}

/// Computes a cell's value under a merge rule. Returns `None` if a SUM overflows.
pub(super) fn evaluate(rule: MergeRule, ty: &ColumnType, cell: &Cell) -> Option<Value<'static>> {
    let is_null = |value: &Value| *value == Value::Null;
    let updates =
        cell.updates.iter().filter(|(_, value)| rule == MergeRule::Last || !is_null(value));
    let values = || {
        std::iter::once(&cell.base)
            .chain(updates.clone().map(|(_, value)| value))
            .filter(|v| !is_null(v))
    };
    let chosen = match rule {
        // On a tie, `max_by_key` returns the last item and `min_by_key` the first, so log order
        // decides between equal versions.
        MergeRule::Last | MergeRule::LastNonNull => {
            let updates = updates.map(|(version, value)| (Some(*version), value));
            let all = std::iter::once((cell.base_version, &cell.base)).chain(updates);
            all.max_by_key(|(version, _)| *version).map(|(_, value)| value)
        }
        MergeRule::First if !is_null(&cell.base) => Some(&cell.base),
        MergeRule::First => updates.min_by_key(|(version, _)| *version).map(|(_, value)| value),
        MergeRule::Min => values().min_by(|a, b| compare(a, b)),
        MergeRule::Max => values().max_by(|a, b| compare(a, b)),
        MergeRule::Sum => return values().try_fold(Value::Null, |sum, value| add(&sum, value, ty)),
        MergeRule::Union | MergeRule::Append | MergeRule::Hll
            if updates.clone().next().is_none() =>
        {
            Some(&cell.base)
        }
        // The model reuses the engine's `Sketch`. Its union is checked against the DataSketches
        // library by a test in `keelstore-core/src/sketch.rs`.
        MergeRule::Hll => {
            let mut union = Sketch::default();
            for value in values() {
                let Value::Bytes(bytes) = value else { unreachable!("{value:?} is no sketch") };
                union.add(&Sketch::parse(bytes).expect("it was checked"));
            }
            return Some(Value::Bytes(union.to_bytes().into()));
        }
        MergeRule::Union | MergeRule::Append => {
            let items = |list: &Value<'static>| {
                if let Value::List(items) = list { items.clone() } else { Vec::new() }
            };
            let mut all: Vec<_> = values().flat_map(items).collect();
            if rule == MergeRule::Union {
                all.retain(|item| !is_null(item));
                all.sort_by(compare);
                all.dedup_by(|a, b| compare(a, b).is_eq());
            }
            return Some(Value::List(all));
        }
    };
    Some(chosen.cloned().unwrap_or(Value::Null))
}

fn compare(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Boolean(a), Value::Boolean(b)) => a.cmp(b),
        (Value::Integer(a), Value::Integer(b)) => a.cmp(b),
        (Value::Decimal(a), Value::Decimal(b)) => a.cmp(b),
        (Value::Float(a), Value::Float(b)) => {
            a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        }
        (Value::Text(a), Value::Text(b)) => a.as_bytes().cmp(b.as_bytes()),
        (Value::Bytes(a), Value::Bytes(b)) => a.cmp(b),
        _ => unreachable!("{a:?} and {b:?} have no order"),
    }
}

fn add(sum: &Value, value: &Value<'static>, ty: &ColumnType) -> Option<Value<'static>> {
    Some(match (sum, value, ty) {
        (Value::Null, ..) => value.clone(),
        (Value::Integer(a), Value::Integer(b), ColumnType::SmallInt) => {
            Value::Integer(i16::try_from(a + b).ok()?.into())
        }
        (Value::Integer(a), Value::Integer(b), ColumnType::Int) => {
            Value::Integer(i32::try_from(a + b).ok()?.into())
        }
        (Value::Integer(a), Value::Integer(b), _) => Value::Integer(a.checked_add(*b)?),
        (Value::Decimal(a), Value::Decimal(b), ColumnType::Decimal { precision, .. }) => {
            let digits =
                |sum: &i128| sum.unsigned_abs().to_string().len() <= usize::from(*precision);
            Value::Decimal(a.checked_add(*b).filter(digits)?)
        }
        (Value::Float(a), Value::Float(b), _) => {
            let sum =
                if *ty == ColumnType::Real { f64::from(*a as f32 + *b as f32) } else { a + b };
            (!sum.is_infinite() || a.is_infinite() || b.is_infinite())
                .then_some(Value::Float(sum))?
        }
        _ => unreachable!("{value:?} has no sum"),
    })
}
