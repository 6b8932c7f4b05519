//! The settings that exist, and the values that each accepts.

use Takes::{Anything, Flag, Level, Nothing, Only, Schemas, Span, ZoneName};

pub(super) enum Takes {
    Nothing,
    /// Only the default value is accepted. The list has other spellings of that value, in lower
    /// case with no spaces.
    Only(&'static [&'static str]),
    /// Any value is accepted here. Most of these settings have no effect in Keelstore.
    Anything,
    Flag,
    Level,
    Schemas,
    Span,
    ZoneName,
}

pub(super) const STATEMENT_TIMEOUT: &str = "statement_timeout";
pub(super) const IDLE_TIMEOUT: &str = "idle_session_timeout";
pub(super) const STALL_TIMEOUT: &str = "idle_in_transaction_session_timeout";
pub(super) const APPLICATION: &str = "application_name";
pub(super) const ROLE: &str = "role";
pub(crate) const NO_ROLE: &str = "none";
pub(super) const ROW_SECURITY: &str = "row_security";
pub(super) const TIME_ZONE: &str = "TimeZone";
pub(super) const SEARCH_PATH: &str = "search_path";
pub(super) const USES_VIEWS: &str = "use_materialized_views";
pub(crate) const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";
pub(crate) const ISOLATION: &str = "transaction_isolation";
pub(crate) const DEFAULT_ISOLATION: &str = "default_transaction_isolation";

/// The reported `server_version`. Clients use it to choose which catalog queries to send.
const VERSION: &str = concat!("15.0 (Keelstore ", env!("CARGO_PKG_VERSION"), ")");

/// Each setting's name, its default, the values it accepts, and whether the protocol reports it.
pub(super) const SETTINGS: &[(&str, &str, Takes, bool)] = &[
    (APPLICATION, "", Anything, true),
    ("bytea_output", "hex", Only(&[]), false),
    ("check_function_bodies", "on", Anything, false),
    ("client_encoding", "UTF8", Only(&["utf-8", "unicode"]), true),
    ("client_min_messages", "notice", Anything, false),
    ("DateStyle", "ISO, MDY", Only(&["iso", "iso,ymd", "iso,dmy"]), true),
    ("default_table_access_method", "heap", Anything, false),
    ("default_tablespace", "", Anything, false),
    (DEFAULT_ISOLATION, "read committed", Level, false),
    (DEFAULT_READ_ONLY, "off", Flag, true),
    ("default_with_oids", "off", Only(&["false"]), false),
    ("effective_cache_size", "4GB", Anything, false),
    ("enable_hashjoin", "on", Anything, false),
    ("enable_indexscan", "on", Anything, false),
    ("enable_mergejoin", "on", Anything, false),
    ("enable_nestloop", "on", Anything, false),
    ("enable_seqscan", "on", Anything, false),
    ("escape_string_warning", "on", Anything, false),
    ("extra_float_digits", "1", Anything, false),
    ("geqo", "on", Anything, false),
    (STALL_TIMEOUT, "5min", Span, false),
    (IDLE_TIMEOUT, "1h", Span, false),
    ("in_hot_standby", "off", Nothing, true),
    ("integer_datetimes", "on", Nothing, true),
    ("IntervalStyle", "postgres", Only(&[]), true),
    ("jit", "off", Anything, false),
    ("lc_collate", "C", Nothing, false),
    ("lc_ctype", "C.UTF-8", Nothing, false),
    ("lc_messages", "C", Anything, false),
    ("lc_monetary", "C", Only(&[]), false),
    ("lc_numeric", "C", Only(&[]), false),
    ("lc_time", "C", Only(&[]), false),
    ("lock_timeout", "0", Span, false),
    ("maintenance_work_mem", "64MB", Anything, false),
    ("max_identifier_length", "255", Nothing, false),
    ("max_index_keys", "1600", Nothing, false),
    ("max_parallel_workers_per_gather", "2", Anything, false),
    ("password_encryption", "scram-sha-256", Only(&[]), false),
    ("plan_cache_mode", "auto", Anything, false),
    ("random_page_cost", "4", Anything, false),
    (ROW_SECURITY, "on", Flag, false),
    (SEARCH_PATH, "public", Schemas, false),
    ("server_encoding", "UTF8", Nothing, true),
    ("server_version", VERSION, Nothing, true),
    ("server_version_num", "150000", Nothing, false),
    (ROLE, NO_ROLE, Anything, false),
    ("session_authorization", "default", Only(&[]), false),
    ("standard_conforming_strings", "on", Only(&["true"]), true),
    (STATEMENT_TIMEOUT, "0", Span, false),
    ("synchronize_seqscans", "on", Anything, false),
    // Every commit is durable, which is at least what any value asks for.
    ("synchronous_commit", "on", Anything, false),
    (TIME_ZONE, "UTC", ZoneName, true),
    (ISOLATION, "read committed", Level, false),
    ("transaction_timeout", "0", Only(&[]), false),
    (USES_VIEWS, "on", Flag, false),
    ("work_mem", "4MB", Anything, false),
    ("xmloption", "content", Anything, false),
];
