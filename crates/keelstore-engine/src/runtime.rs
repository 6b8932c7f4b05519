//! What every other layer of the engine works with: the outside world, the settings, the memory
//! budget, and the state that one node, or one table, shares among its tasks.

mod keyring;
mod membership;
mod memory;
mod node;
mod settings;
mod statements;
mod table;
mod views;
mod world;

pub use keyring::Keyring;
pub(crate) use membership::{ClusterView, Membership, ObservedNode};
pub(crate) use memory::IndexReservation;
pub use memory::{Memory, MemoryUse, Reservation};
pub(crate) use node::NodeContext;
pub use settings::Settings;
pub(crate) use statements::Statements;
pub use statements::{RunningStatement, StatementCanceller, StatementStatus};
pub(crate) use table::{Health, ReplicaMetrics, TableContext};
pub use table::{TableCounters, TableMetrics};
pub use views::{ViewReader, ViewState};
pub use world::{
    Archive, Database, DatabaseSnapshot, Databases, Fetched, IcebergCatalog, IcebergVersion,
    Lineage, Listed, Location, Locations, LogPiece, LogStream, Member, PartitionBounds, PeerReply,
    Peers, Pieces, Producer, RemoteServers, SlotStatus, Streams, Survey, Topic, TopicReader,
    TopicRecord, TopicState, Transforms, Upload, World,
};
