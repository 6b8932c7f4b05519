//! Builds JSON from other values, and rows from JSON. Plain JSON has the same spacing as the output
//! of PostgreSQL's function of the same name.

use keelstore_core::{Result, SqlState};

use crate::common::error::invalid_argument;
use crate::postgres_semantics::functions::cast::{from_text, to_text};
use crate::postgres_semantics::functions::{Call, Context, Kind, Registry};
use crate::postgres_semantics::types::json::{Node, member, normalized, quoted};
use crate::postgres_semantics::types::{Datum, Type, check_size};

fn to_json(value: &Datum, ty: &Type, context: &Context) -> Result<String> {
    let json = match (value, ty) {
        (Datum::Null, _) => "null".to_owned(),
        (Datum::Bool(value), _) => value.to_string(),
        (Datum::List(items), Type::Array(element)) => {
            array(items.iter().map(|item| (item, &**element)), context)?.write((",", ":"))
        }
        (Datum::List(fields), _) => {
            let member = |(value, (name, ty)): (&Datum, &(String, Type))| {
                Ok((name.clone(), to_json(value, ty, context)?.into()))
            };
            Node::Object(fields.iter().zip(ty.fields()).map(member).collect::<Result<_>>()?)
                .write((",", ":"))
        }
        (_, Type::Timestamp) => quoted(&to_text(value, ty, context)?.replace(' ', "T")),
        (_, Type::TimestampTz) => {
            let text = to_text(value, ty, context)?.replace(' ', "T");
            let has_minutes = text.as_bytes()[text.len() - 3] == b':';
            quoted(&(text + if has_minutes { "" } else { ":00" }))
        }
        _ => {
            let text = to_text(value, ty, context)?;
            let is_number = ty.is_integer() || ty.is_numeric() || ty.is_float();
            let is_bare = ty.is_json() || is_number && text.ends_with(|c: char| c.is_ascii_digit());
            if is_bare { text.into_owned() } else { quoted(&text) }
        }
    };
    check_size(json.len()).map(|()| json)
}

fn array<'a>(
    items: impl Iterator<Item = (&'a Datum<'a>, &'a Type)>,
    context: &Context,
) -> Result<Node<'static>> {
    let items = items.map(|(item, ty)| Ok(to_json(item, ty, context)?.into()));
    Ok(Node::Array(items.collect::<Result<_>>()?))
}

type Typed<'a> = (&'a Datum<'a>, &'a Type);

fn object<'a>(
    pairs: impl Iterator<Item = (Typed<'a>, Typed<'a>)>,
    context: &Context,
) -> Result<Node<'static>> {
    let member = |(name, value): (Typed, Typed)| {
        if name.0.is_null() {
            return Err(
                SqlState::NullValueNotAllowed.error("the name of a JSON member must not be NULL")
            );
        } else if name.1.is_json() || matches!(name.0, Datum::List(_)) {
            return Err(invalid_argument("the name of a JSON member must be a scalar"));
        }
        let name = to_json(name.0, name.1, context)?;
        let name = serde_json::from_str(&name).unwrap_or(name);
        Ok((name, to_json(value.0, value.1, context)?.into()))
    };
    Ok(Node::Object(pairs.map(member).collect::<Result<_>>()?))
}

fn result(call: &Call, json: String) -> Result<Datum<'static>> {
    Ok(if call.result == Type::Jsonb { normalized(&json)? } else { json }.into())
}

fn build_object<'a>(
    call: &'a Call,
    values: &'a [Datum<'a>],
    ty: impl Fn(usize) -> &'a Type,
) -> Result<Datum<'static>> {
    if values.len() % 2 == 1 {
        return Err(invalid_argument(format!(
            "{} takes names and values in pairs",
            call.function.name
        )));
    }
    let pairs = (0..values.len())
        .step_by(2)
        .map(|at| ((&values[at], ty(at)), (&values[at + 1], ty(at + 1))));
    result(call, object(pairs, &call.context)?.write((", ", " : ")))
}

/// Returns the elements of the array argument `nth`, each with its type.
fn typed<'a>(call: &'a Call, args: &'a [Datum<'a>], nth: usize) -> impl Iterator<Item = Typed<'a>> {
    let element = call.args[nth].element().expect("it is an array");
    args[nth].list().iter().map(move |item| (item, element))
}

fn aggregate(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    if args.len() == 2 {
        let pairs = typed(call, args, 0).zip(typed(call, args, 1));
        let json = object(pairs, &call.context)?.write((", ", " : "));
        return result(call, format!("{{ {} }}", &json[1..json.len() - 1]));
    }
    let has_lines = matches!(call.args[0].element(), Some(Type::Array(_) | Type::Record(_)));
    let comma = if has_lines { ", \n " } else { ", " };
    result(call, array(typed(call, args, 0), &call.context)?.write((comma, "")))
}

/// Converts JSON to a column value of type `ty`, as `json_to_record` does.
fn from_json(json: &str, ty: &Type, context: &Context) -> Result<Datum<'static>> {
    Ok(match (Node::as_written(json)?, ty) {
        (Node::Null, _) => Datum::Null,
        (Node::Array(items), Type::Array(element)) => {
            items.iter().map(|item| from_json(item, element, context)).collect::<Result<_>>()?
        }
        (Node::Object(_), Type::Record(fields)) => {
            let field = |(name, ty): &(String, Type)| {
                from_json(member(json, name)?.unwrap_or("null"), ty, context)
            };
            fields.iter().map(field).collect::<Result<_>>()?
        }
        (other, Type::Record(_)) => return Err(other.wrong_kind("an object")),
        (Node::String(text), _) if !ty.is_json() => from_text(&text, ty, context)?.into_owned(),
        _ => from_text(json, ty, context)?.into_owned(),
    })
}

fn to_records(call: &Call, json: &str) -> Result<Datum<'static>> {
    let json = if super::is_by_value(call) { normalized(json)? } else { json.to_owned() };
    let is_many = call.function.name.ends_with("set");
    let records = if is_many { super::items(&json)? } else { vec![json.as_str().into()] };
    records.iter().map(|record| from_json(record, call.result.innermost(), &call.context)).collect()
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("to_json row_to_json array_to_json(any) -> json; to_jsonb(any) -> jsonb", "Any value as JSON.",
        |c, a| result(c, to_json(&a[0], &c.args[0], &c.context)?));
    r.add("json_build_array() -> json; json_build_array(variadic any) -> json; \
        jsonb_build_array() -> jsonb; jsonb_build_array(variadic any) -> jsonb", "An array of the arguments.",
        |c, a| result(c, array(a.iter().zip(&c.args), &c.context)?.write((", ", "")))).takes_nulls();
    r.add("json_build_object() -> json; json_build_object(variadic any) -> json; \
        jsonb_build_object() -> jsonb; jsonb_build_object(variadic any) -> jsonb", "An object of names and values in turn.",
        |c, a| build_object(c, a, |nth| &c.args[nth])).takes_nulls();
    r.add("json_object(text[]) -> json; jsonb_object(text[]) -> jsonb", "Likewise from an array.",
        |c, a| build_object(c, a[0].list(), |_| &Type::Text));
    r.add("json_object(names text[], values text[]) -> json; jsonb_object(names text[], values text[]) -> jsonb",
        "Likewise from two.", |c, a| match a[0].list().len() == a[1].list().len() {
            true => result(c, object(typed(c, a, 0).zip(typed(c, a, 1)), &c.context)?.write((", ", " : "))),
            false => Err(SqlState::ArraySubscriptError.error("the names and the values must be as many")),
        });
    r.add("json_agg(any) -> json; jsonb_agg(any) -> jsonb", "An aggregate: the array of the values.",
        |c, a| aggregate(c, a)).kind(Kind::Gather);
    r.add("json_object_agg(name any, value any) -> json; jsonb_object_agg(name any, value any) -> jsonb",
        "An aggregate: the object of the pairs.", |c, a| aggregate(c, a)).kind(Kind::Gather);
    r.add("json_to_record json_to_recordset(json) -> setof any; jsonb_to_record jsonb_to_recordset(jsonb) -> setof any",
        "Rows from an object, or from an array of them. Give the columns as in `AS t (id INT, name TEXT)`.",
        |c, a| to_records(c, a[0].text())).refine(|_, _| Some(Type::row([])));
}
