//! Input options. Each has one name as a query parameter, a `load` flag and a source option.

use keelstore_core::{Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// The unit of a number that is given for a timestamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Epoch {
    Seconds,
    #[default]
    Millis,
    Micros,
    Nanos,
}

/// How a stream record's key is read, for the deletes that have nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyFormat {
    #[default]
    Json,
    Text,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputOptions {
    pub on_error: OnError,
    pub unknown_fields: UnknownFields,
    pub epoch: Epoch,
    /// CSV's other spelling of NULL.
    pub null: Option<String>,
}

impl InputOptions {
    pub const NAMES: [&str; 4] = ["on_error", "unknown_fields", "epoch", "null"];

    /// Sets an option by name. Gives `false` if there is none of that name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool> {
        match name {
            "on_error" => {
                self.on_error =
                    choose(name, value, &[("stop", OnError::Stop), ("skip", OnError::Skip)])?;
            }
            "unknown_fields" => {
                let choices = [("error", UnknownFields::Error), ("ignore", UnknownFields::Ignore)];
                self.unknown_fields = choose(name, value, &choices)?;
            }
            "epoch" => {
                use Epoch::{Micros, Millis, Nanos, Seconds};
                let choices = [("s", Seconds), ("ms", Millis), ("us", Micros), ("ns", Nanos)];
                self.epoch = choose(name, value, &choices)?;
            }
            "null" => self.null = Some(value.to_owned()),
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
