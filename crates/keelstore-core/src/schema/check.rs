//! The rules that a table's definition must keep.

use std::collections::BTreeSet;

use super::{ColumnDefault, Late, MergeRule, RESERVED_NAMES, Schema, Upsert};
use crate::limits::{COLUMNS_MAX, NAME_BYTES_MAX, SHARDS_MAX};
use crate::{ColumnType, Error, Modifier, Result, Value, WriteTime};

fn require(holds: bool, otherwise: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(otherwise)) }
}

pub(super) fn check(schema: &Schema) -> Result<()> {
    require(!schema.columns.is_empty(), "a table needs a column")?;
    require(
        schema.columns.len() <= COLUMNS_MAX,
        format!("a table has at most {COLUMNS_MAX} columns"),
    )?;
    require(
        (1..=SHARDS_MAX).contains(&schema.shards),
        format!("shards must be from 1 to {SHARDS_MAX}"),
    )?;
    require(schema.replicas >= 1, "replicas must be at least 1")?;
    require(schema.is_keyed() || schema.upsert == Upsert::None, "upsert needs a PRIMARY KEY")?;
    require(
        !schema.is_keyed() || schema.upsert != Upsert::None,
        "a table with a PRIMARY KEY needs upsert = 'full', 'partial' or 'first'",
    )?;
    require(schema.is_keyed() || schema.version.is_none(), "version needs a PRIMARY KEY")?;
    require(
        schema.upsert != Upsert::First || schema.version.is_none(),
        "upsert = 'first' takes no version: the first event in the log wins",
    )?;
    require(
        schema.late == Late::Merge || schema.version.is_some(),
        "late = 'drop' needs a version",
    )?;
    require(
        schema.key.iter().collect::<BTreeSet<_>>().len() == schema.key.len(),
        "the PRIMARY KEY names a column twice",
    )?;
    require(
        schema.retention.is_none() || schema.partition_by.is_some(),
        "retention needs partition_by",
    )?;
    require(
        schema.sort_by.iter().collect::<BTreeSet<_>>().len() == schema.sort_by.len(),
        "sort_by names a column twice",
    )?;
    require(
        schema.retention.is_none_or(|span| !span.is_zero()),
        "retention cannot be zero; '' keeps rows for ever",
    )?;
    let ids: BTreeSet<_> = schema.columns.iter().map(|column| column.id).collect();
    require(ids.len() == schema.columns.len(), "two columns have one id")?;
    let mut names = BTreeSet::new();
    for (index, column) in schema.columns.iter().enumerate() {
        require(names.insert(&column.name), "it is declared twice")
            .and_then(|()| check_column(schema, index))
            .map_err(|error| error.at(format_args!("column {:?}", column.name)))?;
    }
    Ok(())
}

fn check_column(schema: &Schema, index: usize) -> Result<()> {
    let column = &schema.columns[index];
    let ty = &column.ty;
    require(
        (1..=NAME_BYTES_MAX).contains(&column.name.len()),
        format!("a name has 1 to {NAME_BYTES_MAX} bytes"),
    )?;
    require(!RESERVED_NAMES.contains(&&*column.name), "that name is reserved")?;
    check_type(ty)?;
    require(
        column.modifier.as_ref().is_none_or(|it| it.suits(ty)),
        format!("{ty} cannot have this length or precision"),
    )?;
    if let Some(sequence) = column.sequence() {
        require(ty.is_integer(), format!("{ty} cannot be a serial or an identity column"))?;
        require(sequence.increment > 0, "a sequence needs an INCREMENT above 0")?;
    }
    let has_no_order = !ty.has_order();
    let advice =
        if *ty == ColumnType::Numeric { "; declare its digits, as in NUMERIC(18,2)" } else { "" };
    if column.default == Some(ColumnDefault::Now) {
        require(ty.is_time(), format!("now() cannot be the DEFAULT of {ty}"))?;
    }
    let constant = column.default_value(WriteTime::default());
    require(
        column.earlier.iter().chain([&constant]).all(|value| is_of(value, ty)),
        "its DEFAULT is not of its type",
    )?;
    if schema.key_columns.contains(&index) {
        require(ty.can_be_in_a_key(), format!("{ty} cannot be a key{advice}"))?;
        require(
            column.sequence().is_none() || schema.version_column.is_none(),
            "a key cannot be serial in a table with a version, as a tombstone could drop a new row",
        )?;
    }
    if schema.version_column == Some(index) {
        require(
            ty.is_integer() || ty.is_time(),
            format!("a version is an integer, a date or a timestamp, not {ty}"),
        )?;
        require(!schema.key_columns.contains(&index), "the version cannot be in the key")?;
    }
    if schema.time_column == Some(index) {
        require(ty.is_time(), format!("partition_by takes a date or a timestamp, not {ty}"))?;
    }
    if schema.sort_columns.contains(&index) {
        require(!has_no_order, format!("sort_by takes no {ty}{advice}"))?;
    }
    if let Some(rule) = column.merge {
        require(schema.is_keyed(), "MERGE needs a PRIMARY KEY")?;
        require(schema.upsert == Upsert::Partial, "MERGE needs upsert = 'partial'")?;
        require(!schema.identifies(index), "the key and the version take no MERGE")?;
        let fits = match rule {
            MergeRule::LastNonNull | MergeRule::Last | MergeRule::First => true,
            MergeRule::Sum => ty.is_number() && !has_no_order,
            MergeRule::Hll => *ty == ColumnType::Bytea,
            MergeRule::Min | MergeRule::Max | MergeRule::Union
                if matches!(column.modifier, Some(Modifier::Enum(_))) =>
            {
                return Err(Error::invalid(format!("MERGE {rule} does not work on an enum")));
            }
            MergeRule::Min | MergeRule::Max => !has_no_order,
            MergeRule::Union
                if matches!(ty.scalar(), ColumnType::Numeric | ColumnType::Interval) =>
            {
                false
            }
            MergeRule::Union | MergeRule::Append => matches!(ty, ColumnType::Array(_)),
        };
        require(fits, format!("MERGE {rule} does not work on {ty}{advice}"))?;
    }
    if schema.upsert == Upsert::Partial && !schema.identifies(index) {
        let rule = schema.rule(index);
        require(
            !column.is_generated(),
            "in a partial table, only the key can have a computed DEFAULT, as a later event would replace it",
        )?;
        let takes_default =
            matches!(rule, MergeRule::Last | MergeRule::LastNonNull | MergeRule::Sum);
        require(
            takes_default || (column.default.is_none() && !column.not_null),
            format!("MERGE {rule} takes no DEFAULT and no NOT NULL"),
        )?;
        require(
            !column.not_null || column.default.is_some(),
            "NOT NULL needs a DEFAULT in a partial table, as a row's first event may lack it",
        )?;
    }
    Ok(())
}

/// Whether `value` has the type `ty`. This needs checking because a definition can come from
/// another server or a backup, without passing through our parser.
fn is_of(value: &Value, ty: &ColumnType) -> bool {
    use ColumnType as T;
    match (value, ty) {
        (Value::Null, _)
        | (Value::Boolean(_), T::Boolean)
        | (Value::Float(_), T::Real | T::Double)
        | (Value::Decimal(_), T::Decimal { .. })
        | (Value::Text(_), T::Text | T::Json | T::Jsonb | T::Numeric | T::Time | T::Interval)
        | (Value::Bytes(_), T::Bytea) => true,
        (Value::Bytes(bytes), T::Uuid) => bytes.len() == 16,
        (Value::Integer(_), _) => ty.is_integer() || ty.is_time(),
        (Value::List(items), T::Array(element)) => items.iter().all(|item| is_of(item, element)),
        _ => false,
    }
}

fn check_type(ty: &ColumnType) -> Result<()> {
    match ty {
        ColumnType::Decimal { precision, scale } => require(
            (1..=38).contains(precision) && scale <= precision,
            "DECIMAL(p,s) needs p from 1 to 38 and s from 0 to p",
        ),
        ColumnType::Array(element) => {
            require(!matches!(**element, ColumnType::Array(_)), "arrays have one dimension")?;
            check_type(element)
        }
        _ => Ok(()),
    }
}
