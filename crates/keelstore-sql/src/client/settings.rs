//! The session settings behind SET and SHOW. Drivers set and read many of PostgreSQL's settings.
//! Except for the time zone, the search path, the role and the isolation level, a setting that would change
//! query results accepts only its default. A name with a dot is the client's own, and takes any text.

mod known;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use keelstore_catalog::PUBLIC;
use keelstore_core::{Error, Result, SqlState};
use keelstore_formats::{Zone, choose};
use known::Takes::{self, Anything, Flag, Level, Nothing, Only, Schemas, Span, ZoneName};
use known::{
    APPLICATION, IDLE_TIMEOUT, ROLE, ROW_SECURITY, SEARCH_PATH, SETTINGS, STALL_TIMEOUT,
    STATEMENT_TIMEOUT, TIME_ZONE, USES_VIEWS,
};
pub(crate) use known::{DEFAULT_ISOLATION, DEFAULT_READ_ONLY, ISOLATION, NO_ROLE};

use crate::parser::{ClientStatement, INTERVAL_ZONE, Params, Statement, identifiers, parse};
use crate::postgres_semantics::functions::time::{Unit, interval_from_text};

const REPEATABLE_READ: &str = "repeatable read";

/// The upper limit of the stall timeout. No user can raise it, because a stalled client keeps a
/// query's memory reserved, or blocks VACUUM.
const STALL_MAX: Duration = Duration::from_hours(1);
const VALUE_BYTES_MAX: usize = 8192;
const CUSTOM_SETTINGS_MAX: usize = 256;

type Values = BTreeMap<Cow<'static, str>, Arc<str>>;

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
    /// The client's own settings that it has ever set. As in PostgreSQL, they are empty once reset.
    custom: BTreeSet<String>,
    pub revision: u64,
}

/// Returns a setting's canonical name, its default, and the values that it accepts.
fn find(name: &str) -> Result<(Cow<'static, str>, &'static str, &'static Takes)> {
    match SETTINGS.iter().find(|(own, ..)| own.eq_ignore_ascii_case(name)) {
        Some((name, default, takes, _)) => Ok((Cow::Borrowed(name), default, takes)),
        None if name.len() <= 255
            && identifiers(name, '.', true).is_ok_and(|parts| parts.len() > 1) =>
        {
            Ok((name.to_ascii_lowercase().into(), "", &Anything))
        }
        None => Err(Error::unsupported(format!(
            "the setting {name:?} is not supported; SHOW ALL lists those that are"
        ))),
    }
}

fn schemas_in(path: &str) -> Result<Vec<String>> {
    if ["", "\"\""].contains(&path.trim()) { Ok(Vec::new()) } else { identifiers(path, ',', true) }
}

/// Parses a duration. A number with no unit is in milliseconds.
pub(crate) fn span(text: &str) -> Option<Duration> {
    let millis = text.trim().parse().ok().map(Duration::from_millis);
    millis.or_else(|| humantime::parse_duration(text.trim()).ok())
}

impl Settings {
    /// Changes a setting. A `value` of `None` resets it to its initial value, or else to its
    /// default.
    pub fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let (key, default, takes) = find(name)?;
        let (name, initial) = (&*key, self.initial.get(&key).cloned());
        if matches!(key, Cow::Owned(_)) && !self.custom.contains(name) {
            if self.custom.len() == CUSTOM_SETTINGS_MAX {
                return Err(Error::too_large(format!(
                    "a session takes {CUSTOM_SETTINGS_MAX} settings of its own"
                )));
            }
            self.custom.insert(name.to_owned());
        }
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
            Schemas => schemas_in(given).map(|_| given)?,
            ZoneName => zone.insert(zone_of(given)?).name(),
        };
        self.local.remove(name);
        self.committed.get_or_insert_with(|| self.session.clone());
        if is_local { &mut self.local } else { &mut self.session }
            .insert(key.clone(), value.into());
        self.revision += 1;
        Ok(())
    }

    /// As in PostgreSQL, it leaves the role as it is.
    pub fn reset_all(&mut self) {
        self.committed.get_or_insert_with(|| self.session.clone());
        let role = self.session.remove_entry(ROLE);
        (self.session, self.revision) = (self.initial.clone(), self.revision + 1);
        self.session.extend(role);
        self.local.retain(|name, _| name == ROLE);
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
    pub fn get(&self, name: &str) -> Result<(Cow<'static, str>, &str)> {
        let (name, default, _) = find(name)?;
        if matches!(name, Cow::Owned(_)) && !self.custom.contains(&*name) {
            return Err(
                SqlState::UndefinedObject.error(format!("the setting {name:?} has not been set"))
            );
        }
        let value = |name: &str| self.local.get(name).or(self.session.get(name));
        let inherited = || value(DEFAULT_ISOLATION).filter(|_| name == ISOLATION);
        let value = value(&name).or_else(inherited).map_or(default, |value| value);
        Ok((name, value))
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        SETTINGS.iter().filter_map(|(name, ..)| Some((*name, self.get(name).ok()?.1)))
    }

    /// The value that RESET would restore.
    pub fn initial(&self, name: &str) -> Option<&str> {
        let (key, default, _) = find(name).ok()?;
        Some(self.initial.get(&key).map_or(default, |value| value))
    }

    pub fn reported(&self) -> Vec<(&'static str, String)> {
        let reported = self.all().zip(SETTINGS).filter(|(_, (.., is_reported))| *is_reported);
        reported.map(|((name, value), _)| (name, value.to_owned())).collect()
    }

    fn changed(&self, name: &str) -> Option<&Arc<str>> {
        self.local.get(name).or_else(|| self.session.get(name))
    }

    /// What SET ROLE has chosen.
    pub fn role(&self) -> Option<Arc<str>> {
        self.changed(ROLE).filter(|role| ***role != *NO_ROLE).cloned()
    }

    pub fn application(&self) -> Option<Arc<str>> {
        self.changed(APPLICATION).cloned()
    }

    /// If it is false, a statement fails that a policy would apply to.
    pub fn applies_policies(&self) -> bool {
        self.changed(ROW_SECURITY).is_none_or(|value| **value == *"on")
    }

    /// It is empty for the default.
    pub fn zone_name(&self) -> &str {
        self.changed(TIME_ZONE).map_or("", |name| name)
    }

    pub fn zone(&self) -> Zone {
        match self.zone_name() {
            "" => Zone::default(),
            name => Zone::of_setting(name).expect("it was checked when it was set"),
        }
    }

    /// The schemas of `search_path`, in which `$user` stands for the current role.
    pub fn search_path(&self, user: &str) -> Arc<[String]> {
        static DEFAULT: LazyLock<Arc<[String]>> = LazyLock::new(|| Arc::new([PUBLIC.to_owned()]));
        let Some(path) = self.changed(SEARCH_PATH) else {
            return DEFAULT.clone();
        };
        let schemas = schemas_in(path).expect("it was checked when it was set").into_iter();
        let user = self.role().unwrap_or_else(|| user.into());
        schemas.map(|schema| if schema == "$user" { user.to_string() } else { schema }).collect()
    }

    /// Whether a query of a table may read the rollups of that table's live views.
    pub fn uses_views(&self) -> bool {
        self.changed(USES_VIEWS).is_none_or(|value| **value == *"on")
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
pub fn setting_set_by(sql: &str) -> Option<Result<(String, String)>> {
    use ClientStatement::{Reset, Set};
    // Skip parsing other statements: they can be long, and nested deeply enough to overflow a small
    // stack.
    if sql.len() > 1024 || !sql.to_ascii_lowercase().contains("set") {
        return None;
    }
    let (name, value) = match parse(sql, Params::NONE, |_| Ok(())).ok()?.0 {
        Statement::Client(Set { name, value, .. }) => (name, value),
        Statement::Client(Reset(Some(name))) => (name, None),
        _ => return None,
    };
    let name = name.to_ascii_lowercase();
    let known = ["statement_timeout", "timezone", SEARCH_PATH, USES_VIEWS, ROLE];
    (known.contains(&&*name) || name.contains('.')).then_some(())?;
    let mut settings = Settings::default();
    let set = settings.set(&name, value.as_deref(), false);
    Some(set.and_then(|()| Ok((name.clone(), settings.get(&name)?.1.to_owned()))))
}
