//! SHOW CREATE for sources and replications. Passwords and private keys are left out.

use keelstore_catalog::{
    Origin, Registry, ReplicationRecord, ReplicationState, SourceRecord, SourceState, Start, Stop,
    TopicAddress, Upstream,
};
use keelstore_core::Micros;
use keelstore_formats::postgres::timestamp_text;
use keelstore_formats::{Epoch, Format, KeyFormat, MessageFormat, word_for};

use crate::parser::{show_name, show_text};

pub(super) fn with(options: &[(String, String)]) -> String {
    let options =
        options.iter().map(|(name, value)| format!("{} = {}", show_name(name), show_text(value)));
    format!("WITH ({})", options.collect::<Vec<_>>().join(", "))
}

fn time(at: Micros) -> String {
    timestamp_text(at.0).unwrap_or_default() + "Z"
}

/// `table` is the source's table, as SQL names it.
pub(super) fn source(record: &SourceRecord, table: &str) -> String {
    let (mut source, mut options) = (record.definition.clone(), Vec::new());
    source.forget_passwords();
    let mut add = |name: &str, value: Option<&str>| {
        options.extend(value.map(|value| (name.to_owned(), value.to_owned())))
    };
    let origin = match &source.origin {
        Origin::Files { url, format } => {
            add("url", Some(url));
            add("format", format.and_then(|it| word_for(it, &Format::BY_NAME)));
            "FILES"
        }
        Origin::Topic { address, messages, registry } => {
            add("brokers", Some(&address.brokers));
            add(
                if address.matched.is_some() { "topic_pattern" } else { "topic" },
                Some(&address.topic),
            );
            add("consumer_group", address.group.as_deref());
            add(
                "format",
                word_for(messages.format, &MessageFormat::BY_NAME).filter(|it| *it != "json"),
            );
            add("proto_file", source.proto.as_ref().map(|it| it.path.as_str()));
            add("proto_message", source.proto.as_ref().and_then(|it| it.message.as_deref()));
            add("key_format", messages.key_format.and_then(|it| word_for(it, &KeyFormat::BY_NAME)));
            add("envelope", messages.is_debezium.then_some("debezium"));
            add("deletes", messages.ignores_deletes.then_some("ignore"));
            add("infinity", messages.clamps_infinity.then_some("clamp"));
            add_client_options(address, registry, &mut add);
            "KAFKA"
        }
    };
    match source.start {
        Start::Earliest => {}
        Start::Latest => add("start", Some("latest")),
        Start::At(at) => add("start", Some(&time(at))),
    }
    match source.stop {
        Stop::Never => {}
        Stop::Latest | Stop::Offsets(_) => add("stop", Some("latest")),
        Stop::At(at) => add("stop", Some(&time(at))),
    }
    source.input.given().iter().for_each(|(name, value)| add(name, Some(value)));
    add("paused", (record.state == SourceState::Paused).then_some("true"));

    let mut words =
        vec![format!("CREATE SOURCE {} INTO {table} FROM {origin}", show_name(&record.name))];
    let columns = source.transform.iter().flat_map(|it| &it.columns).map(|column| {
        let epoch = column
            .epoch
            .and_then(|it| word_for(it, &Epoch::BY_NAME))
            .map(|unit| format!(" EPOCH '{unit}'"));
        format!("{} {}{}", show_name(&column.name), column.ty, epoch.unwrap_or_default())
    });
    words.extend(columns.reduce(|all, next| all + ", " + &next).map(|all| format!("({all})")));
    words.push(with(&options));
    words.extend(source.transform.map(|it| format!("AS {}", it.select)));
    words.join("\n  ")
}

pub(super) fn replication(record: &ReplicationRecord, into: &str) -> String {
    match &record.definition.upstream {
        Upstream::Backup { url, .. } => format!("RESTORE TABLE {into} FROM {}", show_text(url)),
        Upstream::Table { server, table } => {
            let paused = (record.state == ReplicationState::Paused).then(|| "true".to_owned());
            let options =
                [("table", Some(table.clone())), ("user", server.user.clone()), ("paused", paused)];
            let options: Vec<_> = options
                .into_iter()
                .filter_map(|(name, value)| Some((name.to_owned(), value?)))
                .collect();
            format!(
                "CREATE REPLICATION {} INTO {into} FROM {} {}",
                show_name(&record.name),
                show_text(&server.url),
                with(&options)
            )
        }
    }
}

/// The options of a Kafka client that sources and sinks share.
pub(super) fn add_client_options(
    address: &TopicAddress,
    registry: &Registry,
    mut add: impl FnMut(&str, Option<&str>),
) {
    add("schema_registry", registry.url.as_deref());
    add("schema_registry_user", registry.user.as_deref());
    for (name, value) in &address.settings {
        add(&format!("kafka.{name}"), value.text().ok());
    }
}
