//! The text form of arrays: `{1,2}` or `{{"a b",NULL},{c,d}}`. As in all other input, `[1, 2]` is
//! accepted too.

use keelstore_core::{ColumnType, Error, Result};
use keelstore_formats::Raw;
use keelstore_formats::postgres::array_text;

use super::build;
use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::{self, as_input, unreadable};
use crate::postgres_semantics::types::{Datum, Type, check_size};

/// The maximum number of dimensions, which is the same as in PostgreSQL.
const DIMENSIONS_MAX: usize = 6;

/// Counts the dimensions of an array literal, because the type's name does not specify them.
pub(crate) fn dimensions_in_text(text: &str) -> usize {
    let opening = text.chars().filter(|letter| !letter.is_whitespace()).take_while(|&it| it == '{');
    opening.count().clamp(1, DIMENSIONS_MAX)
}

/// Parses one element. The inner `None` means NULL, and the outer `None` a syntax error.
fn element(rest: &mut &str) -> Option<Option<String>> {
    let (mut item, mut kept, mut is_quoted, mut is_plain) = (String::new(), 0, false, true);
    let mut letters = rest.chars();
    loop {
        let before = letters.as_str();
        match letters.next()? {
            '"' => (is_quoted, is_plain) = (!is_quoted, false),
            '\\' => {
                item.push(letters.next()?);
                (kept, is_plain) = (item.len(), false);
            }
            '{' if !is_quoted => return None,
            ',' | '}' if !is_quoted => {
                item.truncate(kept);
                *rest = before;
                let is_null = is_plain && item.eq_ignore_ascii_case("null");
                return (!is_plain || !item.is_empty()).then(|| (!is_null).then_some(item));
            }
            letter => {
                item.push(letter);
                if is_quoted || !letter.is_ascii_whitespace() {
                    kept = item.len();
                }
            }
        }
    }
}

/// Parses an array literal, and leaves its elements as text.
fn read(rest: &mut &str, ty: &Type) -> Option<Datum<'static>> {
    let Type::Array(inner) = ty else { return element(rest).map(Datum::from) };
    let mut items = Vec::new();
    *rest = rest.strip_prefix('{')?.trim_ascii_start();
    while !rest.starts_with('}') {
        if !items.is_empty() {
            *rest = rest.strip_prefix(',')?.trim_ascii_start();
        }
        items.push(read(rest, inner)?);
    }
    *rest = rest[1..].trim_ascii_start();
    build(&items, ty).ok().map(Datum::into_owned)
}

pub(in crate::postgres_semantics::functions) fn from_text(
    text: &str,
    ty: &Type,
    context: &Context,
) -> Result<Datum<'static>> {
    let mut rest = text.trim_ascii();
    let texts = ty.map_leaves(&|_| Type::Text);
    let items = match rest.as_bytes().first() {
        Some(b'[') if rest.contains("]=") => {
            return Err(Error::unsupported("an array with bounds of its own is not supported"));
        }
        Some(b'[') if ty.dimensions() == 1 => {
            let element =
                if ty.innermost().is_json() { ColumnType::Json } else { ColumnType::Text };
            as_input(&Raw::Text(rest.into()), &ColumnType::Array(Box::new(element)))?
        }
        _ => read(&mut rest, &texts)
            .filter(|_| rest.is_empty())
            .ok_or_else(|| unreadable(text, ty))?,
    };
    cast::cast(&items, &texts, ty, context).map(Datum::into_owned)
}

pub(in crate::postgres_semantics::functions) fn to_text(
    items: &[Datum],
    element: &Type,
    context: &Context,
) -> Result<String> {
    let texts = items
        .iter()
        .map(|item| item.given().map(|it| cast::to_text(it, element, context)).transpose());
    let texts = texts.collect::<Result<Vec<_>>>()?;
    check_size(2 * texts.iter().flatten().map(|text| text.len()).sum::<usize>())?;
    Ok(match element {
        Type::Array(_) => {
            let inner: Vec<_> =
                texts.into_iter().map(|text| text.unwrap_or("NULL".into())).collect();
            format!("{{{}}}", inner.join(","))
        }
        _ => array_text(texts),
    })
}
