//! The stored forms of sources' definitions and cursors.

use std::collections::BTreeMap;

use keelstore_core::{ColumnType, Micros};
use keelstore_formats::{
    DateOrder, DecimalMark, Epoch, Format, InputOptions, KeyFormat, MessageOptions, OnError,
    UnknownFields,
};

use crate::model::{
    FileProgress, InputColumn, Offsets, Origin, Registry, Secret, SourceCursor, SourceDefinition,
    SourceState, Start, Stop, TopicAddress, TransformDefinition,
};
use crate::{record_enums, record_structs};

record_structs! {
    SourceDefinition {
        origin: Origin = "origin",
        start: Start = "start",
        stop: Stop = "stop",
        input: InputOptions = "input",
        transform: Option<TransformDefinition> = "transform",
    }

    TopicAddress {
        brokers: String = "brokers",
        topic: String = "topic",
        settings: BTreeMap<String, Secret> = "settings",
    }

    Registry {
        url: Option<String> = "url",
        user: Option<String> = "user",
        password: Option<Secret> = "password",
    }

    MessageOptions {
        is_avro: bool = "is_avro",
        key_format: Option<KeyFormat> = "key_format",
        is_debezium: bool = "is_debezium",
        ignores_deletes: bool = "ignores_deletes",
        clamps_infinity: bool = "clamps_infinity",
    }

    InputOptions {
        on_error: OnError = "on_error",
        unknown_fields: UnknownFields = "unknown_fields",
        epoch: Option<Epoch> = "epoch",
        null: Option<String> = "null",
        decimal: Option<DecimalMark> = "decimal",
        date_order: Option<DateOrder> = "date_order",
        encoding: Option<String> = "encoding",
        delimiter: Option<u8> = "delimiter",
        skip_lines: Option<u16> = "skip_lines",
    }

    TransformDefinition {
        columns: Vec<InputColumn> = "columns",
        select: String = "select",
    }

    InputColumn {
        name: String = "name",
        ty: ColumnType = "type",
        epoch: Option<Epoch> = "epoch",
    }

    SourceCursor {
        sequence: u64 = "sequence",
        topic_id: Option<String> = "topic_id",
        offsets: Offsets = "offsets",
        files: u64 = "files",
        file: Option<FileProgress> = "file",
        unknown_fields: BTreeMap<String, u64> = "unknown_fields",
    }

    FileProgress {
        path: String = "path",
        version: String = "version",
        records: u64 = "records",
    }
}

record_enums! {
    Origin {
        Topic {
            address: TopicAddress = "address",
            messages: MessageOptions = "messages",
            registry: Registry = "registry",
        } = "topic",
        Files { url: String = "url", format: Option<Format> = "format" } = "files",
    }

    Start {
        Earliest = "earliest",
        Latest = "latest",
        At(time: Micros) = "at",
    }

    Stop {
        Never = "never",
        Latest = "latest",
        Offsets(offsets: Offsets) = "offsets",
        At(time: Micros) = "at",
    }

    SourceState {
        Running = "running",
        Paused = "paused",
        Failed(cause: String) = "failed",
        Finished = "finished",
    }

    Format {
        Ndjson = "ndjson",
        Json = "json",
        Csv = "csv",
        Arrow = "arrow",
        Parquet = "parquet",
    }

    KeyFormat {
        Json = "json",
        Avro = "avro",
        Text = "text",
    }

    OnError {
        Stop = "stop",
        Skip = "skip",
    }

    UnknownFields {
        Error = "error",
        Ignore = "ignore",
    }

    Epoch {
        Seconds = "seconds",
        Millis = "millis",
        Micros = "micros",
        Nanos = "nanos",
    }

    DecimalMark {
        Point = "point",
        Comma = "comma",
    }

    DateOrder {
        DayFirst = "day_first",
        MonthFirst = "month_first",
    }
}
