//! Functions that return a modified copy of a JSONB value.

use keelstore_core::{Result, SqlState};

use super::index_in;
use crate::common::error::invalid_argument;
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::json::{Node, normalized};
use crate::postgres_semantics::types::{Datum, Type};

const COMPACT: (&str, &str) = (",", ":");

fn jsonb(node: &Node) -> Result<Datum<'static>> {
    Ok(normalized(&node.write(COMPACT))?.into())
}

fn concatenate(left: &str, right: &str) -> Result<Datum<'static>> {
    let items = |node, text: &str| match node {
        Node::Array(items) => items,
        _ => vec![text.to_owned().into()],
    };
    jsonb(&match (Node::as_written(left)?, Node::as_written(right)?) {
        (Node::Object(a), Node::Object(b)) => Node::Object([a, b].concat()),
        (a, b) => Node::Array([items(a, left), items(b, right)].concat()),
    })
}

fn remove(text: &str, what: &Datum) -> Result<Datum<'static>> {
    let names = if let Datum::List(all) = what { &all[..] } else { std::slice::from_ref(what) };
    let is_named =
        |own: &str| names.iter().any(|name| matches!(name, Datum::Text(name) if name == own));
    let mut node = Node::as_written(text)?;
    match (&mut node, what) {
        (Node::Array(items), Datum::Int(index)) => {
            index_in(items.len(), *index).map(|index| items.remove(index));
        }
        (other, Datum::Int(_)) => return Err(other.wrong_kind("an array")),
        (Node::Object(members), _) => members.retain(|(name, _)| !is_named(name)),
        (Node::Array(items), _) => {
            items.retain(
                |item| !matches!(Node::as_written(item), Ok(Node::String(own)) if is_named(&own)),
            );
        }
        (other, _) => return Err(other.wrong_kind("an object or an array")),
    }
    jsonb(&node)
}

#[derive(Clone, Copy)]
enum Edit<'a> {
    Remove,
    Set { value: &'a str, adds: bool },
    Insert { value: &'a str, is_after: bool },
}

/// Applies `edit` at `path`. If the path does not exist, the value is unchanged.
fn edited(text: &str, path: &[Datum], edit: Edit) -> Result<String> {
    let (Some((step, rest)), mut node) = (path.split_first(), Node::by_value(text)?) else {
        return Ok(text.to_owned());
    };
    let missing = || SqlState::NullValueNotAllowed.error("a step of a path must not be NULL");
    let step = step.given().ok_or_else(missing)?.text();
    match &mut node {
        Node::Object(members) => match (members.iter().position(|(name, _)| name == step), edit) {
            (Some(at), _) if !rest.is_empty() => {
                members[at].1 = edited(&members[at].1, rest, edit)?.into()
            }
            (Some(at), Edit::Remove) => drop(members.remove(at)),
            (Some(at), Edit::Set { value, .. }) => members[at].1 = value.into(),
            (Some(_), Edit::Insert { .. }) => {
                return Err(invalid_argument(format!(
                    "the object has {step:?} already; use jsonb_set"
                )));
            }
            (None, Edit::Set { value, adds: true } | Edit::Insert { value, .. })
                if rest.is_empty() =>
            {
                members.push((step.to_owned(), value.into()));
            }
            (None, _) => {}
        },
        Node::Array(items) => {
            let index: i32 = step.trim_ascii().parse().map_err(|_| {
                SqlState::InvalidTextRepresentation
                    .error(format!("the step {step:?} is no array's index"))
            })?;
            match (index_in(items.len(), index.into()), edit) {
                (Some(at), _) if !rest.is_empty() => {
                    items[at] = edited(&items[at], rest, edit)?.into()
                }
                (Some(at), Edit::Remove) => drop(items.remove(at)),
                (Some(at), Edit::Set { value, .. }) => items[at] = value.into(),
                (Some(at), Edit::Insert { value, is_after }) => {
                    items.insert(at + usize::from(is_after), value.into())
                }
                (None, Edit::Set { value, adds: true } | Edit::Insert { value, .. })
                    if rest.is_empty() =>
                {
                    items.insert(if index < 0 { 0 } else { items.len() }, value.into());
                }
                (None, _) => {}
            }
        }
        _ => {}
    }
    Ok(node.write(COMPACT))
}

fn at_path(args: &[Datum], edit: Edit) -> Result<Datum<'static>> {
    match Node::as_written(args[0].text())? {
        node if node.is_scalar() => Err(node.wrong_kind("an object or an array")),
        _ => Ok(normalized(&edited(args[0].text(), args[1].list(), edit)?)?.into()),
    }
}

fn without_nulls(text: &str) -> Result<String> {
    let mut node = Node::as_written(text)?;
    if let Node::Object(members) = &mut node {
        members.retain(|(_, value)| value != "null");
    }
    Ok(node.map(without_nulls)?.write(COMPACT))
}

fn strip_nulls(call: &Call, text: &str) -> Result<Datum<'static>> {
    Ok(match call.result {
        Type::Jsonb => normalized(&without_nulls(&normalized(text)?)?)?,
        _ => without_nulls(text)?,
    }
    .into())
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("||(jsonb, jsonb) -> jsonb", "Merges two objects, or joins arrays.", |_, a| concatenate(a[0].text(), a[1].text()));
    r.add("-(jsonb, T) -> jsonb for text, text[], int", "Removes members or elements.", |_, a| remove(a[0].text(), &a[1]));
    r.add("#-(jsonb, text[]) -> jsonb", "Removes the value at a path.", |_, a| at_path(a, Edit::Remove));
    r.add("jsonb_set(jsonb, path text[], value jsonb, create_if_missing bool = true) -> jsonb",
        "Replaces the value at a path.", |_, a| at_path(a, Edit::Set { value: a[2].text(), adds: a[3].bool() }));
    r.add("jsonb_insert(jsonb, path text[], value jsonb, insert_after bool = false) -> jsonb",
        "Adds a value there.", |_, a| at_path(a, Edit::Insert { value: a[2].text(), is_after: a[3].bool() }));
    r.add("json_strip_nulls(json) -> json; jsonb_strip_nulls(jsonb) -> jsonb", "Without the members that are null.",
        |c, a| strip_nulls(c, a[0].text()));
}
