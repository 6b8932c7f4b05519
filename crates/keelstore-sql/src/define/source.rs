//! A source's definition, from its options.

use keelstore_core::{ColumnType, Error, Micros, Result, Value};
use keelstore_engine::world::TopicAddress;
use keelstore_engine::{SourceDefinition, SourceState, Start};
use keelstore_formats::{Epoch, InputOptions, KeyFormat, Raw, UnknownFields, choose, convert};

use super::unknown_option;
use crate::parse::{Alteration, Options};

/// The options that say how records are read. They may change while the offsets stay.
const READING: [&str; 5] = ["on_error", "unknown_fields", "epoch", "key_format", "deletes"];
const FIXED: [&str; 6] = ["brokers", "topic", "format", "envelope", "start", "paused"];

pub(crate) fn source(options: &Options) -> Result<(SourceDefinition, SourceState)> {
    let required = |name: &str| {
        let given = options.iter().find(|(given, value)| given == name && !value.trim().is_empty());
        given
            .map(|(_, value)| value.clone())
            .ok_or_else(|| Error::invalid(format!("a source needs the option {name}")))
    };
    let address = TopicAddress { brokers: required("brokers")?, topic: required("topic")? };
    check_address(&address)?;
    let mut definition = SourceDefinition {
        address,
        start: Start::Earliest,
        input: InputOptions { unknown_fields: UnknownFields::Ignore, ..InputOptions::default() },
        key_format: KeyFormat::Json,
        applies_deletes: true,
    };
    let mut state = SourceState::Running;
    for (name, value) in options {
        match name.as_str() {
            "brokers" | "topic" => {}
            "format" => choose(name, value, &[("json", ())])?,
            "envelope" => choose(name, value, &[("none", ())])?,
            "start" => definition.start = start(value)?,
            "paused" if choose(name, value, &[("false", false), ("true", true)])? => {
                state = SourceState::Paused
            }
            "paused" => {}
            _ if set_reading(&mut definition, name, value)? => {}
            _ => return Err(unknown_option(name, &[&FIXED[..], &READING[..]].concat())),
        }
    }
    Ok((definition, state))
}

fn check_address(TopicAddress { brokers, topic }: &TopicAddress) -> Result<()> {
    let is_made_of = |text: &str, marks: &str| {
        text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    if !is_made_of(brokers, ".-_:,[] ") {
        return Err(Error::invalid(format!(
            "brokers cannot be {brokers:?}; write it like 'host1:9092,host2:9092'"
        )));
    }
    if !is_made_of(topic, ".-_") || topic.len() > 249 {
        let rule = "a topic's name has up to 249 letters, digits, dots, dashes and underscores";
        return Err(Error::invalid(format!("topic cannot be {topic:?}; {rule}")));
    }
    Ok(())
}

fn start(value: &str) -> Result<Start> {
    choose("start", value, &[("earliest", Start::Earliest), ("latest", Start::Latest)]).or_else(
        |error| match convert(&Raw::Text(value.into()), &ColumnType::TimestampTz, Epoch::Millis) {
            Ok(Value::Integer(micros)) => Ok(Start::At(Micros(micros))),
            _ => Err(Error::invalid(format!("{error} or a timestamp"))),
        },
    )
}

/// Gives `false` if the option is not one of [`READING`].
fn set_reading(definition: &mut SourceDefinition, name: &str, value: &str) -> Result<bool> {
    match name {
        "key_format" => {
            definition.key_format =
                choose(name, value, &[("json", KeyFormat::Json), ("text", KeyFormat::Text)])?;
        }
        "deletes" => {
            definition.applies_deletes = choose(name, value, &[("apply", true), ("ignore", false)])?
        }
        _ => return Ok(READING.contains(&name) && definition.input.set(name, value)?),
    }
    Ok(true)
}

pub(crate) fn alter_source(
    definition: &mut SourceDefinition,
    state: &mut SourceState,
    alteration: &Alteration,
) -> Result<()> {
    match alteration {
        Alteration::Pause => *state = SourceState::Paused,
        Alteration::Resume => *state = SourceState::Running,
        Alteration::Set(options) => {
            for (name, value) in options {
                if !set_reading(definition, name, value)? {
                    return Err(unknown_option(name, &READING));
                }
            }
        }
    }
    Ok(())
}
