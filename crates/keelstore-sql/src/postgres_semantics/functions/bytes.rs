//! BYTEA functions and hash functions.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keelstore_core::{ColumnBuilder, Error, Result, Sketch, SqlState, Value};

use super::cast::unreadable;
use super::text::chosen;
use super::{Call, Registry};
use crate::common::error::invalid_argument;
use crate::postgres_semantics::types::{Datum, Type, array_of, check_size};

/// Parses BYTEA text. It is either `\x` followed by hexadecimal digits, or the escape format, in
/// which `\\` is a backslash and `\123` is an octal byte.
pub(super) fn from_text(text: &str) -> Result<Vec<u8>> {
    text.strip_prefix("\\x").map_or_else(|| unescaped(text), from_hex)
}

fn from_hex(digits: &str) -> Result<Vec<u8>> {
    hex::decode(digits.split_ascii_whitespace().collect::<String>())
        .map_err(|error| invalid_argument(format!("the hexadecimal digits are not valid: {error}")))
}

fn unescaped(text: &str) -> Result<Vec<u8>> {
    let (mut rest, mut bytes) = (text, Vec::new());
    while let Some((plain, escaped)) = rest.split_once('\\') {
        let octal =
            || u8::from_str_radix(escaped.get(..3).filter(|it| !it.starts_with('+'))?, 8).ok();
        let (byte, taken) = match escaped.starts_with('\\') {
            true => (b'\\', 1),
            false => (octal().ok_or_else(|| unreadable(text, &Type::Bytea))?, 3),
        };
        bytes.extend(plain.bytes().chain([byte]));
        rest = &escaped[taken..];
    }
    Ok([&bytes, rest.as_bytes()].concat())
}

fn unknown_format(name: &str) -> Error {
    invalid_argument(format!("the format {name:?} is none of base64, hex and escape"))
}

fn encode(bytes: &[u8], format: &str) -> Result<String> {
    check_size(2 * bytes.len())?;
    Ok(match format.to_ascii_lowercase().as_str() {
        "hex" => hex::encode(bytes),
        // Each line has 76 characters, which encode 57 bytes.
        "base64" => bytes
            .chunks(57)
            .map(|line| BASE64_STANDARD.encode(line) + if line.len() == 57 { "\n" } else { "" })
            .collect(),
        "escape" => {
            let each = |&byte: &u8| match byte {
                0 | 128.. => format!("\\{byte:03o}"),
                b'\\' => "\\\\".to_owned(),
                _ => char::from(byte).to_string(),
            };
            bytes.iter().map(each).collect()
        }
        other => return Err(unknown_format(other)),
    })
}

fn decode(text: &str, format: &str) -> Result<Vec<u8>> {
    match format.to_ascii_lowercase().as_str() {
        "hex" => from_hex(text),
        "base64" => {
            let bare: String =
                text.trim_ascii().trim_end_matches('=').split_ascii_whitespace().collect();
            let decoded = base64::prelude::BASE64_STANDARD_NO_PAD.decode(bare);
            decoded.map_err(|error| invalid_argument(format!("the base64 is not valid: {error}")))
        }
        "escape" => unescaped(text),
        other => Err(unknown_format(other)),
    }
}

fn check_utf8(encoding: &str) -> Result<()> {
    match encoding.replace('-', "").eq_ignore_ascii_case("utf8") {
        true => Ok(()),
        false => Err(Error::unsupported(format!(
            "the encoding {encoding:?} is not supported, only UTF8"
        ))),
    }
}

fn sketch_of(call: &Call, value: &Datum) -> Result<Datum<'static>> {
    let Some(stored) = call.args[0].column_type() else {
        let cause = format!("hll takes one value of a column's type, not {}", call.args[0]);
        return Err(SqlState::UndefinedFunction.error(cause));
    };
    let array = array_of(&call.args[0], [value.borrowed()])?;
    let array = ColumnBuilder::collect(&stored, [Value::at(&array, 0)]);
    Ok(Sketch::of(&Value::at(&array, 0)).to_bytes().into())
}

pub(crate) fn parse_sketch(bytes: &[u8]) -> Result<Sketch> {
    Sketch::parse(bytes)
        .map_err(|cause| invalid_argument(format!("a function's argument: {cause}")))
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("Bytes and sketches");
    r.add("||(bytea, bytea) -> bytea", "Joins.", |_, a| {
        check_size(a[0].bytes().len() + a[1].bytes().len())?;
        Ok([a[0].bytes(), a[1].bytes()].concat().into())
    });
    r.add("length octet_length(bytea) -> int", "The number of bytes.", |_, a| Ok(a[0].bytes().len().into())).total();
    r.add("substring substr(bytea, start int) -> bytea; substring substr(bytea, start int, length int) -> bytea",
        "Some of the bytes.", |_, a| {
        let (bytes, range) = (a[0].bytes(), chosen(a[1].int(), a.get(2).map(Datum::int))?);
        Ok(bytes.get(range.start as usize..bytes.len().min(range.end as usize)).unwrap_or_default().into())
    });
    r.add("get_byte(bytea, int) -> int", "One byte, counted from 0.", |_, a| {
        let byte = usize::try_from(a[1].int()).ok().and_then(|index| a[0].bytes().get(index));
        let missing = || SqlState::ArraySubscriptError.error(format!("there is no byte {}", a[1].int()));
        Ok(i64::from(*byte.ok_or_else(missing)?).into())
    });
    r.add("encode(bytea, format text) -> text", "As `base64`, `hex` or `escape`.",
        |_, a| Ok(encode(a[0].bytes(), a[1].text())?.into()));
    r.add("encode(text, text) -> text", "", |_, a| Ok(encode(a[0].text().as_bytes(), a[1].text())?.into())).extension_for(crate::postgres_semantics::types::Type::Text);
    r.add("decode(text, format text) -> bytea", "The reverse.", |_, a| Ok(decode(a[0].text(), a[1].text())?.into()));
    r.add("convert_to(text, encoding text) -> bytea", "The bytes of a text in `UTF8`.",
        |_, a| check_utf8(a[1].text()).map(|()| a[0].text().as_bytes().into()));
    r.add("convert_from(bytea, encoding text) -> text", "The reverse.", |_, a| {
        check_utf8(a[1].text())?;
        let text = str::from_utf8(a[0].bytes());
        Ok(text.map_err(|_| SqlState::CharacterNotInRepertoire.error("the bytes are not UTF-8"))?.into())
    });
    r.add("hll(anynonarray) -> bytea", "The [sketch](sql.md#distinct-counts) of one value.", |c, a| sketch_of(c, &a[0]));
    r.add("hll_count(bytea) -> int8", "A sketch's estimate.", |_, a| Ok(parse_sketch(a[0].bytes())?.count().into()));
}
