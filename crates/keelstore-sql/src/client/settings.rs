//! The session settings behind SET and SHOW. Drivers set and read many of PostgreSQL's settings.
//! Except for the time zone and the isolation level, a setting that would change query results accepts only its default.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use Takes::{Anything, Flag, Level, Nothing, Only, Span, ZoneName};
use keelstore_core::{Error, Result};
use keelstore_formats::{Zone, choose};

use crate::parser::{ClientStatement, INTERVAL_ZONE, Params, Statement, parse};
use crate::postgres_semantics::functions::time::{Unit, interval_from_text};

enum Takes {
    Nothing,
    /// Only the default value is accepted. The list has other spellings of that value, in lower
    /// case with no spaces.
    Only(&'static [&'static str]),
    /// Any value is accepted, because the setting has no effect in Keelstore.
    Anything,
    Flag,
    Level,
    Span,
    ZoneName,
}

const STATEMENT_TIMEOUT: &str = "statement_timeout";
const IDLE_TIMEOUT: &str = "idle_session_timeout";
const STALL_TIMEOUT: &str = "idle_in_transaction_session_timeout";
const TIME_ZONE: &str = "TimeZone";
pub(crate) const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";
pub(crate) const ISOLATION: &str = "transaction_isolation";
pub(crate) const DEFAULT_ISOLATION: &str = "default_transaction_isolation";
const REPEATABLE_READ: &str = "repeatable read";
/// The reported `server_version`. Clients use it to choose which catalog queries to send.
const VERSION: &str = concat!("15.0 (Keelstore ", env!("CARGO_PKG_VERSION"), ")");
/// The upper limit of the stall timeout. No user can raise it, because a stalled client keeps a
/// query's memory reserved, or blocks VACUUM.
const STALL_MAX: Duration = Duration::from_hours(1);
const VALUE_BYTES_MAX: usize = 1024;

/// Each setting's name, its default, the values it accepts, and whether the protocol reports it.
const SETTINGS: [(&str, &str, Takes, bool); 27] = [
    ("application_name", "", Anything, true),
    ("bytea_output", "hex", Only(&[]), false),
    ("client_encoding", "UTF8", Only(&["utf-8", "unicode"]), true),
    ("client_min_messages", "notice", Anything, false),
    ("DateStyle", "ISO, MDY", Only(&["iso", "iso,ymd", "iso,dmy"]), true),
    ("default_table_access_method", "keelstore", Nothing, false),
    (DEFAULT_ISOLATION, "read committed", Level, false),
    (DEFAULT_READ_ONLY, "off", Flag, true),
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
    (TIME_ZONE, "UTC", ZoneName, true),
    (ISOLATION, "read committed", Level, false),
];

type Values = BTreeMap<&'static str, Arc<str>>;

/// The session's values and the local ones, at a savepoint.
pub(crate) struct SavedSettings(Values, Values);

#[derive(Default)]
pub(crate) struct Settings {
    session: Values,
    /// The values of SET LOCAL, which last until the transaction ends.
    local: Values,
    /// The values that the client set when it connected. RESET restores them.
    initial: Values,
    /// A copy of `session` from before the current transaction first changed a setting, for
    /// rollback.
    committed: Option<Values>,
    pub revision: u64,
}

fn find(name: &str) -> Result<&'static (&'static str, &'static str, Takes, bool)> {
    SETTINGS.iter().find(|(own, ..)| own.eq_ignore_ascii_case(name)).ok_or_else(|| {
        Error::unsupported(format!(
            "the setting {name:?} is not supported; SHOW ALL lists those that are"
        ))
    })
}

/// Parses a duration. A number with no unit is in milliseconds.
fn span(text: &str) -> Option<Duration> {
    let millis = text.trim().parse().ok().map(Duration::from_millis);
    millis.or_else(|| humantime::parse_duration(text.trim()).ok())
}

impl Settings {
    /// Changes a setting. A `value` of `None` resets it to its initial value, or else to its
    /// default.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let &(name, default, ref takes, _) = find(name)?;
        let initial = self.initial.get(name).cloned();
        let given = value.or(initial.as_deref()).unwrap_or(default);
        let bare = |text: &str| text.replace([' ', '"'], "").to_ascii_lowercase();
        let (mut zone, is_local) = (None, is_local || name == ISOLATION);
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
                return Err(Error::unsupported(cause));
            }
            Flag => choose(
                name,
                given,
                &[("on", "on"), ("off", "off"), ("true", "on"), ("false", "off")],
            )?,
            Level => match &*bare(given) {
                "readcommitted" | "readuncommitted" => default,
                "repeatableread" => REPEATABLE_READ,
                "serializable" => {
                    return Err(Error::unsupported(
                        "SERIALIZABLE is not supported; the highest level is REPEATABLE READ",
                    ));
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "{name} cannot be {given:?}; it takes '{default}' or '{REPEATABLE_READ}'"
                    )));
                }
            },
            Span if span(given).is_none() => {
                let advice = "it takes a time such as '30s', or 0 for none";
                return Err(Error::invalid(format!("{name} cannot be {given:?}; {advice}")));
            }
            Span | Anything => given,
            ZoneName => zone.insert(zone_of(given)?).name(),
        };
        self.local.remove(name);
        self.committed.get_or_insert_with(|| self.session.clone());
        if is_local { &mut self.local } else { &mut self.session }.insert(name, value.into());
        self.revision += 1;
        Ok(())
    }

    pub fn reset_all(&mut self) {
        self.committed.get_or_insert_with(|| self.session.clone());
        (self.session, self.revision) = (self.initial.clone(), self.revision + 1);
        self.local.clear();
    }

    /// Sets the value that a setting starts with, for a whole connection or request.
    pub fn set_initial(&mut self, name: &str, value: &str) -> Result<()> {
        self.set(name, Some(value), false)?;
        (self.initial, self.committed) = (self.session.clone(), None);
        Ok(())
    }

    /// Undoes the changes that the current transaction made to the settings.
    pub fn roll_back(&mut self) {
        if let Some(committed) = self.committed.take() {
            (self.session, self.revision) = (committed, self.revision + 1);
        }
        self.end_transaction();
    }

    pub fn save(&self) -> SavedSettings {
        SavedSettings(self.session.clone(), self.local.clone())
    }

    pub fn restore(&mut self, SavedSettings(session, local): &SavedSettings) {
        (self.session, self.local, self.revision) =
            (session.clone(), local.clone(), self.revision + 1);
    }

    pub fn end_transaction(&mut self) {
        self.committed = None;
        self.revision += std::mem::take(&mut self.local).len() as u64;
    }

    /// Returns the canonical spelling of the setting's name, and its current value.
    pub fn get(&self, name: &str) -> Result<(&'static str, &str)> {
        let &(name, default, ..) = find(name)?;
        let value = |name| self.local.get(name).or(self.session.get(name));
        let inherited = || value(DEFAULT_ISOLATION).filter(|_| name == ISOLATION);
        Ok((name, value(name).or_else(inherited).map_or(default, |value| value)))
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        SETTINGS.iter().filter_map(|(name, ..)| self.get(name).ok())
    }

    pub fn reported(&self) -> Vec<(&'static str, String)> {
        let reported = self.all().zip(&SETTINGS).filter(|(_, (.., is_reported))| *is_reported);
        reported.map(|((name, value), _)| (name, value.to_owned())).collect()
    }

    pub fn zone(&self) -> Zone {
        let name = self.local.get(TIME_ZONE).or(self.session.get(TIME_ZONE));
        name.map_or_else(Zone::default, |name| {
            Zone::of_setting(name).expect("it was checked when it was set")
        })
    }

    pub fn is_read_only(&self) -> bool {
        self.get(DEFAULT_READ_ONLY).is_ok_and(|(_, value)| value == "on")
    }

    pub fn is_repeatable(&self) -> bool {
        self.get(ISOLATION).is_ok_and(|(_, value)| value == REPEATABLE_READ)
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

fn zone_of(given: &str) -> Result<Zone> {
    let Some(text) = given.strip_prefix(INTERVAL_ZONE) else { return Zone::of_setting(given) };
    // Unlike in a zone's name, a positive offset is east of Greenwich.
    let last = if text.contains(':') { Unit::Minute } else { Unit::Hour };
    let interval = interval_from_text(text, Some((Unit::Hour, last)))?;
    Zone::of_setting(&(interval.length() as f64 / 3.6e9).to_string())
}

/// If `sql` sets or resets a setting that a single request can carry, returns the setting's name
/// and new value. This is for clients that must remember such settings themselves between requests.
pub fn setting_set_by(sql: &str) -> Option<Result<(&'static str, String)>> {
    use ClientStatement::{Reset, Set};
    // Skip parsing other statements: they can be long, and nested deeply enough to overflow a small
    // stack.
    if sql.len() > 1024 || !sql.to_ascii_lowercase().contains("time") {
        return None;
    }
    let (name, value) = match parse(sql, Params::NONE, |_| Ok(())).ok()?.0 {
        Statement::Client(Set { name, value, .. }) => (name, value),
        Statement::Client(Reset(Some(name))) => (name, None),
        _ => return None,
    };
    let name = ["statement_timeout", "timezone"]
        .into_iter()
        .find(|own| own.eq_ignore_ascii_case(&name))?;
    let mut settings = Settings::default();
    Some(
        settings
            .set(name, value.as_deref(), false)
            .and_then(|()| Ok((name, settings.get(name)?.1.to_owned()))),
    )
}
