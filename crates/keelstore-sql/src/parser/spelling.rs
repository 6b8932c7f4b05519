//! Writes names and defaults as SQL that parses back to them.

use std::time::Duration;

use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_catalog::{Objects, PUBLIC};
use keelstore_core::{Column, ColumnBuilder, ColumnDefault, ColumnType, Modifier, Result, Value};
use keelstore_formats::Shown;

pub(crate) fn show_name(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let is_reserved = ["primary", "constraint", "if", "like", "only"].contains(&name)
        || matches!(Token::make_keyword(name), Token::Word(word)
            if [RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS].iter().any(|list| list.contains(&word.keyword)));
    if is_plain && !is_reserved {
        name.to_owned()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}

/// Writes a stored name, with its schema unless that is `public`.
pub(crate) fn show_stored_name(objects: &Objects, name: &str) -> String {
    match objects.split(name) {
        (PUBLIC, own) => show_name(own),
        (schema, own) => format!("{}.{}", show_name(schema), show_name(own)),
    }
}

pub(crate) fn show_type(objects: &Objects, column: &Column) -> String {
    let scalar = match &column.modifier {
        None => return column.ty.to_string(),
        Some(Modifier::Varchar(length)) => format!("VARCHAR({length})"),
        Some(Modifier::Char(length)) => format!("CHAR({length})"),
        Some(Modifier::Precision(places)) => format!("{}({places})", column.ty.scalar()),
        Some(Modifier::Enum(own)) => show_stored_name(objects, &own.name),
    };
    if column.ty == *column.ty.scalar() { scalar } else { scalar + "[]" }
}

pub(crate) fn show_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn literal(value: &Value, ty: &ColumnType) -> Result<String> {
    let text =
        Shown::of_field(&ty.field(""), &ColumnBuilder::collect(ty, [value.clone()]))?.text(0)?;
    let is_bare = match value {
        Value::Float(float) => float.is_finite(),
        _ => {
            ty.is_number() && text.ends_with(|last: char| last.is_ascii_digit())
                || *ty == ColumnType::Boolean
        }
    };
    Ok(if is_bare { text } else { show_text(&text) })
}

/// Returns a column's DEFAULT as SQL text. A serial column has none.
pub(crate) fn show_default(column: &Column) -> Result<Option<String>> {
    Ok(match &column.default {
        None | Some(ColumnDefault::Serial(_)) => None,
        Some(ColumnDefault::Expression(text)) => Some(text.clone()),
        Some(ColumnDefault::Now) => Some("now()".to_owned()),
        Some(ColumnDefault::Constant(value)) => Some(literal(value, &column.ty)?),
    })
}

/// Formats a duration in a single unit, if one divides it exactly. `humantime` would write 90 days
/// using months of 30.44 days.
pub(crate) fn show_duration(span: Duration) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second")];
    let fits = |(seconds, _): &(u64, _)| {
        span.subsec_nanos() == 0 && span.as_secs().is_multiple_of(*seconds)
    };
    match units.into_iter().find(fits).map(|(seconds, unit)| (span.as_secs() / seconds, unit)) {
        Some((1, unit)) => format!("1 {unit}"),
        Some((count, unit)) => format!("{count} {unit}s"),
        // Table options reject the unit `m` as ambiguous, so write `min`.
        None => humantime::format_duration(span).to_string().replace("m ", "min "),
    }
}
