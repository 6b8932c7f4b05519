//! The entries of the two logs, and their columns. The columns are a stored format.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{
    ArrayRef, Float64Array, Int64Array, StringViewBuilder, TimestampMicrosecondArray,
};
use keelstore_core::ColumnType::{BigInt, Double, Text, TimestampTz};
use keelstore_core::{Micros, SqlState};

use crate::common::rows::Columns;

pub(crate) trait Entry: Send + Sized + 'static {
    /// The log's name, as a table of the schema `system`.
    const LOG: &str;
    /// The first is the entry's time.
    const COLUMNS: &Columns;
    /// How long an entry may wait in memory.
    const DELAY_MAX: Duration;

    fn text_bytes(&self) -> usize;
    fn columns(all: &[Self], node: &str) -> Vec<ArrayRef>;
}

pub(crate) struct QueryEntry {
    pub started_at: Micros,
    pub duration: Duration,
    pub user: Option<Arc<str>>,
    pub user_id: Option<u64>,
    pub application: Option<Arc<str>>,
    pub sql: Arc<str>,
    pub rows: u64,
    pub bytes: u64,
    pub memory_bytes: u64,
    pub error: Option<Box<(SqlState, String)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    Login,
    TokenLogin,
    FailedLogin,
    Refusal,
    Ddl,
    Grant,
}

pub(crate) struct AuditEntry {
    pub at: Micros,
    pub event: Event,
    pub user: Option<Arc<str>>,
    /// What SET ROLE has made the user.
    pub role: Option<String>,
    pub address: Option<IpAddr>,
    /// A statement without its literals, or a route.
    pub request: Option<Arc<str>>,
    pub error: Option<String>,
}

fn times<T>(all: &[T], of: impl Fn(&T) -> Micros) -> ArrayRef {
    let times = TimestampMicrosecondArray::from_iter_values(all.iter().map(|it| of(it).0));
    Arc::new(times.with_data_type(TimestampTz.arrow()))
}

fn counts<T>(all: &[T], of: impl Fn(&T) -> u64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(all.iter().map(|it| of(it) as i64)))
}

fn texts<'a, T, S: AsRef<str>>(all: &'a [T], of: impl Fn(&'a T) -> Option<S>) -> ArrayRef {
    let mut texts = StringViewBuilder::with_capacity(all.len()).with_deduplicate_strings();
    all.iter().for_each(|it| texts.append_option(of(it)));
    Arc::new(texts.finish())
}

impl Entry for QueryEntry {
    const LOG: &str = "query_log";
    const COLUMNS: &Columns = &[
        ("started_at", TimestampTz),
        ("user_name", Text),
        ("sql", Text),
        ("duration_ms", Double),
        ("rows", BigInt),
        ("bytes", BigInt),
        ("memory_bytes", BigInt),
        ("sqlstate", Text),
        ("error", Text),
        ("node", Text),
        ("application_name", Text),
        ("user_id", BigInt),
    ];
    const DELAY_MAX: Duration = Duration::from_secs(3);

    fn text_bytes(&self) -> usize {
        // The statements of a cached plan share their text.
        let own = if Arc::strong_count(&self.sql) > 2 { 0 } else { self.sql.len() };
        own + self.error.as_ref().map_or(0, |it| it.1.len())
    }

    fn columns(all: &[Self], node: &str) -> Vec<ArrayRef> {
        let millis = all.iter().map(|it| it.duration.as_micros() as f64 / 1e3);
        vec![
            times(all, |it| it.started_at),
            texts(all, |it| it.user.as_deref()),
            texts(all, |it| Some(&*it.sql)),
            Arc::new(Float64Array::from_iter_values(millis)),
            counts(all, |it| it.rows),
            counts(all, |it| it.bytes),
            counts(all, |it| it.memory_bytes),
            texts(all, |it| it.error.as_ref().map(|it| it.0.code())),
            texts(all, |it| it.error.as_ref().map(|it| &it.1)),
            texts(all, |_| Some(node)),
            texts(all, |it| it.application.as_deref()),
            Arc::new(Int64Array::from_iter(all.iter().map(|it| it.user_id.map(u64::cast_signed)))),
        ]
    }
}

impl Entry for AuditEntry {
    const LOG: &str = "audit_log";
    const COLUMNS: &Columns = &[
        ("at", TimestampTz),
        ("user_name", Text),
        ("event", Text),
        ("request", Text),
        ("error", Text),
        ("role_name", Text),
        ("address", Text),
        ("node", Text),
    ];
    const DELAY_MAX: Duration = Duration::from_millis(500);

    fn text_bytes(&self) -> usize {
        self.request.as_deref().map_or(0, str::len) + self.error.as_deref().map_or(0, str::len)
    }

    fn columns(all: &[Self], node: &str) -> Vec<ArrayRef> {
        let event = |it: &Self| match it.event {
            Event::Login | Event::TokenLogin => Some("login"),
            Event::FailedLogin => Some("failed login"),
            Event::Refusal => Some("refusal"),
            Event::Ddl => Some("ddl"),
            Event::Grant => Some("grant"),
        };
        vec![
            times(all, |it| it.at),
            texts(all, |it| it.user.as_deref()),
            texts(all, event),
            texts(all, |it| it.request.as_deref()),
            texts(all, |it| it.error.as_deref()),
            texts(all, |it| it.role.as_deref()),
            texts(all, |it| it.address.map(|it| it.to_string())),
            texts(all, |_| Some(node)),
        ]
    }
}
