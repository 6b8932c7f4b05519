//! A table's options, as `WITH (…)` and `ALTER TABLE … SET` give them.

use std::time::Duration;

use keelstore_core::{ColumnId, Error, Grain, Late, PartitionBy, Result, TableDefinition, Upsert};
use keelstore_formats::choose;

use super::{flag, number, unknown_option};

const FIXED: [&str; 4] = ["upsert", "version", "late", "partition_by"];
const ALTERABLE: [&str; 7] =
    ["history", "tombstone_ttl", "sort_by", "retention", "replicas", "shards", "read_only"];
pub(super) const UPSERTS: [(&str, Upsert); 4] = [
    ("none", Upsert::None),
    ("full", Upsert::Full),
    ("partial", Upsert::Partial),
    ("first", Upsert::First),
];

pub(crate) fn alter(table: &mut TableDefinition, name: &str, value: &str) -> Result<()> {
    if FIXED.contains(&name) {
        return Err(Error::invalid(format!(
            "{name} cannot be altered; build a new table and SWAP them"
        )));
    } else if name == "shards" {
        return Err(Error::invalid("shards must be set in a statement of its own"));
    } else if !ALTERABLE.contains(&name) {
        return Err(unknown_option(name, &ALTERABLE));
    }
    set(table, name, value)
}

/// Finds the column that an option names. The name may be in any case, or in double quotes.
pub(super) fn id_of(table: &TableDefinition, name: &str) -> Result<ColumnId> {
    let spelled = name.trim();
    let quoted = spelled.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let spellings = [
        name.to_owned(),
        spelled.to_owned(),
        quoted.map_or(spelled.to_ascii_lowercase(), |name| name.replace("\"\"", "\"")),
    ];
    let found = spellings.iter().find_map(|name| table.id_of(name).ok());
    found.ok_or_else(|| Error::invalid(format!("there is no column {spelled:?}")))
}

pub(crate) fn duration(name: &str, value: &str) -> Result<Duration> {
    let wrong = |expected: &str| Error::invalid(format!("{name} cannot be {value:?}; {expected}"));
    // `humantime` reads `m` as minutes and `M` as months. Mixing them up would lose rows, so
    // both are rejected.
    if value.split(|char: char| !char.is_alphabetic()).any(|unit| unit.eq_ignore_ascii_case("m")) {
        return Err(wrong("write out minutes or months, as in '1 month'"));
    }
    humantime::parse_duration(value).map_err(|_| wrong("write it like '7 days'"))
}

pub(crate) fn set(table: &mut TableDefinition, name: &str, value: &str) -> Result<()> {
    let wrong = |expected: &str| Error::invalid(format!("{name} cannot be {value:?}; {expected}"));
    let span = || duration(name, value);
    let id_of = |column| id_of(table, column).map_err(|error| error.at(name));
    match name {
        "upsert" => table.upsert = choose(name, value, &UPSERTS)?,
        "version" if value.is_empty() => table.version = None,
        "version" => table.version = Some(id_of(value)?),
        "late" => {
            table.late = choose(name, value, &[("merge", Late::Merge), ("drop", Late::Drop)])?
        }
        "tombstone_ttl" => table.tombstone_ttl = span()?,
        "partition_by" if value.is_empty() => table.partition_by = None,
        "partition_by" => {
            let parts = value.trim().strip_suffix(')').and_then(|call| call.split_once('('));
            let (grain, column) = parts.ok_or_else(|| wrong("write it like 'day(column)'"))?;
            let grain = choose(name, grain.trim(), &Grain::BY_NAME)?;
            table.partition_by = Some(PartitionBy { grain, column: id_of(column)? });
        }
        "sort_by" => {
            let mut is_quoted = false;
            let names = value.split_terminator(|char| {
                is_quoted ^= char == '"';
                char == ',' && !is_quoted
            });
            table.sort_by = names.map(id_of).collect::<Result<_>>()?;
        }
        "retention" => table.retention = (!value.is_empty()).then(span).transpose()?,
        "history" => table.history = if value.is_empty() { Duration::ZERO } else { span()? },
        "read_only" => table.read_only = flag(name, value)?,
        "shards" => table.shards = number(name, value)?,
        "replicas" => table.replicas = number(name, value)?,
        // pg_dump writes these. They tune how PostgreSQL stores a table, and change no result.
        "fillfactor" | "parallel_workers" => {}
        _ if name.starts_with("autovacuum_") => {}
        _ => return Err(unknown_option(name, &[&FIXED[..], &ALTERABLE].concat())),
    }
    Ok(())
}
