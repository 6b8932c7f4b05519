//! Text functions. Positions count characters, starting at 1.

mod format;
mod like;
mod number_format;
mod regexp;
mod regexp_syntax;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array};
use keelstore_core::{Error, Result, SqlState};

use super::cast::to_text;
use super::{Call, Operand, Registry};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::types::{Datum, Type, check_size};

fn characters(text: &str) -> i64 {
    text.chars().count() as i64
}

/// Splits `text` after its first `count` characters.
fn split(text: &str, count: i64) -> (&str, &str) {
    text.split_at(text.char_indices().nth(count.max(0) as usize).map_or(text.len(), |(at, _)| at))
}

/// Returns the zero-based range that `substring`'s start and length select.
pub(super) fn chosen(start: i64, length: Option<i64>) -> Result<Range<i64>> {
    match length {
        Some(..0) => {
            Err(SqlState::SubstringError.error("a substring's length must not be negative"))
        }
        _ => Ok((start - 1).max(0)..length.map_or(i64::MAX, |length| start - 1 + length).max(0)),
    }
}

fn substring<'a>(args: &'a [Datum]) -> Result<Datum<'a>> {
    let range = chosen(args[1].int(), args.get(2).map(Datum::int))?;
    Ok(split(split(args[0].text(), range.start).1, range.end - range.start).0.into())
}

fn overlay(args: &[Datum]) -> Result<Datum<'static>> {
    let (text, new, start) = (args[0].text(), args[1].text(), args[2].int());
    let length = args.get(3).map_or_else(|| characters(new), Datum::int);
    let before = split(text, chosen(1, Some(start - 1))?.end).0;
    Ok([before, new, split(text, start - 1 + length).1].concat().into())
}

fn pad(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (length, fill) = (args[1].int().max(0), args[2].text());
    check_size(length as usize * fill.len().min(4))?;
    let kept = split(args[0].text(), length).0;
    let padding: String = fill.chars().cycle().take((length - characters(kept)) as usize).collect();
    Ok(if call.function.name == "lpad" { padding + kept } else { kept.to_owned() + &padding }
        .into())
}

/// Changes the case of a character. As in PostgreSQL, one character never expands to several.
pub(super) fn with_case(letter: char, is_upper: bool) -> char {
    match is_upper {
        true if letter.to_uppercase().len() == 1 => letter.to_uppercase().next(),
        true => None,
        false => letter.to_lowercase().next(),
    }
    .unwrap_or(letter)
}

fn recased(text: &str, is_upper: bool) -> String {
    match (text.is_ascii(), is_upper) {
        (true, true) => text.to_ascii_uppercase(),
        (true, false) => text.to_ascii_lowercase(),
        _ => text.chars().map(|letter| with_case(letter, is_upper)).collect(),
    }
}

fn initcap(text: &str) -> String {
    let mut is_in_word = false;
    let each = |c: char| with_case(c, !std::mem::replace(&mut is_in_word, c.is_alphanumeric()));
    text.chars().map(each).collect()
}

fn replace<'a>(text: &'a str, from: &str, to: &str) -> Result<Datum<'a>> {
    if from.is_empty() {
        return Ok(text.into());
    } else if to.len() > from.len() {
        check_size(text.matches(from).count().saturating_mul(to.len()))?;
    }
    Ok(text.replace(from, to).into())
}

fn translate(text: &str, from: &str, to: &str) -> String {
    let mut pairs: Vec<_> =
        from.chars().zip(to.chars().map(Some).chain(std::iter::repeat(None))).collect();
    pairs.sort_by_key(|pair| pair.0);
    let each = |letter: char| match pairs.get(pairs.partition_point(|pair| pair.0 < letter)) {
        Some(&(own, replacement)) if own == letter => replacement,
        _ => Some(letter),
    };
    text.chars().filter_map(each).collect()
}

fn split_part<'a>(text: &'a str, separator: &str, field: i64) -> Result<Datum<'a>> {
    let found = match field {
        0 => return Err(invalid_argument("the position of a field must not be zero")),
        _ if separator.is_empty() => (field.abs() == 1).then_some(text),
        1.. => text.split(separator).nth(field as usize - 1),
        _ => {
            let from_start = text.split(separator).count().checked_sub(-field as usize);
            from_start.and_then(|nth| text.split(separator).nth(nth))
        }
    };
    Ok(found.unwrap_or_default().into())
}

fn string_to_array<'a>(args: &'a [Datum]) -> Result<Datum<'a>> {
    let Some(text) = args[0].given().map(Datum::text) else { return Ok(Datum::Null) };
    let null = args.get(2).and_then(Datum::given).map(Datum::text);
    let list = |items: &mut dyn Iterator<Item = &'a str>| {
        let item = |(count, item): (usize, &'a str)| {
            check_size(count * size_of::<Datum>())
                .map(|()| Some(item).filter(|item| Some(*item) != null))
        };
        items.enumerate().map(item).collect()
    };
    match args[1].given().map(Datum::text) {
        _ if text.is_empty() => Ok(Datum::List(Vec::new())),
        None => list(&mut text.split_inclusive(|_| true)),
        Some("") => list(&mut [text].into_iter()),
        Some(separator) => list(&mut text.split(separator)),
    }
}

/// Joins the text of the non-NULL values with `separator`.
pub(super) fn joined<'a>(
    call: &Call,
    values: impl Iterator<Item = (&'a Datum<'a>, &'a Type)>,
    separator: &str,
) -> Result<Datum<'static>> {
    let mut all = String::new();
    for (index, (value, ty)) in values.filter(|(value, _)| !value.is_null()).enumerate() {
        all.push_str(if index > 0 { separator } else { "" });
        all.push_str(&to_text(value, ty, &call.context)?);
        check_size(all.len())?;
    }
    Ok(all.into())
}

fn concatenate(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let text =
        |nth: usize| super::cast::cast(&args[nth], &call.args[nth], &Type::Text, &call.context);
    let (left, right) = (text(0)?, text(1)?);
    check_size(left.text().len() + right.text().len())?;
    Ok([left.text(), right.text()].concat().into())
}

fn chr(code: i64) -> Result<Datum<'static>> {
    let letter = u32::try_from(code).ok().filter(|&code| code > 0).and_then(char::from_u32);
    let refusal = || Error::past_limit(format!("no text has the character {code}"));
    Ok(letter.ok_or_else(refusal)?.to_string().into())
}

fn lengths(_: &Call, operands: &[Operand]) -> Option<ArrayRef> {
    let texts = operands[0].array.as_string_view().iter();
    Some(Arc::new(texts.map(|text| text.map(|it| characters(it) as i32)).collect::<Int32Array>()))
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Text");
    r.add("||(text, text) -> text; ||(text, anynonarray) -> text; ||(anynonarray, text) -> text", "Joins.",
        |c, a| concatenate(c, a));
    r.add("concat(variadic any) -> text", "Joins the values that are not NULL.",
        |c, a| joined(c, a.iter().zip(&c.args), "")).takes_nulls();
    r.add("concat_ws(separator text, variadic any) -> text", "Likewise, with a separator.", |c, a| {
        a[0].given().map_or(Ok(Datum::Null), |it| joined(c, a.iter().zip(&c.args).skip(1), it.text()))
    }).takes_nulls();
    r.add("length char_length character_length(text) -> int", "The number of characters.",
        |_, a| Ok(characters(a[0].text()).into())).kernel(lengths).total();
    r.add("octet_length(T) -> int for text, bpchar", "The number of bytes.", |_, a| Ok(a[0].text().len().into())).total();
    r.add("bit_length(text) -> int", "The number of bits.", |_, a| Ok((8 * a[0].text().len()).into()));
    r.add("lower(text) -> text", "In lower case.", |_, a| Ok(recased(a[0].text(), false).into())).total();
    r.add("upper(text) -> text", "In upper case.", |_, a| Ok(recased(a[0].text(), true).into())).total();
    r.add("initcap(text) -> text", "With a capital for each word.", |_, a| Ok(initcap(a[0].text()).into())).total();
    r.add("substring substr(text, start int) -> text; substring substr(text, start int, length int) -> text",
        "Also written `substring(text FROM start FOR length)`.", |_, a| substring(a));
    r.add("left(text, int) -> text", "The first characters; for a negative count, all but the last.", |_, a| {
        let (text, count) = (a[0].text(), a[1].int());
        Ok(split(text, if count < 0 { characters(text) + count } else { count }).0.into())
    }).total();
    r.add("right(text, int) -> text", "Likewise from the end.", |_, a| {
        let (text, count) = (a[0].text(), a[1].int());
        Ok(split(text, if count < 0 { -count } else { characters(text) - count }).1.into())
    }).total();
    r.add("strpos(text, part text) -> int", "Where a part starts, or 0. Also written `position(part IN text)`.", |_, a| {
        Ok(a[0].text().find(a[1].text()).map_or(0, |at| characters(&a[0].text()[..at]) + 1).into())
    }).total();
    r.add("starts_with ^@(text, prefix text) -> bool", "Whether it starts so.",
        |_, a| Ok(a[0].text().starts_with(a[1].text()).into())).total();
    r.add("btrim ltrim rtrim(text, characters text = ' ') -> text",
        "Without those characters at its ends. Also written `trim(BOTH characters FROM text)`.", |c, a| {
        let (text, is_listed) = (a[0].text(), |letter| a[1].text().contains(letter));
        Ok(match c.function.name {
            "ltrim" => text.trim_start_matches(is_listed),
            "rtrim" => text.trim_end_matches(is_listed),
            _ => text.trim_matches(is_listed),
        }.into())
    }).total();
    r.add("lpad rpad(text, length int, fill text = ' ') -> text", "Filled or cut to a length.", |c, a| pad(c, a));
    r.add("overlay(text, new text, start int) -> text; overlay(text, new text, start int, length int) -> text",
        "Written `overlay(text PLACING new FROM start FOR length)`.", |_, a| overlay(a));
    r.add("replace(text, from text, to text) -> text", "Replaces every occurrence.",
        |_, a| replace(a[0].text(), a[1].text(), a[2].text()));
    r.add("translate(text, from text, to text) -> text", "Replaces character by character.",
        |_, a| Ok(translate(a[0].text(), a[1].text(), a[2].text()).into()));
    r.add("repeat(text, int) -> text", "So many times.", |_, a| {
        let count = a[1].int().max(0) as usize;
        check_size(a[0].text().len() * count).map(|()| a[0].text().repeat(count).into())
    });
    r.add("reverse(text) -> text", "Backwards.", |_, a| Ok(a[0].text().chars().rev().collect::<String>().into()));
    r.add("split_part(text, separator text, int) -> text", "One field; a negative number counts from the end.",
        |_, a| split_part(a[0].text(), a[1].text(), a[2].int()));
    r.add("string_to_array(text, separator text) -> text[]; string_to_array(text, separator text, null text) -> text[]; \
        string_to_table(text, separator text) -> setof text; string_to_table(text, separator text, null text) -> setof text",
        "All fields.", |_, a| string_to_array(a)).takes_nulls();
    r.add("ascii(text) -> int", "The code of the first character.",
        |_, a| Ok(i64::from(a[0].text().chars().next().map_or(0, u32::from)).into())).total();
    r.add("chr(int) -> text", "The character of a code.", |_, a| chr(a[0].int()));
    r.add("to_hex(T) -> text for int4, int8", "In hexadecimal.", |c, a| Ok(match c.args[0] {
        Type::Int => format!("{:x}", a[0].int() as i32),
        _ => format!("{:x}", a[0].int()),
    }.into()));
    format::register(r);
    number_format::register(r);
    r.section("Patterns");
    like::register(r);
    regexp::register(r);
}
