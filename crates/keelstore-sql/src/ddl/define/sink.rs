//! A sink's options, and the statement that shows them.

use std::time::Duration;

use keelstore_catalog::{
    IcebergTarget, KafkaTarget, Password, RestCatalog, SinkRecord, SinkState, SinkTarget, SinkView,
};
use keelstore_core::{Error, Result, SourceId, TableId};
use keelstore_formats::choose;

use super::source::check_address;
use super::{duration, flag, show_source, unknown_option};
use crate::parser::{Options, identifiers, show_duration, show_name};

const OF_ICEBERG: [&str; 14] = [
    "url",
    "interval",
    "format_version",
    "keep",
    "overwrite",
    "paused",
    "catalog",
    "catalog_table",
    "catalog_warehouse",
    "catalog_token",
    "catalog_credential",
    "catalog_token_url",
    "catalog_scope",
    "catalog_signing_name",
];
const OF_KAFKA: [&str; 11] = [
    "brokers",
    "topic",
    "interval",
    "format",
    "envelope",
    "key",
    "paused",
    "schema_registry",
    "schema_registry_user",
    "schema_registry_password",
    "\"kafka.*\"",
];
/// The options that say what the target is, and what it has got so far.
const FIXED: [&str; 10] = [
    "url",
    "format_version",
    "overwrite",
    "catalog_table",
    "catalog_warehouse",
    "topic",
    "format",
    "envelope",
    "key",
    "paused",
];
const INTERVAL_MIN: Duration = Duration::from_millis(100);
const ICEBERG_INTERVAL_MAX: Duration = Duration::from_hours(30 * 24);
/// A Kafka sink keeps a snapshot of its table from one round to the next.
const KAFKA_INTERVAL_MAX: Duration = Duration::from_mins(1);

/// `view` has the key that the view's query implies, if any. The engine gives the sink its id.
pub(crate) fn sink(
    table: TableId,
    view: Option<(SinkView, bool)>,
    is_iceberg: bool,
    options: &Options,
) -> Result<SinkRecord> {
    let (interval, target) = match is_iceberg {
        true => (
            60,
            SinkTarget::Iceberg(IcebergTarget {
                url: None,
                format_version: 2,
                keep: Duration::from_hours(1),
                catalog: None,
            }),
        ),
        false => (1, SinkTarget::Kafka(KafkaTarget::default())),
    };
    if view.as_ref().is_some_and(|it| !it.1) && options.iter().all(|it| it.0 != "key") {
        return Err(Error::invalid(
            "the view does not show all that it groups by; name the columns that tell its rows apart in the option key",
        ));
    }
    let (interval, view) = (Duration::from_secs(interval), view.map(|it| it.0));
    let mut sink = SinkRecord {
        id: SourceId(0),
        table,
        view,
        target,
        interval,
        state: SinkState::Running,
        generation: 0,
        resyncs: 0,
        progress: None,
    };
    options.iter().try_for_each(|(name, value)| set(&mut sink, name, value))?;
    check(&sink).map(|()| sink)
}

pub(crate) fn alter_sink(sink: &mut SinkRecord, options: &Options) -> Result<()> {
    let has_catalog =
        |sink: &SinkRecord| matches!(&sink.target, SinkTarget::Iceberg(it) if it.catalog.is_some());
    for (name, value) in options {
        let had_catalog = has_catalog(sink);
        set(sink, name, value)?;
        if FIXED.contains(&name.as_str()) || had_catalog != has_catalog(sink) {
            return Err(Error::invalid(format!(
                "{name} cannot be altered; PAUSE and RESUME stop and start a sink, and a new one writes something else"
            )));
        }
    }
    check(sink)
}

fn set(sink: &mut SinkRecord, name: &str, value: &str) -> Result<()> {
    let is_second = |first, second| choose(name, value, &[(first, false), (second, true)]);
    let text = Some(value.to_owned()).filter(|value| !value.is_empty());
    match (name, &mut sink.target) {
        ("interval", _) => sink.interval = duration(name, value)?,
        ("paused", _) => {
            sink.state = if flag(name, value)? { SinkState::Paused } else { SinkState::Running }
        }
        (_, SinkTarget::Iceberg(target)) => match name {
            "url" => target.url = text.map(|it| it.trim_end_matches('/').to_owned()),
            "format_version" => target.format_version = choose(name, value, &[("2", 2), ("3", 3)])?,
            "keep" => target.keep = duration(name, value)?,
            "overwrite" => sink.resyncs = flag(name, value)?.into(),
            _ if OF_ICEBERG.contains(&name) => {
                set_catalog(target.catalog.get_or_insert_default(), name, text)
            }
            _ => return Err(unknown_option(name, &OF_ICEBERG)),
        },
        (_, SinkTarget::Kafka(target)) => match (name, name.strip_prefix("kafka."), text) {
            ("brokers", ..) => value.clone_into(&mut target.address.brokers),
            ("topic", ..) => value.clone_into(&mut target.address.topic),
            ("format", ..) => target.is_avro = is_second("json", "avro")?,
            ("envelope", ..) => target.is_debezium = is_second("none", "debezium")?,
            ("key", ..) => {
                let view = sink.view.as_mut().ok_or_else(|| {
                    Error::invalid("key is for a live view; a table's records have its primary key")
                })?;
                view.key = identifiers(value, ',', true)?;
            }
            ("schema_registry", _, text) => target.registry.url = text,
            ("schema_registry_user", _, text) => target.registry.user = text,
            ("schema_registry_password", _, text) => {
                target.registry.password = text.map(Password::new)
            }
            (_, Some(key), Some(value)) => {
                _ = target.address.settings.insert(key.to_owned(), Password::new(value))
            }
            (_, Some(key), None) => _ = target.address.settings.remove(key),
            _ => return Err(unknown_option(name, &OF_KAFKA)),
        },
    }
    Ok(())
}

fn set_catalog(catalog: &mut RestCatalog, name: &str, text: Option<String>) {
    match name {
        "catalog" => catalog.url = text.unwrap_or_default(),
        "catalog_table" => catalog.table = text.unwrap_or_default(),
        "catalog_warehouse" => catalog.warehouse = text,
        "catalog_token" => catalog.token = text.map(Password::new),
        "catalog_credential" => catalog.credential = text.map(Password::new),
        "catalog_token_url" => catalog.token_url = text,
        "catalog_scope" => catalog.scope = text,
        _ => catalog.signing_name = text,
    }
}

fn check(sink: &SinkRecord) -> Result<()> {
    let interval_max = if let SinkTarget::Kafka(_) = sink.target {
        KAFKA_INTERVAL_MAX
    } else {
        ICEBERG_INTERVAL_MAX
    };
    if !(INTERVAL_MIN..=interval_max).contains(&sink.interval) {
        return Err(Error::invalid(format!(
            "this sink's interval is from {} to {}",
            show_duration(INTERVAL_MIN),
            show_duration(interval_max)
        )));
    }
    // These are shown to users.
    let is_plain = |url: &String| {
        url::Url::parse(url).is_ok_and(|it| ["http", "https"].contains(&it.scheme()))
            && !url.contains(['@', '?', '#'])
    };
    let cause = match &sink.target {
        SinkTarget::Iceberg(IcebergTarget { url, catalog, .. }) => match catalog {
            _ if url.as_ref().is_some_and(|it| {
                it.contains("://") && !it.starts_with("s3://") && !it.starts_with("file://")
            }) =>
            {
                "an Iceberg sink's url starts with s3://, or is a folder under --files"
            }
            None if url.is_none() => "an Iceberg sink needs the option url or catalog",
            Some(it) if !is_plain(&it.url) => {
                "the options of a catalog need the option catalog, a URL like 'https://host:8181' with no password in it"
            }
            Some(it) if !it.token_url.iter().all(is_plain) => {
                "write catalog_token_url like 'https://host/token'"
            }
            Some(it) if !it.table.contains('.') || it.table.split('.').any(str::is_empty) => {
                "a catalog needs the option catalog_table, like 'namespace.table'"
            }
            Some(it)
                if it.signing_name.as_ref().is_some_and(|it| {
                    !it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
                }) =>
            {
                "catalog_signing_name is the name of an AWS service, like 's3tables' or 'glue'"
            }
            _ => return Ok(()),
        },
        SinkTarget::Kafka(it) if it.address.brokers.is_empty() || it.address.topic.is_empty() => {
            "a Kafka sink needs the options brokers and topic"
        }
        SinkTarget::Kafka(it) if it.is_avro != it.registry.url.is_some() => {
            "format = 'avro' and the option schema_registry need each other"
        }
        SinkTarget::Kafka(it) => return check_address(&it.address),
    };
    Err(Error::invalid(cause))
}

/// `source` is its table or its view, as SQL names it. Passwords are left out.
pub(super) fn show(name: &str, sink: &SinkRecord, source: &str) -> String {
    let (mut target, mut options) = (sink.target.clone(), Vec::new());
    target.forget_passwords();
    let mut add = |name: &str, value: Option<&str>| {
        options.extend(value.map(|value| (name.to_owned(), value.to_owned())))
    };
    let kind = match &target {
        SinkTarget::Iceberg(target) => {
            add("url", target.url.as_deref());
            add("format_version", Some(&target.format_version.to_string()));
            add("keep", Some(&show_duration(target.keep)));
            if let Some(catalog) = &target.catalog {
                add("catalog", Some(&catalog.url));
                add("catalog_table", Some(&catalog.table));
                add("catalog_warehouse", catalog.warehouse.as_deref());
                add("catalog_token_url", catalog.token_url.as_deref());
                add("catalog_scope", catalog.scope.as_deref());
                add("catalog_signing_name", catalog.signing_name.as_deref());
            }
            "ICEBERG"
        }
        SinkTarget::Kafka(KafkaTarget { address, is_avro, is_debezium, registry }) => {
            add("brokers", Some(&address.brokers));
            add("topic", Some(&address.topic));
            add("format", is_avro.then_some("avro"));
            add("envelope", is_debezium.then_some("debezium"));
            let key = sink.view.iter().flat_map(|it| &it.key).map(|it| show_name(it));
            add("key", key.reduce(|all, next| all + ", " + &next).as_deref());
            show_source::add_client_options(address, registry, &mut add);
            "KAFKA"
        }
    };
    add("interval", Some(&show_duration(sink.interval)));
    add("paused", (sink.state == SinkState::Paused).then_some("true"));
    format!(
        "CREATE SINK {} FROM {source} INTO {kind} {}",
        show_name(name),
        show_source::with(&options)
    )
}
