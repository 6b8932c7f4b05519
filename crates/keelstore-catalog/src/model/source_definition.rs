//! A source as it was declared. This is what the catalog stores.

use std::collections::BTreeMap;

use keelstore_core::{ColumnType, Micros};
use keelstore_formats::{Epoch, Format, InputOptions, MessageOptions, ProtoFiles, UnknownFields};

use super::secret::Password;

#[derive(Clone, Debug, PartialEq)]
pub struct SourceDefinition {
    pub origin: Origin,
    pub start: Start,
    pub stop: Stop,
    pub input: InputOptions,
    pub transform: Option<TransformDefinition>,
    pub proto: Option<ProtoDefinition>,
}

/// The `.proto` file that describes a topic's values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProtoDefinition {
    pub path: String,
    pub message: Option<String>,
    /// A copy, so that every node reads the same. It is `None` until the file has been read.
    pub files: Option<ProtoFiles>,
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
        Self {
            origin,
            start: Start::Earliest,
            stop: Stop::Never,
            input,
            transform: None,
            proto: None,
        }
    }

    /// The passwords and private keys.
    pub fn passwords(&mut self) -> Vec<&mut Password> {
        let Origin::Topic { address, registry, .. } = &mut self.origin else { return Vec::new() };
        address.passwords().chain(&mut registry.password).collect()
    }

    /// Removes passwords and private keys, before the definition leaves the deployment.
    pub fn forget_passwords(&mut self) {
        if let Origin::Topic { address, registry, .. } = &mut self.origin {
            address.forget_passwords();
            registry.password = None;
        }
    }
}

fn is_secret(setting: &str) -> bool {
    setting.ends_with("password") || setting.ends_with("secret") || setting == "ssl.key.pem"
}

/// For each partition, the next offset to read.
pub type Offsets = BTreeMap<i32, i64>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicAddress {
    pub brokers: String,
    /// A topic's name, or a regular expression if there is `matched`.
    pub topic: String,
    /// The topics that the expression has matched so far. The list only grows, because a topic's place in it is part of
    /// the numbers by which the source knows its partitions.
    pub matched: Option<Vec<String>>,
    /// The consumer group that is told the source's offsets.
    pub group: Option<String>,
    /// Settings that are passed to the Kafka client.
    pub settings: BTreeMap<String, Password>,
}

impl TopicAddress {
    /// Under a pattern, each topic has this many numbers for its partitions.
    pub const PARTITIONS_MAX: i32 = 10_000;

    pub(super) fn passwords(&mut self) -> impl Iterator<Item = &mut Password> {
        self.settings.iter_mut().filter(|(name, _)| is_secret(name)).map(|(_, value)| value)
    }

    pub(super) fn forget_passwords(&mut self) {
        self.settings.retain(|name, _| !is_secret(name));
    }

    pub fn topics(&self) -> &[String] {
        self.matched.as_deref().unwrap_or(std::slice::from_ref(&self.topic))
    }

    /// Returns the topic and the partition that the source knows by this number.
    pub fn partition(&self, number: i32) -> (&str, i32) {
        match &self.matched {
            Some(all) => (
                all.get((number / Self::PARTITIONS_MAX) as usize).unwrap_or(&self.topic),
                number % Self::PARTITIONS_MAX,
            ),
            None => (&self.topic, number),
        }
    }

    /// The number of the first partition of the topic at this place in [`Self::topics`].
    pub fn first_number(place: usize) -> i32 {
        place as i32 * Self::PARTITIONS_MAX
    }
}

/// A schema registry with Confluent's HTTP API.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Registry {
    pub url: Option<String>,
    pub user: Option<String>,
    pub password: Option<Password>,
}
