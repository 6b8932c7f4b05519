//! Functions that read and search JSON. `build` creates JSON, and `edit` modifies it.
//!
//! Both JSON and JSONB are stored as text. A JSONB function also accepts JSON without a cast, reads
//! it with JSONB's semantics (`Node::by_value`), and returns normalized text.

mod build;
mod edit;

use keelstore_core::Result;

use super::{Call, Registry};
use crate::postgres_semantics::types::json::{Members, Node, member, normalized, number};
use crate::postgres_semantics::types::{Datum, Type};

/// Parses a JSON scalar as the input of a cast to a number or a boolean.
pub(super) fn scalar(text: &str, to: &Type) -> Result<Datum<'static>> {
    match Node::as_written(text)? {
        Node::Bool(value) if *to == Type::Boolean => Ok(value.into()),
        Node::Number(digits) if *to != Type::Boolean => Ok(number(digits)?.into()),
        other => Err(other.wrong_kind(to)),
    }
}

/// Whether the call is of a JSONB function.
fn is_by_value(call: &Call) -> bool {
    call.function.params[0].shape == super::Shape::Is(Type::Jsonb)
}

fn read<'a>(call: &Call, text: &'a str) -> Result<Node<'a>> {
    if is_by_value(call) { Node::by_value(text) } else { Node::as_written(text) }
}

/// Converts `json`, a fragment of the first argument, to the type `ty`. As text, a string loses its
/// quotes.
fn part(call: &Call, json: &str, ty: &Type) -> Result<Datum<'static>> {
    Ok(match json.as_bytes()[0] {
        b'n' if *ty == Type::Text => Datum::Null,
        b'"' if *ty == Type::Text && !json.contains('\\') => {
            json[1..json.len() - 1].to_owned().into()
        }
        b'"' if *ty == Type::Text => match Node::as_written(json)? {
            Node::String(text) => text.into(),
            other => return Err(other.wrong_kind("a string")),
        },
        _ if is_by_value(call) && call.args[0] == Type::Json => normalized(json)?.into(),
        _ => json.to_owned().into(),
    })
}

/// Resolves an array index, if it is in range. A negative index counts from the end.
fn index_in(length: usize, index: i64) -> Option<usize> {
    usize::try_from(if index < 0 { index + length as i64 } else { index })
        .ok()
        .filter(|&it| it < length)
}

fn item(text: &str, index: i64) -> Result<Option<&str>> {
    let Node::Array(mut items) = Node::as_written(text)? else { return Ok(None) };
    Ok(index_in(items.len(), index).and_then(|index| match items.swap_remove(index) {
        std::borrow::Cow::Borrowed(item) => Some(item),
        _ => None,
    }))
}

/// Follows `steps` into a JSON value. With `is_path`, a text step can be an array index, which is
/// allowed everywhere except after `->`.
fn descend(call: &Call, text: &str, steps: &[Datum], is_path: bool) -> Result<Datum<'static>> {
    let mut current = Some(text.trim_ascii());
    for step in steps {
        current = match (current, step) {
            (Some(text), Datum::Int(index)) => item(text, *index)?,
            (Some(text), Datum::Text(name)) => match name.trim_ascii().parse() {
                Ok(index) if is_path && text.starts_with('[') => item(text, index)?,
                _ => member(text, name)?,
            },
            _ => None,
        };
    }
    current.map_or(Ok(Datum::Null), |json| part(call, json, &call.result))
}

fn contains(all: &str, wanted: &str, is_top: bool) -> Result<bool> {
    match (Node::by_value(all)?, Node::by_value(wanted)?) {
        (Node::Object(all), Node::Object(wanted)) => {
            for (name, value) in wanted {
                let own = all.binary_search_by(|it| (it.0.len(), &it.0).cmp(&(name.len(), &name)));
                if !own.map_or(Ok(false), |at| contains(&all[at].1, &value, false))? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        (Node::Array(all), Node::Array(wanted)) => {
            wanted.iter().try_fold(true, |has, wanted| Ok(has && any_contains(&all, wanted)?))
        }
        (Node::Array(all), scalar) if is_top && scalar.is_scalar() => any_contains(&all, wanted),
        (Node::Number(a), Node::Number(b)) => Ok(number(a)? == number(b)?),
        (a, b) => Ok(a.is_scalar() && b.is_scalar() && a.write(("", "")) == b.write(("", ""))),
    }
}

fn any_contains(items: &[std::borrow::Cow<str>], wanted: &str) -> Result<bool> {
    items.iter().try_fold(false, |has, item| Ok(has || contains(item, wanted, false)?))
}

/// Returns an object's keys, or else the strings at the top level of the value.
fn names(text: &str) -> Result<Vec<String>> {
    let string = |node| if let Node::String(text) = node { Some(text) } else { None };
    Ok(match Node::as_written(text)? {
        Node::Object(members) => members.into_iter().map(|(name, _)| name).collect(),
        Node::Array(items) => {
            let nodes = items.iter().map(|item| Node::as_written(item).map(string));
            nodes.filter_map(Result::transpose).collect::<Result<_>>()?
        }
        other => string(other).into_iter().collect(),
    })
}

fn has_names(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let names = names(args[0].text())?;
    let wanted = if let Datum::List(all) = &args[1] { &all[..] } else { &args[1..] };
    let mut found =
        wanted.iter().filter_map(Datum::given).map(|it| names.iter().any(|own| own == it.text()));
    Ok(if call.function.name == "?&" { found.all(|has| has) } else { found.any(|has| has) }.into())
}

fn members<'a>(call: &Call, text: &'a str) -> Result<Members<'a>> {
    match read(call, text)? {
        Node::Object(members) => Ok(members),
        other => Err(other.wrong_kind("an object")),
    }
}

fn items(text: &str) -> Result<Vec<std::borrow::Cow<'_, str>>> {
    match Node::as_written(text)? {
        Node::Array(items) => Ok(items),
        other => Err(other.wrong_kind("an array")),
    }
}

fn each(call: &Call, text: &str) -> Result<Datum<'static>> {
    let ty = &call.result.innermost().fields()[1].1;
    let row = |(name, value): (String, std::borrow::Cow<str>)| {
        Ok(Datum::List(vec![name.into(), part(call, &value, ty)?]))
    };
    members(call, text)?.into_iter().map(row).collect()
}

fn pretty(text: &str, depth: usize) -> Result<String> {
    let node = Node::as_written(text)?.map(|value| pretty(value, depth + 1))?;
    let (outer, inner) =
        (format!("\n{}", "    ".repeat(depth)), format!("\n{}", "    ".repeat(depth + 1)));
    let text = node.write((&format!(",{inner}"), ": "));
    Ok(match text.len() {
        _ if node.is_scalar() => text,
        2 => [&text[..1], &outer, &text[1..]].concat(),
        end => [&text[..1], &inner, &text[1..end - 1], &outer, &text[end - 1..]].concat(),
    })
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.section("JSON");
    r.add("->(T, text) -> T for json, jsonb; ->(T, int) -> T for json, jsonb",
        "A member or an element. Also written `value['name']`.", |c, a| descend(c, a[0].text(), &a[1..], false));
    r.add("->>(T, text) -> text for json, jsonb; ->>(T, int) -> text for json, jsonb", "Likewise, as text.",
        |c, a| descend(c, a[0].text(), &a[1..], false));
    r.add("#>(T, text[]) -> T for json, jsonb; #>>(T, text[]) -> text for json, jsonb", "The value at a path.",
        |c, a| descend(c, a[0].text(), a[1].list(), true));
    r.add("json_extract_path(json, variadic text) -> json; jsonb_extract_path(jsonb, variadic text) -> jsonb; \
        json_extract_path_text(json, variadic text) -> text; jsonb_extract_path_text(jsonb, variadic text) -> text",
        "Likewise.", |c, a| descend(c, a[0].text(), &a[1..], true));
    r.add("@>(jsonb, jsonb) -> bool", "Whether the first contains the second.",
        |_, a| Ok(contains(a[0].text(), a[1].text(), true)?.into()));
    r.add("<@(jsonb, jsonb) -> bool", "The reverse.", |_, a| Ok(contains(a[1].text(), a[0].text(), true)?.into()));
    r.add("? jsonb_exists(jsonb, text) -> bool; ?| ?&(jsonb, text[]) -> bool",
        "Whether it has a name or a string at its top: that one, any of those, or all.", |c, a| has_names(c, a));
    r.add("json_typeof(json) -> text; jsonb_typeof(jsonb) -> text", "The kind of value.",
        |_, a| Ok(Node::as_written(a[0].text())?.kind().into()));
    r.add("json_array_length(json) -> int; jsonb_array_length(jsonb) -> int", "The number of elements.",
        |_, a| Ok(items(a[0].text())?.len().into()));
    r.add("json_object_keys(json) -> setof text; jsonb_object_keys(jsonb) -> setof text", "A row for each name.",
        |c, a| Ok(members(c, a[0].text())?.into_iter().map(|(name, _)| name).collect()));
    r.add("json_each(json) -> table(key text, value json); jsonb_each(jsonb) -> table(key text, value jsonb); \
        json_each_text(json) -> table(key text, value text); jsonb_each_text(jsonb) -> table(key text, value text)",
        "A row for each member.", |c, a| each(c, a[0].text()));
    r.add("json_array_elements(json) -> table(value json); jsonb_array_elements(jsonb) -> table(value jsonb); \
        json_array_elements_text(json) -> table(value text); jsonb_array_elements_text(jsonb) -> table(value text)",
        "A row for each element.",
        |c, a| items(a[0].text())?.iter().map(|item| part(c, item, c.result.innermost())).collect());
    r.add("jsonb_pretty(jsonb) -> text", "With indentation.", |_, a| Ok(pretty(&normalized(a[0].text())?, 0)?.into()));
    build::register(r);
    edit::register(r);
}
