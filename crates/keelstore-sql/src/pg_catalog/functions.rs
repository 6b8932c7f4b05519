//! What translated queries call besides SQLite's own functions. Each gives NULL for NULL.

use std::sync::Arc;

use keelstore_core::{ColumnType, Value as Cell};
use keelstore_formats::postgres::{TYPES, Type};
use keelstore_formats::{Epoch, Raw, convert};
use regex::Regex;
use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::{ToSql, ValueRef};
use serde_json::Value as Json;

use super::fill::Objects;
use crate::define::show_name;

type Answer<T> = Result<Option<T>, Box<dyn std::error::Error + Send + Sync>>;

const SERIES_MAX: i64 = 100_000;

pub(super) fn format_type(oid: i64, modifier: i64) -> Option<String> {
    let is_it = |ty: &Type| i64::from(ty.oid()) == oid;
    let (ty, array, _) = TYPES.iter().find(|(ty, array, _)| is_it(ty) || is_it(array))?;
    let name = match *ty {
        Type::BOOL => "boolean",
        Type::INT2 => "smallint",
        Type::INT4 => "integer",
        Type::INT8 => "bigint",
        Type::FLOAT4 => "real",
        Type::FLOAT8 => "double precision",
        Type::VARCHAR => "character varying",
        Type::BPCHAR => "character",
        Type::TIME => "time without time zone",
        Type::TIMESTAMP => "timestamp without time zone",
        Type::TIMESTAMPTZ => "timestamp with time zone",
        Type::NUMERIC if modifier >= 4 => {
            &format!("numeric({},{})", (modifier - 4) >> 16, (modifier - 4) & 0xffff)
        }
        _ => ty.name(),
    };
    Some(format!("{name}{}", if is_it(array) { "[]" } else { "" }))
}

fn type_named(name: &str) -> Option<u32> {
    let name = name.trim_start_matches("pg_catalog.").trim_matches('"').to_ascii_lowercase();
    let is_it =
        |ty: &&Type| ty.name() == name || format_type(ty.oid().into(), -1).as_ref() == Some(&name);
    TYPES.iter().flat_map(|(ty, array, _)| [ty, array]).find(is_it).map(Type::oid)
}

fn text(call: &Context, index: usize) -> String {
    match call.get_raw(index) {
        ValueRef::Text(text) | ValueRef::Blob(text) => String::from_utf8_lossy(text).into_owned(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Null => String::new(),
    }
}

/// An array in JSON or as PostgreSQL writes it, or a vector, as JSON.
fn items(text: String) -> Answer<String> {
    let item = |text: &str| text.parse::<i64>().map_or_else(|_| text.into(), Json::from);
    let texts = ColumnType::Array(Box::new(ColumnType::Text));
    let items: Json = match text.as_bytes().first() {
        Some(b'[') => return Ok(Some(text)),
        Some(b'{') => match convert(&Raw::Text(text.into()), &texts, Epoch::Millis)? {
            Cell::List(cells) => {
                let each =
                    |cell| if let Cell::Text(text) = cell { item(&text) } else { Json::Null };
                cells.into_iter().map(each).collect()
            }
            _ => Json::Null,
        },
        _ => text.split_whitespace().map(item).collect(),
    };
    Ok(Some(items.to_string()))
}

/// A pattern of LIKE as a regular expression.
fn like(pattern: &str, escape: Option<char>) -> String {
    let (mut out, mut chars) = (String::from("(?s)^"), pattern.chars());
    while let Some(char) = chars.next() {
        out += &match char {
            _ if Some(char) == escape => regex::escape(&chars.next().unwrap_or(char).to_string()),
            '%' => ".*".to_owned(),
            '_' => ".".to_owned(),
            _ => regex::escape(&char.to_string()),
        };
    }
    out + "$"
}

fn add<T: ToSql>(
    database: &Connection,
    name: &str,
    arguments: i32,
    function: impl Fn(&Context) -> Answer<T> + Send + 'static,
) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_DETERMINISTIC | FunctionFlags::SQLITE_INNOCUOUS;
    database.create_scalar_function(name, arguments, flags, move |call| {
        if (0..call.len()).any(|index| call.get_raw(index) == ValueRef::Null) {
            return Ok(None);
        }
        function(call).map_err(rusqlite::Error::UserFunctionError)
    })
}

pub(super) fn register(database: &Connection, objects: &Arc<Objects>) -> rusqlite::Result<()> {
    let number = |call: &Context, index| text(call, index).parse::<i64>();
    add(database, "_items", 1, |call| items(text(call, 0)))?;
    // That of a vector's first item is 0.
    add(database, "_first", 1, |call| Ok(Some(text(call, 0).starts_with(['[', '{']))))?;
    add(database, "_series", 2, move |call| match (number(call, 0)?, number(call, 1)?) {
        (first, last) if last.saturating_sub(first) > SERIES_MAX => {
            Err("the series is too long".into())
        }
        (first, last) => Ok(Some(Json::from_iter(first..=last).to_string())),
    })?;
    add(database, "_like", 2, |call| Ok(Some(like(&text(call, 0), text(call, 1).chars().next()))))?;
    add(database, "_matches", 2, |call| {
        let pattern = call.get_or_create_aux(1, |_| Regex::new(&text(call, 1)))?;
        Ok(Some(pattern.is_match(&text(call, 0))))
    })?;
    add(database, "_quote", 1, |call| Ok(Some(show_name(&text(call, 0)))))?;
    add(database, "_format_type", 2, move |call| {
        Ok(format_type(number(call, 0)?, number(call, 1)?))
    })?;
    add(database, "_type", 1, move |call| {
        Ok(number(call, 0).ok().or_else(|| type_named(&text(call, 0)).map(i64::from)))
    })?;
    let [a, b, c, d] = [(); 4].map(|()| objects.clone());
    add(database, "_name", 1, move |call| Ok(Some(a.name(number(call, 0)?))))?;
    add(database, "_is_visible", 1, move |call| Ok(b.is_visible(number(call, 0)?)))?;
    add(database, "_definition", 2, move |call| {
        let (oid, part) = (number(call, 0)?, usize::try_from(number(call, 1)?)?);
        Ok(c.0.read().get(&oid).and_then(|object| object.definitions.get(part).cloned()))
    })?;
    // The second argument says whether one that is missing is an error.
    add(database, "_object", 2, move |call| {
        match number(call, 0).ok().or_else(|| d.find(&text(call, 0))) {
            None if number(call, 1)? != 0 => {
                Err(format!("no such table: {}", text(call, 0)).into())
            }
            found => Ok(found),
        }
    })
}
