//! Parses JSON one level at a time. Nested values stay as text, so reading a field copies nothing
//! else.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, Peek};
use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::jsonb_text;

use super::{Datum, Numeric, Type, check_size};
use crate::common::error::invalid_argument;

pub(crate) type Members<'a> = Vec<(String, Cow<'a, str>)>;

pub(crate) enum Node<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    String(String),
    Array(Vec<Cow<'a, str>>),
    Object(Members<'a>),
}

fn unreadable(error: JiterError) -> Error {
    SqlState::InvalidTextRepresentation
        .error(format!("the JSON cannot be read: {}", error.error_type))
}

fn skipped<'a>(reader: &mut Jiter, text: &'a str) -> Result<&'a str, JiterError> {
    let (peek, start) = (reader.peek()?, reader.current_index());
    reader.known_skip(peek)?;
    Ok(&text[start..reader.current_index()])
}

/// Returns the last member called `name`, if the text is an object.
pub(crate) fn member<'a>(text: &'a str, name: &str) -> Result<Option<&'a str>> {
    let (mut reader, mut found) = (Jiter::new(text.as_bytes()), None);
    let mut read = || {
        if reader.peek()? != Peek::Object {
            return Ok(());
        }
        let mut next = reader.known_object()?.map(|key| key == name);
        while let Some(is_it) = next {
            found = Some(skipped(&mut reader, text)?).filter(|_| is_it).or(found);
            next = reader.next_key()?.map(|key| key == name);
        }
        Ok(())
    };
    read().map_err(unreadable)?;
    Ok(found)
}

pub(crate) fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("text is always JSON")
}

impl<'a> Node<'a> {
    /// Parses one level, and keeps an object's members as they were written.
    pub fn as_written(text: &'a str) -> Result<Self> {
        let (mut reader, mut bytes) = (Jiter::new(text.as_bytes()), 0);
        let mut has_room = || {
            bytes += size_of::<Datum>();
            check_size(bytes).is_ok()
        };
        let mut read = || {
            Ok(match reader.peek()? {
                Peek::Null => Self::Null,
                Peek::True => Self::Bool(true),
                Peek::False => Self::Bool(false),
                Peek::String => Self::String(reader.known_str()?.to_owned()),
                Peek::Array => {
                    let (mut items, mut next) = (Vec::new(), reader.known_array()?);
                    while next.is_some() && has_room() {
                        items.push(skipped(&mut reader, text)?.into());
                        next = reader.array_step()?;
                    }
                    Self::Array(items)
                }
                Peek::Object => {
                    let (mut members, mut next) =
                        (Vec::new(), reader.known_object()?.map(str::to_owned));
                    while let Some(name) = next.filter(|_| has_room()) {
                        members.push((name, skipped(&mut reader, text)?.into()));
                        next = reader.next_key()?.map(str::to_owned);
                    }
                    Self::Object(members)
                }
                _ => Self::Number(text.trim_ascii()),
            })
        };
        let node = read().map_err(unreadable)?;
        check_size(bytes).map(|()| node)
    }

    /// Parses one level with JSONB's semantics: the last member of each name is kept, and shorter
    /// names come first.
    pub fn by_value(text: &'a str) -> Result<Self> {
        let mut node = Self::as_written(text)?;
        if let Self::Object(members) = &mut node {
            members.reverse();
            members.sort_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
            members.dedup_by(|a, b| a.0 == b.0);
        }
        Ok(node)
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "boolean",
            Self::Number(_) => "number",
            Self::String(_) => "string",
            Self::Array(_) => "array",
            Self::Object(_) => "object",
        }
    }

    pub fn is_scalar(&self) -> bool {
        !matches!(self, Self::Array(_) | Self::Object(_))
    }

    pub fn wrong_kind(&self, wanted: impl std::fmt::Display) -> Error {
        invalid_argument(format!("a JSON {} stands where {wanted} is needed", self.kind()))
    }

    /// Writes the node as text, with `comma` between values and `colon` after each name.
    pub fn write(&self, (comma, colon): (&str, &str)) -> String {
        match self {
            Self::Null => "null".to_owned(),
            Self::Bool(value) => value.to_string(),
            Self::Number(digits) => (*digits).to_owned(),
            Self::String(text) => quoted(text),
            Self::Array(items) => format!("[{}]", items.join(comma)),
            Self::Object(members) => {
                let each =
                    members.iter().map(|(name, value)| format!("{}{colon}{value}", quoted(name)));
                format!("{{{}}}", each.collect::<Vec<_>>().join(comma))
            }
        }
    }

    /// Replaces each value one level down.
    pub fn map(mut self, mut change: impl FnMut(&str) -> Result<String>) -> Result<Self> {
        let (values, mut bytes): (Vec<_>, _) = match &mut self {
            Self::Array(items) => (items.iter_mut().collect(), 0),
            Self::Object(members) => (members.iter_mut().map(|(_, value)| value).collect(), 0),
            _ => (Vec::new(), 0),
        };
        for value in values {
            *value = change(value)?.into();
            bytes += value.len();
            check_size(bytes)?;
        }
        Ok(self)
    }
}

pub(crate) fn number(digits: &str) -> Result<Numeric> {
    Numeric::parse(digits).unwrap_or_else(|| Err(Type::Numeric.out_of_range()))
}

/// Returns the normalized JSONB text of a value.
pub(crate) fn normalized(text: &str) -> Result<String> {
    let text = jsonb_text(text)?;
    check_size(text.len())?;
    Ok(text)
}
