//! Input options. Each has one name as a query parameter, a `load` flag and a source option.

use keelstore_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::text::encoding_named;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Ndjson,
    Json,
    Csv,
    Arrow,
    Parquet,
}

impl Format {
    pub const BY_NAME: [(&str, Self); 5] = [
        ("ndjson", Self::Ndjson),
        ("json", Self::Json),
        ("csv", Self::Csv),
        ("arrow", Self::Arrow),
        ("parquet", Self::Parquet),
    ];

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Ndjson => "application/x-ndjson",
            Self::Json => "application/json",
            Self::Csv => "text/csv",
            Self::Arrow => "application/vnd.apache.arrow.stream",
            Self::Parquet => "application/vnd.apache.parquet",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    #[default]
    Stop,
    Skip,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnknownFields {
    #[default]
    Error,
    Ignore,
    /// Adds a column for the field. Only a source can do that.
    Add,
}

/// The unit of a number that is given for a timestamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Epoch {
    /// Milliseconds, but a number that is more likely to be seconds is refused.
    #[default]
    Unstated,
    Seconds,
    Millis,
    Micros,
    Nanos,
}

impl Epoch {
    pub const BY_NAME: [(&str, Self); 4] =
        [("s", Self::Seconds), ("ms", Self::Millis), ("us", Self::Micros), ("ns", Self::Nanos)];
}

/// How a stream's records are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageOptions {
    pub format: MessageFormat,
    /// The format of message keys. `None` means the same format as the values.
    pub key_format: Option<KeyFormat>,
    pub is_debezium: bool,
    pub ignores_deletes: bool,
    /// Whether PostgreSQL's `infinity` is clamped to the last supported time. Otherwise it is
    /// refused.
    pub clamps_infinity: bool,
}

impl MessageOptions {
    pub(crate) fn key_format(self) -> KeyFormat {
        self.key_format.unwrap_or(match self.format {
            MessageFormat::Json => KeyFormat::Json,
            MessageFormat::Avro => KeyFormat::Avro,
            MessageFormat::Protobuf => KeyFormat::Protobuf,
        })
    }

    pub fn keys_need_schemas(self) -> bool {
        matches!(self.key_format(), KeyFormat::Avro | KeyFormat::Protobuf)
    }

    pub fn needs_schemas(self) -> bool {
        self.format != MessageFormat::Json || self.keys_need_schemas()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageFormat {
    #[default]
    Json,
    Avro,
    Protobuf,
}

impl MessageFormat {
    pub const BY_NAME: [(&str, Self); 3] =
        [("json", Self::Json), ("avro", Self::Avro), ("protobuf", Self::Protobuf)];
}

/// How a message's key is read. Deletes that have only a key need this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyFormat {
    Json,
    Avro,
    Protobuf,
    Text,
}

impl KeyFormat {
    pub const BY_NAME: [(&str, Self); 4] = [
        ("json", Self::Json),
        ("avro", Self::Avro),
        ("protobuf", Self::Protobuf),
        ("text", Self::Text),
    ];
}

const ON_ERROR: [(&str, OnError); 2] = [("stop", OnError::Stop), ("skip", OnError::Skip)];
const UNKNOWN_FIELDS: [(&str, UnknownFields); 3] = [
    ("error", UnknownFields::Error),
    ("ignore", UnknownFields::Ignore),
    ("add", UnknownFields::Add),
];
const DECIMAL_MARKS: [(&str, DecimalMark); 2] =
    [("point", DecimalMark::Point), ("comma", DecimalMark::Comma)];
const DATE_ORDERS: [(&str, DateOrder); 2] =
    [("dmy", DateOrder::DayFirst), ("mdy", DateOrder::MonthFirst)];

/// The mark between a number's whole part and its fraction. The other mark may separate thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DecimalMark {
    Point,
    Comma,
}

/// The order of day and month in a date like 03/04/2026.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputOptions {
    pub on_error: OnError,
    pub unknown_fields: UnknownFields,
    /// The unit of numeric timestamps. Debezium input needs it to be explicit; other input has a
    /// default.
    pub epoch: Option<Epoch>,
    /// A spelling of NULL in CSV, besides the empty cell.
    pub null: Option<String>,
    /// The decimal mark. If this or any of the next three options is unset, it is detected from the
    /// input.
    pub decimal: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    pub encoding: Option<String>,
    pub delimiter: Option<u8>,
    /// The number of lines above the CSV header.
    pub skip_lines: Option<u16>,
}

pub struct InputOption {
    pub name: &'static str,
    pub about: &'static str,
    /// Whether the option applies only to files, and not to a topic's records.
    pub is_for_files: bool,
}

const fn option(name: &'static str, about: &'static str) -> InputOption {
    InputOption { name, about, is_for_files: false }
}

const fn for_files(name: &'static str, about: &'static str) -> InputOption {
    InputOption { name, about, is_for_files: true }
}

impl InputOptions {
    /// The flags of `load`, the write route's description and a source's options are made from this.
    pub const ALL: [InputOption; 9] = [
        option("on_error", "stop at a bad record, or skip it into system.rejects [default: stop]"),
        option("unknown_fields", "error or ignore, for a field with no column [default: error]"),
        option(
            "epoch",
            "s, ms, us or ns: the unit of a number for a timestamp [default: ms, from 1973 on]",
        ),
        option("decimal", "point or comma: the mark before a fraction, as in 1,234"),
        option("date_order", "dmy or mdy: the order in a date like 03/04/2026"),
        for_files("encoding", "The encoding of text without a byte-order mark [default: utf-8]"),
        for_files(
            "delimiter",
            "What separates CSV's cells: one character, or tab [default: found]",
        ),
        for_files("skip_lines", "How many lines lie above CSV's header [default: found]"),
        for_files("null", "Another spelling of NULL in CSV, besides the empty cell"),
    ];

    /// Refuses what only a source can do.
    pub fn check_for_direct_write(&self) -> Result<()> {
        match self.unknown_fields {
            UnknownFields::Add => Err(Error::invalid(
                "unknown_fields = 'add' is only for sources; here it takes 'error', 'ignore'",
            )),
            _ => Ok(()),
        }
    }

    /// The options that are set, as [`Self::set`] takes them.
    pub fn given(&self) -> Vec<(&'static str, String)> {
        let words = [
            ("on_error", word_for(self.on_error, &ON_ERROR)),
            ("unknown_fields", word_for(self.unknown_fields, &UNKNOWN_FIELDS)),
            ("epoch", self.epoch.and_then(|it| word_for(it, &Epoch::BY_NAME))),
            ("decimal", self.decimal.and_then(|it| word_for(it, &DECIMAL_MARKS))),
            ("date_order", self.date_order.and_then(|it| word_for(it, &DATE_ORDERS))),
            ("null", self.null.as_deref()),
            ("encoding", self.encoding.as_deref()),
        ];
        let others = [
            ("delimiter", self.delimiter.map(|byte| char::from(byte).to_string())),
            ("skip_lines", self.skip_lines.map(|lines| lines.to_string())),
        ];
        let all =
            words.into_iter().map(|(name, word)| (name, word.map(str::to_owned))).chain(others);
        all.filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Sets an option by name. Returns `false` if there is none of that name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool> {
        let refuse =
            |takes| Error::invalid(format!("{name} cannot be {value:?}; it takes {takes}"));
        match name {
            "on_error" => self.on_error = choose(name, value, &ON_ERROR)?,
            "unknown_fields" => self.unknown_fields = choose(name, value, &UNKNOWN_FIELDS)?,
            "epoch" => self.epoch = Some(choose(name, value, &Epoch::BY_NAME)?),
            "null" => self.null = Some(value.to_owned()),
            "decimal" => self.decimal = Some(choose(name, value, &DECIMAL_MARKS)?),
            "date_order" => self.date_order = Some(choose(name, value, &DATE_ORDERS)?),
            "encoding" => self.encoding = Some(encoding_named(value)?.name().to_owned()),
            "delimiter" => {
                self.delimiter = Some(match value.as_bytes() {
                    b"tab" | b"\\t" => b'\t',
                    &[byte] if !b"\"\r\n".contains(&byte) => byte,
                    _ => return Err(refuse("one ASCII character, or 'tab'")),
                });
            }
            "skip_lines" => {
                self.skip_lines = Some(value.parse().map_err(|_| refuse("a number up to 65535"))?);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// Reads an option that is one of a few words.
pub fn choose<T: Copy>(option: &str, value: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| format!("'{word}'")).collect();
        Error::invalid(format!("{option} cannot be {value:?}; it takes {}", words.join(", ")))
    })
}

/// The inverse of [`choose`].
pub fn word_for<'a, T: PartialEq>(value: T, choices: &[(&'a str, T)]) -> Option<&'a str> {
    choices.iter().find(|(_, choice)| *choice == value).map(|(word, _)| *word)
}
