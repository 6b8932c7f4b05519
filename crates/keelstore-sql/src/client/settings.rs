//! What SET changes and SHOW shows. Drivers send and ask for many of PostgreSQL's settings. Those
//! that would change an answer take only the value that they have.

use std::collections::BTreeMap;
use std::time::Duration;

use keelstore_core::{Error, Result};
use keelstore_formats::choose;

enum Takes {
    Nothing,
    /// Other spellings of its one value, in lower case with no spaces.
    Only(&'static [&'static str]),
    /// It has no effect here.
    Anything,
    Flag,
    Span,
}
use Takes::{Anything, Flag, Nothing, Only, Span};

const STATEMENT_TIMEOUT: &str = "statement_timeout";
const IDLE_TIMEOUT: &str = "idle_session_timeout";
const STALL_TIMEOUT: &str = "idle_in_transaction_session_timeout";
const READ_ONLY: &str = "default_transaction_read_only";
const ISOLATION: Takes = Only(&["readuncommitted"]);
/// Clients choose their queries of the catalog by it.
const VERSION: &str = concat!("15.0 (Keelstore ", env!("CARGO_PKG_VERSION"), ")");
/// No user can lift it: a client that stalls holds a query's memory, or keeps VACUUM waiting.
const STALL_MAX: Duration = Duration::from_hours(1);
const VALUE_BYTES_MAX: usize = 1024;

/// Each with its default, and whether the protocol reports it.
const SETTINGS: [(&str, &str, Takes, bool); 27] = [
    ("application_name", "", Anything, true),
    ("bytea_output", "hex", Only(&[]), false),
    ("client_encoding", "UTF8", Only(&["utf-8", "unicode"]), true),
    ("client_min_messages", "notice", Anything, false),
    ("DateStyle", "ISO, MDY", Only(&["iso", "iso,ymd", "iso,dmy"]), true),
    ("default_table_access_method", "keelstore", Nothing, false),
    ("default_transaction_isolation", "read committed", ISOLATION, false),
    (READ_ONLY, "off", Flag, true),
    ("extra_float_digits", "1", Anything, false),
    (STALL_TIMEOUT, "5min", Span, false),
    (IDLE_TIMEOUT, "1h", Span, false),
    ("in_hot_standby", "off", Nothing, true),
    ("integer_datetimes", "on", Nothing, true),
    ("IntervalStyle", "postgres", Only(&[]), true),
    ("lc_collate", "C", Nothing, false),
    ("lock_timeout", "0", Span, false),
    ("max_identifier_length", "255", Nothing, false),
    ("max_index_keys", "1600", Nothing, false),
    ("password_encryption", "scram-sha-256", Only(&[]), false),
    (
        "search_path",
        "public",
        Only(&["$user,public", "pg_catalog,public", "public,pg_catalog"]),
        false,
    ),
    ("server_encoding", "UTF8", Nothing, true),
    ("server_version", VERSION, Nothing, true),
    ("server_version_num", "150000", Nothing, false),
    ("standard_conforming_strings", "on", Only(&["true"]), true),
    (STATEMENT_TIMEOUT, "0", Span, false),
    ("TimeZone", "UTC", Only(&["etc/utc", "gmt", "etc/gmt", "z", "0", "+00", "+00:00"]), true),
    ("transaction_isolation", "read committed", ISOLATION, false),
];

#[derive(Default)]
pub(crate) struct Settings {
    session: BTreeMap<&'static str, String>,
    /// Until the transaction ends.
    local: BTreeMap<&'static str, String>,
    pub revision: u64,
}

fn find(name: &str) -> Result<&'static (&'static str, &'static str, Takes, bool)> {
    SETTINGS.iter().find(|(own, ..)| own.eq_ignore_ascii_case(name)).ok_or_else(|| {
        Error::invalid(format!(
            "the setting {name:?} is not supported; SHOW ALL lists those that are"
        ))
    })
}

/// A bare number is milliseconds.
fn span(text: &str) -> Option<Duration> {
    let millis = text.trim().parse().ok().map(Duration::from_millis);
    millis.or_else(|| humantime::parse_duration(text.trim()).ok())
}

impl Settings {
    /// `None` is its default.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let &(name, default, ref takes, _) = find(name)?;
        let given = value.unwrap_or(default);
        let bare = |text: &str| text.replace([' ', '"'], "").to_ascii_lowercase();
        let value = match takes {
            _ if given.len() > VALUE_BYTES_MAX || given.contains('\0') => {
                return Err(Error::invalid(format!("{name} takes a short text")));
            }
            Nothing => return Err(Error::invalid(format!("{name} cannot be changed"))),
            Only(others) if bare(given) == bare(default) || others.contains(&&*bare(given)) => {
                default
            }
            Only(_) => {
                let cause =
                    format!("{name} = {given:?} is not supported; it is always '{default}'");
                return Err(Error::invalid(cause));
            }
            Flag => choose(
                name,
                given,
                &[("on", "on"), ("off", "off"), ("true", "on"), ("false", "off")],
            )?,
            Span if span(given).is_none() => {
                let advice = "it takes a time such as '30s', or 0 for none";
                return Err(Error::invalid(format!("{name} cannot be {given:?}; {advice}")));
            }
            Span | Anything => given,
        };
        self.local.remove(name);
        if is_local { &mut self.local } else { &mut self.session }.insert(name, value.to_owned());
        self.revision += 1;
        Ok(())
    }

    pub fn reset_all(&mut self) {
        *self = Self { revision: self.revision + 1, ..Self::default() };
    }

    pub fn end_transaction(&mut self) {
        self.revision += std::mem::take(&mut self.local).len() as u64;
    }

    /// Its own spelling of the name, and its value.
    pub fn get(&self, name: &str) -> Result<(&'static str, &str)> {
        let &(name, default, ..) = find(name)?;
        Ok((name, self.local.get(name).or(self.session.get(name)).map_or(default, String::as_str)))
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        SETTINGS.iter().filter_map(|(name, ..)| self.get(name).ok())
    }

    pub fn reported(&self) -> Vec<(&'static str, String)> {
        let reported = self.all().zip(&SETTINGS).filter(|(_, (.., is_reported))| *is_reported);
        reported.map(|((name, value), _)| (name, value.to_owned())).collect()
    }

    pub fn is_read_only(&self) -> bool {
        self.get(READ_ONLY).is_ok_and(|(_, value)| value == "on")
    }

    fn limit(&self, name: &str) -> Duration {
        let limit = self.get(name).ok().and_then(|(_, value)| span(value));
        limit.filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX)
    }

    pub fn statement_timeout(&self) -> Duration {
        self.limit(STATEMENT_TIMEOUT)
    }

    pub fn patience(&self, is_idle: bool) -> Duration {
        if is_idle { self.limit(IDLE_TIMEOUT) } else { self.limit(STALL_TIMEOUT).min(STALL_MAX) }
    }
}
