//! A source as it was declared. This is what the catalog stores.

use std::sync::Arc;

use keelstore_core::{ColumnType, Micros};
use keelstore_formats::{Epoch, Format, InputOptions, MessageOptions, UnknownFields};
use serde::{Deserialize, Serialize};

use crate::World;
use crate::world::{Offsets, Registry, Topic, TopicAddress};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceDefinition {
    pub origin: Origin,
    pub start: Start,
    pub stop: Stop,
    pub input: InputOptions,
    pub transform: Option<TransformDefinition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Topic { address: TopicAddress, messages: MessageOptions, registry: Registry },
    Files { url: String, format: Option<Format> },
}

/// Where a source begins in the partitions that its topic has at first, or by the time at which
/// files were modified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    Earliest,
    Latest,
    At(Micros),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Never,
    /// Once no file is unread. For a topic the engine puts the partitions' ends in its place.
    Latest,
    Offsets(Offsets),
    /// Before each partition's first record from then on, or the files modified from then on.
    At(Micros),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransformDefinition {
    /// With none, records are read into the table's own columns.
    pub columns: Vec<InputColumn>,
    /// A SELECT with no FROM.
    pub select: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: ColumnType,
    pub epoch: Option<Epoch>,
}

impl SourceDefinition {
    /// With the default of every option.
    pub fn new(origin: Origin) -> Self {
        let input =
            InputOptions { unknown_fields: UnknownFields::Ignore, ..InputOptions::default() };
        Self { origin, start: Start::Earliest, stop: Stop::Never, input, transform: None }
    }

    /// Before it leaves the deployment.
    pub(crate) fn forget_passwords(&mut self) {
        if let Origin::Topic { address, registry, .. } = &mut self.origin {
            address.settings.retain(|name, _| !name.ends_with("password") && name != "ssl.key.pem");
            registry.password = None;
        }
    }

    pub(super) fn topic(&self, world: &World) -> Option<Arc<dyn Topic>> {
        match &self.origin {
            Origin::Topic { address, .. } => Some(world.streams.topic(address)),
            Origin::Files { .. } => None,
        }
    }
}
