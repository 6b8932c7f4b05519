//! `format`, and the quoting of names and literals.

use keelstore_core::{Result, SqlState};

use crate::common::error::invalid_argument;
use crate::parser::show_name;
use crate::postgres_semantics::functions::cast::{cast, to_text};
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::{Datum, Type, check_size};

fn literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

fn number(rest: &mut &str) -> Option<usize> {
    let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    digits.parse().ok().inspect(|_| *rest = after)
}

/// Consumes an argument position such as `2$`, if one comes next.
fn position(rest: &mut &str) -> Option<usize> {
    let mut ahead = *rest;
    let found = number(&mut ahead)?;
    *rest = ahead.strip_prefix('$')?;
    Some(found)
}

fn take(rest: &mut &str, sign: char) -> bool {
    rest.strip_prefix(sign).map(|after| *rest = after).is_some()
}

/// Implements `format`. A specifier is `%[position$][-][width]type`, where the width can be `*` or
/// `*position$`.
fn format(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let Some(mut rest) = args[0].given().map(Datum::text) else { return Ok(Datum::Null) };
    let (mut out, mut last) = (String::new(), 0);
    let mut argument = |position: Option<usize>| {
        last = position.unwrap_or(last + 1);
        let value = args.get(last).filter(|_| last > 0);
        let value = value.ok_or_else(|| invalid_argument("format has too few arguments"))?;
        value.given().map(|value| to_text(value, &call.args[last], &call.context)).transpose()
    };
    while let Some((plain, specifier)) = rest.split_once('%') {
        out.push_str(plain);
        rest = specifier;
        if take(&mut rest, '%') {
            out.push('%');
            continue;
        }
        let (own, is_left) = (position(&mut rest), take(&mut rest, '-'));
        let width: i32 = match take(&mut rest, '*') {
            true => argument(position(&mut rest))?.map_or(Some(0), |text| text.parse().ok()),
            false => number(&mut rest).unwrap_or(0).try_into().ok(),
        }
        .ok_or_else(|| invalid_argument("a width in format must be an integer"))?;
        let text = match (rest.chars().next(), argument(own)) {
            (Some('s'), value) => value?.unwrap_or_default().into_owned(),
            (Some('L'), value) => value?.map_or("NULL".to_owned(), |text| literal(&text)),
            (Some('I'), value) => show_name(&value?.ok_or_else(|| {
                SqlState::NullValueNotAllowed.error("NULL cannot be formatted as a name")
            })?),
            _ => return Err(invalid_argument("format takes %s, %I, %L and %%")),
        };
        check_size(out.len() + text.len() + width.unsigned_abs() as usize)?;
        let padding =
            " ".repeat((width.unsigned_abs() as usize).saturating_sub(text.chars().count()));
        out.extend(if is_left || width < 0 { [text, padding] } else { [padding, text] });
        rest = &rest[1..];
    }
    Ok((out + rest).into())
}

fn quote(call: &Call, value: &Datum) -> Result<Datum<'static>> {
    Ok(match cast(value, &call.args[0], &Type::Text, &call.context)? {
        Datum::Text(text) => literal(&text).into(),
        _ => "NULL".into(),
    })
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("format(text) -> text; format(text, variadic any) -> text",
        "Fills in `%s`, `%I` for a name and `%L` for a literal.", |c, a| format(c, a)).takes_nulls();
    r.add("quote_ident(text) -> text", "As a name in SQL.", |_, a| Ok(show_name(a[0].text()).into()));
    r.add("quote_literal(any) -> text", "As a literal in SQL.", |c, a| quote(c, &a[0]));
    r.add("quote_nullable(any) -> text", "Likewise, with `NULL` for NULL.", |c, a| quote(c, &a[0])).takes_nulls();
}
