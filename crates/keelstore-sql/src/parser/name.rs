//! The name of an object in a schema, as a statement writes it.

use std::fmt;

use datafusion::sql::sqlparser::ast::ObjectName;
use keelstore_catalog::PUBLIC;
use keelstore_core::{Error, Result, SqlState};

use super::identifier;

/// The name of the only database.
pub(crate) const DATABASE: &str = "keelstore";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Name {
    pub schema: Option<String>,
    pub own: String,
}

impl Name {
    pub fn bare(own: impl Into<String>) -> Self {
        Self { schema: None, own: own.into() }
    }

    pub fn of(name: &ObjectName) -> Result<Self> {
        Self::of_parts(name.0.iter().filter_map(|part| part.as_ident()).map(identifier).collect())
    }

    pub fn of_parts(mut parts: Vec<String>) -> Result<Self> {
        if parts.len() > 3 || parts.len() == 3 && parts[0] != DATABASE {
            let cause =
                format!("{:?} is in another database; the only one is {DATABASE}", parts.join("."));
            return Err(Error::unsupported(cause));
        }
        Ok(Self { own: parts.pop().unwrap_or_default(), schema: parts.pop() })
    }

    /// Reads a name that is given as a string, as in a cast to `regclass`.
    pub fn of_text(text: &str) -> Result<Self> {
        Self::of_parts(identifiers(text, '.', true)?)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{schema}."))?;
        f.write_str(&self.own)
    }
}

/// Splits a text into identifiers, each of which is quoted or is folded to lower case. Unless
/// `is_strict`, whatever follows the last one is ignored.
pub(crate) fn identifiers(text: &str, separator: char, is_strict: bool) -> Result<Vec<String>> {
    let invalid = || {
        SqlState::InvalidParameterValue
            .error(format!("{:?} is not a valid name", keelstore_formats::excerpt(text)))
    };
    let (mut parts, mut rest) = (Vec::new(), text.trim_start());
    loop {
        let mut part = String::new();
        if rest.starts_with('"') {
            while let Some(inside) = rest.strip_prefix('"') {
                let (piece, after) = inside.split_once('"').ok_or_else(invalid)?;
                part.extend([piece, if after.starts_with('"') { "\"" } else { "" }]);
                rest = after;
            }
        } else if !rest.starts_with(|c: char| c.is_ascii_digit()) {
            let end = rest
                .find(|c: char| c.is_ascii() && !c.is_ascii_alphanumeric() && !"_$".contains(c));
            let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
            (part, rest) = (word.to_ascii_lowercase(), after);
        }
        if part.is_empty() {
            return Err(invalid());
        }
        parts.push(part);
        match rest.trim_start().strip_prefix(separator) {
            Some(after) => rest = after.trim_start(),
            None if is_strict && !rest.trim_start().is_empty() => return Err(invalid()),
            None => return Ok(parts),
        }
    }
}

/// Splits a table's name, as a route or a command has it, into its schema and the name there.
pub fn split_name<'a>(schemas: &[String], name: &'a str) -> (String, &'a str) {
    let parts = name
        .split_once('.')
        .filter(|(schema, _)| *schema != PUBLIC && schemas.iter().any(|it| it == schema));
    parts.map_or((PUBLIC.to_owned(), name), |(schema, own)| (schema.to_owned(), own))
}
