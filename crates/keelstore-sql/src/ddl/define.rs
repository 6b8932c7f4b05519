//! Converts CREATE and ALTER statements to definitions, and definitions back to SQL.

mod alter;
mod mirror;
mod options;
mod show;
mod show_source;
mod sink;
mod source;
mod table;

use keelstore_core::{Error, Result};
use keelstore_formats::choose;

pub(crate) use alter::alter_table;
pub(crate) use mirror::{alter_mirror, mirror};
pub(crate) use options::{alter as alter_option, duration, set as set_option};
pub(crate) use show::{SHOW_COLUMNS, show_create};
pub(crate) use sink::{alter_sink, sink};
pub(crate) use source::{alter_source, source};
pub(crate) use table::table;

pub(crate) fn flag(name: &str, value: &str) -> Result<bool> {
    choose(name, value, &[("false", false), ("true", true)])
}

pub(crate) fn number(name: &str, value: &str) -> Result<u32> {
    let wrong = |_| Error::invalid(format!("{name} cannot be {value:?}; it takes a number"));
    value.parse().map_err(wrong)
}

pub(crate) fn unknown_option(name: &str, known: &[&str]) -> Error {
    Error::invalid(format!(
        "there is no option {name:?} here; the options are {}",
        known.join(", ")
    ))
}
