//! JSON values as [`Raw`] values that borrow from the input.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use keelstore_core::ColumnType;
use keelstore_core::limits::NESTING_MAX;

use super::Raw;

pub(super) const TOO_DEEP: &str = "it is nested past the limit of 128 levels";

pub(crate) struct JsonReader<'a> {
    text: &'a str,
    pub jiter: Jiter<'a>,
}

impl<'a> JsonReader<'a> {
    pub fn new(text: &'a str) -> Self {
        // Python and others write NaN and Infinity without quotes.
        Self { text, jiter: Jiter::new(text.as_bytes()).with_allow_inf_nan() }
    }

    /// Skips the value at `peek`, and returns its text.
    pub fn skip(&mut self, peek: Peek) -> Result<&'a str, JiterError> {
        let start = self.jiter.current_index();
        self.jiter.known_skip(peek)?;
        Ok(&self.text[start..self.jiter.current_index()])
    }

    /// Reads the value at `peek` for a column of type `ty`.
    #[inline]
    pub fn value(&mut self, peek: Peek, ty: &ColumnType) -> Result<Raw<'a>, JiterError> {
        let start = self.jiter.current_index();
        Ok(match peek {
            Peek::Null => self.jiter.known_null().map(|()| Raw::Null)?,
            _ if ty.is_json() => Raw::Json(self.skip(peek)?.into()),
            Peek::Object | Peek::Array => Raw::Json(self.skip(peek)?.into()),
            Peek::True | Peek::False => Raw::Boolean(self.jiter.known_bool(peek)?),
            Peek::String => {
                let value = self.jiter.known_str()?;
                // Without escapes the value is a part of the input, which outlives the parser.
                let rest = &self.text[start + 1..];
                Raw::Text(match value.as_ptr() == rest.as_ptr() {
                    true => Cow::Borrowed(&rest[..value.len()]),
                    false => Cow::Owned(value.to_owned()),
                })
            }
            _ => {
                let len = self.jiter.known_number_bytes(peek)?.len();
                Raw::Number(self.text[start..start + len].into())
            }
        })
    }
}

pub(crate) fn describe_json_error(error: JiterError) -> String {
    match error.error_type {
        JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => TOO_DEEP.to_owned(),
        cause => format!("malformed JSON: {cause} at byte {}", error.index + 1),
    }
}

/// Checks that a JSON column's value is standard JSON within the nesting limit.
pub(super) fn validate(text: &str) -> Result<(), Cow<'static, str>> {
    let mut jiter = Jiter::new(text.as_bytes());
    jiter.next_skip().and_then(|()| jiter.finish()).map_err(describe_json_error)?;
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    for byte in text.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string && depth == NESTING_MAX => return Err(TOO_DEEP.into()),
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}

pub(crate) fn is_json(text: &str) -> bool {
    validate(text).is_ok()
}
