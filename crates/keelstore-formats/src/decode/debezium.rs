//! Debezium's change events in JSON, with or without the wrapper that holds their schema.

use std::collections::HashMap;

use jiter::{JiterError, Peek};
use keelstore_core::ColumnType;

use super::Decoder;
use super::logical::Logical;
use super::reading::Reading;
use super::rows::Rows;
use crate::convert::{JsonReader, describe_json_error};
use crate::{MessageOptions, excerpt};

/// Logical types by field name, or `None` if the message has no schema.
pub(super) type Logicals<'a> = Option<&'a HashMap<String, Logical>>;

/// Removes the `schema` and `payload` wrapper from messages. Every message repeats a long schema,
/// which is parsed only if it differs from the previous one.
#[derive(Default)]
pub(super) struct Wrappers {
    /// The text before the payload in the last wrapper, used to recognize a repeated schema.
    start: Option<String>,
    logicals: HashMap<String, Logical>,
}

/// Returns the text of the named fields of a JSON object (`None` if absent or null), and the
/// object's total number of fields.
fn fields<'a, const N: usize>(
    text: &'a str,
    names: [&str; N],
) -> Result<([Option<&'a str>; N], usize), String> {
    let (mut reader, mut found, mut count) = (JsonReader::new(text), [None; N], 0);
    let mut read = || -> Result<(), JiterError> {
        let mut next = reader.jiter.next_object()?;
        while let Some(name) = next {
            let (place, peek) =
                (names.iter().position(|wanted| *wanted == name), reader.jiter.peek()?);
            let value = reader.skip(peek)?;
            if let Some(place) = place.filter(|_| peek != Peek::Null) {
                found[place] = Some(value);
            }
            count += 1;
            next = reader.jiter.next_key()?;
        }
        reader.jiter.finish()
    };
    read().map_err(describe_json_error)?;
    Ok((found, count))
}

impl Wrappers {
    pub fn unwrap<'a>(&mut self, text: &'a str) -> Result<(Logicals<'_>, &'a str), String> {
        let known = self.start.as_ref().and_then(|start| text.strip_prefix(start.as_str()));
        if let Some(payload) = known.and_then(|rest| rest.strip_suffix('}')) {
            return Ok((Some(&self.logicals), payload));
        }
        // Most messages have no wrapper, so avoid parsing them here.
        if !text.contains("\"payload\"") {
            return Ok((None, text));
        }
        let ([schema, Some(payload)], 2) = fields(text, ["schema", "payload"])? else {
            return Ok((None, text));
        };
        let Some(schema) = schema else {
            let has_null_schema = text.contains("\"schema\"");
            return Ok((None, if has_null_schema { payload } else { text }));
        };
        let start = &text[..payload.as_ptr().addr() - text.as_ptr().addr()];
        let parsed =
            serde_json::from_str(schema).map_err(|error| format!("its schema: {error}"))?;
        self.logicals = Logical::of_connect_fields(&parsed);
        self.start = (start.len() + payload.len() + 1 == text.len()).then(|| start.to_owned());
        Ok((Some(&self.logicals), payload))
    }
}

impl Decoder<'_> {
    pub(super) fn debezium_value(
        &mut self,
        rows: &mut Rows,
        wrappers: &mut Wrappers,
        text: &str,
        options: MessageOptions,
    ) -> Result<(), String> {
        let (logicals, envelope) = wrappers.unwrap(text)?;
        let ([op, before, after], _) = fields(envelope, ["op", "before", "after"])?;
        let op = op.map(|op| op.trim_matches('"'));
        let Some((name, reading)) = self.debezium_op(rows, op, options)? else { return Ok(()) };
        let row = if name == "before" { before } else { after };
        self.debezium_row(rows, logicals, row.ok_or_else(|| no_row(name))?, reading)
    }

    /// Handles a change event's `op`. Returns the name of the field that contains the row and how
    /// to read it, or `None` if the event has no row to read.
    pub(super) fn debezium_op(
        &self,
        rows: &mut Rows,
        op: Option<&str>,
        options: MessageOptions,
    ) -> Result<Option<(&'static str, Reading)>, String> {
        let op = op.ok_or("it has no \"op\", so it is not in Debezium's envelope")?;
        match op {
            "r" => return Ok(Some(("after", Reading::row(options)))),
            // A key change arrives as a delete and a `c`, and that `c` omits unchanged values just
            // as a `u` does.
            "c" | "u" => return Ok(Some(("after", Reading::change(options)))),
            "d" | "t" if options.ignores_deletes => rows.pass_over(),
            "d" => {
                self.check_takes_deletes()?;
                rows.set_bare_delete();
                return Ok(Some(("before", Reading::key(options))));
            }
            "t" if self.has_other_partitions => {
                return Err("it is a TRUNCATE, whose place among the records of the other partitions is not known. \
                     Empty the table and take a new snapshot, or use one topic with one partition".to_owned());
            }
            "t" => rows.truncate(),
            // A logical decoding message, which does not concern any row.
            "m" => rows.pass_over(),
            _ => return Err(format!("its \"op\" is {:?}, and not r, c, u, d or t", excerpt(op))),
        }
        Ok(None)
    }

    pub(super) fn debezium_row(
        &mut self,
        rows: &mut Rows,
        logicals: Logicals,
        row: &str,
        reading: Reading,
    ) -> Result<(), String> {
        let (mut reader, mut name) = (JsonReader::new(row), String::new());
        let mut next = reader.jiter.next_object().map_err(describe_json_error)?;
        while let Some(field) = next {
            field.clone_into(&mut name);
            let peek = reader.jiter.peek().map_err(describe_json_error)?;
            // Read the value as text, because Debezium sends a JSON column as a string.
            let raw = reader.value(peek, &ColumnType::Text).map_err(describe_json_error)?;
            let target = self.fields.target(&name);
            if let Some(target) = self.target_to_read(rows, &name, target, reading)? {
                let logical = logicals.and_then(|all| all.get(&name)).unwrap_or(&Logical::Unknown);
                reading.set(rows, self.columns, target, &raw, logical)?;
            }
            next = reader.jiter.next_key().map_err(describe_json_error)?;
        }
        reader.jiter.finish().map_err(describe_json_error)
    }
}

pub(super) fn no_row(name: &str) -> String {
    format!("it has no {name:?}; a table without a primary key needs REPLICA IDENTITY FULL")
}
