//! The librdkafka settings that a source or a sink may set. None of them runs a program, loads a library, or
//! affects which records are read.

use keelstore_core::{Error, Result};
use keelstore_formats::choose;

use crate::connectors::files::Folder;

const NAMES: [&str; 30] = [
    "security.protocol",
    "sasl.mechanism",
    "sasl.mechanisms",
    "sasl.username",
    "sasl.password",
    "sasl.oauthbearer.method",
    "sasl.oauthbearer.token.endpoint.url",
    "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.secret",
    "sasl.oauthbearer.scope",
    "sasl.oauthbearer.extensions",
    "ssl.ca.pem",
    "ssl.ca.location",
    "ssl.certificate.pem",
    "ssl.certificate.location",
    "ssl.key.pem",
    "ssl.key.location",
    "ssl.key.password",
    "ssl.endpoint.identification.algorithm",
    "enable.ssl.certificate.verification",
    "client.id",
    "group.id",
    "client.rack",
    "compression.type",
    "message.max.bytes",
    "fetch.min.bytes",
    "fetch.max.bytes",
    "fetch.wait.max.ms",
    "max.partition.fetch.bytes",
    "queued.max.messages.kbytes",
];

/// Checks a setting, and returns the value to pass to librdkafka.
pub fn value(name: &str, value: &str, folder: &Folder) -> Result<String> {
    if !NAMES.contains(&name) {
        let known = NAMES.join(", ");
        return Err(Error::invalid(format!(
            "there is no option \"kafka.{name}\" here; after \"kafka.\" come {known}"
        )));
    }
    if name.starts_with("sasl.mechanism") {
        let mechanisms =
            ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"].map(|word| (word, word));
        return choose(name, value, &mechanisms).map(str::to_owned);
    }
    if name == "sasl.oauthbearer.method" {
        choose(name, value, &[("oidc", ())])?;
    } else if name.ends_with(".location") {
        return Ok(folder.resolve(value)?.to_string_lossy().into_owned());
    }
    Ok(value.to_owned())
}
