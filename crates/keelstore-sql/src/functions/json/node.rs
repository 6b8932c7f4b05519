//! JSON one level at a time. What lies deeper stays text, so reading a field copies nothing else.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, Peek};
use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::jsonb_text;

use crate::functions::invalid_argument;
use crate::types::{Numeric, Type, check_size};

pub(super) type Members<'a> = Vec<(String, Cow<'a, str>)>;

pub(super) enum Node<'a> {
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

/// The last member of this name, if the text is an object.
pub(super) fn member<'a>(text: &'a str, name: &str) -> Result<Option<&'a str>> {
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

pub(super) fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("text is always JSON")
}

impl<'a> Node<'a> {
    /// With an object's members as they were written.
    pub fn as_written(text: &'a str) -> Result<Self> {
        let mut reader = Jiter::new(text.as_bytes());
        let mut read = || {
            Ok(match reader.peek()? {
                Peek::Null => Self::Null,
                Peek::True => Self::Bool(true),
                Peek::False => Self::Bool(false),
                Peek::String => Self::String(reader.known_str()?.to_owned()),
                Peek::Array => {
                    let (mut items, mut next) = (Vec::new(), reader.known_array()?);
                    while next.is_some() {
                        items.push(skipped(&mut reader, text)?.into());
                        next = reader.array_step()?;
                    }
                    Self::Array(items)
                }
                Peek::Object => {
                    let (mut members, mut next) =
                        (Vec::new(), reader.known_object()?.map(str::to_owned));
                    while let Some(name) = next {
                        members.push((name, skipped(&mut reader, text)?.into()));
                        next = reader.next_key()?.map(str::to_owned);
                    }
                    Self::Object(members)
                }
                _ => Self::Number(text.trim_ascii()),
            })
        };
        read().map_err(unreadable)
    }

    /// As JSONB has it: the last member of each name, the shorter names first.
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

    /// `separators` are those after a value and after a name.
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

pub(super) fn number(digits: &str) -> Result<Numeric> {
    Numeric::parse(digits).unwrap_or_else(|| Err(Type::Numeric.out_of_range()))
}

/// The text that JSONB has for a value.
pub(super) fn normalized(text: &str) -> Result<String> {
    let text = jsonb_text(text)?;
    check_size(text.len())?;
    Ok(text)
}

/// JSONB's order: by kind, then by size, then by the members.
pub(crate) fn sort_key(text: &str, out: &mut Vec<u8>) -> Result<()> {
    fn string(text: &str, out: &mut Vec<u8>) -> Result<()> {
        crate::types::sort_key(&text.into(), &Type::Text, out)
    }
    fn write(node: Node, out: &mut Vec<u8>) -> Result<()> {
        let kinds = ["null", "string", "number", "boolean", "array", "object"];
        out.extend(
            (1..).zip(kinds).find(|(_, kind)| *kind == node.kind()).map(|(rank, _): (u8, _)| rank),
        );
        match node {
            Node::Null => {}
            Node::String(text) => string(&text, out)?,
            Node::Number(digits) => number(digits)?.write_key(out),
            Node::Bool(value) => out.push(value.into()),
            Node::Array(items) => {
                out.extend((items.len() as u32).to_be_bytes());
                items.iter().try_for_each(|item| write(Node::by_value(item)?, out))?;
            }
            Node::Object(members) => {
                out.extend((members.len() as u32).to_be_bytes());
                for (name, value) in &members {
                    string(name, out)?;
                    write(Node::by_value(value)?, out)?;
                }
            }
        }
        Ok(())
    }
    match Node::by_value(text)? {
        // PostgreSQL keeps a scalar as an array of one, so the empty array comes before it.
        Node::Array(items) if items.is_empty() => out.push(0),
        node => write(node, out)?,
    }
    Ok(())
}
