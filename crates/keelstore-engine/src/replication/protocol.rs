//! What a replica's deployment asks of its source's, and the form in which that travels.
//!
//! The two may run different releases. A request is written in the first format, and says which is
//! the newest that its sender can store. The source answers in a format that both can use. If the
//! table needs a later format, it returns an error that names the feature.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use keelstore_catalog::{
    CommitMark, FormatVersion, SnapshotDelta, SplitLocation, TableIdentity, record_enums,
    record_structs,
};
use keelstore_core::{Error, Position, Schema};

/// For each source's list of files, the length that the replica table already has.
pub(crate) type KnownFiles = BTreeMap<String, u64>;

#[derive(Debug)]
pub(crate) struct ReplicationRequest {
    pub table: String,
    /// The identity that the named table must have.
    pub identity: Option<TableIdentity>,
    pub reader: u64,
    /// The newest format that the sender can store.
    pub newest_format: FormatVersion,
    pub query: ReplicationQuery,
}

#[derive(Debug)]
pub(crate) enum ReplicationQuery {
    Table,
    Delta {
        after: Position,
        mark: Option<CommitMark>,
        known: KnownFiles,
        split_bytes: u64,
    },
    Split(SplitLocation),
    /// The reader is done with the export leases that contain these splits.
    NoMore(Vec<SplitLocation>),
}

#[derive(Debug)]
pub(crate) enum ReplicationResponse {
    Table(TableIdentity, Arc<Schema>),
    Delta(Box<SnapshotDelta>),
    Rows(Bytes),
    /// There is nothing to return. This is also the response for a split that is no longer leased.
    Nothing,
    Failed(Error),
}

record_structs! {
    ReplicationRequest {
        table: String = "table",
        identity: Option<TableIdentity> = "lineage",
        reader: u64 = "reader",
        #[serde(default)]
        newest_format: FormatVersion = "newest_format",
        query: ReplicationQuery = "want",
    }
}

record_enums! {
    ReplicationQuery {
        Table = "table",
        Delta {
            after: Position = "after",
            #[serde(default, skip_serializing_if = "Option::is_none")]
            mark: Option<CommitMark> = "mark",
            known: KnownFiles = "known",
            split_bytes: u64 = "split_bytes",
        } = "round",
        Split(place: SplitLocation) = "split",
        NoMore(leases: Vec<SplitLocation>) = "no_more",
    }

    ReplicationResponse {
        Table(identity: TableIdentity, schema: Arc<Schema>) = "table",
        Delta(delta: Box<SnapshotDelta>) = "round",
        Nothing = "nothing",
        Failed(error: Error) = "failed";
        not stored: Rows
    }
}
