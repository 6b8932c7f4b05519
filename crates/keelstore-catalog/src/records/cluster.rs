//! The stored forms of nodes' heartbeats, the placement, and users.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Micros, Position, ShardId, SourceId, TableId};

use crate::model::{NodeRecord, Placement, ReplicaAssignment, ReplicaProgress, RowSizeStats};
use crate::record_structs;
use crate::version::FormatVersion;

record_structs! {
    NodeRecord {
        name: String = "name",
        address: String = "address",
        version: String = "version",
        // Format 1 lacks this field. Older programs ignore it in a newer node's record.
        #[serde(default)]
        newest_format: FormatVersion = "newest_format",
        process: u64 = "process",
        heartbeat: u64 = "beat",
        at: Micros = "at",
        tables: BTreeMap<TableId, ReplicaProgress> = "tables",
        outages: BTreeMap<SourceId, String> = "outages",
        current_at: BTreeMap<SourceId, Micros> = "current_at",
        pins: BTreeSet<u64> = "pins",
        reads_files: bool = "reads_files",
        is_busy: bool = "is_busy",
        spare_keys: u64 = "spare_keys",
        spare_disk_bytes: u64 = "spare_disk_bytes",
    }

    ReplicaProgress {
        serving: BTreeSet<ShardId> = "serving",
        position: Position = "position",
        loading: Option<Position> = "loading",
        error: Option<String> = "error",
        epoch_max: u64 = "epoch_max",
        row_sizes: RowSizeStats = "extent",
        is_nearly_full: bool = "is_nearly_full",
    }

    RowSizeStats {
        bytes: u64 = "bytes",
        rows: u64 = "rows",
        fixed_row_bytes: u64 = "fixed_row_bytes",
    }

    Placement {
        revision: u64 = "revision",
        draining: BTreeSet<String> = "draining",
        tables: BTreeMap<TableId, Vec<Vec<ReplicaAssignment>>> = "tables",
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        first_shards: BTreeMap<TableId, u32> = "first_shards" since V2 as "changing the number of shards",
        sources: BTreeMap<SourceId, String> = "sources",
    }

    ReplicaAssignment {
        node: String = "node",
        is_leaving: bool = "is_leaving",
    }
}
