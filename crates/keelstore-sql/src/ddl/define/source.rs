//! Builds a source's definition from its options.

use keelstore_catalog::{
    Origin, Password, ProtoDefinition, SourceDefinition, SourceState, Start, Stop, TopicAddress,
    TransformDefinition,
};
use keelstore_core::{ColumnType, Error, Micros, Result, Value};
use keelstore_engine::{Engine, ResetTo, Transaction};
use keelstore_formats::{
    Epoch, Format, InputOptions, KeyFormat, MessageFormat, Raw, UnknownFields, choose, convert,
};

use super::{flag, unknown_option};
use crate::parser::{Alteration, Options, Selection};

/// The options that ALTER SOURCE cannot set, since the cursor depends on them.
const FIXED: [&str; 5] = ["topic", "topic_pattern", "url", "start", "paused"];
const OF_ANY: [&str; 4] = ["format", "start", "stop", "paused"];
const OF_A_TOPIC: [&str; 14] = [
    "brokers",
    "topic",
    "topic_pattern",
    "consumer_group",
    "proto_file",
    "proto_message",
    "key_format",
    "envelope",
    "deletes",
    "infinity",
    "schema_registry",
    "schema_registry_user",
    "schema_registry_password",
    "\"kafka.*\"",
];

/// `can_add` says that the table's former column names are known, so that none would be added again.
pub(crate) fn source(
    reads_files: bool,
    options: &Options,
    selection: Selection,
    can_add: bool,
) -> Result<(SourceDefinition, SourceState)> {
    let required = |name: &str| {
        let given = options.iter().find(|(given, value)| given == name && !value.trim().is_empty());
        given
            .map(|(_, value)| value.clone())
            .ok_or_else(|| Error::invalid(format!("a source needs the option {name}")))
    };
    let mut source = SourceDefinition::new(if reads_files {
        Origin::Files { url: required("url")?, format: None }
    } else {
        let ((messages, registry), brokers) = (Default::default(), required("brokers")?);
        let address = match (required("topic"), required("topic_pattern")) {
            (Ok(_), Ok(_)) => {
                return Err(Error::invalid("a source takes topic or topic_pattern, and not both"));
            }
            (_, Ok(topic)) => TopicAddress {
                brokers,
                topic,
                matched: Some(Vec::new()),
                ..TopicAddress::default()
            },
            (topic, _) => TopicAddress { brokers, topic: topic?, ..TopicAddress::default() },
        };
        Origin::Topic { address, messages, registry }
    });
    if can_add {
        source.input.unknown_fields = UnknownFields::Add;
    }
    select(&mut source, selection);
    let mut state = SourceState::Running;
    for (name, value) in options {
        match name.as_str() {
            "url" if reads_files => {}
            "topic" | "topic_pattern" if !reads_files => {}
            "start" => source.start = start(name, value)?,
            "paused" => {
                if flag(name, value)? {
                    state = SourceState::Paused;
                }
            }
            _ => set(&mut source, name, value)?,
        }
    }
    check(&mut source)?;
    Ok((source, state))
}

fn select(source: &mut SourceDefinition, Selection { columns, select }: Selection) {
    if columns.is_some() || select.is_some() {
        let all = || TransformDefinition { columns: Vec::new(), select: "SELECT *".to_owned() };
        let old = source.transform.take().unwrap_or_else(all);
        let (columns, select) = (columns.unwrap_or(old.columns), select.unwrap_or(old.select));
        source.transform = Some(TransformDefinition { columns, select });
        // A transform says which fields are wanted.
        if source.input.unknown_fields == UnknownFields::Add {
            source.input.unknown_fields = UnknownFields::Ignore;
        }
    }
}

fn of_input(reads_files: bool) -> Vec<&'static str> {
    let options = InputOptions::ALL.iter().filter(|option| reads_files || !option.is_for_files);
    options.map(|option| option.name).collect()
}

fn set(source: &mut SourceDefinition, name: &str, value: &str) -> Result<()> {
    let is_second = |first, second| choose(name, value, &[(first, false), (second, true)]);
    let text = || Some(value.to_owned()).filter(|value| !value.is_empty());
    match (name, &mut source.origin) {
        ("stop", _) => {
            let word = choose(name, value, &[("never", true), ("latest", false)]);
            source.stop = match word {
                Ok(is_never) => {
                    if is_never {
                        Stop::Never
                    } else {
                        Stop::Latest
                    }
                }
                Err(error) => Stop::At(time(value, error)?),
            }
        }
        ("format", Origin::Files { format, .. }) => {
            *format = Some(choose(name, value, &Format::BY_NAME)?)
        }
        (_, Origin::Files { .. }) if source.input.set(name, value)? => {}
        (_, Origin::Files { .. }) => {
            return Err(unknown_option(name, &[&["url"][..], &OF_ANY, &of_input(true)].concat()));
        }
        (_, Origin::Topic { address, messages, registry }) => match name {
            "brokers" => value.clone_into(&mut address.brokers),
            "format" => messages.format = choose(name, value, &MessageFormat::BY_NAME)?,
            "consumer_group" => address.group = text(),
            "proto_file" => {
                let message = source.proto.take().and_then(|it| it.message);
                source.proto = text().map(|path| ProtoDefinition { path, message, files: None });
            }
            "proto_message" => source.proto.get_or_insert_default().message = text(),
            "envelope" => messages.is_debezium = is_second("none", "debezium")?,
            "deletes" => messages.ignores_deletes = is_second("apply", "ignore")?,
            "infinity" => messages.clamps_infinity = is_second("error", "clamp")?,
            "key_format" => {
                messages.key_format = Some(choose(name, value, &KeyFormat::BY_NAME)?);
            }
            "schema_registry" => registry.url = text(),
            "schema_registry_user" => registry.user = text(),
            "schema_registry_password" => registry.password = text().map(Password::new),
            _ if of_input(false).contains(&name) && source.input.set(name, value)? => {}
            _ => match (name.strip_prefix("kafka."), text()) {
                (Some(key), Some(value)) => {
                    drop(address.settings.insert(key.to_owned(), Password::new(value)))
                }
                (Some(key), None) => drop(address.settings.remove(key)),
                (None, _) => {
                    return Err(unknown_option(
                        name,
                        &[&OF_A_TOPIC[..], &OF_ANY, &of_input(false)].concat(),
                    ));
                }
            },
        },
    }
    Ok(())
}

fn check(source: &mut SourceDefinition) -> Result<()> {
    let Origin::Topic { address, messages, registry } = &mut source.origin else { return Ok(()) };
    let is_protobuf = messages.format == MessageFormat::Protobuf;
    if source.proto.is_some() {
        // The file describes the values alone.
        messages.key_format.get_or_insert(KeyFormat::Text);
    }
    let cause = match &source.proto {
        _ if is_protobuf && messages.is_debezium => {
            "envelope = 'debezium' is not supported with Protobuf; use JSON or Avro"
        }
        Some(proto) if proto.path.is_empty() || !is_protobuf => {
            "proto_message needs proto_file, which needs format = 'protobuf'"
        }
        Some(_) if registry.url.is_some() || messages.keys_need_schemas() => {
            "with proto_file there is no schema_registry, and key_format is 'text' or 'json'"
        }
        None if is_protobuf && registry.url.is_none() => {
            "Protobuf needs the option schema_registry or proto_file"
        }
        None if messages.needs_schemas() && registry.url.is_none() => {
            "Avro needs the option schema_registry, as do keys in Protobuf"
        }
        _ => return check_address(address),
    };
    Err(Error::invalid(cause))
}

pub(super) fn check_address(
    TopicAddress { brokers, topic, matched, .. }: &TopicAddress,
) -> Result<()> {
    let is_made_of = |text: &str, marks: &str| {
        text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    if brokers.trim().is_empty() || !is_made_of(brokers, ".-_:,[] ") {
        return Err(Error::invalid(format!(
            "brokers cannot be {brokers:?}; write it like 'host1:9092,host2:9092'"
        )));
    }
    if matched.is_none() && (!is_made_of(topic, ".-_") || topic.len() > 249) {
        let rule = "a topic's name has up to 249 letters, digits, dots, dashes and underscores";
        return Err(Error::invalid(format!("topic cannot be {topic:?}; {rule}")));
    }
    Ok(())
}

/// Parses an option's value as a timestamp. `otherwise` is the error that lists the keywords which
/// the option also accepts.
fn time(value: &str, otherwise: Error) -> Result<Micros> {
    match convert(&Raw::Text(value.into()), &ColumnType::TimestampTz, Epoch::default()) {
        Ok(Value::Integer(micros)) => Ok(Micros(micros)),
        _ => Err(Error::invalid(format!("{otherwise} or a timestamp"))),
    }
}

fn start(name: &str, value: &str) -> Result<Start> {
    choose(name, value, &[("earliest", Start::Earliest), ("latest", Start::Latest)])
        .or_else(|error| time(value, error).map(Start::At))
}

pub(crate) async fn alter_source(
    engine: &Engine,
    work: &mut Transaction,
    source: &str,
    alteration: Alteration,
) -> Result<()> {
    let (to, force) = match alteration {
        Alteration::Reset { start: to, force } => (ResetTo::Start(start("RESET TO", &to)?), force),
        Alteration::ResetOffsets { offsets, force } => {
            let wrong = |_| {
                Error::invalid(format!(
                    r#"the offsets cannot be {offsets:?}; write them like '{{"0": 123}}'"#
                ))
            };
            (ResetTo::Offsets(serde_json::from_str(&offsets).map_err(wrong)?), force)
        }
        _ => {
            return work
                .alter_source(source, |source, state| alter(source, state, alteration))
                .await;
        }
    };
    engine.reset_source(source, to, force).await
}

fn alter(
    source: &mut SourceDefinition,
    state: &mut SourceState,
    alteration: Alteration,
) -> Result<()> {
    match alteration {
        Alteration::Pause => *state = SourceState::Paused,
        Alteration::Resume => *state = SourceState::Running,
        Alteration::Select(selection) => select(source, selection),
        Alteration::Set(options) => {
            for (name, value) in &options {
                if FIXED.contains(&name.as_str()) {
                    let advice = "PAUSE, RESUME and RESET TO move a source, and a new one reads something else";
                    return Err(Error::invalid(format!("{name} cannot be altered; {advice}")));
                }
                set(source, name, value)?;
            }
        }
        Alteration::Reset { .. } | Alteration::ResetOffsets { .. } => {
            unreachable!("it moves the cursor")
        }
    }
    check(source)
}
