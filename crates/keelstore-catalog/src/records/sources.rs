//! The stored forms of sources' definitions and cursors.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{ColumnType, Micros, Result};
use keelstore_formats::{
    Conventions, DateOrder, DecimalMark, Epoch, Format, InputOptions, KeyFormat, MessageFormat,
    MessageOptions, OnError, ProtoFiles, UnknownFields,
};

use serde::{Deserialize, Serialize};

use super::record::{Record, is_default};
use crate::ProtoDefinition;
use crate::model::{
    FileProgress, InputColumn, Offsets, Origin, Password, RecordMark, Registry, Secret,
    SourceCursor, SourceDefinition, SourceProgress, SourceState, Start, Stop, TopicAddress,
    TransformDefinition,
};
use crate::version::FormatVersion;
use crate::{record_enums, record_structs};

record_structs! {
    SourceDefinition {
        origin: Origin = "origin",
        start: Start = "start",
        stop: Stop = "stop",
        input: InputOptions = "input",
        transform: Option<TransformDefinition> = "transform",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        proto: Option<ProtoDefinition> = "proto" since V2 as "proto_file",
    }
    ProtoDefinition {
        path: String = "path",
        message: Option<String> = "message",
        files: Option<ProtoFiles> = "files",
    }
    ProtoFiles {
        root: String = "root",
        texts: BTreeMap<String, String> = "texts",
    }

    TopicAddress {
        brokers: String = "brokers",
        topic: String = "topic",
        #[serde(default, skip_serializing_if = "is_default")]
        matched: Option<Vec<String>> = "matched" since V2 as "topic_pattern",
        #[serde(default, skip_serializing_if = "is_default")]
        group: Option<String> = "group" since V2 as "consumer_group",
        settings: BTreeMap<String, Password> = "settings",
    }

    Registry {
        url: Option<String> = "url",
        user: Option<String> = "user",
        password: Option<Password> = "password",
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
        // A node of format 1 drops these, and the checks that need them start afresh.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        last_records: BTreeMap<i32, RecordMark> = "last_records",
        #[serde(default, skip_serializing_if = "is_default")]
        caught_up_at: Option<Micros> = "caught_up_at",
        #[serde(default, skip_serializing_if = "is_default")]
        conventions: Conventions = "conventions",
        #[serde(default, skip_serializing_if = "is_default")]
        newest_file: Option<Micros> = "newest_file",
        #[serde(default, skip_serializing_if = "is_default")]
        file_resets: u64 = "file_resets",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        written: Option<Box<SourceProgress>> = "written",
    }

    SourceProgress {
        topic_id: Option<String> = "topic_id",
        offsets: Offsets = "offsets",
        files: u64 = "files",
        file: Option<FileProgress> = "file",
        file_resets: u64 = "file_resets",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        known_through: Option<keelstore_core::Position> = "known_through",
    }

    RecordMark {
        offset: i64 = "offset",
        leader_epoch: Option<i32> = "leader_epoch",
        timestamp: Option<Micros> = "timestamp",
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
        Protobuf = "protobuf" since V2 as "Protobuf",
        Text = "text",
    }

    OnError {
        Stop = "stop",
        Skip = "skip",
    }

    UnknownFields {
        Error = "error",
        Ignore = "ignore",
        Add = "add" since V2 as "unknown_fields = 'add'",
    }

    Epoch {
        Unstated = "unstated" since V2 as "a number with no stated unit",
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

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum StoredPassword {
    Plain(String),
    Encrypted { encrypted: String },
}

impl Record for Password {
    type Stored = StoredPassword;

    fn to_stored(&self, version: FormatVersion) -> Result<StoredPassword> {
        match self {
            Self::Plain(Secret(text)) => Ok(StoredPassword::Plain(text.clone())),
            Self::Encrypted(encrypted) => version
                .require(FormatVersion::V2, "an encrypted password")
                .map(|()| StoredPassword::Encrypted { encrypted: encrypted.clone() }),
        }
    }

    fn from_stored(stored: StoredPassword) -> Result<Self> {
        Ok(match stored {
            StoredPassword::Plain(text) => Self::new(text),
            StoredPassword::Encrypted { encrypted } => Self::Encrypted(encrypted),
        })
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct StoredConventions {
    /// For each column, whether its dates have the day first.
    day_first: BTreeMap<String, bool>,
    /// Each set of fields once, with the partitions that have it.
    supplied: Vec<(BTreeSet<String>, Vec<i32>)>,
}

/// The decimal mark is not stored, because only CSV has one, and a file is read from its start.
impl Record for Conventions {
    type Stored = StoredConventions;

    fn to_stored(&self, _: FormatVersion) -> Result<StoredConventions> {
        let mut supplied = BTreeMap::<_, Vec<_>>::new();
        for (partition, fields) in &self.supplied {
            supplied.entry(fields).or_default().push(*partition);
        }
        let orders = self.date_orders.iter();
        Ok(StoredConventions {
            day_first: orders
                .map(|(name, it)| (name.clone(), *it == DateOrder::DayFirst))
                .collect(),
            supplied: supplied.into_iter().map(|(fields, of)| (fields.clone(), of)).collect(),
        })
    }

    fn from_stored(StoredConventions { day_first, supplied }: StoredConventions) -> Result<Self> {
        let order =
            |is_day_first| if is_day_first { DateOrder::DayFirst } else { DateOrder::MonthFirst };
        let each =
            supplied.iter().flat_map(|(fields, of)| of.iter().map(|it| (*it, fields.clone())));
        Ok(Self {
            decimal: None,
            date_orders: day_first.into_iter().map(|(name, it)| (name, order(it))).collect(),
            supplied: each.collect(),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredMessageOptions {
    is_avro: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    is_protobuf: bool,
    key_format: <Option<KeyFormat> as Record>::Stored,
    is_debezium: bool,
    ignores_deletes: bool,
    clamps_infinity: bool,
}

impl Record for MessageOptions {
    type Stored = StoredMessageOptions;

    fn to_stored(&self, version: FormatVersion) -> Result<StoredMessageOptions> {
        let Self { format, key_format, is_debezium, ignores_deletes, clamps_infinity } = *self;
        let (is_avro, is_protobuf) =
            (format == MessageFormat::Avro, format == MessageFormat::Protobuf);
        if is_protobuf {
            version.require(FormatVersion::V2, "Protobuf")?;
        }
        Ok(StoredMessageOptions {
            is_avro,
            is_protobuf,
            key_format: key_format.to_stored(version)?,
            is_debezium,
            ignores_deletes,
            clamps_infinity,
        })
    }

    fn from_stored(stored: StoredMessageOptions) -> Result<Self> {
        let StoredMessageOptions {
            is_avro,
            is_protobuf,
            key_format,
            is_debezium,
            ignores_deletes,
            clamps_infinity,
        } = stored;
        let format = match (is_avro, is_protobuf) {
            (true, _) => MessageFormat::Avro,
            (_, true) => MessageFormat::Protobuf,
            _ => MessageFormat::Json,
        };
        Ok(Self {
            format,
            key_format: Record::from_stored(key_format)?,
            is_debezium,
            ignores_deletes,
            clamps_infinity,
        })
    }
}
