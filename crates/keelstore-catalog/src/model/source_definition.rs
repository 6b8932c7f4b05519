//! A source as it was declared. This is what the catalog stores.

use std::collections::BTreeMap;

use keelstore_core::{ColumnType, Micros};
use keelstore_formats::{Epoch, Format, InputOptions, MessageOptions, UnknownFields};

use super::secret::Password;

#[derive(Clone, Debug, PartialEq)]
pub struct SourceDefinition {
    pub origin: Origin,
    pub start: Start,
    pub stop: Stop,
    pub input: InputOptions,
    pub transform: Option<TransformDefinition>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Topic { address: TopicAddress, messages: MessageOptions, registry: Registry },
    Files { url: String, format: Option<Format> },
}

/// Where a source begins. For a topic, this applies to the partitions that it has at first. For
/// files, it refers to their modification times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    At(Micros),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Never,
    /// Stop once every file has been read. For a topic, the engine replaces this with the
    /// partitions' end offsets.
    Latest,
    Offsets(Offsets),
    /// Stop before each partition's first record at or after this time. Files modified at or after
    /// this time are not read.
    At(Micros),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TransformDefinition {
    /// The input columns. If there are none, records are read into the table's own columns.
    pub columns: Vec<InputColumn>,
    /// A SELECT with no FROM.
    pub select: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InputColumn {
    pub name: String,
    pub ty: ColumnType,
    pub epoch: Option<Epoch>,
}

impl SourceDefinition {
    /// Creates a definition with every option at its default.
    pub fn new(origin: Origin) -> Self {
        let input =
            InputOptions { unknown_fields: UnknownFields::Ignore, ..InputOptions::default() };
        Self { origin, start: Start::Earliest, stop: Stop::Never, input, transform: None }
    }

    /// The passwords and private keys.
    pub fn passwords(&mut self) -> Vec<&mut Password> {
        let Origin::Topic { address, registry, .. } = &mut self.origin else { return Vec::new() };
        let settings = address.settings.iter_mut().filter(|(name, _)| is_secret(name));
        settings.map(|(_, value)| value).chain(&mut registry.password).collect()
    }

    /// Removes passwords and private keys, before the definition leaves the deployment.
    pub fn forget_passwords(&mut self) {
        if let Origin::Topic { address, registry, .. } = &mut self.origin {
            address.settings.retain(|name, _| !is_secret(name));
            registry.password = None;
        }
    }
}

fn is_secret(setting: &str) -> bool {
    setting.ends_with("password") || setting == "ssl.key.pem"
}

/// For each partition, the next offset to read.
pub type Offsets = BTreeMap<i32, i64>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicAddress {
    pub brokers: String,
    pub topic: String,
    /// Settings that are passed to the Kafka client.
    pub settings: BTreeMap<String, Password>,
}

/// A schema registry with Confluent's HTTP API.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Registry {
    pub url: Option<String>,
    pub user: Option<String>,
    pub password: Option<Password>,
}
