//! The stored forms of sinks.

use std::time::Duration;

use keelstore_core::{ChangedRows, HashRange, Micros, Position, SourceId, TableId};

use crate::model::{
    IcebergTarget, KafkaTarget, Password, Registry, RestCatalog, SinkProgress, SinkRecord,
    SinkState, SinkTarget, SinkView, TopicAddress,
};
use crate::{record_enums, record_structs};

record_structs! {
    SinkRecord {
        id: SourceId = "id",
        table: TableId = "table",
        view: Option<SinkView> = "view",
        target: SinkTarget = "target",
        interval: Duration = "interval",
        state: SinkState = "state",
        generation: u64 = "generation",
        resyncs: u64 = "resyncs",
        progress: Option<SinkProgress> = "progress",
    }
    SinkView {
        query: String = "query",
        zone: String = "zone",
        key: Vec<String> = "key",
    }
    SinkProgress {
        resyncs: u64 = "resyncs",
        position: Position = "position",
        current_at: Micros = "current_at",
        metadata_location: Option<String> = "metadata_location",
    }
    IcebergTarget {
        url: Option<String> = "url",
        format_version: u8 = "format_version",
        keep: Duration = "keep",
        catalog: Option<RestCatalog> = "catalog",
    }
    RestCatalog {
        url: String = "url",
        warehouse: Option<String> = "warehouse",
        table: String = "table",
        token: Option<Password> = "token",
        credential: Option<Password> = "credential",
        token_url: Option<String> = "token_url",
        scope: Option<String> = "scope",
        signing_name: Option<String> = "signing_name",
    }
    ChangedRows {
        after: Position = "after",
        hashes: HashRange = "hashes",
        with_before: bool = "with_before",
    }
    KafkaTarget {
        address: TopicAddress = "address",
        is_avro: bool = "is_avro",
        is_debezium: bool = "is_debezium",
        registry: Registry = "registry",
    }
}

record_enums! {
    SinkState {
        Running = "running",
        Paused = "paused",
        Failed(cause: String) = "failed",
    }
    SinkTarget {
        Iceberg(target: IcebergTarget) = "iceberg",
        Kafka(target: KafkaTarget) = "kafka",
    }
}
