//! What the catalog keeps of a sink. Its position is in its target, where it commits with the rows.

use std::time::Duration;

use keelstore_core::{Micros, Position, SourceId, TableId};

use super::secret::Password;
use super::source_definition::{Registry, TopicAddress};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SinkRecord {
    /// A random id. A sink is placed on a node like a source, so it has the same kind of id.
    pub id: SourceId,
    pub table: TableId,
    /// Set if the rows are those of one of the table's live views.
    pub view: Option<SinkView>,
    pub target: SinkTarget,
    pub interval: Duration,
    pub state: SinkState,
    /// Raised by every change but one of `progress`.
    pub generation: u64,
    /// How often the sink was told to deliver all rows again.
    pub resyncs: u64,
    /// A recent copy, which is shown while no node runs the sink.
    pub progress: Option<SinkProgress>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SinkView {
    /// The query as it was written. Unlike the view's name, it never changes.
    pub query: String,
    pub zone: String,
    /// The columns that tell its rows apart.
    pub key: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SinkState {
    Running,
    Paused,
    /// The text has the cause, and the statement that mends it.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SinkProgress {
    pub resyncs: u64,
    pub position: Position,
    /// The target has every write that was acknowledged before this time.
    pub current_at: Micros,
    pub metadata_location: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SinkTarget {
    Iceberg(IcebergTarget),
    Kafka(KafkaTarget),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IcebergTarget {
    /// Only a catalog can do without one.
    pub url: Option<String>,
    pub format_version: u8,
    /// How long a snapshot stays after the next has replaced it.
    pub keep: Duration,
    pub catalog: Option<RestCatalog>,
}

/// A table in an Iceberg REST catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RestCatalog {
    pub url: String,
    pub warehouse: Option<String>,
    /// The levels of its namespace and its own name, with dots between them.
    pub table: String,
    pub token: Option<Password>,
    /// An OAuth client's `id:secret`.
    pub credential: Option<Password>,
    pub token_url: Option<String>,
    pub scope: Option<String>,
    /// The service for which requests are signed with SigV4.
    pub signing_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KafkaTarget {
    pub address: TopicAddress,
    pub is_avro: bool,
    pub is_debezium: bool,
    pub registry: Registry,
}

impl SinkRecord {
    pub fn reads(&self, view: &keelstore_core::LiveView) -> bool {
        self.view.as_ref().is_some_and(|own| own.query == view.query && own.zone == view.zone)
    }
}

impl SinkTarget {
    pub fn passwords(&mut self) -> Vec<&mut Password> {
        match self {
            Self::Iceberg(IcebergTarget { catalog, .. }) => catalog
                .iter_mut()
                .flat_map(|it| it.token.iter_mut().chain(&mut it.credential))
                .collect(),
            Self::Kafka(KafkaTarget { address, registry, .. }) => {
                address.passwords().chain(&mut registry.password).collect()
            }
        }
    }

    pub fn forget_passwords(&mut self) {
        match self {
            Self::Iceberg(IcebergTarget { catalog: Some(catalog), .. }) => {
                (catalog.token, catalog.credential) = (None, None)
            }
            Self::Iceberg(_) => {}
            Self::Kafka(KafkaTarget { address, registry, .. }) => {
                address.forget_passwords();
                registry.password = None;
            }
        }
    }
}
